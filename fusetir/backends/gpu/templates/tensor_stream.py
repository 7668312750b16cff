"""A layer on tensor cores whose weights go straight to registers, and are unpacked there.

The weights are the cores' left operand, so that 8 rows of activations fill the right one. The order
of a sum is free, so the four lanes that share a column each take a run of neighbouring terms: one
16-byte load. The four runs are a warp's *share*. The activations go round a ring in shared memory.

The warps of a block lie along the columns and along the depth. Those along the depth take the
shares in turn, and add up their totals at the end.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from fusetir.analysis.accesses import points
from fusetir.analysis.products import half_operands
from fusetir.backends.gpu.components.layers import StreamTemplate
from fusetir.backends.gpu.components.products import NO_TENSOR_CORES
from fusetir.backends.gpu.components.slices import CHUNK, CHUNK_LINES, ROW_LANES
from fusetir.backends.gpu.components.streams import StreamWriter, longest_run, terms_in_a_word
from fusetir.backends.gpu.counting import VectorWork, work_of_stores
from fusetir.backends.gpu.machine import HALF_OF_SHARED_BYTES, Work
from fusetir.backends.gpu.template import MOST_REGISTERS, SPARE_REGISTERS, Grid
from fusetir.backends.template import TileChoices, power_of_two_from
from fusetir.codegen import ptx
from fusetir.codegen.code import Code
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.codegen.halves import joined
from fusetir.codegen.layouts import Layout, Span
from fusetir.codegen.pairs import PairedCodes, pair_of
from fusetir.codegen.staging import Staging
from fusetir.codegen.tiles import Tile, write_tile
from fusetir.ir.index import Axis, Index, flatten
from fusetir.ir.node import Substitution, derived
from fusetir.ir.reductions import Operator, Reduction
from fusetir.ir.values import (
    Const,
    FromIndex,
    Load,
    Value,
    apply,
    below,
    choose,
    declared_as,
)
from fusetir.partition.backend import Candidate
from fusetir.report import Reason

CORE_ROWS = 8
"""Of the activations, in one multiplication. A warp has as many groups of lanes."""
CORE_TERMS = 16
MOST_ROWS = 128
OWN_COLUMNS = (8, 4, 2)
"""Of one thread, in all of a layer's weights together."""
THIN_WARPS = (1, 8), (1, 4), (2, 4), (2, 2), (4, 2), (4, 1)
"""Along the columns and along the depth."""
TALL_WARPS = (4, 1), (2, 2), (4, 2)
TALL_ROWS = 64
"""From which few warps along the depth will do, since a share takes them long."""
MOST_TOTALS = 128
FETCHED_REGISTERS = 40
"""For the runs of one turn. As many again take those of the next turn, which are on their way."""
ROWS_READ_AHEAD = 32
"""By ptxas. Each takes a register."""
STEPS = (4, 2, 1)
STAGES = 2
TURNS_PRICED = 2
"""For each arrangement of the warps, of the longest turns that fit."""


