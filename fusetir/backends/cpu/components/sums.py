"""Sees a sum of activations times quantised weights as a sum over words, field by field.

With the field's number fixed, its position is a constant however the graph spelled it: as a shift
by `k % 8 * 4`, by an entry in a table, or as a choice between the two halves of a byte.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from fusetir.analysis.accesses import bytes_touched, in_memory_order, largest
from fusetir.analysis.periods import period_of
from fusetir.analysis.products import factors_of
from fusetir.analysis.quantised import Quantised, find_quantised
from fusetir.codegen.simd.lanes import placed
from fusetir.ir.dtypes import working_type
from fusetir.ir.index import Axis, volume
from fusetir.ir.node import derived
from fusetir.ir.reductions import Reduction
from fusetir.ir.values import Load, Value, loads_in

MOST_FIELDS = 32


@dataclass(frozen=True)
class QuantisedSum:
    reduction: Reduction
    activation: Value
    weight: Value
    depth: tuple[Axis, ...]
    word: Axis
    fields: tuple[Quantised, ...]
    """The weights of neighbouring terms, in terms of `word`. Only their codes' positions differ."""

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


def find_quantised_sum(reduction: Reduction) -> QuantisedSum | None:
    factors = factors_of(reduction)
    if not factors or reduction.is_ragged or working_type(reduction.inits[0].dtype) != "float32":
        return None
    found = (_by_words(reduction, *sides) for sides in (factors, factors[::-1]))
    return max(filter(None, found), key=lambda each: bytes_touched(each.load), default=None)


def _by_words(reduction: Reduction, activation: Value, weight: Value) -> QuantisedSum | None:
    """A word that lies across two groups counts as several."""
    if (words := largest(loads_in([weight]))) is None:
        return None
    depth = in_memory_order(reduction.axes, largest(loads_in([activation])))
    period = period_of(words, depth)
    for count in (n for n in range(min(period, MOST_FIELDS), 0, -1) if period % n == 0):
        word = Axis.fresh(volume(depth).ceil_div(count))
        weights = (placed((depth, word.index * count + n))(weight) for n in range(count))
        fields = tuple(filter(None, map(find_quantised, weights)))
        if len(fields) == count and len({replace(f, code=f.load) for f in fields}) == 1:
            return QuantisedSum(reduction, activation, weight, depth, word, fields)
    return None
