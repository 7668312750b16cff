"""What the row and the column template share: a team of threads sweeps over each row.

A softmax is three sweeps: the maximum, the sum, the store. Reductions that do not wait for one
another share a sweep. Each member of the team takes the same elements in every sweep, so a short
row stays in registers: what one sweep computed, a later one picks up.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from fusetir.analysis.accesses import in_memory_order, largest, points
from fusetir.analysis.anatomy import Anatomy
from fusetir.backends.gpu.components.teams import Accumulator, Team
from fusetir.backends.gpu.machine import REGISTERS
from fusetir.backends.gpu.template import SPARE_REGISTERS, Grid
from fusetir.codegen.code import Assignment, Code
from fusetir.codegen.layouts import Layout, across
from fusetir.codegen.tiles import REGISTER_BYTES, Tile, register_bytes, write_tile
from fusetir.ir.index import Axis, Index, unflatten, volume
from fusetir.ir.kernel import Store
from fusetir.ir.node import Node, Substitution, derived, walk
from fusetir.ir.reductions import Reduction, outside_reductions, reductions_in, unconditional
from fusetir.ir.values import FALSE, TRUE, Choose, Load, Op, Value, all_of, at_least, below, least

MOST_KEEPING_REGISTERS = 128
"""For a thread that keeps its part of a row, so that a processor still holds 512 threads."""
STREAMED_BYTES = 128
"""Of registers for the elements in flight in one turn over a row that is not kept."""
MOST_IRREGULAR_STEPS = 8
"""In one turn, if each step needs a test or an address of its own."""


@dataclass(frozen=True)
class Sweep:
    """One pass over a row, for reductions or for stores."""

    length: Index
    limit: Index
    """Where the row ends, if before `length`."""
    parts: tuple[tuple[Reduction | Store, tuple[Axis, ...]], ...]
    """Each with the axes that it runs over, in memory order."""

    @property
    def reductions(self) -> list[Reduction]:
        return [part for part, _ in self.parts if isinstance(part, Reduction)]

    @property
    def is_regular(self) -> bool:
        """Whether it runs along one axis, to an end that is known."""
        return bool(self.limit.constant) and all(len(axes) == 1 for _, axes in self.parts)

    def step_bytes(self, lanes: int) -> int:
        return max(register_bytes(loads, axes, lanes) for loads, axes in self._loads)

    @derived
    def _loads(self) -> list[tuple[list[Load], tuple[Axis, ...]]]:
        return [(_loads(part), axes) for part, axes in self.parts]


@dataclass(frozen=True)
class Teams:
    """How rows and their elements are dealt out to the threads of a block."""

    members: int
    """Threads in the team of one row."""
    count: int
    """Teams in a block."""
    lanes: int
    lanes_are_rows: bool
    """Whether a vector holds neighbouring rows, and not neighbouring elements of one row."""
    misalignment: Index | None = None
    """How far into an aligned vector each row starts, in terms of the rows' axes."""

    @property
    def rows_per_team(self) -> int:
        return self.lanes if self.lanes_are_rows else 1

    def lanes_along(self, sweep: Sweep) -> int:
        return 1 if self.lanes_are_rows or sweep.length.constant == 1 else self.lanes

    def shift_of(self, sweep: Sweep) -> Index | int:
        """How many elements before the row its first vector starts."""
        return 0 if self.misalignment is None or self.lanes_along(sweep) == 1 else self.misalignment

    def slack_of(self, sweep: Sweep) -> int:
        """The most that the shift can be."""
        return 0 if self.misalignment is None else self.lanes_along(sweep) - 1

    def steps_over(self, sweep: Sweep) -> Index:
        """How many vectors each member takes."""
        reach = sweep.length + self.slack_of(sweep)
        return reach.ceil_div(self.members * self.lanes_along(sweep))

    def keeps(self, sweep: Sweep) -> bool:
        """Whether a member's elements fit in its registers."""
        steps = self.steps_over(sweep).constant
        registers = min(REGISTERS // (self.members * self.count), MOST_KEEPING_REGISTERS)
        room = (registers - SPARE_REGISTERS) * REGISTER_BYTES
        return steps is not None and steps * sweep.step_bytes(self.lanes) <= room

    def tile_steps(self, sweep: Sweep, sweeps: Iterable[Sweep]) -> int:
        """How many vectors a member holds at once: the same in all sweeps of one length."""
        alike = [each for each in sweeps if each.length is sweep.length]
        needed = self.steps_over(sweep).typical
        if all(map(self.keeps, alike)):
            return needed
        room = STREAMED_BYTES // max(each.step_bytes(self.lanes) for each in alike)
        room = room if all(each.is_regular for each in alike) else min(room, MOST_IRREGULAR_STEPS)
        return 1 << (max(min(room, needed), 1).bit_length() - 1)


def sweeps_of(anatomy: Anatomy) -> tuple[Sweep, ...]:
    @cache
    def depth(reduction: Reduction) -> int:
        return 1 + max(map(depth, reductions_in(reduction.children)), default=0)

    groups: dict[tuple[int, Index, Index], list[tuple[Reduction | Store, tuple[Axis, ...]]]] = {}
    for reduction in sorted(anatomy.kernel.reductions, key=depth):
        axes = in_memory_order(reduction.axes, largest(_loads(reduction)))
        key = depth(reduction), reduction.length, reduction.limit
        groups.setdefault(key, []).append((reduction, axes))
    for store in anatomy.kernel.stores:
        axes = in_memory_order(anatomy.own_axes(store), store.target)
        groups.setdefault((0, volume(axes), volume(axes)), []).append((store, axes))
    return tuple(Sweep(length, limit, tuple(parts)) for (_, length, limit), parts in groups.items())


def longest(sweeps: Iterable[Sweep]) -> Sweep:
    return max(sweeps, key=lambda sweep: sweep.length.typical)


@dataclass
class _Pass:
    """A sweep, in terms of one thread's registers and coordinates."""

    tile: Tile
    turn: Axis
    """The loop round the tile, of one turn if the row is kept."""
    reach: Index
    """How many elements the turns must cover."""
    accumulators: list[Accumulator]
    assignments: list[Assignment]

    def write(self, code: Code, tile: Tile, turn: Index) -> None:
        place = Substitution({self.turn: turn})
        write_tile(code, tile.mapped(place), [(place(a), place(b)) for a, b in self.assignments])


class SweepWriter:
    def __init__(self, code: Code, grid: Grid, anatomy: Anatomy, teams: Teams) -> None:
        self.code, self.anatomy, self.teams = code, anatomy, teams
        self.row_lane = Axis.fresh(teams.rows_per_team)
        member, slot = (grid.y, grid.x) if teams.lanes_are_rows else (grid.x, grid.y)
        self.team = Team(member, slot, self.row_lane, interleaved=teams.lanes_are_rows)
        # A team past the last row repeats that row, so as to reach every shuffle and barrier.
        number = grid.block.index * teams.count + slot
        self.team_exists = number, volume(anatomy.rows) // teams.rows_per_team
        first_row = code.clamped(*self.team_exists) * teams.rows_per_team
        self.at_row = unflatten(first_row + self.row_lane, anatomy.rows)
        self.results: dict[Node, Node] = {}
        self.coordinates: dict[Index, tuple[Axis, Axis, Axis]] = {}

    def write(self) -> None:
        passes = [self._place(sweep) for sweep in sweeps_of(self.anatomy)]
        for number, each in enumerate(passes):
            self._hand_on(each, passes[number + 1 :])
            with self.code.unrolled(self.row_lane):
                for accumulator in each.accumulators:
                    self.code.assign(zip(accumulator.totals, accumulator.inits, strict=True))
            with self.code.when(TRUE if each.accumulators else below(*self.team_exists)):
                self._take_turns(each)
            self.team.combine(self.code, each.accumulators)

    def _take_turns(self, sweep: _Pass) -> None:
        """A ragged last turn is written by itself, so that the others need not test for the end."""
        code, tile, turns = self.code, sweep.tile, sweep.turn.extent
        if turns.constant == 1:
            write_tile(code, tile, sweep.assignments)
            return
        elements = points(tile.axes) // self.teams.rows_per_team * self.teams.members
        whole = sweep.reach // elements
        turn = Axis.fresh(turns if whole.constant is None else whole)
        with code.loop(turn, whole):
            is_shifted = self.teams.misalignment is not None
            sweep.write(code, tile if is_shifted else replace(tile, limits=()), turn.index)
        has_rest = all_of([at_least(whole, 0), below(whole * elements, sweep.reach)])
        if has_rest is not FALSE:
            with code.when(has_rest):
                sweep.write(code, tile, code.clamped(whole, turns))

    def _place(self, sweep: Sweep) -> _Pass:
        turn, step, lane = self._coordinates(sweep)
        lanes, member = self.teams.lanes_along(sweep), self.team.member
        at_row = Substitution(self.at_row)
        (position,) = Layout.of([turn, step, across(member), lane if lanes > 1 else 1]).position
        position -= at_row(Index.of(self.teams.shift_of(sweep)))
        limit = at_row(sweep.limit)
        limits = [(position, sweep.length), (position, limit)]
        reach = least(limit, sweep.length) + self.teams.slack_of(sweep)
        placed = _Pass(Tile((step,), lane, tuple(limits)), turn, reach, [], [])
        with_results = Substitution(self.results)
        for part, axes in sweep.parts:
            place = Substitution(self.at_row | unflatten(position, axes))
            if isinstance(part, Store):
                store = part.mapped(with_results).mapped(place)
                placed.assignments.append((store.target, store.value))
            else:
                self._accumulate(placed, part, tuple(place(with_results(t)) for t in part.terms))
        return placed

    def _coordinates(self, sweep: Sweep) -> tuple[Axis, Axis, Axis]:
        """The turn, step and lane: the same for all sweeps of one length, so that they share."""
        if sweep.length not in self.coordinates:
            teams = self.teams
            steps = teams.tile_steps(sweep, sweeps_of(self.anatomy))
            lanes = teams.lanes_along(sweep)
            lane = self.row_lane if teams.lanes_are_rows else Axis.fresh(lanes)
            turn = Axis.fresh(teams.steps_over(sweep).ceil_div(steps))
            self.coordinates[sweep.length] = turn, Axis.fresh(steps), lane
        return self.coordinates[sweep.length]

    def _accumulate(self, placed: _Pass, reduction: Reduction, terms: tuple[Value, ...]) -> None:
        """Two stages that compute the same reduction turn out equal here, and share registers."""
        key = reduction.combiner, reduction.inits, terms
        accumulator = next((a for a in placed.accumulators if a.key == key), None)
        if accumulator is None:
            lanes = self.teams.rows_per_team
            totals = tuple(
                self.code.array("total", t.dtype, lanes)[self.row_lane] for t in reduction.inits
            )
            accumulator = Accumulator(*key, totals)
            placed.accumulators.append(accumulator)
            placed.assignments += zip(
                totals, reduction.combiner.combine(totals, terms), strict=True
            )
        self.results.update(zip(reduction.results, accumulator.totals, strict=True))

    def _hand_on(self, earlier: _Pass, later: Sequence[_Pass]) -> None:
        """Keep in registers the largest parts of the terms that later passes need again."""
        tile = earlier.tile
        alike = [each for each in later if each.tile.limits == tile.limits]
        if earlier.turn.extent.constant != 1 or not alike:
            return
        terms = (term for accumulator in earlier.accumulators for term in accumulator.terms)
        varying = {*tile.axes, self.team.member} - {self.row_lane}
        computed = {
            node for node in walk(terms, unconditional) if _is_work(node) and node.free & varying
        }
        needed = (value for each in alike for _, value in each.assignments)
        kept = {
            node: tile.registers(self.code, "kept", node.dtype, widened=not _is_narrow(node))
            for node in walk(needed, lambda node: () if node in computed else node.children)
            if node in computed and isinstance(node, Value)
        }
        earlier.assignments += [(register, node) for node, register in kept.items()]
        from_registers = Substitution(kept)
        for each in alike:
            each.assignments = [(target, from_registers(v)) for target, v in each.assignments]
            each.accumulators = [a.mapped(from_registers) for a in each.accumulators]


def _is_work(node: Node) -> bool:
    is_read = isinstance(node, Load) and node.tensor.scope == "global"
    return is_read or isinstance(node, Op | Choose)


def _is_narrow(value: Value) -> bool:
    return isinstance(value, Load) and not value.tensor.widened


def _loads(part: Reduction | Store) -> list[Load]:
    roots = part.terms if isinstance(part, Reduction) else (part.value,)
    return [node for node in walk(roots, outside_reductions) if isinstance(node, Load)]
