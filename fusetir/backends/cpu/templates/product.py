"""Matrix products and convolutions, as in BLIS: packed operands under a register-blocked kernel.

    for each task, which is a block of rows by a block of columns:
        for each slice of the depth:
            pack the right operand into panels, unless it came packed        (second-level cache)
            for each strip of rows:
                stage the strip of the left operand                          (first-level cache)
                for each panel: multiply, and add the tile to the block's sums
                after the last slice: compute the stores from the strip's sums

Whatever computes an operand runs while it is staged, so a convolution's windows are never stored.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

from fusetir.analysis import products
from fusetir.analysis.accesses import in_memory_order, largest, points
from fusetir.analysis.casts import without_casts
from fusetir.backends.cpu.components.blocking import Blocks, Side, blocks_for
from fusetir.backends.cpu.components.multiplying import (
    FEWEST_ROWS,
    VECTORS,
    Element,
    multiply,
    multiplying_cycles,
    tile_heights,
)
from fusetir.backends.cpu.components.operands import LeftOperand, RightOperand
from fusetir.backends.cpu.components.runs import START_CYCLES, best_run, cycles_of_vector, roots_of
from fusetir.backends.cpu.components.staging import Span
from fusetir.backends.cpu.template import Template
from fusetir.backends.template import TileChoices
from fusetir.codegen.simd.code import SimdCode
from fusetir.codegen.simd.frames import scratch
from fusetir.codegen.simd.lanes import Lane, placed
from fusetir.ir.dtypes import working_type
from fusetir.ir.index import Axis, Index, volume
from fusetir.ir.node import Node, Substitution, derived
from fusetir.ir.values import (
    Const,
    FromIndex,
    Load,
    Tensor,
    apply,
    at_least,
    declared_as,
    least,
    loads_in,
)
from fusetir.partition.backend import Candidate
from fusetir.report import Reason
from fusetir.rewrites.packing import Packing, in_panels

DEPTHS = 512, 256, 1024
"""The most terms in a slice. A shallow one leaves room in the cache for more panels."""
HEIGHTS_PRICED = 3
CACHE_SHARE = 0.4
"""Of the second level, for a block's panels."""
MOST_ROWS = 1024
"""In a block: packing the right operand is then a small part of its work."""
SUMMED_TYPES = "float32", "float64", "int32", "int64"


