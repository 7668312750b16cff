"""Brings an operand of the tensor cores through shared memory, a slice at a time.

An operand has a *depth*, which is summed over, and a *width*, which is not. A slice is stored as
lines of 16-byte chunks, along whichever of the two is contiguous in global memory. The chunks of
each line are permuted, so that the eight lines of a matrix fall in different banks.

`ldmatrix` can transpose only 16-bit elements. Others that lie along the width are loaded in pairs:
a lane gets places `2g` and `2g + 1` of a fragment's width, where the cores expect `g` and `g + 8`.
That only reorders the results.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from fusetir.analysis.accesses import VECTOR_BYTES, in_vectors, largest, step, vector_width
from fusetir.analysis.products import window_of
from fusetir.backends.gpu.counting import VectorWork
from fusetir.backends.gpu.machine import LINE_BYTES, Work
from fusetir.backends.gpu.template import Grid
from fusetir.codegen import ptx
from fusetir.codegen.code import Code
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.codegen.layouts import Across, Layout, Span
from fusetir.codegen.staging import Staging
from fusetir.ir.dtypes import bytes_of
from fusetir.ir.index import Axis, Index, flatten, volume
from fusetir.ir.node import Substitution, derived
from fusetir.ir.safety import as_padded_load
from fusetir.ir.values import FromIndex, Load, Value, apply, loads_in

CHUNK = 8
"""Half-precision elements in 16 bytes."""
FRAGMENT = 16
"""The width of what one `ldmatrix` loads, and its depth in half precision."""
DEPTHS = (64, 32)
"""Half-precision terms in a slice of a product."""
ROW_LANES = 4
"""Of a warp, that share each row of the tensor cores' results."""

CHUNK_LINES = CUDA_WARP * CHUNK * 2 // LINE_BYTES
"""Cycles for a warp to move one chunk each, to or from shared memory."""
FRAGMENT_WORK = Work(instructions=2, lines=CHUNK_LINES)
"""One `ldmatrix`, and its address."""
PAIRS_WORK = Work(instructions=4)
"""More for a fragment that is loaded in pairs."""
SHORTEST_PIECED_LINE = 64
"""Elements. In a shorter line, most of a warp's pieces would not exist."""
GUARD = 3
"""Instructions."""
NARROW_COPY = 12
"""The same for a narrow copy along the depth. The sum ends within a slice, so every slice selects
the copy's address anew, in 64 bits and on a unit that has half the rate."""
PERIODIC_GATHER = 6
"""Instructions for each element under a period: a test, a load, and packing it into a chunk."""


