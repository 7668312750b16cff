"""Brings an operand of the tensor cores through shared memory, a slice at a time.

An operand has a *depth*, which is summed over, and a *width*, which is not. A slice is stored as
lines of 16-byte chunks, along whichever of the two is contiguous in global memory. The chunks of
each line are permuted, so that the eight lines of a matrix fall in different banks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from fusetir.analysis.accesses import in_vectors, largest, step, vector_width
from fusetir.analysis.products import window_of
from fusetir.backends.gpu.counting import VectorWork
from fusetir.backends.gpu.machine import LINE_BYTES, Work
from fusetir.backends.gpu.template import Grid
from fusetir.codegen import ptx
from fusetir.codegen.code import Code
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.codegen.layouts import Across, Layout, Span
from fusetir.codegen.staging import Staging
from fusetir.ir.index import Axis, Index, volume
from fusetir.ir.node import Substitution, derived
from fusetir.ir.safety import as_padded_load
from fusetir.ir.values import FromIndex, Load, Value, apply, loads_in

CHUNK = 8
"""Half-precision elements in 16 bytes."""
FRAGMENT = 16
"""The side of the square that one `ldmatrix` loads."""
DEPTHS = (64, 32)
"""Terms in a slice of a product."""
ROW_LANES = 4
"""Of a warp, that share each row of the tensor cores' results."""

CHUNK_LINES = CUDA_WARP * CHUNK * 2 // LINE_BYTES
"""Cycles for a warp to move one chunk each, to or from shared memory."""
FRAGMENT_WORK = Work(instructions=2, lines=CHUNK_LINES)
"""One `ldmatrix`, and its address."""
PERIODIC_GATHER = 6
"""Instructions for each element under a period: a test, a load, and packing it into a chunk."""


class Order(Enum):
    """How a slice is dealt out to threads, each of which takes whole chunks."""

    ALONG_DEPTH = auto()
    ALONG_WIDTH = auto()
    GATHERED = auto()
    """Contiguous along the width, but not in vectors, as an image under a sliding window is.
    Neighbouring threads take neighbouring elements, and each gathers a chunk along the depth."""


@dataclass(frozen=True)
class Slicing:
    """Which terms of the sum each slice holds. Both operands must agree.

    Usually a slice is consecutive terms. With a `period`, that many slices take turns at runs of
    terms, so that each run of a slice starts at the same place in a sliding window:

        period 3, 2 runs in a slice:    the runs belong to slices  0 1 2 0 1 2  3 4 5 3 4 5

    With the period's loop unrolled, a gather's offsets and its tests of padding are then constants
    and invariants. A 3x3 convolution's loop has 10 instructions for each element, and not 40.
    """

    depth: int
    period: int = 1
    run: int = CHUNK

    def start(self, number: Index) -> Index:
        """The first term that slice `number` holds."""
        return number // self.period * self.period * self.depth + number % self.period * self.run

    def term(self, offset: Index) -> Index:
        """How far from its start the term lies that a slice holds at `offset`."""
        return offset // self.run * self.period * self.run + offset % self.run


