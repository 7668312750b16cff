"""Half-precision attention on tensor cores.

The totals of the first product are laid out as the second wants its left operand, so the weights
need only be rounded. The queries stay in registers. Slices of keys and of values take turns in
shared memory, and as each is used up, a later one is copied into its place.
"""

from __future__ import annotations

from collections.abc import Iterator

from fusetir.analysis.accesses import points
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
from fusetir.backends.gpu.components.products import NO_TENSOR_CORES, sides_for
from fusetir.backends.gpu.components.slices import (
    CHUNK,
    DEPTHS,
    FRAGMENT,
    FRAGMENT_WORK,
    ROW_LANES,
    Operand,
    Order,
    Ring,
    Slicing,
)
from fusetir.backends.gpu.counting import VectorWork
from fusetir.backends.gpu.machine import Work
from fusetir.backends.gpu.template import Grid
from fusetir.backends.template import power_of_two_from
from fusetir.codegen import ptx
from fusetir.codegen.code import Code
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.codegen.layouts import Span
from fusetir.codegen.tiles import write_tile
from fusetir.ir.index import Axis, Index, flatten, unflatten
from fusetir.ir.node import Substitution, derived
from fusetir.ir.values import Load, Tensor, Value, below, declared_as
from fusetir.partition.backend import Candidate
from fusetir.report import Reason

SHAPES = (4, 32), (4, 16), (2, 16)
"""Warps, and the queries of each."""
MOST_SLICE = 64 * 128
"""Elements in a slice of keys or of values, so that both fit in shared memory."""
MOST_LIVE = 200
"""Registers of data, beside which a thread's addresses still fit."""
AHEAD_REGISTERS = 24
"""That ptxas also takes, if it can, to load fragments ahead."""
EDGE_REGISTERS = 48
"""Fewer if a mask or the end of the keys may cut a slice."""


class TensorAttention(AttentionTemplate):
    name = "tensor-attention"
    uses_tensor_cores = True

    def why_not(self) -> Reason | None:
        reason = super().why_not() or (None if self.on_tensor_cores else NO_TENSOR_CORES)
        return reason or (None if self._tiles_that_fit else HEAD_TOO_LARGE)

    def candidates(self) -> Iterator[Candidate]:
        tiles = self._tiles_that_fit
        sides = sides_for(self.found.queries, [warps * height for warps, height, _ in tiles])
        return (self._priced(*tile) for tile in tiles if tile[0] * tile[1] in sides)

    def write(self, code: Code, grid: Grid, candidate: Candidate) -> None:
        _Writer(code, grid, self, candidate).write()

    @derived
    def query(self) -> Value:
        return (self.found.halves or ())[0]

    @derived
    def operands(self) -> tuple[Operand, Operand]:
        found, (_, key, value) = self.found, self.found.halves or ()
        return (
            Operand(key, found.output.axes, depth_axes(found.dot)),
            Operand(value, found.features, found.output.axes),
        )

    def slices(self, keys: int) -> list[tuple[Operand, int, int]]:
        """The key and the value, each with its width and its depth in shared memory."""
        sizes = points(self.found.dot.axes), points(self.found.features)
        head, features = (max(power_of_two_from(size), min(DEPTHS)) for size in sizes)
        key, value = self.operands
        return [(key, keys, head), (value, features, keys)]

    @derived
    def _tiles_that_fit(self) -> list[tuple[int, int, int]]:
        """Each shape with the most keys that it has room and use for."""
        length, tiles = self.found.output.length.bounds[1], []
        has_edges = self.band or self.found.output.stop.exact_div(max(DEPTHS)) is None
        most = MOST_LIVE - (EDGE_REGISTERS if has_edges else 0)
        for warps, height in SHAPES:
            staged = [keys for keys in DEPTHS if self._can_stage(keys, warps * CUDA_WARP)]
            fitting = [n for n in staged if self._live_registers(warps, height, n) <= most]
            # The widest heads take all the registers that there are, whatever the slice.
            shortest = staged[-1:] if height == WARP_QUERIES else []
            useful = [keys for keys in fitting if keys < 2 * length] or fitting[-1:] or shortest
            tiles += [(warps, height, keys) for keys in useful[:1]]
        return tiles

    def _can_stage(self, keys: int, threads: int) -> bool:
        """Whether the slices fit, and can be dealt out to the threads evenly."""
        return all(
            threads * CHUNK <= width * depth <= MOST_SLICE
            and (operand.order is not Order.GATHERED or width <= threads)
            for operand, width, depth in self.slices(keys)
        )

    def _live_registers(self, warps: int, height: int, keys: int) -> int:
        """With those for a slice that cannot be copied straight to shared memory."""
        found, threads = self.found, warps * CUDA_WARP
        # For each query: its outputs, its scores, its own features, and its peak and total.
        row = padded(found.features) + keys + padded(found.dot.axes) // 2 + 2 * ROW_LANES
        held = (width * depth for each, width, depth in self.slices(keys) if not each.is_copied)
        return row * height // CUDA_WARP + max(held, default=0) // 2 // threads

    def _priced(self, warps: int, height: int, keys: int) -> Candidate:
        found, slices = self.found, self.slices(keys)
        stage_bytes = 2 * sum(width * depth for _, width, depth in slices)
        is_copied = all(operand.is_copied for operand in self.operands)
        stages = 2 if is_copied and 2 * stage_bytes < self.device.shared_bytes else 1
        head = padded(found.dot.axes)
        fragments = keys * (head + padded(found.features)) // FRAGMENT**2
        multiplies = 2 * fragments * height // WARP_QUERIES
        turn = Work(multiplies, multiplies=multiplies, exchanges=2).plus(FRAGMENT_WORK, fragments)
        for operand, width, depth in slices:
            staging = operand.work(width, Slicing(depth), warps * CUDA_WARP)
            turn = turn.plus(staging).plus(Work(prefetches=1 / (2 * stages - 1)))
        fetching = VectorWork([self.query], found.queries + self.operands[0].depth_axes, 2)
        once = Work().plus(fetching.work(ROW_LANES).plus(Work(3)), height * head / 2 / CUDA_WARP)
        return self.priced(
            {"queries": warps * height, "keys": keys},
            (CUDA_WARP, warps),
            self.work(keys, turn, height).plus(once),
            live_registers=self._live_registers(warps, height, keys) + AHEAD_REGISTERS,
            shared_bytes=stages * stage_bytes,
            stages=stages,
        )


