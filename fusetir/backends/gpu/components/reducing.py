"""Prices and writes the candidates of the row and the column template, which differ in teams."""

from __future__ import annotations

from collections.abc import Iterator

from fusetir.analysis.anatomy import Anatomy
from fusetir.backends.gpu.components.sweeps import Sweep, SweepWriter, Teams, longest, sweeps_of
from fusetir.backends.gpu.components.teams import WIDEST_ROUND, Team
from fusetir.backends.gpu.counting import (
    VectorWork,
    combining_instructions,
    work_of_stores,
    work_of_terms,
)
from fusetir.backends.gpu.device import Device
from fusetir.backends.gpu.machine import Work
from fusetir.backends.gpu.template import Grid, Template
from fusetir.backends.template import TileChoices
from fusetir.codegen.code import Code
from fusetir.codegen.tiles import REGISTER_BYTES
from fusetir.ir.dtypes import bytes_of, working_type
from fusetir.ir.index import Index, volume
from fusetir.ir.kernel import Store
from fusetir.ir.node import derived
from fusetir.ir.values import Tensor
from fusetir.partition.backend import Candidate
from fusetir.report import Reason
from fusetir.rewrites.one_pass import in_one_pass

FILLING_THREADS = 512
"""For each processor. A row of unknown length may be very long, so its teams must bring as many."""


class ReducingTemplate(Template):
    """A tile is `teams` teams of `members` threads, which read vectors of `lanes` elements."""

    limits_registers = True

    def arrangements(self) -> Iterator[TileChoices]:
        raise NotImplementedError

    def teams(self, tile: TileChoices) -> Teams:
        raise NotImplementedError

    def why_not(self) -> Reason | None:
        return self.anatomy.why_not_shared

    def why_outclassed(self) -> Reason | None:
        if self.anatomy.is_windowed:
            return Reason("small-window", "its reductions are too small and scattered to share")
        if self.anatomy.product is not None:
            return Reason("product", "a product's tiles use each element that they load many times")
        return None

    def candidates(self) -> Iterator[Candidate]:
        for tile in self._tiles():
            teams, form = self.teams(tile), self._form_of(tile)
            inits = (init for each in form.anatomy.kernel.reductions for init in each.inits)
            total_bytes = sum(bytes_of(working_type(init.dtype)) for init in inits)
            groups = _divided(teams, self.device)[1]
            slots = groups * teams.count * teams.rows_per_team if groups > 1 else 0
            held = max(
                teams.tile_steps(sweep, form.sweeps) * sweep.step_bytes(teams.lanes)
                for sweep in form.sweeps
            )
            threads = teams.members, teams.count
            yield self.priced(
                tile,
                (threads[1], threads[0]) if teams.lanes_are_rows else threads,
                form.work(teams, self.device),
                live_registers=(held + total_bytes * (teams.rows_per_team - 1)) // REGISTER_BYTES,
                shared_bytes=slots * total_bytes,
            )

    def blocks(self, tile: TileChoices) -> Index:
        return volume(self.anatomy.rows).ceil_div(tile["teams"] * self.teams(tile).rows_per_team)

    def write(self, code: Code, grid: Grid, candidate: Candidate) -> None:
        tile = candidate.tile
        SweepWriter(code, grid, self._form_of(tile).anatomy, self.teams(tile)).write()

    @property
    def length(self) -> int:
        """Of the longest sweep, typically."""
        return longest(self._as_written.sweeps).length.typical

    @property
    def is_open(self) -> bool:
        """Whether the length of a row is known only when the kernel runs."""
        return longest(self._as_written.sweeps).length.constant is None

    def keeps_rows(self, teams: Teams) -> bool:
        """Whether each member's elements stay in its registers from one sweep to the next."""
        return all(map(teams.keeps, self._as_written.sweeps))

    def _tiles(self) -> Iterator[TileChoices]:
        for tile in self.arrangements():
            yield tile
            if not (self.is_open or self.keeps_rows(self.teams(tile))) and self.anatomy.is_chained:
                yield {**tile, "rereads": 1}

    def _form_of(self, tile: TileChoices) -> _Form:
        """The kernel, rewritten for fewer sweeps if each would have to read the row again."""
        # A row of unknown length is more often short, and is then read again from the cache.
        if self.is_open or "rereads" in tile or self.keeps_rows(self.teams(tile)):
            return self._as_written
        return self._in_one_pass

    @derived
    def _as_written(self) -> _Form:
        return _Form(self.anatomy)

    @derived
    def _in_one_pass(self) -> _Form:
        if not self.anatomy.is_chained:
            return self._as_written
        return _Form(Anatomy(in_one_pass(self.kernel)))


class _Form:
    """One way to compute the kernel, with what its sweeps cost."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy, self.sweeps = anatomy, sweeps_of(anatomy)
        self._counted: dict[tuple[int, int], list[VectorWork]] = {}

    def work(self, teams: Teams, device: Device) -> Work:
        """Of one member."""
        total, held = Work(), set[Tensor]()
        neighbours = teams.count if teams.lanes_are_rows else teams.members
        for number, sweep in enumerate(self.sweeps):
            steps, at_once = teams.steps_over(sweep).typical, teams.tile_steps(sweep, self.sweeps)
            if (key := (number, teams.lanes)) not in self._counted:
                self._counted[key] = list(self._count(sweep, teams))
            # Members past the end of the row move nothing.
            share = sweep.length.typical / max(steps * teams.members * teams.lanes_along(sweep), 1)
            loaded: set[Tensor] = set()
            for counted in self._counted[key]:
                vector = counted.work(neighbours, held | loaded)
                vector = vector._replace(cached_bytes=vector.cached_bytes * share)
                total = total.plus(vector, steps).plus(Work(counted.once))
                loaded.update(counted.loaded)
            total = total.plus(Work(waits=bool(loaded - held)), -(-steps // max(at_once, 1)))
            total = total.plus(_combining_work(sweep, teams, device))
            held |= loaded if at_once >= steps and sweep.length.constant else set()
        return total

    def _count(self, sweep: Sweep, teams: Teams) -> Iterator[VectorWork]:
        for part, own in sweep.parts:
            axes, loops = (self.anatomy.rows, own) if teams.lanes_are_rows else (own, ())
            lanes = teams.lanes if teams.lanes_are_rows else teams.lanes_along(sweep)
            shift = teams.shift_of(sweep)
            if isinstance(part, Store):
                yield work_of_stores([part], axes, lanes, loops, shift)
            else:
                yield work_of_terms([part], axes, lanes, loops, shift)


def _divided(teams: Teams, device: Device) -> tuple[int, int]:
    return Team.divide(teams.members, teams.count if teams.lanes_are_rows else 1, device)


def _combining_work(sweep: Sweep, teams: Teams, device: Device) -> Work:
    """For a team to bring its members' totals together, as `Team.combine` does."""
    if not sweep.reductions:
        return Work()
    together, groups = _divided(teams, device)
    rounds, barriers = together.bit_length() - 1, 0
    while groups > 1:
        readers = min(together, groups)
        reads = min(WIDEST_ROUND, groups // readers)
        rounds, barriers = rounds + reads + readers.bit_length(), barriers + 2
        groups //= readers * reads
    totals = teams.rows_per_team * sum(len(each.terms) for each in sweep.reductions)
    arithmetic = teams.rows_per_team * sum(map(combining_instructions, sweep.reductions))
    return Work(rounds * (totals + arithmetic), rounds * totals, exchanges=rounds + barriers)
