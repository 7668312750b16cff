"""Half-precision or TF32 attention on tensor cores.

The totals of the first product are laid out as the second wants its left operand, so the weights
need only be rounded. The queries stay in registers, or else in shared memory.

With two stages, the next keys and values are copied while these are used, and a turn has one
barrier. With one, the values are copied while the keys are used, and the other way round.

In TF32 the two layouts differ, so the keys are reordered in shared memory to make up for that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusetir.analysis.accesses import VECTOR_BYTES, points
from fusetir.analysis.products import depth_axes
from fusetir.backends.gpu.components.attention import (
    HEAD_TOO_LARGE,
    WARP_QUERIES,
    ZERO,
    AttentionTemplate,
    AttentionWriter,
    Turns,
    padded,
)
from fusetir.backends.gpu.components.fragments import conversion_work, converted, rounded_to_tf32
from fusetir.backends.gpu.components.products import NO_TENSOR_CORES, sides_for
from fusetir.backends.gpu.components.slices import (
    DEPTHS,
    FRAGMENT,
    ROW_LANES,
    Operand,
    Order,
    Ring,
    Slicing,
    alternating_halves,
    paired_results,
)
from fusetir.backends.gpu.counting import VectorWork
from fusetir.backends.gpu.machine import SHARED_BYTES, SHARED_BYTES_RESERVED, Work
from fusetir.backends.gpu.template import Grid
from fusetir.backends.template import power_of_two_from
from fusetir.codegen import ptx
from fusetir.codegen.code import Code
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.codegen.layouts import Span
from fusetir.codegen.tiles import REGISTER_BYTES, write_tile
from fusetir.ir.dtypes import is_narrow
from fusetir.ir.index import Axis, Index, flatten, unflatten
from fusetir.ir.node import Substitution, derived
from fusetir.ir.values import Load, Tensor, apply, below, declared_as
from fusetir.partition.backend import Candidate
from fusetir.report import Reason

SHAPES = (4, 32), (4, 16), (2, 16)
"""Warps, and the queries of each."""
MOST_SLICE_BYTES = 16 << 10
"""Of a slice of keys or of values, so that both fit in shared memory."""
MOST_LIVE = 184
"""Registers of data, beside which a thread's addresses still fit."""
GUARD_REGISTERS = 64
"""For the copies of a slice that may be cut, in TF32. Half precision has half as many."""
ROUNDING_REGISTERS = 16
"""For the fragments that are rounded to TF32 ahead of their use."""
RESIDENT_WARPS = 8
"""That a processor has registers for, however many each takes."""
AHEAD_REGISTERS = 24
"""That ptxas also takes, if it can, to load fragments ahead."""


class Shape(NamedTuple):
    warps: int
    height: int
    """Queries of one warp."""
    keys: int
    holds_queries: bool
    """In registers. If not, they are loaded from shared memory for each slice of keys."""

    @property
    def queries(self) -> int:
        return self.warps * self.height

    @property
    def threads(self) -> int:
        return self.warps * CUDA_WARP

    @property
    def scores(self) -> int:
        """Of one thread."""
        return self.height * self.keys // CUDA_WARP


class Slice(NamedTuple):
    """An operand, with the sides that it has in shared memory."""

    operand: Operand
    width: int
    depth: int

    @property
    def bytes(self) -> int:
        return self.width * self.depth * self.operand.itemsize