class Product(Template):
    """A tile is `rows` rows by two vectors, summed over slices of `depth` terms."""

    name = "product"

    def why_not(self) -> Reason | None:
        if self.anatomy.product_of(FEWEST_ROWS) is None:
            return Reason("not-a-product", "it is not a matrix product")
        if self.dtype not in SUMMED_TYPES:
            return Reason("narrow-sum", "it sums integers of fewer than 32 bits")
        return None

    def why_outclassed(self) -> Reason | None:
        """Never: with many rows, it unpacks quantised weights least often."""
        return None

    def candidates(self) -> Iterator[Candidate]:
        heights = tile_heights(self.device, volume(self.found.rows).constant)
        heights = sorted(heights, key=lambda rows: self._cycles(rows, DEPTHS[0]))
        depths = list(dict.fromkeys(map(self._slice, DEPTHS)))
        for rows in heights[:HEIGHTS_PRICED]:
            for depth in depths:
                tiles = points(self.batch) * math.prod(self._tiles(rows))
                cycles = self._cycles(rows, depth)
                yield self.priced({"rows": rows, "depth": depth}, cycles, tasks=tiles)

    def blocks(self, tile: TileChoices) -> Index:
        down, across = self.division(tile)
        return volume(self.batch) * down.count * across.count

    def write(self, code: SimdCode, tile: TileChoices) -> None:
        _Writer(code, self, tile).write()

    def packing(self, constants: Collection[Tensor]) -> Packing | None:
        load = without_casts(self.found.right)
        if not isinstance(load, Load) or load.tensor.base not in constants:
            return None
        axes = self.found.batch, self.depth, self.found.columns
        return in_panels(self.kernel, load, axes, VECTORS * self.lane.width)

    @derived
    def found(self) -> products.Product:
        found = self.anatomy.product_of(FEWEST_ROWS)
        assert found is not None
        return found

    @derived
    def dtype(self) -> str:
        return working_type(self.found.reduction.inits[0].dtype)

    @derived
    def lane(self) -> Lane:
        return Lane.of(self.device.lanes_of(self.dtype))

    @derived
    def depth(self) -> tuple[Axis, ...]:
        return in_memory_order(self.found.reduction.axes, largest(loads_in([self.found.left])))

    @derived
    def columns(self) -> tuple[Axis, ...]:
        """A vector should not cross from one image to the next, unless images are tiny."""
        every = self.found.columns
        if RightOperand(self.found.right, self.depth, every, self.dtype, self.device).is_packed:
            return every
        roots = [self.found.right, *(store.target for store in self.kernel.stores)]
        inner = best_run(roots, every, VECTORS * self.lane.width, self.device).inner
        idle = -points(inner) % (VECTORS * self.lane.width) / points(inner)
        gathering = cycles_of_vector(roots[:1], every, self.lane.width, self.device)
        return inner if idle * points(self.found.rows) / 2 < gathering else every

    @derived
    def batch(self) -> tuple[Axis, ...]:
        return self.found.batch + self.found.columns[: -len(self.columns)]

    @derived
    def left(self) -> LeftOperand:
        return LeftOperand(self.found.left, self.found.rows, self.depth, self.dtype, self.device)

    @derived
    def right(self) -> RightOperand:
        return RightOperand(self.found.right, self.depth, self.columns, self.dtype, self.device)

    def division(self, tile: TileChoices) -> tuple[Blocks, Blocks]:
        """Of the strips, and of the panels."""
        _, panels = self._tiles(tile["rows"])
        down, across = self._sides(tile["rows"], tile["depth"])
        rows, columns = volume(self.found.rows), volume(self.columns)
        if rows.constant is None:
            # There may be few, so the columns alone must keep the cores busy.
            down = Side(1, 1, down.staging)
        batch = volume(self.batch).constant or 1
        counts = blocks_for(batch, down, across, self.device.cores)
        width = VECTORS * self.lane.width
        return (
            Blocks.of(rows.ceil_div(tile["rows"]), counts[0], MOST_ROWS // tile["rows"]),
            Blocks.of(columns.ceil_div(width), counts[1], -(-panels // counts[1])),
        )

    def _tiles(self, rows: int) -> tuple[int, int]:
        width = VECTORS * self.lane.width
        return -(-points(self.found.rows) // rows), -(-points(self.columns) // width)

    def _sides(self, rows: int, depth: int) -> tuple[Side, Side]:
        (strips, panels), tile = self._tiles(rows), multiplying_cycles(rows, depth)
        most_panels = (
            CACHE_SHARE * self.device.cache_bytes // (depth * VECTORS * self.device.vector_bytes)
        )
        return (
            Side(strips, MOST_ROWS // rows, rows * depth * self.left.cycles / tile),
            Side(panels, max(int(most_panels), 1), depth * self.right.cycles / tile),
        )

    def _slice(self, most: int) -> int:
        """Equal slices, made of whole runs."""
        unit = math.lcm(self.left.run or 1, self.right.run or 1)
        unit = unit if unit > 1 else self.lane.width
        units = -(-points(self.depth) // unit)
        if volume(self.depth).constant is None:
            return max(most // unit, 1) * unit
        slices = -(-units // max(most // unit, 1))
        return -(-units // slices) * unit

    def _cycles(self, rows: int, depth: int) -> float:
        length = points(self.depth)
        depth = min(depth, length)
        down, across = self._sides(rows, depth)
        stagings = sum(
            side.tiles * side.staging * -(-other.tiles // other.most)
            for side, other in ((down, across), (across, down))
        )
        tiles = (down.tiles * across.tiles + stagings) * length / depth
        storing = points(self.found.rows) * (across.tiles * VECTORS * self._storing + START_CYCLES)
        return points(self.batch) * (tiles * multiplying_cycles(rows, depth) + storing)

    @derived
    def _storing(self) -> float:
        (result,) = self.found.reduction.results
        given = Substitution({result: scratch("sums", result.dtype, 1)[self.columns[-1]]})
        roots = list(map(given, roots_of(self.kernel.stores)))
        return cycles_of_vector(roots, self.columns, self.lane.width, self.device)


class _Writer:
    def __init__(self, code: SimdCode, template: Product, tile: TileChoices) -> None:
        self.code, self.template, self.lane = code, template, template.lane
        self.height, self.width = tile["rows"], VECTORS * template.lane.width
        self.down, self.across = template.division(tile)
        self.depth, self.length = tile["depth"], template.found.reduction.stop
        self.is_sliced = volume(template.depth).bounds[1] > self.depth
        self.pitch = self.across.most * self.width + self.lane.width
        strips = self.down.most if self.is_sliced else 1
        self.sums = scratch("sums", template.dtype, strips * self.height * self.pitch)

    def write(self) -> None:
        code, template, slices = self.code, self.template, self._slices()
        part, strip = Axis.fresh(slices), Axis.fresh(self.down.most)
        with code.each((*template.batch, self.across.axis, self.down.axis)):
            first_strip, strips = self.down.range(code)
            first_panel, panels = self.across.range(code)
            start = first_panel * self.width
            end = least(volume(template.columns), start + panels * self.width)
            columns = Span(template.columns, start, self.across.most * self.width, end)
            terms = Span(template.depth, part.index * self.depth, self.depth, self.length)
            top = (first_strip + strip) * self.height
            rows = Span(template.found.rows, top, self.height, volume(template.found.rows))
            sums = self.sums[strip.index * self.height * self.pitch * int(self.is_sliced)]
            with code.loop(part):
                right = template.right.stage(code, terms, columns)
                with code.loop(strip, strips):
                    left = template.left.stage(code, rows, terms)
                    self._multiply(left, right, terms, panels, sums)
                    with code.when(at_least(part.index, slices - 1)):
                        self._store(rows, columns, sums)

    def _slices(self) -> Index:
        """An empty sum has one too, in which its zeros are stored."""
        count = volume(self.template.depth).ceil_div(self.depth)
        if count.bounds[0] >= 1:
            return count
        return Index.of(apply("max", FromIndex(count, "int64"), Const(1, "int64")))

    def _multiply(
        self, left: Element, right: Element, terms: Span, panels: Index, sums: Load
    ) -> None:
        """One slice of one strip, into the sums that start at `sums`."""
        code, template, panel = self.code, self.template, Axis.fresh(self.across.most)
        with code.loop(panel, panels):
            totals = multiply(
                code,
                left,
                lambda k, j: right(k, panel.index * self.width + j),
                (self.height, self.lane, template.dtype),
                (self.depth, terms.end - terms.start),
            )
            corner = sums.offset + panel.index * self.width
            places = {t: self.sums[corner + i * self.pitch + j] for (i, j), t in totals.items()}
            with code.when(at_least(terms.start, 1)):
                code.assign((total, apply("add", held, total)) for total, held in places.items())
            code.assign((held, total) for total, held in places.items())

    def _store(self, rows: Span, columns: Span, sums: Load) -> None:
        code, stores = self.code, self.template.kernel.stores
        (result,) = self.template.found.reduction.results
        for row in rows.points(code):
            for column, _ in columns.vectors(code, self.lane):
                total = self.sums[sums.offset + row * self.pitch + column]
                given: dict[Node, Node] = {result: declared_as(result.dtype, total)}
                place = placed((columns.axes, columns.start + column), given=given)
                code.assign((place(store.target), place(store.value)) for store in stores)
