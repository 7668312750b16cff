"""Running sums and products, with the elementwise work before and after them.

A team of threads goes along its row a tile at a time, and carries the total from tile to tile. In a
tile each thread scans runs of its own in registers, and the team then scans the totals of the runs.
Where a row is contiguous, a run is one vector. Where neighbouring rows are, a vector holds one
element of each of several rows, and a run is several vectors.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fusetir.analysis.accesses import in_vectors, points, vector_width, widest_lanes
from fusetir.analysis.scans import Scan, find_scan
from fusetir.backends.gpu.components.prefixes import Prefix, rounds_of, scan_across
from fusetir.backends.gpu.components.teams import Accumulator, Team
from fusetir.backends.gpu.counting import VectorWork
from fusetir.backends.gpu.machine import LINE_BYTES, Work
from fusetir.backends.gpu.template import THREADS, Grid, Template
from fusetir.backends.template import TileChoices, power_of_two_from, powers_of_two
from fusetir.codegen.code import Code
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.codegen.layouts import Layout, Span, across
from fusetir.codegen.tiles import REGISTER_BYTES, register_bytes, write_tile
from fusetir.ir.dtypes import bytes_of, working_type
from fusetir.ir.index import Axis, Index, unflatten, volume
from fusetir.ir.node import Substitution, derived
from fusetir.ir.reductions import Reduced, Reduction
from fusetir.ir.values import FromIndex, Load, Value, all_of, apply, below
from fusetir.partition.backend import Candidate
from fusetir.report import Reason

MOST_ELEMENTS = 16
"""Of a tile, for each thread."""
MOST_STEPS = 8
FEWEST_MEMBERS = 8
"""On a contiguous row: their vectors make up one cache line."""
EXCHANGE_INSTRUCTIONS = 4
"""To fetch another thread's total, and to take it into two of one's own."""


class RunningTotals(Template):
    """A tile is `steps` vectors of `lanes` elements, for each of `members` threads of `teams`."""

    name = "scan"
    limits_registers = True

    def why_not(self) -> Reason | None:
        return None if self._found else Reason("no-scan", "it has no running total")

    def candidates(self) -> Iterator[Candidate]:
        for lanes in self._lanes():
            vector = self._work_of_a_vector(lanes)
            for members, teams in self._teams(lanes):
                along = members if self._scan.is_strided else members * lanes
                needed = power_of_two_from(-(-self._scan.length.typical // along))
                steps = min(needed, MOST_STEPS, max(MOST_ELEMENTS // lanes, 1))
                tile = {"members": members, "teams": teams, "steps": steps, "lanes": lanes}
                yield self._priced(tile, vector)

    def blocks(self, tile: TileChoices) -> Index:
        rows = tile["teams"] * (tile["lanes"] if self._scan.is_strided else 1)
        return volume(self._scan.rows).ceil_div(rows)

    def write(self, code: Code, grid: Grid, candidate: Candidate) -> None:
        scan, tile = self._scan, candidate.tile
        threads = _Threads.of(grid, tile, scan.is_strided)
        sweep = Axis.fresh(scan.length.ceil_div(self._tile_length(tile)))
        carries = [threads.carry(code, scan, total) for total in scan.totals]
        with code.loop(sweep):
            start = sweep.index * self._tile_length(tile)
            results = threads.scan_tile(code, scan, start, carries)
            elements, place = threads.layout.over(threads.spans(scan, start))
            stores = self.kernel.mapped(Substitution(results)).mapped(place).stores
            write_tile(code, elements, [(store.target, store.value) for store in stores])
            if sweep.extent.constant != 1 and self._rounds(tile)[1]:
                code.barrier()

    @derived
    def _found(self) -> Scan | None:
        return find_scan(self.kernel)

    @property
    def _scan(self) -> Scan:
        assert self._found is not None
        return self._found

    @property
    def _vector_axes(self) -> tuple[Axis, ...]:
        return self._scan.rows if self._scan.is_strided else self._scan.along

    def _lanes(self) -> list[int]:
        access, axes = self._scan.main_access, self._vector_axes
        lanes = widest_lanes([access], self.device.lanes)
        stop = None if self._scan.is_strided else self._scan.stop
        while lanes > 1 and (
            any(end.exact_div(lanes) is None for end in (axes[-1].extent, stop) if end)
            or vector_width(*in_vectors(access, axes, lanes)) < lanes
        ):
            lanes //= 2
        return powers_of_two(1, lanes) if self._scan.is_strided else [lanes]

    def _teams(self, lanes: int) -> Iterator[tuple[int, int]]:
        """The members of a team, and the teams of a block."""
        block, length = self.device.block_of(THREADS), self._scan.length.typical
        if self._scan.is_strided:
            vectors = power_of_two_from(points(self._scan.rows[-1:]) // lanes)
            line = LINE_BYTES // (lanes * self._scan.main_access.tensor.itemsize)
            line = min(line, vectors, CUDA_WARP, block)
            choices = powers_of_two(1, min(block // line, power_of_two_from(length)))
        else:
            most = min(block, power_of_two_from(-(-length // lanes)))
            choices = powers_of_two(min(FEWEST_MEMBERS, most), most)
        return ((members, block // members) for members in choices)

    def _tile_length(self, tile: TileChoices) -> int:
        return tile["members"] * tile["steps"] * (1 if self._scan.is_strided else tile["lanes"])

    def _rounds(self, tile: TileChoices) -> tuple[int, list[int]]:
        spacing = tile["teams"] if self._scan.is_strided else 1
        return rounds_of(tile["members"], spacing, self.device)

    def _work_of_a_vector(self, lanes: int) -> VectorWork:
        scan, stores = self._scan, self.kernel.stores
        values = [*map(scan.term_of, scan.totals), *(store.value for store in stores)]
        targets = [store.target for store in stores]
        loops = scan.along if scan.is_strided else ()
        counted = VectorWork(values, self._vector_axes, lanes, targets, loops)
        counted.arithmetic += 2 * lanes * len(scan.totals)
        return counted

    def _priced(self, tile: TileChoices, vector: VectorWork) -> Candidate:
        scan, members, teams = self._scan, tile["members"], tile["teams"]
        runs = tile["lanes" if scan.is_strided else "steps"]
        together, widths = self._rounds(tile)
        shuffles = together.bit_length() - 1
        fetches = (shuffles + sum(widths)) * runs * len(scan.totals)
        sweeps = max(-(-scan.length.typical // self._tile_length(tile)), 1)
        each = vector.work(teams if scan.is_strided else members)
        # Members past the end of the row move nothing.
        share = scan.length.typical / (sweeps * self._tile_length(tile))
        sweep = Work(
            fetches * EXCHANGE_INSTRUCTIONS, fetches, waits=1, exchanges=shuffles + 2 * len(widths)
        ).plus(each._replace(cached_bytes=each.cached_bytes * share), tile["steps"])
        total_bytes = sum(bytes_of(working_type(total.inits[0].dtype)) for total in scan.totals)
        held = register_bytes(self.kernel.loads, self.kernel.axes, tile["lanes"])
        held += total_bytes * tile["lanes"]
        return self.priced(
            tile,
            (teams, members) if scan.is_strided else (members, teams),
            Work(vector.once).plus(sweep, sweeps),
            live_registers=tile["steps"] * held // REGISTER_BYTES,
            shared_bytes=self._shared_slots(tile, runs) * total_bytes,
        )

    def _shared_slots(self, tile: TileChoices, runs: int) -> int:
        together, widths = self._rounds(tile)
        groups, slots = tile["members"] // together, 0
        if widths and any(isinstance(total.inits[0], Reduced) for total in self._scan.totals):
            slots += groups * (runs if self._scan.is_strided else 1)
        for width in widths:
            slots, groups = slots + groups * runs, groups // width
        return slots * tile["teams"]


@dataclass(frozen=True)
class _Threads:
    """Which elements of a tile each thread holds."""

    layout: Layout
    team: Team
    """Its `lane` runs over a thread's runs."""
    within_run: Axis
    row_lane: Axis
    """Over the rows that a thread works on at once."""
    first_row: Index
    """Of the block."""

    @staticmethod
    def of(grid: Grid, tile: TileChoices, is_strided: bool) -> _Threads:
        step, lane = Axis.fresh(tile["steps"]), Axis.fresh(tile["lanes"])
        if is_strided:
            layout = Layout.of([across(grid.y), step], [across(grid.x), lane])
            first_row = grid.block.index * tile["teams"] * tile["lanes"]
            return _Threads(layout, Team(grid.y, grid.x, lane, True), step, lane, first_row)
        layout = Layout.of([step, across(grid.x), lane], [across(grid.y)])
        first_row = grid.block.index * tile["teams"]
        return _Threads(layout, Team(grid.x, grid.y, step, False), lane, Axis.fresh(1), first_row)

    @property
    def row(self) -> Index:
        return self.first_row + self.layout.position[1]

    def spans(self, scan: Scan, start: Index) -> list[Span]:
        stop = scan.stop and Substitution(unflatten(self.row, scan.rows))(scan.stop)
        return [Span(scan.along, start, stop), Span(scan.rows, self.first_row)]

    def carry(self, code: Code, scan: Scan, total: Reduction) -> Load:
        """Registers that hold the total of all that comes before the row's first tile."""
        carry = _registers(code, "carry", total.inits[0], self.row_lane)
        with code.unrolled(self.row_lane):
            code.assign([(carry, _identity_of(total))])
        if not isinstance(start := total.inits[0], Reduced):
            return carry
        parts, member = start.reduction, self.team.member
        turn = Axis.fresh(parts.length.ceil_div(member.extent.typical))
        part, row = turn.index * member.extent + member, self.row
        place = Substitution({**unflatten(row, scan.rows), parts.axes[0]: part})
        earlier = Accumulator(parts.combiner, parts.inits, parts.terms, (carry,)).mapped(place)
        exists = all_of([below(row, volume(scan.rows)), below(part, place(parts.limit))])
        with code.loop(turn), code.unrolled(self.row_lane), code.when(exists):
            earlier.absorb(code, earlier.terms)
        Team(member, self.team.slot, self.row_lane, self.team.interleaved).combine(code, [earlier])
        return carry

    def scan_tile(
        self, code: Code, scan: Scan, start: Index, carries: list[Load]
    ) -> dict[Value, Value]:
        """Each total's result at a thread's elements. The carries move on to the next tile."""
        held = [self.layout.allocate(code, "running", t.inits[0].dtype) for t in scan.totals]
        prefixes = [self._prefix(code, total) for total in scan.totals]
        place = self._nearest_elements(code, scan, start)
        terms = (place(scan.term_of(total)) for total in scan.totals)
        write_tile(code, self.layout.tile, list(zip(held, terms, strict=True)))
        with code.unrolled(self.team.lane):
            code.assign((each.total, each.identity) for each in prefixes)
            with code.unrolled(self.within_run):
                for element, each in zip(held, prefixes, strict=True):
                    with_it = each.joined(each.total, element)
                    own = each.total if scan.is_exclusive else with_it
                    code.assign([(element, own), (each.total, with_it)])
        scan_across(self.team, code, prefixes)
        with code.unrolled(self.team.lane):
            for carry, each in zip(carries, prefixes, strict=True):
                pairs = (each.before, each.before), (carry, each.total)
                code.assign((target, each.joined(carry, value)) for target, value in pairs)
        triples = zip(scan.totals, prefixes, held, strict=True)
        return {total.results[0]: each.joined(each.before, own) for total, each, own in triples}

    def _nearest_elements(self, code: Code, scan: Scan, start: Index) -> Substitution:
        """Past an end, the last vector again: no result depends on it, and no load has a guard.

        A thread would wait for each guarded load before it made the next.
        """
        row = unflatten(self._before(code, self.row, volume(scan.rows)), scan.rows)
        position = self._before(code, self.layout.position[0] + start, scan.length)
        if scan.stop is not None:
            position = self._before(code, position, Substitution(row)(scan.stop))
        return Substitution(row | unflatten(position, scan.along))

    def _before(self, code: Code, position: Index, end: Index) -> Index:
        lane = self.layout.tile.lane
        lanes, within = (lane.extent, lane.index) if lane in position.free else (1, 0)
        vector, last = (position - within) // lanes, end // lanes - 1
        if (last - vector).is_nonnegative:
            return position
        sides = (FromIndex(side, code.index_type(vector, last)) for side in (vector, last))
        return Index.of(apply("min", *sides)) * lanes + within

    def _prefix(self, code: Code, total: Reduction) -> Prefix:
        identity = _identity_of(total)
        before, own = (_registers(code, n, identity, self.team.lane) for n in ("before", "total"))
        return Prefix(total.combiner, identity, before, own)


def _registers(code: Code, name: str, like: Value, axis: Axis) -> Load:
    return code.array(name, like.dtype, axis.extent.typical)[axis]


def _identity_of(total: Reduction) -> Value:
    (start,) = total.inits
    return start.reduction.inits[0] if isinstance(start, Reduced) else start