@dataclass(frozen=True)
class Operand:
    value: Value
    width_axes: tuple[Axis, ...]
    depth_axes: tuple[Axis, ...]

    @derived
    def is_copied(self) -> bool:
        """Whether its chunks are likely to go straight from memory, needing no registers."""
        load, order = self._load, self.order
        if load is None or not as_padded_load(self.value) or order is Order.GATHERED:
            return False
        axes = self.width_axes if order is Order.ALONG_WIDTH else self.depth_axes
        return vector_lanes(load, axes) == CHUNK

    @derived
    def order(self) -> Order:
        load = self._load
        if load is None or not self.width_axes or step(load, self.width_axes[-1]) not in (1, 2):
            return Order.ALONG_DEPTH
        return Order.ALONG_WIDTH if vector_lanes(load, self.width_axes) > 2 else Order.GATHERED

    @derived
    def window(self) -> int:
        return window_of(self.value, self.depth_axes)

    def work(
        self, width: int, slicing: Slicing, threads: int, *, is_periodic: bool = False
    ) -> Work:
        """Of one thread, to bring a slice into shared memory."""
        if self.order is Order.GATHERED:
            count = self._chunk.work().instructions
            if is_periodic:
                count = CHUNK * PERIODIC_GATHER + self._chunk.on_loaded_values
            # A warp's elements straddle two lines, and the first-level cache serves overlaps.
            loads = CHUNK * len(self._chunk.loaded)
            chunk = Work(count, 2 * loads, 2 * loads / math.sqrt(self.window))
        else:
            run = slicing.depth if slicing.period == 1 else slicing.run
            chunk = self._chunk.work((width if self.order is Order.ALONG_WIDTH else run) // CHUNK)
        if not self.is_copied:
            chunk = chunk.plus(Work(1, CHUNK_LINES))
        return Work().plus(chunk, width * slicing.depth / CHUNK / threads)

    @derived
    def _load(self) -> Load | None:
        return largest(loads_in([self.value]))

    @derived
    def _chunk(self) -> VectorWork:
        width, depth = self.width_axes, self.depth_axes
        lines, line = (depth, width) if self.order is Order.ALONG_WIDTH else (width, depth)
        if volume(line).exact_div(CHUNK) is None and self.order is not Order.GATHERED:
            # Each line starts a chunk afresh, wherever the one before it ended.
            return VectorWork([self.value], line, CHUNK, loops=lines)
        return VectorWork([self.value], lines + line, CHUNK)


def vector_lanes(access: Load, axes: Sequence[Axis]) -> int:
    """How many elements of a chunk along `axes` one instruction can move."""
    return vector_width(*in_vectors(access, axes, CHUNK))


def result_layout(
    grid: Grid, warps: Sequence[Across], row: Axis, columns: int, lanes: int = 2
) -> Layout:
    """Where the tensor cores leave a warp's results: 8 rows for each point of `row`, by `columns`.

    `warps` places the warp along both. The cores give a thread pairs; wider `lanes` are for
    kernels that reorder the columns to suit.
    """
    thread, eighth = grid.x.index, CUDA_WARP // ROW_LANES
    return Layout.of(
        [warps[0], row, Across(thread // ROW_LANES, eighth)],
        [warps[1], columns // (ROW_LANES * lanes), Across(thread % ROW_LANES, ROW_LANES), lanes],
    )


class Ring:
    """An operand's slices in shared memory. `grid.x` is a warp's lanes."""

    def __init__(
        self,
        code: Code,
        grid: Grid,
        operand: Operand,
        width: int,
        slicing: Slicing,
        stages: int,
        place: Substitution,
        reorder: Callable[[Index], Index] | None = None,
    ) -> None:
        """`place` fixes the batch. `reorder` gives the position along the width of each line."""
        self.code, self.grid, self.order = code, grid, operand.order
        size = stages * width * slicing.depth
        self.shared = code.array("slices", operand.value.dtype, size, scope="shared", widened=False)
        is_turned, sides = self.order is Order.ALONG_WIDTH, (width, slicing.depth)
        self.lines, self.pitch = sides[::-1] if is_turned else sides
        self._layout = self._dealt()
        across, down = (self._layout.transposed if is_turned else self._layout).position
        position = reorder(across) if reorder else across, slicing.term(down)
        layout = replace(self._layout, position=position)
        self._staging = Staging(code, place(operand.value), layout, may_copy=True)

    def request(self, stage: Index, width: Span, depth: Span) -> None:
        """Start to fill `stage`. `deliver` must follow."""
        (line, within), lane = self._layout.position, self._layout.tile.lane
        target = self.shared[self._address(stage, line, within // CHUNK) + lane]
        self._staging.request((width, depth), target)

    def deliver(self) -> None:
        self._staging.deliver()

    def load(
        self, registers: Load, stage: Index, width: Index, depth: Index, *, left: bool
    ) -> None:
        """Load the square at fragment `width` and `depth` into four registers.

        A left operand's are one 16x16 operand of `ptx.multiply`, a right one's two of 16x8.
        """
        lane = self.grid.x.index
        first, second = lane // 8 % 2, lane // 16
        across, down = (first, second) if left else (second, first)
        eighths = [width * 2 + across, depth * 2 + down]
        transposed = self.order is Order.ALONG_WIDTH
        line, chunk = reversed(eighths) if transposed else eighths
        source = self.shared[self._address(stage, line * 8 + lane % 8, chunk)]
        ptx.load_matrices(self.code, registers, source, transposed=transposed)

    def _dealt(self) -> Layout:
        """The line of a slice that each of a thread's elements is in, and where in it."""
        threads = self.grid.threads
        if self.order is not Order.GATHERED:
            return Layout.dealt(self.lines, self.pitch, threads, CHUNK)
        teams = Index.of(threads.count).typical // self.lines
        return Layout.of(
            [Across(threads.index % self.lines, self.lines)],
            [Across(threads.index // self.lines, teams), self.pitch // CHUNK // teams, CHUNK],
        )

    def _address(self, stage: Index, line: Index, chunk: Index) -> Index:
        spread = math.gcd(self.pitch // CHUNK, 8)
        # With only the low digit permuted, chunks 8 apart share a register for their address.
        parts = (FromIndex(part % spread, "int32") for part in (chunk, line // (8 // spread)))
        permuted = chunk // spread * spread + apply("bit_xor", *parts)
        return (stage * self.lines + line) * self.pitch + permuted * CHUNK
