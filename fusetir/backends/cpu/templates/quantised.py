"""Products with quantised weights, for one row or a few. No unpacked weight is stored.

    for each task, which is a strip of rows by a block of columns:
        for each product, and each slice of its depth:
            stage the strip's activations in float32                         (first-level cache)
            for each tile of columns: unpack, multiply, and add the tile to the block's sums
        compute the stores from the sums

A gated layer has two products. With many rows, `product` is faster: it unpacks a block at a time.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from fusetir.analysis.accesses import points
from fusetir.backends.cpu.components.blocking import Blocks
from fusetir.backends.cpu.components.decoding import ZERO, Decoding
from fusetir.backends.cpu.components.layers import QuantisedLayer, find_layer
from fusetir.backends.cpu.components.runs import cycles_of_vector, roots_of
from fusetir.backends.cpu.components.staging import Span, fill
from fusetir.backends.cpu.components.walks import Walk
from fusetir.backends.cpu.machine import CORES, STREAMED
from fusetir.backends.cpu.template import Template
from fusetir.backends.template import TileChoices
from fusetir.codegen.simd.code import SimdCode
from fusetir.codegen.simd.frames import scratch
from fusetir.codegen.simd.lanes import Lane, placed
from fusetir.ir.index import Axis, Index, volume
from fusetir.ir.node import Node, Substitution, derived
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
        if find_layer(self.anatomy) is None:
            return Reason("not-quantised", "it is not a linear layer with quantised weights")
        return None

    def candidates(self) -> Iterator[Candidate]:
        rows, columns = points(self.layer.rows), points(self.layer.columns)
        fewest = -(-rows // min(walk.most_rows for walk in self.walks))
        blocks = max(-(-columns // MOST_COLUMNS), CORES)
        for height in dict.fromkeys(-(-rows // n) for n in range(fewest, fewest + HEIGHTS_PRICED)):
            strips = points(self.layer.batch) * -(-rows // height)
            costs = (Decoding(walk, height).cycles() for walk in self.walks)
            cycles = sum(columns * each + blocks * staging for each, staging in costs)
            cycles += height * columns * self._storing
            tasks = strips * self._panels.typical
            yield self.priced({"rows": height}, strips * cycles, passes=STREAMED, tasks=tasks)

    def blocks(self, tile: TileChoices) -> Index:
        strips = volume(self.layer.rows).ceil_div(tile["rows"])
        return volume(self.layer.batch) * self._division.count * strips

    def write(self, code: SimdCode, tile: TileChoices) -> None:
        height, across, panel = tile["rows"], self._division, self.walks[0].panel
        strip, lane = Axis.fresh(volume(self.layer.rows).ceil_div(height)), Lane.of(self.lanes)
        with code.each((*self.layer.batch, across.axis, strip)):
            first, count = across.range(code)
            end = (first + count) * panel
            if volume(self.layer.columns).exact_div(panel) is None:
                end = least(end, volume(self.layer.columns))
            columns = Span(self.layer.columns, first * panel, across.most * panel, end)
            rows = Span(self.layer.rows, strip.index * height, height, volume(self.layer.rows))
            sums = [scratch("sums", "float32", height * columns.size) for _ in self.walks]
            for walk, totals in zip(self.walks, sums, strict=True):
                fill(code, totals[0], height * columns.size, ZERO, lane)
                Decoding(walk, height).write(code, rows, columns, totals)
            for row in rows.points(code):
                for column, _ in columns.vectors(code, lane):
                    given = self._results(sums, row * columns.size + column)
                    place = placed((self.layer.columns, columns.start + column), given=given)
                    code.assign((place(s.target), place(s.value)) for s in self.kernel.stores)

    def packing(self, constants: Collection[Tensor]) -> Packing | None:
        """The words, the scales or the zero points, with neighbouring columns together."""
        for each in self.layer.sums:
            for load in loads_in([each.weight]):
                if load.tensor.base in constants and load.free.intersection(each.depth):
                    axes = self.layer.batch, each.depth, self.layer.columns
                    if packing := in_panels(self.kernel, load, axes, self.walks[0].panel):
                        return packing
        return None

    @derived
    def layer(self) -> QuantisedLayer:
        layer = find_layer(self.anatomy)
        assert layer is not None
        return layer

    @derived
    def walks(self) -> list[Walk]:
        return [Walk(each, self.layer.columns, self.device) for each in self.layer.sums]

    @derived
    def _panels(self) -> Index:
        return volume(self.layer.columns).ceil_div(self.walks[0].panel)

    @derived
    def _division(self) -> Blocks:
        """Of the panels, into as many blocks for each core. No value depends on it."""
        panels, cores = max(self._panels.typical, 1), self.device.cores
        most = MOST_COLUMNS // self.walks[0].panel
        count = min(-(-panels // (most * cores)) * cores, panels)
        return Blocks.of(self._panels, count, -(-panels // count))

    def _results(self, sums: list[Tensor], position: Index) -> dict[Node, Node]:
        results = (each.reduction.results[0] for each in self.layer.sums)
        return {r: declared_as(r.dtype, t[position]) for r, t in zip(results, sums, strict=True)}

    @derived
    def _storing(self) -> float:
        """For one element."""
        sums = [scratch("sums", "float32", 1) for _ in self.layer.sums]
        given = Substitution(self._results(sums, self.layer.columns[-1].index))
        roots = list(map(given, roots_of(self.kernel.stores)))
        return cycles_of_vector(roots, self.layer.columns, self.lanes, self.device) / self.lanes
