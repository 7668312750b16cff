"""Splits a long reduction with few outputs in two kernels, so that every processor has work.

    out[i] = f(sum(k: x[i, k]))    becomes    part[c, i] = sum(k: x[i, c * length + k])
                                              out[i] = f(sum(c: part[c, i]))

The parts are combined in a fixed order, with no atomics, so every run gives the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusetir.analysis.anatomy import Anatomy
from fusetir.analysis.attention import Attention
from fusetir.analysis.products import depth_axes
from fusetir.ir.index import Axis, Index, flatten, unflatten, volume
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.node import Node, Substitution
from fusetir.ir.reductions import Combiner, Reduction
from fusetir.ir.values import Const, Tensor, Value, apply, at_least, declared_as
from fusetir.rewrites.one_pass import ScaledSum, in_one_pass


def splittable(anatomy: Anatomy) -> Anatomy | None:
    """The kernel in a form where no reduction waits for another, if it can be split."""
    if any(reduction.is_ragged for reduction in anatomy.kernel.reductions):
        return None
    if anatomy.attention is not None:
        return anatomy
    if anatomy.why_not_shared or anatomy.broadcasts:
        return None
    result = Anatomy(in_one_pass(anatomy.kernel)) if anatomy.is_chained else anatomy
    lengths = {reduction.length for reduction in result.kernel.reductions}
    return None if result.is_chained or len(lengths) > 1 else result


def split(anatomy: Anatomy, count: Index | int, alignment: int) -> tuple[Kernel, Kernel]:
    """For what `splittable` gave: the kernel that computes the parts, and the one that combines.

    There are at most `count` parts, and each starts at a multiple of `alignment`.
    """
    kernel, found = anatomy.kernel, anatomy.attention
    if found is not None:
        rows = found.batch + found.queries + found.features
        return _split_attention(kernel, found, _Parts(found.output.length, count, rows, alignment))
    parts = _Parts(kernel.reductions[0].length, count, anatomy.rows, alignment)
    combined = {}
    for whole in kernel.reductions:
        places = parts.store(parts.part_of(whole).results)
        combined[whole] = parts.over_parts(whole.combiner, whole.inits, places)
    return Kernel(tuple(parts.stores)), kernel.mapped(Substitution(combined))


class _Parts:
    def __init__(
        self, length: Index, wanted: Index | int, rows: tuple[Axis, ...], alignment: int
    ) -> None:
        step = Index.of(wanted) * alignment
        self.length = (length + step - 1) // step * alignment
        count = wanted if self.length.constant is None else length.ceil_div(self.length.constant)
        self.part = Axis.fresh(count)
        self.limit = (
            self.length if self.length * count is length else length - self.length * self.part
        )
        self.axes = (self.part, *rows)
        self.stores: list[Store] = []

    def part_of(self, whole: Reduction, like: Reduction | None = None) -> Reduction:
        """One part of `whole`, with its terms numbered as those of `like` are."""
        model = like or whole
        order = [whole.axes[model.axes.index(axis)] for axis in depth_axes(model)]
        within = Axis.fresh(self.length)
        at = unflatten(self.length * self.part + within, order)
        terms = tuple(map(Substitution(at), whole.terms))
        return Reduction(whole.combiner, (within,), (self.limit,), whole.inits, terms)

    def store(self, values: Sequence[Value], without: Sequence[Axis] = ()) -> tuple[Value, ...]:
        """Store each value for every part and row, and return the loads of them."""
        axes = tuple(axis for axis in self.axes if axis not in without)
        places = [
            Tensor("partial", (volume(axes),), value.dtype, widened=True)[flatten(axes)]
            for value in values
        ]
        self.stores += [Store(axes, *pair) for pair in zip(places, values, strict=True)]
        return tuple(places)

    def over_parts(
        self, combiner: Combiner, inits: tuple[Value, ...], terms: tuple[Value, ...]
    ) -> Reduction:
        # An extent that is known lets a thread load several parts at once.
        most = self.part.extent.bounds[1]
        part = Axis.fresh(int(most))
        terms = tuple(map(Substitution({self.part: part}), terms))
        return Reduction(combiner, (part,), (self.part.extent,), inits, terms)


@dataclass(frozen=True)
class ScaledSums(ScaledSum):
    """Over a peak, and any number of sums that are measured from it."""

    def combine(self, ours: Sequence[Value], theirs: Sequence[Value]) -> tuple[Value, ...]:
        sums = zip(ours[1:], theirs[1:], strict=True)
        pairs = [ScaledSum().combine((ours[0], a), (theirs[0], b)) for a, b in sums]
        return pairs[0][0], *(total for _, total in pairs)


def _split_attention(kernel: Kernel, found: Attention, parts: _Parts) -> tuple[Kernel, Kernel]:
    """Attention over each part of the keys, then the parts' mean, weighted by their totals."""
    own: dict[Node, Reduction] = {}
    for whole in found.peak, found.total, found.output:
        own[whole] = parts.part_of(whole.map_children(Substitution(own)), found.output)
    output, peak, total = (
        apply("cast", *parts.store(own[whole].results, without=axes), dtype="float32")
        for whole, axes in (
            (found.output, ()),
            (found.peak, found.features),
            (found.total, found.features),
        )
    )
    zero = Const(0, "float32")
    inits = declared_as("float32", found.peak.inits[0]), zero, zero
    # A part whose keys are all masked has no weight, and 0 / 0 for its output.
    share = apply("select", apply("eq", total, zero), zero, apply("mul", total, output))
    highest, weights, shares = parts.over_parts(ScaledSums(), inits, (peak, total, share)).results
    mean = apply("select", at_least(found.output.length, 1), apply("div", shares, weights), zero)
    known = zip((found.output, found.peak, found.total), (mean, highest, weights), strict=True)
    combined = kernel.mapped(Substitution({each.results[0]: value for each, value in known}))
    return Kernel(tuple(parts.stores)), combined
