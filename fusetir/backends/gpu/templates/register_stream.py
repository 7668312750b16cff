"""A layer of a few rows in float32 arithmetic: for float32 itself, and without tensor cores.

A team of threads shares a few columns, and its members take runs of terms in turn. Each unpacks a
weight once, and multiplies it by every row. At the end the team adds up its totals.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from fusetir.analysis.accesses import points, widest_lanes
from fusetir.analysis.products import half_operands
from fusetir.backends.gpu.components.layers import StreamTemplate
from fusetir.backends.gpu.components.products import TENSOR_CORES_ARE_FASTER
from fusetir.backends.gpu.components.streams import StreamWriter, longest_run, terms_in_a_word
from fusetir.backends.gpu.components.teams import Accumulator, Team
from fusetir.backends.gpu.counting import VectorWork
from fusetir.backends.gpu.machine import Work
from fusetir.backends.gpu.template import THREADS, Grid
from fusetir.backends.template import TileChoices, power_of_two_from, powers_of_two
from fusetir.codegen.code import Code
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.codegen.layouts import Layout
from fusetir.codegen.tiles import REGISTER_BYTES, Tile, write_tile
from fusetir.ir.dtypes import bytes_of, working_type
from fusetir.ir.index import Axis, Index, flatten, unflatten, volume
from fusetir.ir.node import Substitution, derived
from fusetir.ir.reductions import Operator
from fusetir.ir.values import Const, Value, all_of, apply, at_least, below, least, loads_in
from fusetir.partition.backend import Candidate
from fusetir.report import Reason

MOST_ROWS = 4
"""Of one block."""
OWN_COLUMNS = (4, 2, 1)
FEWEST_MEMBERS = 8
UNROLLED_TURNS = 4
"""Of single terms, whose loads nvcc starts together."""


class RegisterStream(StreamTemplate):
    """A block is teams of `members` threads. If `turned`, neighbours are in different teams."""

    name = "stream"
    most_rows = 2 * MOST_ROWS

    def why_not(self) -> Reason | None:
        if (reason := super().why_not()) is not None:
            return reason
        layer = self.layer
        if layer.is_unaligned and self.anatomy.product is None:
            return None
        if self.device.has_tensor_cores and half_operands(layer.activation, *layer.weights):
            return TENSOR_CORES_ARE_FASTER
        return None

    def candidates(self) -> Iterator[Candidate]:
        threads, rows = self.device.block_of(THREADS), min(points(self.layer.rows), MOST_ROWS)
        most = min(power_of_two_from(self.anatomy.length // self.run), threads)
        # Single weights put few bytes on their way, so it takes more threads to keep memory busy.
        owns = OWN_COLUMNS[1:] if self.layer.is_unaligned else OWN_COLUMNS
        for own, members in itertools.product(owns, powers_of_two(min(FEWEST_MEMBERS, most), most)):
            stream, teams = self.stream(own, self.run), threads // members
            tile = {"rows": rows, "columns": teams * own, "own": own, "members": members}
            totals = rows * own * len(self.weights)
            _, groups = Team.divide(members, teams if stream.is_turned else 1, self.device)
            width = bytes_of(working_type(self.layer.reductions[0].inits[0].dtype))
            yield self.priced(
                tile,
                (teams, members) if stream.is_turned else (members, teams),
                self._work(tile, teams),
                live_registers=(totals + rows * self.portion) * width // REGISTER_BYTES
                + stream.registers,
                shared_bytes=groups * teams * totals * width if groups > 1 else 0,
            )

    def write(self, code: Code, grid: Grid, candidate: Candidate) -> None:
        _Writer(code, grid, self, candidate.tile).write()

    @derived
    def portion(self) -> int:
        """The fewest terms that are both whole words and whole vectors of the activations."""
        if self.layer.is_unaligned:
            return 1
        lanes = widest_lanes(loads_in([self.layer.activation]), self.device.lanes)
        return math.lcm(lanes, terms_in_a_word(self.weights[0], self.layer.depth))

    @derived
    def run(self) -> int:
        """Unaligned weights are taken singly, so that a warp's loads share their lines."""
        if self.layer.is_unaligned:
            return 1
        return math.lcm(longest_run(self.weights[0], self.layer.depth), self.portion)

    def _work(self, tile: TileChoices, teams: int) -> Work:
        layer, run, members = self.layer, self.run, tile["members"]
        stream, columns = self.stream(tile["own"], run), tile["own"] * len(self.weights)
        beside = min(teams if stream.is_turned else members, CUDA_WARP)
        runs = CUDA_WARP // beside if stream.is_turned else beside
        unpacking = VectorWork(self.weights[:1], (*layer.columns, layer.depth), self.portion)
        products = columns * run * tile["rows"]
        turn = Work(products, multiply_adds=products, waits=1 if run > 1 else 1 / UNROLLED_TURNS)
        turn = turn.plus(stream.work(runs, CUDA_WARP // runs))
        turn = turn.plus(Work(unpacking.on_loaded_values), columns * run / self.portion)
        reading = VectorWork([layer.activation], (*layer.rows, layer.depth), self.portion).work(1)
        # Teams read the same activations, and each of a warp's longer runs is a line of its own.
        share = runs / CUDA_WARP if run > 1 else 1 / CUDA_WARP
        reading = reading._replace(lines=reading.lines * share, cached_bytes=0)
        turn = turn.plus(reading, tile["rows"] * run / self.portion)
        rounds, totals = members.bit_length(), columns * tile["rows"]
        once = Work(2 * rounds * totals, rounds * totals, exchanges=rounds)
        return once.plus(turn, -(-self.anatomy.length // (members * run)))


class _Writer:
    def __init__(self, code: Code, grid: Grid, template: RegisterStream, tile: TileChoices) -> None:
        self.code, self.template, self.layer = code, template, template.layer
        stream = template.stream(tile["own"], template.run)
        self.member, slot = (grid.y, grid.x) if stream.is_turned else (grid.x, grid.y)
        self.row, self.column = Axis.fresh(tile["rows"]), Axis.fresh(tile["own"])
        self.team = Team(
            self.member, slot, Axis.fresh(volume((self.row, self.column))), stream.is_turned
        )
        self.at_batch, self.spans = template.tiling(tile).at(grid.block)
        self.place = Substitution(self.at_batch)
        self.own_column = flatten((slot, self.column))
        self.weights = StreamWriter(
            code, stream, 1, slot.index * tile["own"] + self.spans[1].start, self.place
        )
        self.zero = Const(0, self.layer.reductions[0].inits[0].dtype)
        self.arrays = [
            code.array("total", self.zero.dtype, points([self.team.lane])) for _ in template.weights
        ]
        self.totals = [each[flatten((self.row, self.column))] for each in self.arrays]
        self.activation = self._within(self.layer.rows, self.row.index + self.spans[0].start)(
            self.place(self.layer.activation)
        )

    def write(self) -> None:
        code, length, members = self.code, self.template.run, points([self.member])
        with code.unrolled(self.row, self.column):
            code.assign((total, self.zero) for total in self.totals)
        stop = self.place(self.layer.reductions[0].stop)
        turn = Axis.fresh((self.layer.depth.extent // length).ceil_div(members))
        with code.loop(turn), code.when(below(flatten((turn, self.member)), stop // length)):
            self._multiply_run(flatten((turn, self.member)))
        if self.template.has_rest(length):
            turn = Axis.fresh(-(-length // members))
            term = stop // length * length + flatten((turn, self.member))
            # A part of a split that lies beyond the end stops before 0.
            with code.loop(turn), code.when(all_of([at_least(term, 0), below(term, stop)])):
                self._multiply_term(term)
        adding = Operator("add"), (self.zero,), ()
        self.team.combine(
            code, [Accumulator(*adding, (each[self.team.lane],)) for each in self.arrays]
        )
        layout = Layout((self.row.index, self.own_column), (self.row, self.column))
        with code.when(below(self.member.index, 1)):
            layout.store(code, self.template.stores_of(self.totals), self.spans, self.at_batch)

    def _multiply_run(self, run: Index) -> None:
        code, step, terms = self.code, Index.of(0), self.template.portion
        portion, term = Axis.fresh(self.template.run // terms), Axis.fresh(terms)
        within = flatten((portion, term))
        at_term = Substitution({self.layer.depth: run * self.template.run + within})
        tile = Tile((self.row,), term)
        held = tile.registers(code, "activation", self.zero.dtype)
        from_registers = self.weights.at(step, run, self.column.index, within)
        self.weights.request(step, run)
        self.weights.receive(step)
        with code.unrolled(portion):
            write_tile(code, tile, [(held, at_term(self.activation))])
            with code.unrolled(term):
                self._accumulate(held, [from_registers(each) for each in self.layer.weights])

    def _multiply_term(self, term: Index) -> None:
        at_term = Substitution({self.layer.depth: term})
        at_column = self._within(self.layer.columns, self.own_column + self.spans[1].start)
        weights = [at_term(at_column(self.place(each))) for each in self.layer.weights]
        held = self.code.array("activation", self.zero.dtype, points([self.row]))[self.row]
        with self.code.unrolled(self.row):
            self.code.assign([(held, at_term(self.activation))])
        self._accumulate(held, weights)

    def _accumulate(self, activation: Value, weights: Sequence[Value]) -> None:
        with self.code.unrolled(self.column):
            held = [self.code.array("weight", self.zero.dtype, 1)[0] for _ in weights]
            self.code.assign(zip(held, weights, strict=True))
            with self.code.unrolled(self.row):
                self.code.assign(
                    (total, apply("add", total, apply("mul", activation, weight)))
                    for total, weight in zip(self.totals, held, strict=True)
                )

    @staticmethod
    def _within(axes: Sequence[Axis], position: Index) -> Substitution:
        """A position past the last repeats the last, and is never stored."""
        return Substitution(unflatten(least(position, volume(axes) - 1), axes))
