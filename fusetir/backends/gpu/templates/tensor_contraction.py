"""Products on tensor cores: of 16-bit, 8-bit or TF32 operands, with float32 or int32 sums.

Four or eight warps compute one tile of the output. Slices of both operands go round a ring in
shared memory, so that several are on their way while one is multiplied.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from fusetir.analysis.accesses import points
from fusetir.analysis.products import LONGEST_PERIOD
from fusetir.backends.gpu.components.fragments import (
    conversion_work,
    converted,
    multiplied_as,
    passes_over,
)
from fusetir.backends.gpu.components.products import NO_TENSOR_CORES, ProductTemplate, sides_for
from fusetir.backends.gpu.components.slices import (
    CHUNK,
    FRAGMENT,
    Operand,
    Order,
    Ring,
    Slicing,
    paired_results,
    result_layout,
    vector_lanes,
)
from fusetir.backends.gpu.counting import VectorWork, work_of_stores
from fusetir.backends.gpu.machine import SHARED_BYTES, SHARED_BYTES_RESERVED, Work
from fusetir.backends.gpu.template import Grid
from fusetir.backends.template import TileChoices
from fusetir.codegen import ptx
from fusetir.codegen.code import Code
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.codegen.layouts import Across, Span, Tiling
from fusetir.ir.index import Axis, Index, flatten, volume
from fusetir.ir.node import Substitution, derived
from fusetir.ir.values import Const, Tensor
from fusetir.partition.backend import Candidate
from fusetir.report import Reason

SIDES = (128, 64, 32)
MORE_SIDES = (256, 192, 96)
"""For copied operands, where these leave no ragged tile. They make whole waves likelier."""
FOUR_WARPS_AREA = 128 * 128
"""A larger tile has eight, since a warp holds at most 64 by 64 totals."""
LONG_SUM = 2048
"""Terms beside which a tile's start and its epilogue take little time."""
MOST_STAGES = 6
ENOUGH_STAGES = 3
"""With fewer, only one slice is ever on its way. That costs more than a resident block does."""
MOST_RESIDENT = 4
MOST_HELD = 32
"""Elements of an operand's next slice in one thread's registers, where it cannot be copied."""
MOST_FRAGMENTS_BESIDE_ROUNDING = 12
"""Of a warp's totals, which leaves registers to round to TF32 without an instruction for it."""
MOST_PADDING = 1.5
"""How much a sum may be lengthened to end with a period, whose slices are over twice as fast."""
INTERLEAVED_COLUMNS = 32
"""Of one warp, that `_interleaved` permutes among themselves."""


