"""Writes the part that all fast kernels share: one thread's work on a few vectors of elements.

    for each step: load a vector of each input into registers
    for each step: compute every lane, then store a vector of each output

All loads come first, so that they are in flight together. A template only says which elements
the steps and lanes are. An access that is not contiguous and aligned along the lanes is done an
element at a time, and so is a vector that hangs over the edge.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from fusetir.analysis.accesses import points, vector_width
from fusetir.codegen.code import Assignment, Code
from fusetir.ir.index import Axis, Index, flatten
from fusetir.ir.node import Node, Substitution, walk
from fusetir.ir.reductions import Reduction, unconditional
from fusetir.ir.safety import as_padded_load, divides_integers, is_in_bounds
from fusetir.ir.values import (
    FALSE,
    TRUE,
    Choose,
    Const,
    Load,
    NonNegative,
    Op,
    Value,
    all_of,
    apply,
    at_least,
    below,
    choose,
    conjuncts,
)

REGISTER_BYTES = 4
FEWEST_NARROWED_TESTS = 4
MOST_FETCHED_BYTES = 384
"""Of one thread's 255 registers, 96. Further loads wait until they are needed."""


@dataclass(frozen=True)
class Tile:
    """The elements of one thread."""

    steps: tuple[Axis, ...]
    lane: Axis
    limits: tuple[tuple[Index, Index], ...] = ()
    """An element exists if each position is at least 0 and below its length. A position
    does not fall from one lane to the next."""

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.steps, self.lane)

    @property
    def this_lane_exists(self) -> Value:
        return self._within(self.lane.index, self.lane.index)

    @property
    def every_lane_exists(self) -> Value:
        return self._within(Index.of(0), self.lane.extent - 1)

    @property
    def some_lane_exists(self) -> Value:
        return self._within(self.lane.extent - 1, Index.of(0))

    def limited(self, position: Index, length: Index) -> Tile:
        return Tile(self.steps, self.lane, (*self.limits, (position, length)))

    def mapped(self, change: Substitution) -> Tile:
        limits = tuple((change(position), length) for position, length in self.limits)
        return Tile(self.steps, self.lane, limits)

    def without_steps(self, unused: Iterable[Axis]) -> Tile:
        """With only the first step along each `unused` axis, if that exists whenever any does."""
        first = {
            axis: Index.of(0)
            for axis in unused
            if all(_never_falls(position, axis) for position, _ in self.limits)
        }
        limits = self.mapped(Substitution(first)).limits
        return Tile(tuple(axis for axis in self.steps if axis not in first), self.lane, limits)

    def registers(self, code: Code, name: str, dtype: str, *, widened: bool = True) -> Load:
        """A register for each element."""
        return code.array(name, dtype, points(self.axes), widened=widened)[flatten(self.axes)]

    def own_part(self, index: Index) -> Index:
        """The terms that are constants once the tile is unrolled."""
        return Index.sum(term for term in index.terms if {*term[0]} <= {*self.axes})

    def _within(self, lane_not_before: Index, lane_not_past: Index) -> Value:
        first, last = (Substitution({self.lane: at}) for at in (lane_not_before, lane_not_past))
        return all_of(
            self._settled_by_steps(condition)
            for position, length in dict.fromkeys(self.limits)
            for condition in (first(at_least(position, 0)), last(below(position, length)))
        )

    def _settled_by_steps(self, test: Value) -> Value:
        """The same test, in a form that unrolling removes from the steps where it always holds.

        nvcc does not know the bounds of a thread's index, so it would test every step.
        """
        if not isinstance(test, NonNegative):
            return test
        own = self.own_part(test.index)
        lowest = (test.index - own).bounds[0]
        surely = at_least(own + int(lowest), 0) if math.isfinite(lowest) else FALSE
        return test if surely is FALSE or surely is test else apply("or", surely, test)


def _never_falls(position: Index, axis: Axis) -> bool:
    stride = position.stride(axis)
    is_linear = axis not in (position - stride * axis).free
    return axis not in position.free or (
        is_linear and stride.is_nonnegative and position.is_nonnegative
    )


@dataclass(frozen=True)
class _Transfer:
    """A copy between memory and registers, for every lane of a step."""

    target: Load
    source: Load
    condition: Value = TRUE

    @property
    def memory(self) -> Load:
        return self.source if self.target.tensor.scope == "local" else self.target


