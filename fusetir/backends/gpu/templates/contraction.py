"""Matrix products in any transposition, and convolutions as implicit products.

A block computes one tile of the output. For each slice of the sum, its threads evaluate both
operands into shared memory, producers and all, and each thread multiplies its few rows by its few
columns in registers. The next slice is loaded meanwhile. The consumers run on those registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusetir.analysis.accesses import largest, step, widest_lanes
from fusetir.backends.gpu.components.products import (
    TENSOR_CORES_ARE_FASTER,
    ProductTemplate,
    sides_for,
)
from fusetir.backends.gpu.counting import VectorWork, work_of_stores
from fusetir.backends.gpu.machine import LINE_BYTES, Work
from fusetir.backends.gpu.template import Grid
from fusetir.backends.template import TileChoices
from fusetir.codegen.code import Code
from fusetir.codegen.layouts import Layout, Span, Tiling, across
from fusetir.codegen.staging import Staging
from fusetir.codegen.tiles import REGISTER_BYTES, write_tile
from fusetir.ir.dtypes import working_type
from fusetir.ir.index import Axis, Index
from fusetir.ir.node import Substitution, derived
from fusetir.ir.values import Const, Load, Value, apply, below, loads_in
from fusetir.partition.backend import Candidate
from fusetir.report import Reason

SIDE_THREADS = 16
"""A block is this many threads square."""
SIDES = (128, 64, 32, 16)
DEPTH = 16
"""Terms in one slice."""
RUN = 4
"""Neighbouring rows or columns of one thread: one 16-byte read of shared memory."""
MOST_TOTAL_BYTES = 256
"""Of a thread's registers for its results, 64."""


@dataclass(frozen=True)
class _Operand:
    value: Value
    axes: tuple[Axis, ...]
    """The output's axes that this operand alone depends on."""
    side: int
    """How many of their points a block takes."""
    lanes: int
    along_depth: bool
    """Whether it is contiguous along the sum, and so is read that way."""

    @property
    def pitch(self) -> int:
        """Of a line in shared memory. The spare run keeps transposing writes off one bank."""
        return self.side + RUN

    @property
    def own(self) -> int:
        """Rows or columns of one thread."""
        return self.side // SIDE_THREADS

    @property
    def run(self) -> int:
        return min(self.own, RUN)


