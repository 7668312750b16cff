"""Recognises a linear layer with quantised weights, as sums over words, field by field.

With the field's number fixed, its position is a constant however the graph spelled it: as a shift
by `k % 8 * 4`, by an entry in a table, or as a choice between the two halves of a byte.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from fusetir.analysis.accesses import bytes_touched, in_memory_order, largest, points
from fusetir.analysis.anatomy import Anatomy
from fusetir.analysis.periods import period_of
from fusetir.analysis.products import THINNEST_PRODUCT, factors_of
from fusetir.analysis.quantised import MOST_CODES_IN_A_WORD, Quantised, find_quantised, holds_codes
from fusetir.codegen.simd.lanes import placed
from fusetir.ir.dtypes import working_type
from fusetir.ir.index import Axis
from fusetir.ir.node import derived, free_in
from fusetir.ir.reductions import Reduction
from fusetir.ir.values import Load, Value, loads_in


@dataclass(frozen=True)
class QuantisedSum:
    reduction: Reduction
    activation: Value
    weight: Value
    word: Axis
    fields: tuple[Quantised, ...]
    """The weights of neighbouring terms, in terms of `word`. Only their codes' positions differ."""

    @property
    def depth(self) -> tuple[Axis, ...]:
        return self.reduction.axes

    @property
    def load(self) -> Load:
        return self.fields[0].load

    @derived
    def parameters(self) -> list[Value]:
        """What the codes of a group share."""
        first = self.fields[0]
        return [each for each in (first.zero, first.scale, first.offset) if each]

    @derived
    def group(self) -> int:
        """Neighbouring words with the same parameters, or 0 if all have."""
        return math.gcd(*(period_of(each, [self.word]) for each in self.parameters))


@dataclass(frozen=True)
class QuantisedLayer:
    sums: tuple[QuantisedSum, ...]
    """One, or the two of a gated layer."""
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    """The axes of the activations alone."""
    columns: tuple[Axis, ...]
    """The axes of the weights alone."""


@lru_cache(maxsize=1)  # Each template asks in turn.
def find_layer(anatomy: Anatomy) -> QuantisedLayer | None:
    products = anatomy.products_of(fewest_rows=1)
    sums = tuple(filter(None, (_find_sum(each.reduction) for each in products)))
    if not sums or len(sums) < len(products):
        return None
    axes = in_memory_order(anatomy.kernel.axes, anatomy.kernel.stores[0].target)
    activations, weights = free_in(s.activation for s in sums), free_in(s.weight for s in sums)
    rows = tuple(axis for axis in axes if axis in activations - weights)
    columns = tuple(axis for axis in axes if axis in weights - activations)
    batch = tuple(axis for axis in axes if axis not in rows + columns)
    is_thin = points(columns) < THINNEST_PRODUCT
    return None if is_thin else QuantisedLayer(sums, batch, rows, columns)


def _find_sum(reduction: Reduction) -> QuantisedSum | None:
    is_in_float32 = working_type(reduction.inits[0].dtype) == "float32"
    if reduction.is_ragged or len(reduction.axes) > 1 or not is_in_float32:
        return None
    factors = factors_of(reduction)
    found = (_by_words(reduction, *sides) for sides in (factors, factors[::-1]))
    return max(filter(None, found), key=lambda each: bytes_touched(each.load), default=None)


def _by_words(reduction: Reduction, activation: Value, weight: Value) -> QuantisedSum | None:
    """A word that lies across two groups counts as several."""
    words = largest(load for load in loads_in([weight]) if holds_codes(load.dtype))
    period = 0 if words is None else period_of(words, reduction.axes)
    for count in (n for n in range(min(period, MOST_CODES_IN_A_WORD), 0, -1) if period % n == 0):
        word = Axis.fresh(reduction.length.ceil_div(count))
        weights = (placed((reduction.axes, word.index * count + n))(weight) for n in range(count))
        fields = tuple(filter(None, map(find_quantised, weights)))
        if len(fields) == count and len({replace(f, code=f.load) for f in fields}) == 1:
            return QuantisedSum(reduction, activation, weight, word, fields)
    return None
