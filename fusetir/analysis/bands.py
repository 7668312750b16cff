"""Finds which keys an attention's queries can see, where its mask is a condition on positions.

The score is taken apart into cases, by each comparison that sets a threshold on the key. A case
hides its keys if its score is then so low that their weights are zero:

    select(j <= i and i - j < 256, dot, -inf)      j < i - 255             -inf    hidden
                                                   i - 255 <= j < i + 1    dot
                                                   j >= i + 1              -inf    hidden
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fusetir.analysis.attention import Attention
from fusetir.analysis.casts import narrowest, without_casts
from fusetir.analysis.folding import folded
from fusetir.analysis.thresholds import Threshold, as_threshold, as_two_comparisons, extreme
from fusetir.ir.index import Axis, Index, unflatten, volume
from fusetir.ir.node import Node, Rewrite, Substitution, free_in, walk
from fusetir.ir.reductions import State, outside_reductions
from fusetir.ir.values import (
    FALSE,
    TRUE,
    Const,
    FromIndex,
    Load,
    Op,
    Value,
    all_of,
    apply,
    at_least,
    least,
)

MOST_THRESHOLDS = 4
"""That are decided in one case. Any others stay in its score."""
LARGEST_SCORE, LARGEST_FLOAT16_SCORE = 1e29, 16e3
"""In size, before the mask. A mask that is three times as low hides a key as -inf does."""


@dataclass(frozen=True)
class _Case:
    thresholds: tuple[Threshold, ...]
    score: Value


@dataclass(frozen=True)
class Band:
    """Queries are numbered along `Attention.queries`, and a range of them includes both ends."""

    attention: Attention
    query: Axis
    cases: tuple[_Case, ...]
    """Those whose keys are not hidden, the simplest first."""
    is_finite: bool
    """Whether the mask is, so that a query with no better key attends to the hidden ones."""

    def reach(self, first: Index, last: Index) -> tuple[Index, Index]:
        """The start and the stop of the keys that any of the queries may attend to."""
        ranges = (self._range(case, first, last, outer=True) for case in self.cases)
        starts, stops = zip(*ranges, strict=True)
        zero, end = Index.of(0), self.attention.output.stop
        # Both are kept within the keys, since a threshold from memory may be any number.
        start = least(functools.reduce(least, starts), _greatest([end, zero]))
        stop = _greatest([*stops, zero])
        holds = self._each_sees_a_key(first, last) if self.is_finite else TRUE
        return _picked(holds, start, zero), _picked(holds, stop, end)

    def interior(self, first: Index, last: Index) -> tuple[Index, Index]:
        """The same for keys that all the queries see, and for which `score` holds."""
        return self._range(self.cases[0], first, last, outer=False)

    @property
    def score(self) -> Value:
        return self.cases[0].score

    def typical_width(self, share: float) -> int:
        """About how many keys a query sees, that lies this far from the first to the last."""
        at = Substitution({self.query: Index.of(int(share * self.query.extent.typical))})
        seen = 0
        for case in self.cases:
            starts, stops = ([at(edge).typical for edge in side] for side in self._edges(case))
            seen += max(min(stops) - max(starts), 0)
        return min(seen, self.attention.output.length.typical)

    def _range(self, case: _Case, first: Index, last: Index, *, outer: bool) -> tuple[Index, Index]:
        starts, stops = self._edges(case)
        return (
            _greatest(self._extreme(start, first, last, highest=not outer) for start in starts),
            functools.reduce(least, (self._extreme(s, first, last, highest=outer) for s in stops)),
        )

    def _each_sees_a_key(self, first: Index, last: Index) -> Value:
        widths = (stop - start for start, stop in itertools.product(*self._edges(self.cases[0])))
        return all_of(at_least(self._extreme(n, first, last, highest=False), 1) for n in widths)

    def _edges(self, case: _Case) -> tuple[list[Index], list[Index]]:
        """Where its keys start, and where they stop."""
        starts, stops = [Index.of(0)], [self.attention.output.stop]
        for edge, is_upper in case.thresholds:
            (stops if is_upper else starts).append(edge)
        return starts, stops

    def _extreme(self, index: Index, first: Index, last: Index, *, highest: bool) -> Index:
        bound = extreme(index, self.query, first, last, highest=highest)
        assert bound is not None
        return bound


def find_band(found: Attention) -> Band | None:
    """None unless some keys are hidden by their positions, and others are not."""
    if len(found.output.axes) != 1:
        return None
    (dot,), query = found.dot.results, Axis.fresh(volume(found.queries))
    # The conditions within the dot product are about where its operands are.
    symbol = State(object(), dot.dtype)
    score = Rewrite(as_two_comparisons)(Substitution({dot: symbol})(found.score))
    cases = sorted(_cases(score, found, query, MOST_THRESHOLDS), key=lambda c: len(c.thresholds))
    is_float16 = all(narrowest(each).dtype == "float16" for each in (found.query, found.key))
    lowest = -3 * (LARGEST_FLOAT16_SCORE if is_float16 else LARGEST_SCORE)
    masks = {case: _mask_of(case.score, lowest) for case in cases}
    for limit in lowest, -math.inf:
        seen = [case for case in cases if masks[case] > limit]
        is_finite = any(-math.inf < mask <= limit for mask in masks.values())
        if 0 < len(seen) < len(cases) and not (is_finite and _may_be_masked(seen[0].score)):
            given = Substitution({symbol: dot})
            visible = tuple(replace(case, score=given(case.score)) for case in seen)
            return Band(found, query, visible, is_finite)
    return None


def with_positions_outermost(found: Attention) -> Attention:
    """With its queries in the order that makes neighbours see much the same keys."""
    nodes, key = walk([found.score], outside_reductions), found.output.axes[0]
    positions = free_in(node for node in nodes if as_threshold(node, key))
    return replace(found, queries=tuple(sorted(found.queries, key=lambda a: a not in positions)))


def _cases(score: Value, found: Attention, query: Axis, depth: int) -> Iterator[_Case]:
    score = folded(score)
    tests = dict(_thresholds_in(score, found, query)) if depth else {}
    if not tests:
        yield _Case((), score)
        return
    edge = next(iter(tests.values())).edge
    for is_below in True, False:
        truths = {
            test: TRUE if threshold.is_upper == is_below else FALSE
            for test, threshold in tests.items()
            if threshold.edge is edge
        }
        for case in _cases(Substitution(truths)(score), found, query, depth - 1):
            yield replace(case, thresholds=(Threshold(edge, is_below), *case.thresholds))


def _thresholds_in(score: Value, found: Attention, query: Axis) -> Iterator[tuple[Node, Threshold]]:
    """Those that can be bounded over a range of queries."""
    numbered = Substitution(unflatten(query.index, found.queries))
    for node in walk([score]):
        if (threshold := as_threshold(node, *found.output.axes)) is not None:
            edge = numbered(threshold.edge)
            if extreme(edge, query, query.index, query.index, highest=True) is not None:
                yield node, Threshold(edge, threshold.is_upper)


def _mask_of(score: Value, lowest: float) -> float:
    """A constant that the score is at most, or that is added to it; infinite if there is none."""
    match without_casts(score):
        case Const(value) if not math.isnan(value):
            return value
        case Op("add", sides) if (mask := min(_mask_of(side, lowest) for side in sides)) <= lowest:
            return mask
        case Op("sub", (left, Const(value, dtype))):
            return _mask_of(apply("add", left, Const(-value, dtype)), lowest)
        case Op("mul", (x, Const(scale)) | (Const(scale), x)) if 0 < scale < math.inf:
            return _mask_of(x, lowest) * scale
        case Op("div", (x, Const(scale))) if 0 < scale < math.inf:
            return _mask_of(x, lowest) / scale
        case Op("max", sides) | Op("select", (_, *sides)):
            return max(_mask_of(side, lowest) for side in sides)
    return math.inf


def _may_be_masked(score: Value) -> bool:
    """By anything that is left in it, such as a tensor that marks padding."""
    values = (node for node in walk([score]) if isinstance(node, Value) and node.free)
    return any(isinstance(value, Load) or value.dtype == "bool" for value in values)


def _picked(condition: Value, then: Index, otherwise: Index) -> Index:
    return Index.of(apply("select", condition, *(FromIndex(i, "int64") for i in (then, otherwise))))


def _greatest(indices: Iterable[Index]) -> Index:
    return -functools.reduce(least, (-index for index in indices))