class Contraction(ProductTemplate):
    """A tile is `rows` by `columns` of the output."""

    name = "contraction"

    def why_outclassed(self) -> Reason | None:
        return None if self.for_cores is None else TENSOR_CORES_ARE_FASTER

    def candidates(self) -> Iterator[Candidate]:
        product, slices = self.product, -(-self.anatomy.length // DEPTH)
        lefts, rights = (
            [self._operand(value, axes, side) for side in sides_for(axes, SIDES)]
            for value, axes in ((product.left, product.rows), (product.right, product.columns))
        )
        staging = {operand: self._staging_work(operand) for operand in lefts + rights}
        storing = {
            run: work_of_stores(self.kernel.stores, product.rows + product.columns, run)
            for run in {right.run for right in rights}
        }
        for left, right in itertools.product(lefts, rights):
            totals = left.own * right.own
            if totals * self._itemsize > MOST_TOTAL_BYTES:
                continue
            turn = Work(DEPTH * totals, multiply_adds=DEPTH * totals, prefetches=1, exchanges=2)
            turn = turn.plus(staging[left]).plus(staging[right])
            epilogue = storing[right.run]
            work = Work(waits=1 + bool(epilogue.loaded)).plus(turn, slices)
            work = work.plus(epilogue.work(SIDE_THREADS), totals / right.run)
            # Beside the totals: the factors of two terms, and the slice that is on its way.
            live = (totals + 3 * (left.own + right.own)) * self._itemsize // REGISTER_BYTES
            yield self.priced(
                {"rows": left.side, "columns": right.side},
                (SIDE_THREADS, SIDE_THREADS),
                work,
                live_registers=live,
                shared_bytes=DEPTH * (left.pitch + right.pitch) * self._itemsize,
            )

    def blocks(self, tile: TileChoices) -> Index:
        return self.tiling(tile).blocks

    def write(self, code: Code, grid: Grid, candidate: Candidate) -> None:
        product, tile = self.product, candidate.tile
        reduction, dtype = product.reduction, product.reduction.inits[0].dtype
        at_batch, spans = self.tiling(tile).at(grid.block)
        place = Substitution(at_batch)
        left = self._operand(place(product.left), product.rows, tile["rows"])
        right = self._operand(place(product.right), product.columns, tile["columns"])
        slices = [
            _Slice(code, grid, operand, span, thread, dtype)
            for operand, span, thread in zip((left, right), spans, (grid.y, grid.x), strict=True)
        ]
        layout = slices[0].held * slices[1].held
        total = layout.allocate(code, "total", dtype)
        write_tile(code, layout.tile, [(total, Const(0, dtype))])
        limit = place(reduction.limit)
        terms = Span(self.depth_axes, 0, limit)
        for each in slices:
            each.request(terms)
        turn, depth = Axis.fresh(reduction.length.ceil_div(DEPTH)), Axis.fresh(DEPTH)
        with code.loop(turn, limit.ceil_div(DEPTH)):
            for each in slices:
                each.staging.deliver()
            code.barrier()
            with code.when(below(turn.index + 1, turn.extent)):
                for each in slices:
                    each.request(replace(terms, start=(turn.index + 1) * DEPTH))
            with code.unrolled(depth):
                term = apply("mul", *(each.factors(depth) for each in slices))
                write_tile(code, layout.tile, [(total, apply("add", total, term))])
            code.barrier()
        layout.store(code, self.stores_of(total), spans, at_batch)

    def tiling(self, tile: TileChoices) -> Tiling:
        sides = (self.product.rows, tile["rows"]), (self.product.columns, tile["columns"])
        return Tiling(self.product.batch, sides)

    @derived
    def _itemsize(self) -> int:
        return self.device.bytes_in_a_block(working_type(self.product.reduction.inits[0].dtype))

    def _operand(self, value: Value, axes: tuple[Axis, ...], side: int) -> _Operand:
        load = largest(loads_in([value]))
        along_depth = load is not None and (
            step(load, self.depth_axes[-1]) == 1 and step(load, axes[-1]) != 1
        )
        most = min(side * DEPTH // SIDE_THREADS**2, self.device.lanes)
        return _Operand(value, axes, side, widest_lanes([load] if load else [], most), along_depth)

    def _staging_work(self, operand: _Operand) -> Work:
        """For one slice: to evaluate it, write it to shared memory, and read the factors back."""
        width, depth, elements = operand.axes, self.depth_axes, operand.own
        axes, line = (
            (width + depth, DEPTH) if operand.along_depth else (depth + width, operand.side)
        )
        evaluating = VectorWork([operand.value], axes, operand.lanes).work(line // operand.lanes)
        writes = elements if operand.along_depth else elements / operand.lanes
        reads = DEPTH * operand.own / operand.run
        lines_read = reads * max(SIDE_THREADS * operand.run * self._itemsize / LINE_BYTES, 1)
        return Work(writes + reads, elements + lines_read).plus(
            evaluating, elements / operand.lanes
        )


class _Slice:
    """One operand's slice in shared memory, as a line of its rows or columns for each term."""

    def __init__(
        self, code: Code, grid: Grid, operand: _Operand, span: Span, thread: Axis, dtype: str
    ) -> None:
        self._code, self._operand, self._span = code, operand, span
        self._shared = code.array("slice", dtype, DEPTH * operand.pitch, scope="shared")
        if operand.along_depth:
            layout = Layout.dealt(operand.side, DEPTH, grid.threads, operand.lanes).transposed
        else:
            layout = Layout.dealt(DEPTH, operand.side, grid.threads, operand.lanes)
        self._target = self._at(*layout.position)
        self.staging = Staging(code, operand.value, layout)
        self.held = Layout.of([operand.own // operand.run, across(thread), operand.run])
        """The rows or columns that each thread multiplies."""

    def request(self, terms: Span) -> None:
        self.staging.request((terms, self._span), self._target)

    def factors(self, depth: Axis) -> Load:
        """Read this thread's factors of one term into registers."""
        registers = self.held.allocate(self._code, "factor", self._shared.dtype)
        source = self._at(depth.index, *self.held.position)
        write_tile(self._code, self.held.tile, [(registers, source)])
        return registers

    def _at(self, term: Index, within: Index) -> Load:
        return self._shared[term * self._operand.pitch + within]
