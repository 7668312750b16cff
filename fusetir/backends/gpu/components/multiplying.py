"""Writes the loop in which a block multiplies its tile on tensor cores.

Slices of both operands go round a ring in shared memory, so that several are on their way while one
is multiplied. In the same way a warp loads its next fragments while it multiplies the last ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusetir.backends.gpu.components.blocks import Block
from fusetir.backends.gpu.components.fragments import converted, multiplied_as, passes_over
from fusetir.backends.gpu.components.slices import Ring, paired_results, result_layout
from fusetir.backends.gpu.device import Device
from fusetir.backends.gpu.template import Grid
from fusetir.codegen import ptx
from fusetir.codegen.code import Code
from fusetir.codegen.layouts import Layout, Span
from fusetir.codegen.tiles import write_tile
from fusetir.ir.index import Axis, Index, flatten, volume
from fusetir.ir.values import Const, Load, Tensor, apply


class Multiplier:
    """Each thread has a `total` for each of its elements in `layout`, over its team's terms."""

    def __init__(
        self,
        code: Code,
        grid: Grid,
        device: Device,
        block: Block,
        rings: Sequence[Ring],
        *,
        dtype: str,
        lanes: int,
    ) -> None:
        """The order of the right ring's columns gives a thread `lanes` neighbouring ones."""
        self._code, self._device, self._block, self._rings = code, device, block, rings
        self._team, self._warp = block.place_of_warp(grid)
        left, right = (ring.operand for ring in rings)
        eighth, columns = Axis.fresh(block.fragments[0] * 2), block.warp_sides[1]
        self.layout = result_layout(
            grid, self._warp, eighth, columns, lanes, pairs_rows=left.is_paired
        )
        total = self.layout.allocate(code, "total", dtype)
        self.total = paired_results(total, self.layout.tile.lane) if right.is_paired else total

    def accumulate(
        self, widths: Sequence[Span], limit: Index, meanwhile: Callable[[], None]
    ) -> None:
        """Sum the terms below `limit`. `meanwhile` runs while the first slices are on their way."""
        code, (first, _) = self._code, self._rings
        stages, slicing, depth_axes = first.stages, first.slicing, first.operand.depth_axes

        def request(number: Index, side: int) -> None:
            terms = Span(depth_axes, slicing.start(number), limit)
            self._rings[side].request(number % stages, widths[side], terms)
            if side == 1:
                ptx.commit_copies(code)

        ahead = Axis.fresh(stages - 1)
        with code.loop(ahead) if slicing.period == 1 else code.unrolled(ahead):
            request(ahead.index, 0)
            request(ahead.index, 1)
            self._deliver()
        meanwhile()
        with code.unrolled(*self.layout.registers):
            code.assign([(self.total, Const(0, self.total.dtype))])
        held = self._fragment_registers(), self._fragment_registers()
        self._start_slice(held[0], Index.of(0))

        steps = slicing.depth // first.operand.fragment_depth // self._block.teams
        terms = slicing.depth * slicing.period
        turn, phase = Axis.fresh(volume(depth_axes).ceil_div(terms)), Axis.fresh(slicing.period)
        with code.loop(turn, limit.ceil_div(terms)), code.unrolled(phase):
            number = flatten((turn, phase))
            for step in range(steps - 1):
                self._load(held[(step + 1) % 2], number, step + 1)
                # Apart where they can be, since copies hold up the fragments queued behind them.
                for side in (side for side in (0, 1) if step == min(side, steps - 2)):
                    request(number + (stages - 1), side)
                self._multiply(held[step % 2])
            if stages == 2:
                self._deliver()
            self._start_slice(held[0], number + 1)
            self._multiply(held[1])
            if stages > 2:
                self._deliver()
        ptx.wait_for_copies(code, 0)

    def exchange(self, layout: Layout, sums: Load) -> None:
        """Add up the teams' totals in the rings' memory, and deal them out as `layout` says."""
        code, block = self._code, self._block
        code.barrier()
        code.overlay()
        size = block.teams * block.rows * block.exchange_pitch
        shared = code.array("totals", self.total.dtype, size, scope="shared")

        def place(team: Index | int, position: Sequence[Index]) -> Load:
            row, column = position
            return shared[(row + team * block.rows) * block.exchange_pitch + column]

        write_tile(code, self.layout.tile, [(place(self._team, self.layout.position), self.total)])
        code.barrier()
        for team in range(block.teams):
            part = place(team, layout.position)
            write_tile(code, layout.tile, [(sums, apply("add", sums, part) if team else part)])

    def _deliver(self) -> None:
        for ring in self._rings:
            ring.deliver()

    def _fragment_registers(self) -> list[Tensor]:
        return [self._code.array("fragment", "uint32", 4 * n) for n in self._block.fragments]

    def _start_slice(self, held: Sequence[Tensor], number: Index) -> None:
        ptx.wait_for_copies(self._code, self._rings[0].stages - 2)
        # After this every warp has this slice, and has loaded all it needs of the one before.
        self._code.barrier()
        self._load(held, number, 0)

    def _load(self, held: Sequence[Tensor], number: Index, step: int) -> None:
        depth = self._team + step * self._block.teams
        for side, (ring, registers) in enumerate(zip(self._rings, held, strict=True)):
            each = Axis.fresh(self._block.fragments[side])
            with self._code.unrolled(each):
                width = self._warp[side].index * each.extent + each
                target = registers[each.index * 4]
                ring.load(target, number % ring.stages, width, depth, left=side == 0)

    def _multiply(self, held: Sequence[Tensor]) -> None:
        """Each fragment of the left operand with each of the right."""
        code, totals, pairs = self._code, self.total.tensor, self._block.fragments[1] * 2
        dtypes = [ring.operand.value.dtype for ring in self._rings]
        left_type, right_type = map(multiplied_as, dtypes)
        for part in range(passes_over(dtypes[0])):
            left, right = (
                converted(code, self._device, dtype, registers, part)
                for dtype, registers in zip(dtypes, held, strict=True)
            )
            row, pair = Axis.fresh(self._block.fragments[0]), Axis.fresh(pairs)
            with code.unrolled(row, pair):
                upper = (row.index * 2 * pairs + pair) * 2
                both = totals[upper], totals[upper + pairs * 2]
                operands = left[row.index * 4], right[pair.index * 2]
                ptx.multiply(code, left_type, *both, *operands, right_type)
