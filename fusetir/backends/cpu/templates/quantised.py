"""Products with quantised weights, for up to some dozens of rows. No unpacked weight is stored.

    for each task, which is a strip of rows by a block of columns:
        for each product, and each slice of its depth:
            stage the strip's activations in float32                         (first-level cache)
            for each tile of columns: unpack, multiply, and add the tile to the block's sums
        compute the stores from the sums

A gated layer has two products. With many rows, `product` is faster: it unpacks a block at a time.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from fusetir.analysis.accesses import in_memory_order, points
from fusetir.backends.cpu.components.blocking import Blocks
from fusetir.backends.cpu.components.decoding import ZERO, Decoding
from fusetir.backends.cpu.components.runs import cycles_of_vector, roots_of
from fusetir.backends.cpu.components.staging import Span, fill
from fusetir.backends.cpu.components.sums import QuantisedSum, find_quantised_sum
from fusetir.backends.cpu.components.walks import Walk
from fusetir.backends.cpu.machine import CORES, STREAMED
from fusetir.backends.cpu.template import Template
from fusetir.backends.template import TileChoices
from fusetir.codegen.simd.code import SimdCode
from fusetir.codegen.simd.frames import scratch
from fusetir.codegen.simd.lanes import Lane, placed
from fusetir.ir.index import Axis, Index, volume
from fusetir.ir.node import Node, Substitution, derived, free_in
from fusetir.ir.values import Tensor, declared_as, least, loads_in
from fusetir.partition.backend import Candidate
from fusetir.report import Reason
from fusetir.rewrites.packing import Packing, in_panels

MOST_COLUMNS = 2048
"""In a block: its sums then fit the first-level cache, for a few rows."""
HEIGHTS_PRICED = 3


class Quantised(Template):
    """A tile is `rows` rows by a few vectors of words."""

    name = "quantised"

    def why_not(self) -> Reason | None:
        anatomy = self.anatomy
        is_plain = not (anatomy.why_not_shared or anatomy.broadcasts or anatomy.is_chained)
        if not is_plain or len(self.sums) < len(self.kernel.reductions) or not self.columns:
            return Reason("not-quantised", "it is not a product with quantised weights")
        return None

    def candidates(self) -> Iterator[Candidate]:
        rows, most = points(self.rows), min(walk.most_rows for walk in self.walks)
        fewest = -(-rows // most)
        for height in dict.fromkeys(-(-rows // n) for n in range(fewest, fewest + HEIGHTS_PRICED)):
            strips = points(self.batch) * -(-rows // height)
            blocks = max(-(-points(self.columns) // MOST_COLUMNS), CORES)
            costs = (Decoding(walk, height).cycles() for walk in self.walks)
            cycles = sum(points(self.columns) * each + blocks * staging for each, staging in costs)
            cycles += height * points(self.columns) * self._storing
            tasks = strips * self._panels.typical
            yield self.priced({"rows": height}, strips * cycles, passes=STREAMED, tasks=tasks)

    def blocks(self, tile: TileChoices) -> Index:
        return volume(self.batch) * self._division.count * volume(self.rows).ceil_div(tile["rows"])

    def write(self, code: SimdCode, tile: TileChoices) -> None:
        height, across, panel = tile["rows"], self._division, self.walks[0].panel
        strip, lane = Axis.fresh(volume(self.rows).ceil_div(height)), Lane.of(self.lanes)
        with code.each((*self.batch, across.axis, strip)):
            first, count = across.range(code)
            end = (first + count) * panel
            if volume(self.columns).exact_div(panel) is None:
                end = least(end, volume(self.columns))
            columns = Span(self.columns, first * panel, across.most * panel, end)
            rows = Span(self.rows, strip.index * height, height, volume(self.rows))
            sums = [scratch("sums", "float32", height * columns.size) for _ in self.walks]
            for walk, totals in zip(self.walks, sums, strict=True):
                fill(code, totals[0], height * columns.size, ZERO, lane)
                Decoding(walk, height).write(code, rows, columns, totals)
            for row in rows.points(code):
                for column, _ in columns.vectors(code, lane):
                    given = self._results(sums, row * columns.size + column)
                    place = placed((self.columns, columns.start + column), given=given)
                    code.assign((place(s.target), place(s.value)) for s in self.kernel.stores)

    def packing(self, constants: Collection[Tensor]) -> Packing | None:
        """The words, the scales or the zero points, with neighbouring columns together."""
        for each in self.sums:
            for load in loads_in([each.weight]):
                if load.tensor.base in constants and load.free.intersection(each.depth):
                    axes = self.batch, each.depth, self.columns
                    if packing := in_panels(self.kernel, load, axes, self.walks[0].panel):
                        return packing
        return None

    @derived
    def sums(self) -> list[QuantisedSum]:
        return list(filter(None, map(find_quantised_sum, self.kernel.reductions)))

    @derived
    def columns(self) -> tuple[Axis, ...]:
        return self._own_axes(free_in(s.weight for s in self.sums) - self._of_activations)

    @derived
    def rows(self) -> tuple[Axis, ...]:
        return self._own_axes(self._of_activations - free_in(s.weight for s in self.sums))

    @derived
    def batch(self) -> tuple[Axis, ...]:
        return self._own_axes({*self.kernel.axes} - {*self.rows, *self.columns})

    @derived
    def walks(self) -> list[Walk]:
        return [Walk(each, self.columns, self.device) for each in self.sums]

    @derived
    def _of_activations(self) -> frozenset[Node]:
        return free_in(each.activation for each in self.sums)

    def _own_axes(self, among: Collection[Node]) -> tuple[Axis, ...]:
        axes = [axis for axis in self.kernel.axes if axis in among]
        return in_memory_order(axes, self.kernel.stores[0].target)

    @derived
    def _panels(self) -> Index:
        return volume(self.columns).ceil_div(self.walks[0].panel)

    @derived
    def _division(self) -> Blocks:
        """Of the panels, into as many blocks for each core. No value depends on it."""
        panels, cores = max(self._panels.typical, 1), self.device.cores
        most = MOST_COLUMNS // self.walks[0].panel
        count = min(-(-panels // (most * cores)) * cores, panels)
        return Blocks.of(self._panels, count, -(-panels // count))

    def _results(self, sums: list[Tensor], position: Index) -> dict[Node, Node]:
        results = (each.reduction.results[0] for each in self.sums)
        return {r: declared_as(r.dtype, t[position]) for r, t in zip(results, sums, strict=True)}

    @derived
    def _storing(self) -> float:
        """For one element."""
        sums = [scratch("sums", "float32", 1) for _ in self.sums]
        given = Substitution(self._results(sums, self.columns[-1].index))
        roots = list(map(given, roots_of(self.kernel.stores)))
        return cycles_of_vector(roots, self.columns, self.lanes, self.device) / self.lanes
