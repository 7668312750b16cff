"""A stable merge sort as stages, in which each element works out where it belongs.

A pass merges each group of sorted runs. An element's place in its group is the number of elements
that precede it, which a binary search of each run gives. No two threads need to agree on anything,
so there are no atomics and no barriers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusetir.ir.index import TYPICAL_SIZE, Axis, Index, volume
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.reductions import Operator, Recurrence, Reduction, State
from fusetir.ir.values import Const, Load, Value, all_of, apply, below
from fusetir.reading.positions import POSITION, at, clamped, element_of, position_of

MOST_COMPARISONS = 2**24
"""For one pass that compares all pairs. They take about as long as another launch would."""
FIRST_RUN = 64
RUNS_MERGED = 8
"""Half as many would halve the searches of a pass, and need half as many passes again."""
OPEN_RUNS = (128, 2048, 65536)
"""The lengths of the runs after each pass but the last, where the length is symbolic."""


@dataclass(frozen=True)
class Sorted:
    """Elements of two tensors, whose last index is the position in sorted order."""

    key: Load
    origin: Load
    """Where the key was before sorting."""
    stages: tuple[Kernel, ...]


def sort(key: Load, rows: Sequence[Axis], position: Axis) -> Sorted:
    """For each point of `rows`, the keys along `position`. Equal keys keep their order."""
    axes, stages = (*rows, position), []
    origin: Value = position_of(position.index)
    lengths = _run_lengths(position.extent, volume(rows))
    for run, group in zip([1, *lengths], [*lengths, None], strict=True):
        merged = element_of("sorted", axes, key.dtype), element_of("origin", axes, POSITION)
        place = clamped(_rank(key, position, run, group), position.extent)
        pairs = zip(merged, (key, origin), strict=True)
        stages.append(Kernel(tuple(Store(axes, at(to, place), value) for to, value in pairs)))
        key, origin = merged
    return Sorted(*merged, tuple(stages))


def count_leading(
    holds: Callable[[Index], Value], start: Index, most: int | None, extent: Index
) -> Value:
    """How many positions from `start` pass a test that holds up to some point, and then never."""
    reach = 2**31 - 1 if most is None else most
    halving, count = Axis.fresh(reach.bit_length()), State(object(), POSITION)
    widest = Const(1 << reach.bit_length() - 1, POSITION)
    tried = apply("add", count, apply("shift_right", widest, position_of(halving.index)))
    probe = apply("add", tried, position_of(start - 1))
    tests = [apply("le", tried, Const(reach, POSITION)), apply("lt", probe, position_of(extent))]
    step = apply("select", all_of([*tests, holds(clamped(probe, extent))]), tried, count)
    nothing = Const(0, POSITION)
    search = Reduction(Recurrence((count,)), (halving,), (halving.extent,), (nothing,), (step,))
    return search.results[0]


def _run_lengths(length: Index, rows: Index) -> list[int]:
    if length.constant is None:
        has_a_small_bound = length.typical < TYPICAL_SIZE
        return [] if has_a_small_bound else list(OPEN_RUNS)
    if rows.typical * length.constant**2 <= MOST_COMPARISONS:
        return []
    lengths = [FIRST_RUN]
    # The last pass may merge up to twice as many runs, to save one that would merge only two.
    while lengths[-1] * RUNS_MERGED * 2 < length.constant:
        lengths.append(lengths[-1] * RUNS_MERGED)
    return lengths if length.constant > 2 * FIRST_RUN else []


def _rank(key: Load, position: Axis, run: int, group: int | None) -> Value:
    """The element's place once the runs in its group, or else all runs, are merged."""
    length, zero = position.extent, Const(0, POSITION)
    start = Index.of(0) if group is None else position.index // group * group
    runs = Axis.fresh(length.ceil_div(run) if group is None else group // run)
    is_whole = group is None or length.exact_div(group) is not None
    limit = runs.extent if is_whole else (length - start).ceil_div(run)

    def precedes(other: Index) -> Value:
        theirs = at(key, other)
        ties = apply("and", apply("eq", theirs, key), below(other, position.index))
        return apply("or", apply("lt", theirs, key), ties)

    if run == 1:
        count = apply("select", precedes(start + runs), Const(1, POSITION), zero)
    else:
        count = count_leading(precedes, start + runs.index * run, run, length)
    (before,) = Reduction(Operator("add"), (runs,), (limit,), (zero,), (count,)).results
    return apply("add", position_of(start), before) if start.terms else before