class TensorStream(StreamTemplate):
    """A warp takes `steps` shares in each turn, and a block has `warps` of them along the depth."""

    name = "tensor-stream"
    uses_tensor_cores = True
    most_rows = 32

    def why_not(self) -> Reason | None:
        if (reason := super().why_not()) is not None:
            return reason
        if self._halves is None:
            return NO_TENSOR_CORES
        if self.layer.is_unaligned:
            return Reason("unaligned-weights", "each load of a warp would touch eight lines")
        is_ragged = self.layer.depth.extent.exact_div(CHUNK) is None
        if is_ragged and self.anatomy.product is not None and not self.layer.is_quantised:
            return Reason("unaligned-rows", "its rows cannot be copied in chunks")
        if self.anatomy.length < ROW_LANES * self.portion:
            return Reason("short-sum", "its sum is shorter than what a warp takes at once")
        return None

    def candidates(self) -> Iterator[Candidate]:
        count, wanted = len(self.weights), power_of_two_from(points(self.layer.rows))
        heights = {min(wanted, MOST_ROWS), min(wanted, TALL_ROWS)}
        for rows, own in itertools.product(sorted(heights), OWN_COLUMNS):
            if 2 * own * max(rows // CORE_ROWS, 1) > MOST_TOTALS:
                continue
            for beside, warps in TALL_WARPS if rows >= TALL_ROWS else THIN_WARPS:
                tile = {"columns": beside * CORE_ROWS * own // count, "own": own // count}
                tile |= {"rows": rows, "warps": warps}
                if tile["columns"] < 2 * points(self.layer.columns) or own == min(OWN_COLUMNS):
                    yield from itertools.islice(self._that_fit(tile, beside), TURNS_PRICED)

    def write(self, code: Code, grid: Grid, candidate: Candidate) -> None:
        _Writer(code, grid, self, candidate).write()

    @property
    def activation(self) -> Value:
        return (self._halves or ())[0]

    @property
    def weights(self) -> Sequence[Value]:
        return (self._halves or ())[1:]

    @derived
    def portion(self) -> int:
        """The fewest terms that are both whole words and whole chunks of the activations."""
        return math.lcm(CHUNK, terms_in_a_word(self.weights[0], self.layer.depth))

    @derived
    def _halves(self) -> tuple[Value, ...] | None:
        operands = self.layer.activation, *self.layer.weights
        return half_operands(*operands) if self.device.has_tensor_cores else None

    def _that_fit(self, tile: TileChoices, beside: int) -> Iterator[Candidate]:
        """The candidates that shared memory and the registers can hold, longest turns first."""
        threads, own = beside * tile["warps"] * CUDA_WARP, tile["own"] * len(self.weights)
        shapes = [(self._runs[0], steps) for steps in STEPS] + [(run, 1) for run in self._runs[1:]]
        for run, steps in shapes:
            depth = steps * tile["warps"] * ROW_LANES * run
            if depth > self.anatomy.length and (run, steps) != shapes[-1]:
                continue
            # Each thread copies whole chunks, so a few rows of zeros may have to be added.
            rows = max(tile["rows"], threads // math.gcd(threads, depth // CHUNK))
            sums = tile["warps"] * min(rows, CORE_ROWS) * tile["columns"] * len(self.weights)
            shared_bytes = STAGES * 2 * rows * depth + 4 * sums * (tile["warps"] > 1)
            fetched = steps * self.stream(tile["own"], run).registers
            # The totals, two turns of weights, a portion unpacked, and some rows of activations.
            live = 2 * own * max(rows // CORE_ROWS, 1) + 2 * fetched + own * self.portion // 2
            live += min(rows, ROWS_READ_AHEAD)
            fits = fetched <= FETCHED_REGISTERS and live + SPARE_REGISTERS < MOST_REGISTERS
            if shared_bytes <= self._room and (fits or (run, steps) == shapes[-1]):
                chosen = {**tile, "rows": rows, "run": run, "steps": steps}
                yield self.priced(
                    chosen,
                    (CUDA_WARP, beside * tile["warps"]),
                    self._work(chosen, threads),
                    live_registers=live,
                    shared_bytes=shared_bytes,
                    stages=STAGES,
                )

    @property
    def _room(self) -> int:
        """In shared memory, such that a processor holds two blocks where it has that much."""
        return min(self.device.most_shared_bytes, HALF_OF_SHARED_BYTES)

    @derived
    def _runs(self) -> list[int]:
        longest = math.lcm(longest_run(self.weights[0], self.layer.depth), self.portion)
        return [run for run in (longest >> n for n in range(4)) if run % self.portion == 0]

    def _work(self, tile: TileChoices, threads: int) -> Work:
        run, own, length = tile["run"], tile["own"] * len(self.weights), self.anatomy.length
        row_tiles, share = max(tile["rows"] // CORE_ROWS, 1), ROW_LANES * run
        multiplies = own / 2 * row_tiles * share / CORE_TERMS
        reads = row_tiles * run / CHUNK
        each = Work(multiplies + reads, reads * CHUNK_LINES, multiplies=multiplies)
        each = each.plus(Work(self._unpacking), own * run)
        stream = self.stream(tile["own"], run)
        each = each.plus(stream.work(ROW_LANES, CORE_ROWS)).plus(Work(stream.registers))
        depth = tile["steps"] * tile["warps"] * share
        turns, chunks = -(-length // depth), tile["rows"] * depth / CHUNK / threads
        exist = min(points(self.layer.rows) / tile["rows"], 1)
        staging = self._staging._replace(cached_bytes=exist * CHUNK * 2)
        work = Work(exchanges=2 * turns).plus(staging, turns * chunks)
        work = work.plus(each, -(-length // (tile["warps"] * share)))
        work = work.plus(Work(waits=1, prefetches=turns - 1, prefetched_bytes=work.cached_bytes))
        totals = 2 * own * row_tiles
        if tile["warps"] > 1:
            work = work.plus(Work(2 * totals, 3 * totals, exchanges=4 * row_tiles))
        storing = self._storing.work(CORE_ROWS)._replace(cached_bytes=2 * exist)
        work = work.plus(storing, totals / tile["warps"] / len(self.weights))
        return work.plus(Work(waits=bool(self._storing.loaded)))

    @derived
    def _unpacking(self) -> float:
        """Instructions for each weight."""
        weight = self.weights[0]
        if (codes := PairedCodes.of(weight)) is not None:
            return codes.instructions / 2
        counted = VectorWork([weight], (*self.layer.columns, self.layer.depth), CHUNK)
        return counted.on_loaded_values / CHUNK + (not isinstance(weight, Load))

    @derived
    def _staging(self) -> Work:
        return VectorWork([self.activation], (*self.layer.rows, self.layer.depth), CHUNK).work()

    @derived
    def _storing(self) -> VectorWork:
        return work_of_stores(self.kernel.stores, self.layer.rows + self.layer.columns, 1)


class _Writer:
    def __init__(self, code: Code, grid: Grid, template: TensorStream, chosen: Candidate) -> None:
        tile, layer = chosen.tile, template.layer
        self.code, self.grid, self.template, self.layer = code, grid, template, layer
        self.rows, self.run = tile["rows"], tile["run"]
        self.columns, self.warps = tile["columns"], tile["warps"]
        self.step = Axis.fresh(tile["steps"])
        self.at_batch, self.spans = template.tiling(tile).at(grid.block)
        self.place = Substitution(self.at_batch)
        self.stop = self.place(layer.reductions[0].stop)
        self.whole_shares = self.stop // (ROW_LANES * self.run)
        self.group, self.lane = grid.x.index // ROW_LANES, grid.x.index % ROW_LANES
        self.warp = grid.y.index % self.warps
        """Along the depth."""

        self.column = Axis.fresh(tile["own"])
        self.row_tile = Axis.fresh(max(self.rows // CORE_ROWS, 1))
        self.first_column = (grid.y.index // self.warps * CORE_ROWS + self.group) * tile["own"]
        self.own = tile["own"] * len(template.weights)
        self.totals = code.array("total", "float32", 2 * self.own * points([self.row_tile]))
        self.pairs = code.array("weight", "uint32", self.own * template.portion // 2)
        self.weights = StreamWriter(
            code,
            template.stream(tile["own"], self.run),
            tile["steps"],
            self.first_column + self.spans[1].start,
            self.place,
        )
        self.depth = tile["steps"] * self.warps * ROW_LANES * self.run
        size, dtype = STAGES * self.rows * self.depth, template.activation.dtype
        self.ring = code.array("slices", dtype, size, scope="shared", widened=False)
        self.dealt = Layout.dealt(self.rows, self.depth, grid.threads, CHUNK)
        self.staging = Staging(code, self.place(template.activation), self.dealt, may_copy=True)

    def write(self) -> None:
        code, total = self.code, Axis.fresh(self.totals.size)
        self._request_weights(Index.of(0))
        self._request_activations(Index.of(0))
        self.staging.deliver()
        with code.unrolled(total):
            code.assign([(self.totals[total], Const(0, "float32"))])
        if self.template.has_rest(ROW_LANES * self.run):
            self._multiply_rest()
        turn = Axis.fresh(self.layer.depth.extent.ceil_div(self.depth))
        with code.loop(turn, self.whole_shares.ceil_div(points([self.step]) * self.warps)):
            with code.unrolled(self.step), code.when(self._exists(turn.index)):
                self.weights.receive(self.step.index)
            # Before the barrier, or ptxas would put these loads off to save registers.
            self._request_weights(turn.index + 1)
            ptx.wait_for_copies(code, 0)
            # After this every warp has this turn's activations, and is done with the last turn's.
            code.barrier()
            self._request_activations(turn.index + 1)
            with code.unrolled(self.step), code.when(self._exists(turn.index)):
                self._multiply_share(turn.index)
            self.staging.deliver()
        ptx.wait_for_copies(code, 0)
        if self.warps > 1:
            self._add_up_and_store()
        else:
            self._store()

    def _share(self, turn: Index) -> Index:
        return (turn * self.step.extent + self.step) * self.warps + self.warp

    def _exists(self, turn: Index) -> Value:
        return below(self._share(turn), self.whole_shares)

    def _request_weights(self, turn: Index) -> None:
        with self.code.unrolled(self.step), self.code.when(self._exists(turn)):
            self.weights.request(self.step.index, self._share(turn) * ROW_LANES + self.lane)

    def _request_activations(self, turn: Index) -> None:
        (row, term), lane = self.dealt.position, self.dealt.tile.lane
        run, chunk = term // self.run, term % self.run // CHUNK
        target = self._in_ring(turn % STAGES, run // ROW_LANES, row, run % ROW_LANES, chunk) + lane
        limit = self.place(self.layer.reductions[0].limit)
        terms = Span([self.layer.depth], turn * self.depth, limit)
        self.staging.request((self.spans[0], terms), self.ring[target])
        ptx.commit_copies(self.code)

    def _in_ring(self, stage: Index, share: Index, row: Index, lane: Index, chunk: Index) -> Index:
        """A run's chunks are permuted, so that those of eight lanes fall in different banks."""
        line, spread = row * ROW_LANES + lane, math.gcd(self.run // CHUNK, 8)
        parts = (FromIndex(part, "int32") for part in (chunk, line // (8 // spread) % spread))
        within = Index.of(apply("bit_xor", *parts)) if spread > 1 else chunk
        start = stage * self.depth * self.rows + share * self.rows * ROW_LANES * self.run
        return start + line * self.run + within * CHUNK

    def _multiply_share(self, turn: Index) -> None:
        code, terms = self.code, self.template.portion
        portion, pair = Axis.fresh(self.run // terms), Axis.fresh(terms // 2)
        chunk, lane, half, quarter = map(Axis.fresh, (terms // CHUNK, CHUNK, 2, 2))
        run = self._share(turn) * ROW_LANES + self.lane
        low = flatten((portion, pair)) * 2
        sides = [self.weights.at(self.step.index, run, self.column.index, low + n) for n in (0, 1)]
        row = (self.row_tile.index * CORE_ROWS + self.group) % self.rows
        share = self.step.index * self.warps + self.warp
        source = self._in_ring(turn % STAGES, share, row, self.lane, flatten((portion, chunk)))
        activations = code.array("activation", self.ring.dtype, CHUNK, widened=False)
        with code.unrolled(portion):
            with code.unrolled(self.column, pair):
                code.assign(
                    (self._pair(number, pair.index), pair_of(weight, sides))
                    for number, weight in enumerate(self.template.weights)
                )
            with code.unrolled(self.row_tile, chunk):
                code.copy_vector(activations[lane], self.ring[source + lane], lane, CHUNK)
                with code.unrolled(half):
                    first = flatten((half, quarter)) * 2
                    both = joined(activations[first], activations[first + 1])
                    self._multiply(flatten((chunk, half)), quarter, both)

    def _multiply_rest(self) -> None:
        """The terms after the last whole share, with both operands read an element at a time."""
        code, pair = self.code, Axis.fresh(2)
        step = Axis.fresh(-(-ROW_LANES * self.run // (CORE_TERMS * self.warps)))
        first = self.whole_shares * ROW_LANES * self.run
        first += (step.index * self.warps + self.warp) * CORE_TERMS
        terms = Span([self.layer.depth], first + self.lane * 4, self.stop)

        def padded(value: Value, span: Span, position: Index) -> Value:
            halves = []
            for term in pair.index * 2, pair.index * 2 + 1:
                tile, place = Layout((position, term), (pair,)).over((span, terms), self.at_batch)
                halves.append(choose(tile.this_lane_exists, place(value), Const(0, value.dtype)))
            return joined(*halves)

        with code.loop(step), code.when(below(first, self.stop)):
            with code.unrolled(self.column, pair):
                column = self.first_column + self.column
                code.assign(
                    (self._pair(number, pair.index), padded(weight, self.spans[1], column))
                    for number, weight in enumerate(self.template.weights)
                )
            with code.unrolled(self.row_tile):
                row = self.row_tile.index * CORE_ROWS + self.group
                activations = padded(self.template.activation, self.spans[0], row)
                self._multiply(Index.of(0), pair, activations)

    def _pair(self, weight: int, pair: Index) -> Load:
        """In the order of the cores' left operands, each of which is two columns by two pairs."""
        column = self.column.index + self.column.extent * weight
        operand = pair // 2 * (self.own // 2) + column // 2
        return self.pairs[operand * 4 + pair % 2 * 2 + column % 2]

    def _multiply(self, step: Index, pair: Axis, activations: Value) -> None:
        """Two pairs of each column, by the activations at the two points of `pair`."""
        code, tile = self.code, Axis.fresh(self.own // 2)
        right = code.array("fragment", "uint32", 2)
        with code.unrolled(pair):
            code.assign([(right[pair], activations)])
        with code.unrolled(tile):
            upper, lower = (self._total(tile.index * 2 + n, Index.of(0)) for n in range(2))
            left = self.pairs[(step * tile.extent + tile) * 4]
            ptx.multiply(code, self.ring.dtype, upper, lower, left, right[0])

    def _total(self, column: Index, row: Index) -> Load:
        return self.totals[(self.row_tile.index * self.own + column) * 2 + row]

    def _results(self, row: Axis) -> list[Load]:
        """For each weight, the total at a thread's column and one of its two rows."""
        starts = range(0, self.own, points([self.column]))
        return [self._total(self.column.index + start, row.index) for start in starts]

    def _store(self) -> None:
        row = Axis.fresh(2)
        own_row = self.row_tile.index * CORE_ROWS + self.lane * 2 + row
        position = own_row, self.first_column + self.column
        layout = Layout(position, (self.row_tile, row, self.column))
        self._write_out(layout, self._results(row), self.rows)

    def _add_up_and_store(self) -> None:
        """Through shared memory, eight rows at a time."""
        code, row, rows = self.code, Axis.fresh(2), min(self.rows, CORE_ROWS)
        area = rows * self.columns
        results = self._results(row)
        partials = [
            code.array("partial", "float32", self.warps * area, scope="shared") for _ in results
        ]
        own_row, threads = self.lane * 2 + row, self.grid.threads
        own = self.warp * area + own_row * self.columns + self.first_column + self.column
        dealt = Layout.of([-(-area // Index.of(threads.count).typical), threads, 1])
        (element,), warp = dealt.position, Axis.fresh(self.warps)
        over_warps = Operator("add"), (warp,), (warp.extent,), (Const(0, "float32"),)
        sums = [Reduction(*over_warps, (each[warp.index * area + element],)) for each in partials]
        position = self.row_tile.index * CORE_ROWS + element // self.columns, element % self.columns
        with code.unrolled(self.row_tile):
            # Also before the first round, since TVM may give this array the ring's memory.
            code.barrier()
            with code.unrolled(row), code.when(below(own_row, rows)):
                pairs = [(each[own], total) for each, total in zip(partials, results, strict=True)]
                write_tile(code, Tile((), self.column), pairs)
            code.barrier()
            end = self.row_tile.index * CORE_ROWS + rows
            self._write_out(Layout(position, dealt.registers), [s.results[0] for s in sums], end)

    def _write_out(self, layout: Layout, totals: Sequence[Value], rows: Index | int) -> None:
        """Carry out the stores, at the elements of `layout` in the block's first `rows` rows."""
        span, columns = self.spans
        pairs = zip(self.layer.reductions, totals, strict=True)
        stores = self.template.stores_of([declared_as(r.inits[0].dtype, t) for r, t in pairs])
        within = Span(span.axes, span.start, Index.of(rows) + span.start)
        layout.store(self.code, stores, (within, columns), self.at_batch)