def write_tile(code: Code, tile: Tile, assignments: Sequence[Assignment]) -> None:
    """Do the assignments at each element of the tile."""
    tile = replace(tile, limits=tuple(_narrowed(code, tile, *limit) for limit in tile.limits))
    _evaluate_invariants(code, tile, assignments)
    fetcher = _Fetcher(code, tile)
    computed, results = [], []
    for target, value in assignments:
        if target.tensor.scope != "local" and vector_width(target, tile.lane) > 1:
            tensor = target.tensor
            held = code.array("result", tensor.dtype, points([tile.lane]), widened=tensor.widened)
            results.append(_Transfer(target, held[tile.lane]))
            target = held[tile.lane]
        computed.append((target, fetcher.with_registers(value)))
    fetcher.write()
    step_exists, lane_exists = _apart_from(tile.lane, tile.this_lane_exists)
    with code.unrolled(*tile.steps):
        with code.when(step_exists), code.unrolled(tile.lane), code.when(lane_exists):
            code.assign(computed)
        _transfer(code, tile, results)


def with_loads_done(
    code: Code, tile: Tile, assignments: Sequence[Assignment], most_bytes: int
) -> list[Assignment]:
    """Start the loads of a later `write_tile`, as far as they fit in so many bytes of registers."""
    fetcher = _Fetcher(code, tile, room=most_bytes)
    rewritten = [(target, fetcher.with_registers(value)) for target, value in assignments]
    fetcher.write()
    return rewritten


def write_fetch(code: Code, tile: Tile, registers: Load, source: Load) -> None:
    """Copy each element of a tile without limits from memory, in vectors where they fit."""
    with code.unrolled(*tile.steps):
        _transfer_whole(code, _Transfer(registers, source), tile.lane)


def write_prefetch(code: Code, tile: Tile, registers: Load, value: Value) -> None:
    """Assign `value` at each element of a tile without limits, if possible with no wait for memory.

    A thread waits at the first instruction that uses a load, even one that only picks it or zero.
    """
    padded = as_padded_load(value)
    if padded is None or padded[0].tensor.stored_type != registers.tensor.stored_type:
        write_tile(code, tile, [(registers, value)])
        return
    load, exists = padded
    with code.unrolled(*tile.axes):
        code.assign([(registers, Const(0, value.dtype))])
    step_exists, lane_exists = _apart_from(tile.lane, exists)
    with code.unrolled(*tile.steps), code.when(step_exists):
        if lane_exists is TRUE:
            _transfer_whole(code, _Transfer(registers, load), tile.lane)
        else:
            with code.unrolled(tile.lane), code.when(lane_exists):
                code.assign([(registers, load)])