class TensorAttention(AttentionTemplate):
    """A tile that `reloads` its queries keeps them in shared memory."""

    name = "tensor-attention"
    uses_tensor_cores = True

    def why_not(self) -> Reason | None:
        reason = super().why_not() or (None if self.on_tensor_cores else NO_TENSOR_CORES)
        return reason or (None if self._shapes else HEAD_TOO_LARGE)

    def candidates(self) -> Iterator[Candidate]:
        sides = sides_for(self.found.queries, [shape.queries for shape in self._shapes])
        return (self._priced(shape) for shape in self._shapes if shape.queries in sides)

    def write(self, code: Code, grid: Grid, candidate: Candidate) -> None:
        _Writer(code, grid, self, candidate).write()

    @derived
    def operands(self) -> tuple[Operand, Operand, Operand]:
        """The query, the key and the value."""
        found, (query, key, value) = self.found, self.found.for_cores or ()
        head, is_half = depth_axes(found.dot), is_narrow(query.dtype)
        return (
            Operand(query, found.queries, head, may_lie_along_width=is_half),
            Operand(key, found.output.axes, head, may_lie_along_width=is_half),
            Operand(value, found.features, found.output.axes),
        )

    @property
    def packed(self) -> int:
        """Elements of an operand in one register."""
        return REGISTER_BYTES // self.operands[0].itemsize

    def slices(self, queries: int, keys: int) -> tuple[Slice, Slice, Slice]:
        sizes = points(self.found.dot.axes), points(self.found.features)
        head, features = (max(power_of_two_from(size), min(DEPTHS)) for size in sizes)
        query, key, value = self.operands
        return Slice(query, queries, head), Slice(key, keys, head), Slice(value, features, keys)

    @derived
    def _shapes(self) -> list[Shape]:
        """Each arrangement of warps, with the most keys that it has room and use for."""
        length, shapes = self.found.output.length.bounds[1], list[Shape]()
        counts = dict.fromkeys(DEPTHS + self.operands[1].depths)
        for warps, height in SHAPES:
            every = (Shape(warps, height, n, holds) for n in counts for holds in (True, False))
            staged = list(filter(self._can_stage, every))
            fitting = list(filter(self._fits_registers, staged))
            # The widest heads may take all the registers that there are, whatever the slice.
            shortest = staged[-1:] if height == WARP_QUERIES else []
            useful = [shape for shape in fitting if shape.keys < 2 * length]
            shapes += (useful or sorted(fitting, key=lambda shape: shape.keys) or shortest)[:1]
        return shapes

    def _fits_registers(self, shape: Shape) -> bool:
        found, needed = self.found, self._live_registers(shape)
        if self.band is not None or found.output.stop.exact_div(max(DEPTHS)) is None:
            # A slice that is cut holds its scores twice, and each of its copies has a guard.
            needed += max(shape.scores, GUARD_REGISTERS // self.packed)
        elif self.reads_a_mask:
            needed += shape.scores * 3 // 4
        if self.packed == 1:
            # Where rounding takes several instructions, ptxas starts on a whole slice at once.
            whole = self.slices(shape.queries, shape.keys)[1].bytes // REGISTER_BYTES // CUDA_WARP
            needed += ROUNDING_REGISTERS if self.device.rounds_to_tf32 else whole
        return needed <= MOST_LIVE

    def _can_stage(self, shape: Shape) -> bool:
        """Whether the slices fit, and can be dealt out to the threads evenly."""
        query, *others = self.slices(shape.queries, shape.keys)
        is_even = all(
            each.bytes >= shape.threads * VECTOR_BYTES
            and (each.operand.order is not Order.GATHERED or each.width <= shape.threads)
            for each in (query, *others)
        )
        fits = self._shared_bytes(shape, stages=1) <= self.device.most_shared_bytes
        return is_even and fits and all(each.bytes <= MOST_SLICE_BYTES for each in others)

    def _shared_bytes(self, shape: Shape, stages: int) -> int:
        query, key, value = self.slices(shape.queries, shape.keys)
        return (0 if shape.holds_queries else query.bytes) + stages * (key.bytes + value.bytes)

    def _live_registers(self, shape: Shape) -> int:
        """With those for a slice that cannot be copied straight to shared memory."""
        found, (_, *slices) = self.found, self.slices(shape.queries, shape.keys)
        # For each query: its outputs, its scores, its peak and total, and its own features.
        row = padded(found.features) + shape.keys + 2 * ROW_LANES
        row += padded(found.dot.axes) // self.packed if shape.holds_queries else 0
        held = max((each.bytes for each in slices if not each.operand.is_copied), default=0)
        return row * shape.height // CUDA_WARP + held // REGISTER_BYTES // shape.threads

    def _stages(self, shape: Shape) -> int:
        is_copied = all(operand.is_copied for operand in self.operands[1:])
        room = min(
            SHARED_BYTES * shape.warps // RESIDENT_WARPS - SHARED_BYTES_RESERVED,
            self.device.most_shared_bytes,
        )
        return 2 if is_copied and self._shared_bytes(shape, 2) <= room else 1

    def _priced(self, shape: Shape) -> Candidate:
        stages = self._stages(shape)
        work = self.work(shape.keys, self._turn(shape, stages), shape.height)
        tile = {"queries": shape.queries, "keys": shape.keys}
        return self.priced(
            tile if shape.holds_queries else tile | {"reloads": 1},
            (CUDA_WARP, shape.warps),
            work.plus(self._fetching_queries(shape)),
            live_registers=self._live_registers(shape) + AHEAD_REGISTERS,
            shared_bytes=self._shared_bytes(shape, stages),
            stages=stages,
        )

    def _turn(self, shape: Shape, stages: int) -> Work:
        """To fetch and multiply one slice of keys, and one of values."""
        query, *slices = self.slices(shape.queries, shape.keys)
        head, features = padded(self.found.dot.axes), padded(self.found.features)
        converting = conversion_work(query.operand.value.dtype, self.device)
        area, multiplies = FRAGMENT * query.operand.fragment_depth, 2 * shape.height // WARP_QUERIES
        work = Work(exchanges=2 / stages, prefetches=2 / stages)
        for (operand, width, depth), size in zip(slices, (head, features), strict=True):
            each = Work(multiplies, multiplies=multiplies).plus(operand.loading_work)
            work = work.plus(each.plus(converting), shape.keys * size // area)
            work = work.plus(operand.work(width, Slicing(depth), shape.threads))
        if shape.holds_queries:
            return work
        return work.plus(query.operand.loading_work.plus(converting), shape.height * head // area)

    def _fetching_queries(self, shape: Shape) -> Work:
        query, width, depth = self.slices(shape.queries, shape.keys)[0]
        if not shape.holds_queries:
            return query.work(width, Slicing(depth), shape.threads)
        fetching = VectorWork([query.value], query.width_axes + query.depth_axes, self.packed)
        registers = shape.height * padded(query.depth_axes) / self.packed / CUDA_WARP
        return Work().plus(fetching.work(ROW_LANES).plus(Work(3)), registers)


class _Writer(AttentionWriter):
    def __init__(
        self, code: Code, grid: Grid, template: TensorAttention, candidate: Candidate
    ) -> None:
        tile, self.stages, self.device = candidate.tile, candidate.stages, template.device
        query, key, value = template.slices(tile["queries"], tile["keys"])
        self.query, self.dtype, self.packed = (
            query.operand,
            query.operand.value.dtype,
            template.packed,
        )
        is_paired = value.operand.is_paired
        super().__init__(code, grid, template, tile, 4 if is_paired else 2, self.packed)
        if is_paired:
            self.outputs = paired_results(self.outputs, self.output_layout.tile.lane)
        # A key is placed within its slice, so that a copy's guard compares small numbers.
        self.requested, self.within = Axis.fresh(self.slices), Axis.fresh(self.keys)
        at_key = unflatten(flatten((self.requested, self.within)), self.found.output.axes)
        self.place = Substitution(self.at_batch | at_key)
        self.key = self._ring(
            key, self.stages, None if is_narrow(self.dtype) else alternating_halves
        )
        self.value = self._ring(value, self.stages)
        self.whole_head = Span(self.query.depth_axes)
        self.head = Axis.fresh(padded(self.query.depth_axes) // self.query.fragment_depth)
        self.square = Axis.fresh(self.row.extent // 2)
        """Runs over a warp's queries, 16 at a time."""
        holds = not tile.get("reloads")
        self.held = (
            self._fragments("query", self.square, self.head) if holds else self._ring(query, 1)
        )

    def start(self, turns: Turns) -> None:
        if isinstance(self.held, Ring):
            # These copies join the batch of the first keys.
            self.held.request(Index.of(0), self.queries, self.whole_head)
        for ring in (self.key, self.value)[: self.stages]:
            self._request(ring, turns, Index.of(0))
        if isinstance(self.held, Ring):
            self.held.deliver()
        else:
            self._hold_queries(self.held)

    def compute_scores(self, turns: Turns, step: Index) -> None:
        self._receive(self.key)
        if self.stages > 1:
            self._request(self.key, turns, step + 1)
        self._request(self.value, turns, step + (self.stages - 1))
        if self.stages == 1 and min(self.slices.bounds[1], turns.count.bounds[1]) == 1:
            # With no loop, TVM would lay values that come later over keys that are being read.
            self.value.deliver()
        with self.code.unrolled(self.head):
            queries = self._load_queries(self.held) if isinstance(self.held, Ring) else self.held
            self._multiply(self.scores.tensor, queries, self.key, step, self.head)
        if self.stages == 1:
            self._receive(self.value)
            self._request(self.key, turns, step + 1)

    def add_values(self, step: Index) -> None:
        depth = Axis.fresh(self.keys // self.query.fragment_depth)
        weights = self._fragments("weight", self.square)
        with self.code.unrolled(depth):
            self._pack(weights, self.scores.tensor, depth)
            self._multiply(self.outputs.tensor, weights, self.value, step, depth)

    def _ring(
        self, each: Slice, stages: int, reorder: Callable[[Index], Index] | None = None
    ) -> Ring:
        sides = each.width, Slicing(each.depth)
        return Ring(self.code, self.grid, each.operand, *sides, stages, self.place, reorder)

    def _hold_queries(self, fragments: Load) -> None:
        code, layout = self.code, self.layout(padded(self.whole_head.axes), self.packed)
        elements = layout.allocate(code, "element", "float32")
        tile, place = layout.over((self.queries, self.whole_head), self.at_batch)
        self.fill(elements, ZERO)
        write_tile(code, tile, [(elements, declared_as("float32", place(self.query.value)))])
        with code.unrolled(self.head):
            self._pack(fragments, elements.tensor, self.head)

    def _load_queries(self, ring: Ring) -> Load:
        """A warp's fragments at one depth."""
        fragments, width = (
            self._fragments("query", self.square),
            flatten((self.grid.y, self.square)),
        )
        with self.code.unrolled(self.square):
            ring.load(fragments, Index.of(0), width, self.head.index, left=True)
        return converted(self.code, self.device, self.dtype, fragments.tensor.base)[
            fragments.offset
        ]

    def _fragments(self, name: str, *axes: Axis) -> Load:
        """The first of four registers for each point of `axes`."""
        return self.code.array(name, "uint32", 4 * points(axes))[flatten(axes) * 4]

    def _request(self, ring: Ring, turns: Turns, step: Index) -> None:
        code = self.code
        with code.when(below(step, turns.count)):
            turn = self.turn_at(turns, step)
            code.known[self.requested] = code.evaluate(turn)
            left = code.clamped(self.key_stop - turn * self.keys, Index.of(self.keys + 1))
            is_whole = self.key_stop.exact_div(self.keys) is not None
            keys = Span((self.within,), stop=None if is_whole else left)
            features = Span(self.found.features)
            spans = (keys, self.whole_head) if ring is self.key else (features, keys)
            ring.request(step % self.stages, *spans)
            if self.stages > 1:
                # Its registers, if it needs any after all, hold only one slice.
                ring.deliver()
        ptx.commit_copies(code)

    def _receive(self, ring: Ring) -> None:
        """After this every warp has all that was requested, and is done with what it had."""
        if self.stages == 1:
            ring.deliver()
        ptx.wait_for_copies(self.code, 0)
        self.code.barrier()

    def _pack(self, fragments: Load, results: Tensor, depth: Axis) -> None:
        """Round the columns of `results` for fragment `depth`, to be a product's left operand."""
        half, row = Axis.fresh(2), Axis.fresh(2)
        with self.code.unrolled(self.square, half, row):
            register = fragments.tensor[fragments.offset + flatten((half, row))]
            first = results[flatten((self.square, row, depth, half)) * self.packed]
            if self.dtype == "float32":
                bits = apply("tirx.reinterpret", first, dtype="uint32")
                self.code.assign([(register, rounded_to_tf32(self.device, bits))])
            else:
                ptx.pack(self.code, self.dtype, register, first)

    def _multiply(self, totals: Tensor, left: Load, right: Ring, step: Index, depth: Axis) -> None:
        """Add `left`, times fragment `depth` of the whole of `right`, to `totals`."""
        code, per_row = self.code, totals.size // self.row.extent
        width, half = Axis.fresh(per_row // 4), Axis.fresh(2)
        fragment = code.array("fragment", "uint32", 4)
        with code.unrolled(width):
            right.load(fragment[0], step % self.stages, width.index, depth.index, left=False)
            fragment = converted(code, self.device, self.dtype, fragment)
            with code.unrolled(self.square, half):
                upper = self.square.index * 2 * per_row + flatten((width, half)) * 2
                both = totals[upper], totals[upper + per_row]
                ptx.multiply(code, self.dtype, *both, left, fragment[half.index * 2])
