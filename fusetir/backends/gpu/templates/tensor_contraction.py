"""Products on tensor cores: of 16-bit, 8-bit or TF32 operands, with float32 or int32 sums.

Four or eight warps compute one tile of the output. They store it from the registers in which the
cores leave it, or else *exchange* it through shared memory: to add up the teams' totals, or so that
neighbouring threads store neighbouring elements.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from fusetir.analysis.accesses import points
from fusetir.analysis.products import LONGEST_PERIOD, shifts_window
from fusetir.backends.gpu.components.blocks import INTERLEAVED_COLUMNS, Block, interleaved
from fusetir.backends.gpu.components.fragments import conversion_work, passes_over
from fusetir.backends.gpu.components.multiplying import Multiplier
from fusetir.backends.gpu.components.products import NO_TENSOR_CORES, ProductTemplate, sides_for
from fusetir.backends.gpu.components.slices import (
    CHUNK,
    ROW_LANES,
    Operand,
    Order,
    Ring,
    Slicing,
    vector_lanes,
)
from fusetir.backends.gpu.counting import VectorWork, work_of_stores
from fusetir.backends.gpu.machine import (
    REGISTERS,
    SECTOR_BYTES,
    SHARED_BYTES,
    SHARED_BYTES_RESERVED,
    Work,
    resident_blocks,
)
from fusetir.backends.gpu.template import MOST_REGISTERS, Grid
from fusetir.backends.template import TileChoices, powers_of_two
from fusetir.codegen.code import Code
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.codegen.layouts import Layout, Tiling
from fusetir.codegen.tiles import REGISTER_BYTES, with_loads_done, write_tile
from fusetir.ir.index import Index, volume
from fusetir.ir.node import Substitution, derived
from fusetir.partition.backend import Candidate
from fusetir.report import Reason

SIDES = (128, 64, 32)
MORE_SIDES = (256, 192, 96, 48)
"""For copied operands, where these leave no ragged tile. They make whole waves likelier."""
MOST_TOTALS = 128
"""In one thread. So a tile of over 128 by 128 has eight warps."""
FOUR_TEAMS_AREA = 64 * 64
"""Beyond it, adding up so many totals costs more than their fragments save."""
LONG_SUM = 2048
"""Terms beside which a tile's start and its epilogue take little time."""
MOST_STAGES = 6
ENOUGH_STAGES = 3
"""With fewer, only one slice is ever on its way. That costs more than a resident block does."""
ENOUGH_BYTES_AHEAD = 80 << 10
"""What a processor draws while memory answers. More would only put off the first multiplication."""
MOST_RESIDENT = 4
MOST_HELD = 32
"""Elements of an operand's next slice in one thread's registers, where it cannot be copied."""
ADDRESS_REGISTERS = 56
"""Beside a thread's data. What these leave free is for loading the epilogue's operands early."""
NARROW_COPY_REGISTERS = 3
"""For a guard, and the 64-bit address that it selects."""
MOST_PADDING = 1.5
"""How much a sum may be lengthened to end with a period, whose slices are over twice as fast."""
EXCHANGED_LANES = 4
"""Totals in the 16 bytes that a thread reads from shared memory."""