def _narrowed(code: Code, tile: Tile, position: Index, length: Index) -> tuple[Index, Index]:
    """The same limit, counted from the thread's first element, so that its tests take 32 bits."""
    own = tile.own_part(position)
    first, last = position - own, own.bounds[1]
    is_plain = first.free.isdisjoint(tile.axes) and first.is_nonnegative and own.is_nonnegative
    if not is_plain or points(own.free) < FEWEST_NARROWED_TESTS or last >= 1 << 30:
        return position, length
    if position.is_within(length) or code.index_type(position, length) != "int64":
        return position, length
    unit = math.gcd(tile.lane.extent.typical, *(factor for _, factor in (length - first).terms))
    room = code.clamped((length - first) // unit, Index.of(int(last) // unit + 2))
    return own, room * unit


def _apart_from(lane: Axis, condition: Value) -> tuple[Value, Value]:
    """The part of `condition` that all lanes share, and the rest.

    nvcc does not unroll a loop after taking a test out of it, and registers then become memory.
    """
    parts = conjuncts(condition)
    shared = all_of(part for part in parts if lane not in part.free)
    return shared, all_of(part for part in parts if lane in part.free)


def register_bytes(loads: Iterable[Load], axes: Iterable[Axis], lanes: int) -> int:
    """What a tile over `axes` holds for each of its steps, about: its loads and its results."""
    axes = frozenset(axes)
    vectors = (load.tensor.itemsize * lanes for load in set(loads) if load.free & axes)
    return REGISTER_BYTES * lanes + sum(max(size, REGISTER_BYTES) for size in vectors)


class _Fetcher:
    """Moves loads out of values, to be done ahead, under the conditions that they stood under."""

    def __init__(self, code: Code, tile: Tile, room: int | None = None) -> None:
        """Without a `room` in bytes it takes the usual one, and at least the first load."""
        self._code, self._tile, self._room = code, tile, room
        self._results: dict[tuple[Node, Value], Node] = {}
        self._fetched_bytes = 0
        self._transfers: dict[Tile, list[_Transfer]] = {}

    def with_registers(self, value: Value) -> Value:
        result = self._visit(value, TRUE)
        assert isinstance(result, Value)
        return result

    def write(self) -> None:
        for part, transfers in self._transfers.items():
            with self._code.unrolled(*part.steps):
                _transfer(self._code, part, transfers)

    def _visit(self, node: Node, condition: Value) -> Node:
        if node.free.isdisjoint(self._tile.axes) or isinstance(node, Reduction):
            return node
        result = self._results.get((node, TRUE)) or self._results.get((node, condition))
        if result is None:
            result = self._results[node, condition] = self._rewrite(node, condition)
        return result

    def _rewrite(self, node: Node, condition: Value) -> Node:
        if isinstance(node, Choose):
            test = self._visit(node.condition, condition)
            assert isinstance(test, Value)
            if self._tile.lane in test.free:
                return node.rebuilt((test, node.then, node.otherwise))
            taken = (choose(condition, side, FALSE) for side in (test, apply("not", test)))
            return node.rebuilt((test, *map(self._visit, (node.then, node.otherwise), taken)))
        node = node.map_children(lambda child: self._visit(child, condition))
        is_in_memory = isinstance(node, Load) and node.tensor.scope != "local"
        return self._fetch(node, condition) if isinstance(node, Load) and is_in_memory else node

    def _fetch(self, load: Load, condition: Value) -> Load:
        tensor, used = load.tensor, load.free | condition.free
        tile = self._tile.without_steps(axis for axis in self._tile.steps if axis not in used)
        axes = tile.axes if tile.lane in load.free else tile.steps
        self._fetched_bytes += points(axes) * tensor.itemsize
        usual = MOST_FETCHED_BYTES if self._transfers else self._fetched_bytes
        if self._fetched_bytes > (usual if self._room is None else self._room):
            return load
        held = self._code.array("fetched", tensor.dtype, points(axes), widened=tensor.widened)
        self._transfers.setdefault(tile, []).append(_Transfer(held[flatten(axes)], load, condition))
        return held[flatten(axes)]


def _transfer(code: Code, tile: Tile, transfers: Sequence[_Transfer]) -> None:
    whole, some = tile.every_lane_exists, tile.some_lane_exists
    if not transfers:
        return
    with code.when(whole):
        for transfer in transfers:
            with code.when(transfer.condition):
                _transfer_whole(code, transfer, tile.lane)
    if some is not whole:
        at_the_edge = apply("not", whole)
        with code.when(at_the_edge), code.unrolled(tile.lane), code.when(tile.this_lane_exists):
            for transfer in transfers:
                with code.when(transfer.condition):
                    code.assign([(transfer.target, transfer.source)])


def _transfer_whole(code: Code, transfer: _Transfer, lane: Axis) -> None:
    width = vector_width(transfer.memory, lane)
    if width > 1:
        code.copy_vector(transfer.target, transfer.source, lane, width)
        return
    with code.unrolled(*([lane] if lane in transfer.target.free else [])):
        code.assign([(transfer.target, transfer.source)])


def _evaluate_invariants(code: Code, tile: Tile, assignments: Sequence[Assignment]) -> None:
    """Evaluate once what all elements have in common, where that cannot fault or go stale."""
    assigned = {target.tensor for target, _ in assignments}
    always_runs = tile.this_lane_exists is TRUE

    def is_safe(node: Node) -> bool:
        if isinstance(node, Load):
            may_read = always_runs or node.tensor.scope == "local" or is_in_bounds(node)
            return may_read and node.tensor not in assigned
        return always_runs or not divides_integers(node)

    def is_invariant(node: Node) -> bool:
        return isinstance(node, Op) and node.free.isdisjoint(tile.axes)

    values = (value for _, value in assignments)
    for node in walk(values, lambda node: () if is_invariant(node) else unconditional(node)):
        if is_invariant(node) and all(map(is_safe, walk([node]))):
            code.evaluate(node)