class Order(Enum):
    """How a slice is dealt out to threads."""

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
    may_lie_along_width: bool = True
    """False for one whose width must be reordered."""

    @derived
    def itemsize(self) -> int:
        return bytes_of(self.value.dtype)

    @property
    def chunk(self) -> int:
        """Elements in one."""
        return VECTOR_BYTES // self.itemsize

    @property
    def fragment_depth(self) -> int:
        return ptx.MULTIPLIED_BYTES // self.itemsize

    @property
    def depths(self) -> tuple[int, ...]:
        """Of slices that take as many bytes as those of `DEPTHS`."""
        return tuple(depth * self.chunk // CHUNK for depth in DEPTHS)

    @property
    def is_paired(self) -> bool:
        return self.order is Order.ALONG_WIDTH and self.chunk != CHUNK

    @property
    def loading_work(self) -> Work:
        """For one fragment."""
        return FRAGMENT_WORK.plus(PAIRS_WORK, self.is_paired)

    @derived
    def is_copied(self) -> bool:
        """Whether its pieces are likely to go straight from memory, needing no registers."""
        load = self._load
        if load is None or not as_padded_load(self.value) or self.order is Order.GATHERED:
            return False
        is_whole = vector_lanes(load, self._line, self.piece) == self.piece
        return is_whole and self.piece * self.itemsize in ptx.COPY_SIZES

    @property
    def has_narrow_copies(self) -> bool:
        """Whether it is copied along its depth, in less than chunks."""
        return self.is_copied and self.order is Order.ALONG_DEPTH and self.piece < self.chunk

    @derived
    def order(self) -> Order:
        load = self._load
        if load is None or not self.width_axes or step(load, self.width_axes[-1]) not in (1, 2):
            return Order.ALONG_DEPTH
        fewest = 2 if self.value is load and len(self.depth_axes) == 1 else 4
        has_vectors = self.may_lie_along_width and vector_lanes(load, self.width_axes) >= fewest
        return Order.ALONG_WIDTH if has_vectors else Order.GATHERED

    @derived
    def piece(self) -> int:
        """Neighbouring elements that one thread takes. Usually they are a chunk.

        But the chunks of unaligned lines would take many loads, each spread over many cache lines.
        """
        load, line = self._load, self._line
        if load is None or self.order is Order.GATHERED or len(self.depth_axes) != 1:
            return self.chunk
        if step(load, line[-1]) != 1 or volume(line).bounds[1] < SHORTEST_PIECED_LINE:
            return self.chunk
        return vector_lanes(load, line, self.chunk)

    @derived
    def window(self) -> int:
        return window_of(self.value, self.depth_axes)

    def work(
        self, width: int, slicing: Slicing, threads: int, *, is_periodic: bool = False
    ) -> Work:
        """Of one thread, to bring a slice into shared memory."""
        if self.order is Order.GATHERED:
            count = self._piece.work().instructions
            if is_periodic:
                count = self.chunk * PERIODIC_GATHER + self._piece.on_loaded_values
            # A warp's elements straddle two lines, and the first-level cache serves overlaps.
            loads = self.chunk * len(self._piece.loaded)
            piece = Work(count, 2 * loads, self.itemsize * loads / math.sqrt(self.window))
        else:
            run = slicing.depth if slicing.period == 1 else slicing.run
            line = width if self.order is Order.ALONG_WIDTH else run
            piece = self._piece.work(line // self.piece)
        if self.piece < self.chunk:
            # Each access has a guard of its own, and straddles two cache lines.
            piece = piece.plus(Work(NARROW_COPY if self.has_narrow_copies else GUARD, piece.lines))
        if not self.is_copied:
            piece = piece.plus(Work(1, CHUNK_LINES * self.piece / self.chunk))
        return Work().plus(piece, width * slicing.depth / self.piece / threads)

    @property
    def _line(self) -> tuple[Axis, ...]:
        return self.width_axes if self.order is Order.ALONG_WIDTH else self.depth_axes

    @derived
    def _load(self) -> Load | None:
        return largest(loads_in([self.value]))

    @derived
    def _piece(self) -> VectorWork:
        width, depth = self.width_axes, self.depth_axes
        lines, line = (depth, width) if self.order is Order.ALONG_WIDTH else (width, depth)
        if volume(line).exact_div(self.piece) is None and self.order is not Order.GATHERED:
            # Each line starts a piece afresh, wherever the one before it ended.
            return VectorWork([self.value], line, self.piece, loops=lines)
        return VectorWork([self.value], lines + line, self.piece)


def vector_lanes(access: Load, axes: Sequence[Axis], chunk: int = CHUNK) -> int:
    """How many elements of a chunk along `axes` one instruction can move."""
    return vector_width(*in_vectors(access, axes, chunk))


def result_layout(
    grid: Grid,
    warps: Sequence[Across],
    row: Axis,
    columns: int,
    lanes: int = 2,
    *,
    pairs_rows: bool = False,
) -> Layout:
    """Where the tensor cores leave a warp's results: 8 rows for each point of `row`, by `columns`.

    `warps` places the warp along both. The cores give a thread pairs; wider `lanes` are for
    kernels that reorder the columns to suit. `pairs_rows` is for a left operand that is paired.
    """
    thread, eighth = grid.x.index, CUDA_WARP // ROW_LANES
    group = Across(thread // ROW_LANES, eighth)
    return Layout.of(
        [warps[0], row.extent.typical // 2, group, 2] if pairs_rows else [warps[0], row, group],
        [warps[1], columns // (ROW_LANES * lanes), Across(thread % ROW_LANES, ROW_LANES), lanes],
    )


def paired_results(results: Load, lane: Axis) -> Load:
    """`results` with 4 lanes, where a right operand that is paired leaves them.

    The cores put a lane's even columns in two neighbouring registers, and the odd in the next two.
    """
    return Substitution({lane: lane.index % 2 * 2 + lane.index // 2})(results)


def alternating_halves(place: Index) -> Index:
    """Each eight in the order 0 4 1 5 2 6 3 7.

    Of eight terms in TF32, the cores want `t` and `t + 4` of a lane, and those become neighbours.
    """
    return place // 8 * 8 + place % 2 * 4 + place % 8 // 2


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
        self.operand, self.chunk = operand, operand.chunk
        self.slicing, self.stages = slicing, stages
        size = stages * width * slicing.depth
        self.shared = code.array("slices", operand.value.dtype, size, scope="shared", widened=False)
        is_turned, sides = self.order is Order.ALONG_WIDTH, (width, slicing.depth)
        self.lines, self.pitch = sides[::-1] if is_turned else sides
        self._layout = self._dealt()
        across, down = (self._layout.transposed if is_turned else self._layout).position
        down = self._term_in_line(down) if operand.is_paired else down
        position = reorder(across) if reorder else across, slicing.term(down)
        layout = replace(self._layout, position=position)
        self._staging = Staging(code, place(operand.value), layout, may_copy=True)

    def request(self, stage: Index, width: Span, depth: Span) -> None:
        """Start to fill `stage`. `deliver` must follow."""
        line, within = self._layout.position
        target = self.shared[self._address(stage, line, within // self.chunk) + within % self.chunk]
        self._staging.request((width, depth), target)

    def deliver(self) -> None:
        self._staging.deliver()

    def load(
        self, registers: Load, stage: Index, width: Index, depth: Index, *, left: bool
    ) -> None:
        """Load the fragment at `width` and `depth` into four registers.

        A left operand's are for one `ptx.multiply`, and a right one's for two.
        """
        if self.operand.is_paired:
            load_pairs = self._load_words if self.operand.itemsize == 4 else self._load_bytes
            halves = Axis.fresh(2), Axis.fresh(2)
            value = load_pairs(stage, width, depth, halves[0].index, halves[1].index)
            register = registers.offset + flatten(halves[::-1] if left else halves)
            with self.code.unrolled(*halves):
                self.code.assign([(registers.tensor[register], value)])
            return
        lane = self.grid.x.index
        first, second = lane // 8 % 2, lane // 16
        across, down = (first, second) if left else (second, first)
        eighths = [width * 2 + across, depth * 2 + down]
        transposed = self.order is Order.ALONG_WIDTH
        line, chunk = reversed(eighths) if transposed else eighths
        source = self.shared[self._address(stage, line * 8 + lane % 8, chunk)]
        ptx.load_matrices(self.code, registers, source, transposed=transposed)

    def _load_words(
        self, stage: Index, width: Index, depth: Index, across: Index, down: Index
    ) -> Value:
        """Fetch a fragment of float32, and return its register for a half of each dimension."""
        lane, half, pair = self.grid.x.index, Axis.fresh(2), Axis.fresh(2)
        words, group = self.code.array("words", "float32", 4), lane // ROW_LANES
        line = depth * 8 + lane % ROW_LANES * 2 + half
        source = self._address(stage, line, width * 4 + group // 2) + group % 2 * 2 + pair
        with self.code.unrolled(half):
            self.code.copy_vector(words[flatten((half, pair))], self.shared[source], pair, 2)
        return apply("tirx.reinterpret", words[down * 2 + across], dtype="uint32")

    def _load_bytes(
        self, stage: Index, width: Index, depth: Index, across: Index, down: Index
    ) -> Value:
        """The same for bytes. A transposed word has two places of the width, for two terms."""
        words = self.code.array("words", "uint32", 4)
        source = self._address(stage, depth * CUDA_WARP + self.grid.x, width)
        ptx.load_matrices(self.code, words[0], self.shared[source], transposed=True)
        even_or_odd = apply("cast", FromIndex(across * 0x1111 + 0x6420, "int32"), dtype="uint32")
        return ptx.permute_bytes(words[down * 2], words[down * 2 + 1], even_or_odd)

    def _term_in_line(self, line: Index) -> Index:
        """The order of a paired slice's lines, in which those that are read together are apart in
        the banks, and a lane gets the terms that the cores expect of it."""
        if self.operand.itemsize == 4:
            return alternating_halves(line)
        return line // 16 * 16 + line % 8 // 2 * 4 + line // 8 % 2 * 2 + line % 2

    def _dealt(self) -> Layout:
        """The line of a slice that each of a thread's elements is in, and where in it."""
        threads = self.grid.threads
        if self.order is not Order.GATHERED:
            return Layout.dealt(self.lines, self.pitch, threads, self.operand.piece)
        teams, chunk = Index.of(threads.count).typical // self.lines, self.chunk
        return Layout.of(
            [Across(threads.index % self.lines, self.lines)],
            [Across(threads.index // self.lines, teams), self.pitch // chunk // teams, chunk],
        )

    def _address(self, stage: Index, line: Index, chunk: Index) -> Index:
        spread = math.gcd(self.pitch // self.chunk, 8)
        # With only the low digit permuted, chunks 8 apart share a register for their address.
        parts = (FromIndex(part % spread, "int32") for part in (chunk, line // (8 // spread)))
        permuted = chunk // spread * spread + apply("bit_xor", *parts)
        return (stage * self.lines + line) * self.pitch + permuted * self.chunk