class TensorContraction(ProductTemplate):
    """A tile has the fields of a `Block`, and says whether it `exchanges` its totals.

    A sliding window adds the `period` and the `run` of its `Slicing`.
    """

    name = "tensor-contraction"
    family = "contraction"
    uses_tensor_cores = True
    overlays_shared_memory = True

    def why_not(self) -> Reason | None:
        return super().why_not() or (NO_TENSOR_CORES if self.for_cores is None else None)

    def candidates(self) -> Iterator[Candidate]:
        for rows, columns in itertools.product(*map(self._sides_for, self._operands)):
            for block in self._blocks_for(rows, columns):
                if self._can_fill(block):
                    yield self._priced(block)

    def blocks(self, tile: TileChoices) -> Index:
        return self._tiling(tile["rows"], tile["columns"]).blocks

    def write(self, code: Code, grid: Grid, candidate: Candidate) -> None:
        tile, reduction = candidate.tile, self.product.reduction
        block, exchanges, dtype = Block.of(tile), tile["exchanges"], reduction.inits[0].dtype
        at_batch, spans = self._tiling(*block.sides).at(grid.block)
        spans, place = spans[::-1] if self._rows_first else spans, Substitution(at_batch)
        slicing = Slicing(block.depth, tile.get("period", 1), tile.get("run", CHUNK))
        lanes = self._fewest_lanes if exchanges else self._direct_lanes(block)
        orders = None, interleaved if lanes == CHUNK else None
        rings = [
            Ring(code, grid, operand, side, slicing, candidate.stages, place, order)
            for operand, side, order in zip(self._operands, block.sides, orders, strict=True)
        ]
        multiplier = Multiplier(code, grid, self.device, block, rings, dtype=dtype, lanes=lanes)
        layout, total = multiplier.layout, multiplier.total
        if exchanges:
            layout = Layout.tiled(*block.sides, grid.threads, self._exchanged_lanes(block))
            total = layout.allocate(code, "sum", dtype)
        own, epilogue = layout.assignments(self.stores_of(total), spans, at_batch)

        def fetch_operands_of_epilogue() -> None:
            spare = MOST_REGISTERS - ADDRESS_REGISTERS - self._live_registers(block)
            if self._is_one_wave(*block.sides):
                epilogue[:] = with_loads_done(code, own, epilogue, spare * REGISTER_BYTES)

        multiplier.accumulate(spans, place(reduction.limit), fetch_operands_of_epilogue)
        if exchanges:
            multiplier.exchange(layout, total)
        write_tile(code, own, epilogue)

    @derived
    def _operands(self) -> tuple[Operand, ...]:
        pairs = zip(self.for_cores or (), (self.product.rows, self.product.columns), strict=True)
        return tuple(Operand(value, axes, self.depth_axes) for value, axes in pairs)

    @derived
    def _is_copied(self) -> bool:
        return all(operand.is_copied for operand in self._operands)

    @derived
    def _rows_first(self) -> bool:
        """Whether neighbouring blocks take the same columns, so that the larger is read once."""
        rows, columns = self.product.rows, self.product.columns
        # Dividing by a symbolic count would lose the bounds of every position.
        return points(columns) > points(rows) and volume(rows).constant is not None

    def _tiling(self, rows: int, columns: int) -> Tiling:
        sides = (self.product.rows, rows), (self.product.columns, columns)
        return Tiling(self.product.batch, sides[::-1] if self._rows_first else sides)

    def _is_one_wave(self, rows: int, columns: int) -> bool:
        """If so, each block has a processor to itself, and no other hides its waits."""
        return self._tiling(rows, columns).blocks.typical <= self.device.processors

    def _sides_for(self, operand: Operand) -> list[int]:
        width = volume(operand.width_axes)
        more = [side for side in MORE_SIDES if self._is_copied and width.exact_div(side)]
        return more + sides_for(operand.width_axes, SIDES)

    def _blocks_for(self, rows: int, columns: int) -> Iterator[Block]:
        """The ways to share this tile among warps that may be the fastest."""
        deep, shallow = self._operands[0].depths
        depths = [deep, shallow] if self.anatomy.length > 2 * deep else [shallow]
        is_one_wave, area = self._is_one_wave(rows, columns), rows * columns
        if area > 4 * CUDA_WARP * MOST_TOTALS:
            # Nothing is multiplied during such a block's epilogue, since it fills its processor.
            if is_one_wave or self.anatomy.length >= LONG_SUM:
                yield from (Block(rows, columns, depth, 8) for depth in depths)
        elif max(rows, columns) <= 4 * min(rows, columns):
            yield from (Block(rows, columns, depth, 4) for depth in depths)
            if is_one_wave and self._is_copied and self.anatomy.length > 4 * deep:
                yield Block(rows, columns, deep, 8)
                yield Block(rows, columns, deep, 8, teams=2)
                if area <= FOUR_TEAMS_AREA:
                    yield Block(rows, columns, 2 * deep, 8, teams=4)

    def _can_fill(self, block: Block) -> bool:
        """Whether each thread gets whole chunks and fragments, and has the registers for them."""
        if block.team is None or block.totals > MOST_TOTALS:
            return False
        chunks = self._operands[0].chunk * block.threads
        if any(side * block.depth % chunks for side in block.sides):
            return False
        needed = self._live_registers(block) + ADDRESS_REGISTERS
        if self._guard_registers(block) and needed > MOST_REGISTERS:
            return False
        held = max(self._held(block), default=0)
        return held <= (MOST_HELD if block.totals < MOST_TOTALS else 0)

    def _held(self, block: Block) -> list[int]:
        """Of each operand that is not copied, a thread's elements in a slice."""
        pairs = zip(self._operands, block.sides, strict=True)
        return [side * block.depth // block.threads for each, side in pairs if not each.is_copied]

    def _guard_registers(self, block: Block) -> int:
        """For those of a thread's copies in one slice that have guards of their own.

        They are of less than a chunk, or of a slice that straddles two places of a window.
        """
        *window, channels = self.depth_axes
        straddles = bool(window) and channels.extent.exact_div(block.depth) is None
        return sum(
            (NARROW_COPY_REGISTERS if each.has_narrow_copies else 1)
            * (side * block.depth // (each.piece * block.threads))
            for each, side in zip(self._operands, block.sides, strict=True)
            if each.is_copied and (straddles or each.piece < each.chunk)
        )

    def _live_registers(self, block: Block) -> int:
        fetching = 2 * sum(self._held(block)) + self._guard_registers(block)
        return block.totals + 2 * 4 * sum(block.fragments) + fetching

    def _stages(self, block: Block, stage_bytes: int, slices: int) -> int:
        """As many as leave room for a processor's share of the blocks, or else for a few."""
        blocks = max(self._tiling(*block.sides).blocks.typical, 1)
        resident = min(-(-blocks // self.device.processors), MOST_RESIDENT)
        room = min(SHARED_BYTES // resident - SHARED_BYTES_RESERVED, self.device.most_shared_bytes)
        if self._is_copied:
            room = max(room, min(ENOUGH_STAGES * stage_bytes, self.device.most_shared_bytes))
        else:
            room = min(room, self.device.shared_bytes)
        useful = max(1 + math.ceil(ENOUGH_BYTES_AHEAD / resident / stage_bytes), ENOUGH_STAGES)
        return max(min(room // stage_bytes, useful, MOST_STAGES, slices + 1), 2)

    @derived
    def _stored_lanes(self) -> int:
        """How many neighbouring columns of the output one instruction can store."""
        return vector_lanes(self.kernel.stores[0].target, self.product.columns)

    @property
    def _fewest_lanes(self) -> int:
        """Neighbouring columns that the cores leave to a thread."""
        return 4 if self._operands[1].is_paired else 2

    def _direct_lanes(self, block: Block) -> int:
        """The same, with the right operand's columns interleaved where that widens the stores."""
        can_reorder = self._operands[1].order is not Order.ALONG_WIDTH
        fits = block.warp_sides[1] % INTERLEAVED_COLUMNS == 0
        return CHUNK if can_reorder and fits and self._stored_lanes > 2 else self._fewest_lanes

    def _exchanged_lanes(self, block: Block) -> int:
        """The most with which a rectangle of all the threads covers the tile evenly."""
        widths = powers_of_two(1, min(self._stored_lanes, EXCHANGED_LANES))
        return next(n for n in widths if block.rows * block.beside(n) % block.threads == 0)

    def _exchanges(self, block: Block, ring_bytes: int) -> bool:
        """Whether it must, or else has the room and would store no whole sectors without."""
        target, lanes = self.kernel.stores[0].target, self._direct_lanes(block)
        stored = min(lanes, self._stored_lanes) * ROW_LANES * target.tensor.itemsize
        is_scattered = stored < SECTOR_BYTES or self._stored_lanes == 1
        return block.teams > 1 or (is_scattered and block.exchange_bytes <= ring_bytes)

    def _priced(self, block: Block) -> Candidate:
        window = self._window(block)
        slicing = Slicing(block.depth, **window)
        slices = -(-self.anatomy.length // (block.depth * slicing.period)) * slicing.period
        stage_bytes = sum(block.sides) * block.depth * self._operands[0].itemsize
        stages = self._stages(block, stage_bytes, slices)
        exchanges = self._exchanges(block, stages * stage_bytes)

        steps = block.depth // self._operands[0].fragment_depth // block.teams
        work = Work(exchanges=slices).plus(self._step(block.fragments), slices * steps)
        for operand, side in zip(self._operands, block.sides, strict=True):
            staging = operand.work(side, slicing, block.threads, is_periodic=bool(window))
            work = work.plus(staging, slices + (stages - 1) * (not operand.is_copied))
        if self._is_copied:
            # Of the slices that are on their way together, a thread waits for only one.
            trips, awaited = max(slices / (stages - 1) - 1, 0), work.cached_bytes / (stages - 1)
            work = work.plus(Work(waits=1, prefetches=trips, prefetched_bytes=awaited))
        else:
            work = work.plus(Work(waits=slices + stages - 1))
        candidate = self.priced(
            {**asdict(block), **window, "exchanges": int(exchanges)},
            (CUDA_WARP, block.warps),
            work.plus(self._ending(block, exchanges=exchanges)),
            live_registers=self._live_registers(block),
            shared_bytes=max(stages * stage_bytes, block.exchange_bytes * exchanges),
            stages=stages,
        )
        return self._with_room_for_others(candidate, block)

    def _with_room_for_others(self, candidate: Candidate, block: Block) -> Candidate:
        """Left to itself, ptxas may take a few registers more, and with them a resident block."""
        if not self._is_copied or self._is_one_wave(*block.sides):
            return candidate
        needed = self._live_registers(block) + ADDRESS_REGISTERS
        resident = resident_blocks(candidate.launch, needed)
        if (blocks := self._tiling(*block.sides).blocks.constant) is not None:
            resident = min(resident, -(-blocks // self.device.processors))
        registers = min(REGISTERS // (resident * block.threads), candidate.launch.registers)
        return replace(candidate, launch=replace(candidate.launch, registers=registers))

    def _step(self, fragments: Sequence[int]) -> Work:
        """To load a warp's fragments at one depth, and multiply them."""
        multiplies = fragments[0] * fragments[1] * 2 * passes_over(self._operands[0].value.dtype)
        work = Work(multiplies, multiplies=multiplies)
        for operand, count in zip(self._operands, fragments, strict=True):
            converting = conversion_work(operand.value.dtype, self.device)
            work = work.plus(operand.loading_work.plus(converting), count)
        return work

    def _ending(self, block: Block, *, exchanges: bool) -> Work:
        """The exchange, if there is one, and the epilogue."""
        lanes = self._exchanged_lanes(block) if exchanges else self._direct_lanes(block)
        if (epilogue := self._epilogues.get(lanes)) is None:
            axes = self.product.rows + self.product.columns
            epilogue = self._epilogues[lanes] = work_of_stores(self.kernel.stores, axes, lanes)
        work = Work(waits=bool(epilogue.loaded) and not self._is_one_wave(*block.sides))
        if not exchanges:
            return work.plus(epilogue.work(ROW_LANES), block.totals / lanes)
        moving = Work(1 / 2 + 1 / lanes, lines=2)
        work = work.plus(moving, block.totals).plus(Work(exchanges=4))
        return work.plus(epilogue.work(block.beside(lanes)), block.totals / block.teams / lanes)

    @derived
    def _epilogues(self) -> dict[int, VectorWork]:
        """By the lanes of a vector, as far as they have been counted."""
        return {}

    @derived
    def _is_window_shifted(self) -> bool:
        """If so, unrolling a period makes no offset constant, and each would take a register."""
        return shifts_window(self.product.batch, self.product.reduction.terms[0], self.depth_axes)

    def _window(self, block: Block) -> dict[str, int]:
        """The period and the run under which a gather's pattern repeats, if there are such."""
        for operand, side in zip(self._operands, block.sides, strict=True):
            if operand.order is Order.GATHERED and not self._is_window_shifted:
                run = block.depth * side // block.threads
                slices = -(-self.anatomy.length // block.depth)
                period = operand.window // math.gcd(operand.window, run)
                if run == block.depth:  # All threads take the same terms, so nothing need repeat.
                    period = max(min(period, slices), 1)
                padded = -(-slices // period) * period
                fits = period <= LONGEST_PERIOD and padded <= MOST_PADDING * slices
                return {"period": period, "run": run} if fits else {}
        return {}