class _Writer(AttentionWriter):
    def __init__(
        self, code: Code, grid: Grid, template: TensorAttention, candidate: Candidate
    ) -> None:
        super().__init__(code, grid, template, candidate.tile, feature_lanes=2)
        self.stages = candidate.stages
        # A key is placed within its slice, so that a copy's guard compares small numbers.
        self.requested, self.within = Axis.fresh(self.slices), Axis.fresh(self.keys)
        key = unflatten(flatten((self.requested, self.within)), self.found.output.axes)
        place = Substitution(self.at_batch | key)
        self.key, self.value = (
            Ring(code, grid, operand, width, Slicing(depth), self.stages, place)
            for operand, width, depth in template.slices(self.keys)
        )
        self.query, self.dtype = template.query, template.query.dtype
        self.whole_head = Span(template.operands[0].depth_axes)
        self.head = Axis.fresh(self.found.dot.length.ceil_div(FRAGMENT))
        self.square = Axis.fresh(self.row.extent // 2)
        """Runs over a warp's queries, 16 at a time."""
        self.held = self._fragments("query", self.square, self.head)

    def start(self, turns: Turns) -> None:
        for number in range(2 * self.stages - 1):
            self._request(self.value if number % 2 else self.key, turns, Index.of(number // 2))
        code, layout = self.code, self.layout(padded(self.whole_head.axes), 2)
        elements = layout.allocate(code, "element", "float32")
        tile, place = layout.over((self.queries, self.whole_head), self.at_batch)
        self.fill(elements, ZERO)
        write_tile(code, tile, [(elements, declared_as("float32", place(self.query)))])
        with code.unrolled(self.head):
            self._pack(self.held, elements.tensor, self.head)

    def compute_scores(self, turns: Turns, step: Index) -> None:
        self._receive(self.key)
        self._request(self.value, turns, step + (self.stages - 1))
        with self.code.unrolled(self.head):
            self._multiply(self.scores.tensor, self.held, self.key, step, self.head)
        self._receive(self.value)
        self._request(self.key, turns, step + self.stages)

    def add_values(self, step: Index) -> None:
        depth = Axis.fresh(self.keys // FRAGMENT)
        weights = self._fragments("weight", self.square)
        with self.code.unrolled(depth):
            self._pack(weights, self.scores.tensor, depth)
            self._multiply(self.outputs.tensor, weights, self.value, step, depth)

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
        """After this every warp has the ring's next slice, and is done with the other's last."""
        if self.stages == 1:
            ring.deliver()
        ptx.wait_for_copies(self.code, 2 * self.stages - 2)
        self.code.barrier()

    def _pack(self, fragments: Load, results: Tensor, depth: Axis) -> None:
        """Round the 16 columns of `results` at `depth`, to be the left operand of a product."""
        half, row = Axis.fresh(2), Axis.fresh(2)
        with self.code.unrolled(self.square, half, row):
            register = fragments.tensor[fragments.offset + flatten((half, row))]
            pair = results[flatten((self.square, row, depth, half)) * 2]
            ptx.pack(self.code, self.dtype, register, pair)

    def _multiply(self, totals: Tensor, left: Load, right: Ring, step: Index, depth: Axis) -> None:
        """Add `left`, times fragment `depth` of the whole of `right`, to `totals`."""
        code, per_row = self.code, totals.size // self.row.extent
        width, half = Axis.fresh(per_row // 4), Axis.fresh(2)
        fragment = code.array("fragment", "uint32", 4)
        with code.unrolled(width):
            right.load(fragment[0], step % self.stages, width.index, depth.index, left=False)
            with code.unrolled(self.square, half):
                upper = self.square.index * 2 * per_row + flatten((width, half)) * 2
                both = totals[upper], totals[upper + per_row]
                ptx.multiply(code, self.dtype, *both, left, fragment[half.index * 2])