class TensorContraction(ProductTemplate):
    """A tile is `rows` by `columns` of the output, and `depth` terms at a time.

    A sliding window adds the `period` and the `run` of its `Slicing`.
    """

    name = "tensor-contraction"
    family = "contraction"
    uses_tensor_cores = True

    def why_not(self) -> Reason | None:
        return super().why_not() or (NO_TENSOR_CORES if self.for_cores is None else None)

    def candidates(self) -> Iterator[Candidate]:
        operands = self.operands
        depths, chunk = operands[0].depths, operands[0].chunk
        for sides in itertools.product(*map(self._sides_for, operands)):
            if not self._is_worth_pricing(sides):
                continue
            held = [side for each, side in zip(operands, sides, strict=True) if not each.is_copied]
            # The largest tile's totals take 128 registers, which leaves none for a slice.
            if held and min(sides) == max(SIDES):
                continue
            for depth in depths:
                fits = max(held, default=0) * depth <= MOST_HELD * _threads(sides)
                # Each thread copies whole chunks.
                is_even = not any(side * depth % (chunk * _threads(sides)) for side in sides)
                if is_even and fits and (depth == min(depths) or self.anatomy.length > 2 * depth):
                    yield self._priced(sides, depth)

    def blocks(self, tile: TileChoices) -> Index:
        return self.tiling(tile).blocks

    def write(self, code: Code, grid: Grid, candidate: Candidate) -> None:
        _Writer(code, grid, self, candidate).write()

    @derived
    def operands(self) -> tuple[Operand, ...]:
        pairs = zip(self.for_cores or (), (self.product.rows, self.product.columns), strict=True)
        return tuple(Operand(value, axes, self.depth_axes) for value, axes in pairs)

    def tiling(self, tile: TileChoices) -> Tiling:
        sides = (self.product.rows, tile["rows"]), (self.product.columns, tile["columns"])
        return Tiling(self.product.batch, sides[::-1] if tile["rows_first"] else sides)

    def interleaves(self, sides: Sequence[int]) -> bool:
        """Whether the right operand's columns are reordered, for 16-byte stores."""
        return self._can_interleave and sides[1] // _warps(sides)[1] % INTERLEAVED_COLUMNS == 0

    def lanes(self, sides: Sequence[int]) -> int:
        """How many neighbouring columns of the output a thread has."""
        return CHUNK if self.interleaves(sides) else self._fewest_lanes

    @property
    def _fewest_lanes(self) -> int:
        return 4 if self.operands[1].is_paired else 2

    def _sides_for(self, operand: Operand) -> list[int]:
        width, more = volume(operand.width_axes), list[int]()
        if all(each.is_copied for each in self.operands):
            more = [side for side in MORE_SIDES if width.exact_div(side) is not None]
        return more + sides_for(operand.width_axes, SIDES)

    def _is_worth_pricing(self, sides: Sequence[int]) -> bool:
        rounds_bits = self.operands[0].itemsize == 4 and not self.device.rounds_to_tf32
        if rounds_bits and math.prod(_fragments(sides)) > MOST_FRAGMENTS_BESIDE_ROUNDING:
            return False
        if math.prod(sides) <= FOUR_WARPS_AREA:
            return max(sides) <= 4 * min(sides)
        # Such a block has its processor to itself, so nothing is multiplied during its epilogue.
        tile = {"rows": sides[0], "columns": sides[1], "rows_first": 0}
        is_one_wave = self.blocks(tile).typical <= self.device.processors
        is_long = self.anatomy.length >= LONG_SUM
        return math.prod(sides) <= 2 * FOUR_WARPS_AREA and (is_one_wave or is_long)

    def _stages(self, blocks: int, stage_bytes: int, slices: int) -> int:
        """As many as leave room for a processor's share of the blocks, or else for a few."""
        resident = min(-(-max(blocks, 1) // self.device.processors), MOST_RESIDENT)
        room = min(SHARED_BYTES // resident - SHARED_BYTES_RESERVED, self.device.most_shared_bytes)
        if all(each.is_copied for each in self.operands):
            room = max(room, min(ENOUGH_STAGES * stage_bytes, self.device.most_shared_bytes))
        else:
            room = min(room, self.device.shared_bytes)
        return max(min(room // stage_bytes, MOST_STAGES, slices + 1), 2)

    @derived
    def _can_interleave(self) -> bool:
        # Without vectors, interleaving would only spread a warp's stores over twice the sectors.
        has_vectors = vector_lanes(self.kernel.stores[0].target, self.product.columns) > 2
        return has_vectors and self.operands[1].order is not Order.ALONG_WIDTH

    @derived
    def _rows_first(self) -> bool:
        """Whether neighbouring blocks take the same columns, so that the larger is read once."""
        rows, columns = self.product.rows, self.product.columns
        # Dividing by a symbolic count would lose the bounds of every position.
        return points(columns) > points(rows) and volume(rows).constant is not None

    @derived
    def _epilogues(self) -> dict[int, VectorWork]:
        axes = self.product.rows + self.product.columns
        widths = [2, CHUNK] if self._can_interleave else [self._fewest_lanes]
        return {lanes: work_of_stores(self.kernel.stores, axes, lanes) for lanes in widths}

    def _priced(self, sides: tuple[int, ...], depth: int) -> Candidate:
        window = self._window(sides, depth)
        slicing = Slicing(depth, **window)
        slices = -(-self.anatomy.length // (depth * slicing.period)) * slicing.period
        stage_bytes = sum(sides) * depth * self.operands[0].itemsize
        tile = {"rows": sides[0], "columns": sides[1], "depth": depth, **window}
        tile["rows_first"] = int(self._rows_first)
        stages, threads = (
            self._stages(self.blocks(tile).typical, stage_bytes, slices),
            _threads(sides),
        )

        fragments = _fragments(sides)
        multiplies, steps = (
            fragments[0] * fragments[1] * 2,
            depth // self.operands[0].fragment_depth,
        )
        work = Work(exchanges=2 * slices).plus(self._step(fragments), slices * steps)
        live = multiplies * 4 + 2 * 4 * sum(fragments)
        for operand, side in zip(self.operands, sides, strict=True):
            staging = operand.work(side, slicing, threads, is_periodic=bool(window))
            work = work.plus(staging, slices + (stages - 1) * (not operand.is_copied))
            live += 0 if operand.is_copied else 2 * side * depth // threads
        if all(operand.is_copied for operand in self.operands):
            # Of the slices that are on their way together, a thread waits for only one.
            trips, awaited = max(slices / (stages - 1) - 1, 0), work.cached_bytes / (stages - 1)
            work = work.plus(Work(waits=1, prefetches=trips, prefetched_bytes=awaited))
        else:
            work = work.plus(Work(waits=slices))

        lanes = self.lanes(sides)
        epilogue = self._epilogues[lanes]
        work = work.plus(epilogue.work(neighbours=4), multiplies * 4 / lanes)
        work = work.plus(Work(waits=bool(epilogue.loaded)))
        return self.priced(
            tile,
            (CUDA_WARP, threads // CUDA_WARP),
            work,
            live_registers=live,
            shared_bytes=stages * stage_bytes,
            stages=stages,
        )

    def _step(self, fragments: Sequence[int]) -> Work:
        """To load a warp's fragments at one depth, and multiply them."""
        multiplies = fragments[0] * fragments[1] * 2 * passes_over(self.operands[0].value.dtype)
        work = Work(multiplies, multiplies=multiplies)
        for operand, count in zip(self.operands, fragments, strict=True):
            converting = conversion_work(operand.value.dtype, self.device)
            work = work.plus(operand.loading_work.plus(converting), count)
        return work

    def _window(self, sides: tuple[int, ...], depth: int) -> dict[str, int]:
        """The period and the run under which a gather's pattern repeats, if there are such."""
        for operand, side in zip(self.operands, sides, strict=True):
            if operand.order is Order.GATHERED:
                run, slices = depth * side // _threads(sides), -(-self.anatomy.length // depth)
                period = max(min(operand.window // math.gcd(operand.window, run), slices), 1)
                padded = -(-slices // period) * period
                fits = period <= LONGEST_PERIOD and padded <= MOST_PADDING * slices
                return {"period": period, "run": run} if fits else {}
        return {}


def _warps(sides: Sequence[int]) -> tuple[int, int]:
    """Along the rows and along the columns."""
    if math.prod(sides) <= FOUR_WARPS_AREA:
        return 2, 2
    return (4, 2) if sides[0] > sides[1] or sides[1] % (4 * FRAGMENT) else (2, 4)


def _threads(sides: Sequence[int]) -> int:
    return math.prod(_warps(sides)) * CUDA_WARP


def _fragments(sides: Sequence[int]) -> list[int]:
    """Of one warp, along each side."""
    return [side // warps // FRAGMENT for side, warps in zip(sides, _warps(sides), strict=True)]


def _interleaved(column: Index) -> Index:
    """Swaps the two base-4 digits of each pair's number within 32 columns.

    The cores leave a thread 2 of every 8 columns. With the operand's columns in this order, those
    are 8 neighbouring columns of the output: one 16-byte store.
    """
    return column // 32 * 32 + column // 2 % 4 * 8 + column // 8 % 4 * 2 + column % 2


class _Writer:
    def __init__(
        self, code: Code, grid: Grid, template: TensorContraction, candidate: Candidate
    ) -> None:
        tile, self.stages = candidate.tile, candidate.stages
        self.code, self.template, self.reduction = code, template, template.product.reduction
        self.slicing = Slicing(tile["depth"], tile.get("period", 1), tile.get("run", CHUNK))
        self.at_batch, spans = template.tiling(tile).at(grid.block)
        self.spans = spans[::-1] if tile["rows_first"] else spans
        place = Substitution(self.at_batch)
        self.limit = place(self.reduction.limit)
        rows, columns = sides = tile["rows"], tile["columns"]
        (left, right), interleaves = template.operands, template.interleaves(sides)
        shared = self.slicing, self.stages, place
        self.rings = (
            Ring(code, grid, left, rows, *shared),
            Ring(code, grid, right, columns, *shared, _interleaved if interleaves else None),
        )
        down, beside = _warps(sides)
        self.warp = Across(grid.y.index // beside, down), Across(grid.y.index % beside, beside)
        self.fragments = _fragments(sides)
        eighth, lanes = Axis.fresh(self.fragments[0] * 2), template.lanes(sides)
        self.layout = result_layout(
            grid, self.warp, eighth, columns // beside, lanes, pairs_rows=left.is_paired
        )
        self.total = self.layout.allocate(code, "total", self.reduction.inits[0].dtype)
        if right.is_paired:
            self.total = paired_results(self.total, self.layout.tile.lane)

    def write(self) -> None:
        code, stages, slicing = self.code, self.stages, self.slicing
        with code.unrolled(*self.layout.registers):
            code.assign([(self.total, Const(0, self.total.dtype))])
        ahead = Axis.fresh(stages - 1)
        with code.loop(ahead) if slicing.period == 1 else code.unrolled(ahead):
            self._request(ahead.index)
            self._deliver()
        terms = slicing.depth * slicing.period
        turn, phase = Axis.fresh(self.reduction.length.ceil_div(terms)), Axis.fresh(slicing.period)
        with code.loop(turn, self.limit.ceil_div(terms)), code.unrolled(phase):
            number = flatten((turn, phase))
            ptx.wait_for_copies(code, stages - 2)
            # After this every warp has this slice, and is done with the one before it.
            code.barrier()
            self._request(number + (stages - 1))
            self._multiply(number % stages)
            self._deliver()
        ptx.wait_for_copies(code, 0)
        self.layout.store(code, self.template.stores_of(self.total), self.spans, self.at_batch)

    def _request(self, number: Index) -> None:
        terms = Span(self.template.depth_axes, self.slicing.start(number), self.limit)
        for ring, span in zip(self.rings, self.spans, strict=True):
            ring.request(number % self.stages, span, terms)
        ptx.commit_copies(self.code)

    def _deliver(self) -> None:
        for ring in self.rings:
            ring.deliver()

    def _multiply(self, stage: Index) -> None:
        code, operands = self.code, self.template.operands
        depth = Axis.fresh(self.slicing.depth // operands[0].fragment_depth)
        left, right = (code.array("fragment", "uint32", 4 * count) for count in self.fragments)
        with code.unrolled(depth):
            for side, registers in enumerate((left, right)):
                each = Axis.fresh(self.fragments[side])
                with code.unrolled(each):
                    width = self.warp[side].index * each.extent + each
                    target = registers[each.index * 4]
                    self.rings[side].load(target, stage, width, depth.index, left=side == 0)
            for part in range(passes_over(operands[0].value.dtype)):
                self._add_products(left, right, part)

    def _add_products(self, left: Tensor, right: Tensor, part: int) -> None:
        """Of each fragment in `left` with each in `right`."""
        code, totals, pairs = self.code, self.total.tensor, self.fragments[1] * 2
        dtypes = [operand.value.dtype for operand in self.template.operands]
        left, right = (
            converted(code, self.template.device, dtype, registers, part)
            for dtype, registers in zip(dtypes, (left, right), strict=True)
        )
        left_type, right_type = map(multiplied_as, dtypes)
        row, pair = Axis.fresh(self.fragments[0]), Axis.fresh(pairs)
        with code.unrolled(row, pair):
            upper = (row.index * 2 * pairs + pair) * 2
            both = totals[upper], totals[upper + pairs * 2]
            operands = left[row.index * 4], right[pair.index * 2]
            ptx.multiply(code, left_type, *both, *operands, right_type)
