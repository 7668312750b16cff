"""Attention in float32 arithmetic: for float32 itself, and for GPUs before sm_80.

Queries, keys and values lie in shared memory as lines of features, which threads read four at a
time. The lanes of a row pass their weights round by shuffles.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusetir.analysis.products import depth_axes
from fusetir.backends.gpu.components.attention import (
    HEAD_TOO_LARGE,
    WARP_QUERIES,
    AttentionTemplate,
    AttentionWriter,
    Turns,
    padded,
    shuffled,
)
from fusetir.backends.gpu.components.products import TENSOR_CORES_ARE_FASTER
from fusetir.backends.gpu.components.slices import ROW_LANES
from fusetir.backends.gpu.counting import VectorWork
from fusetir.backends.gpu.machine import Work
from fusetir.backends.gpu.template import Grid
from fusetir.backends.template import TileChoices
from fusetir.codegen.code import Code
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.codegen.layouts import Across, Layout, Span
from fusetir.codegen.staging import Staging
from fusetir.codegen.tiles import Tile, write_tile
from fusetir.ir.index import Axis, Index, flatten
from fusetir.ir.node import Substitution
from fusetir.ir.values import FromIndex, Load, Value, apply
from fusetir.partition.backend import Candidate
from fusetir.report import Reason

RUN = 4
"""Features in one read. A line has one run to spare, so that neighbouring lines differ in bank."""
TILES = (4, 32), (2, 16), (1, 8)
"""Warps, and keys in a slice."""
LARGEST_HEAD = 128
"""Beyond it only the smallest tile would fit, which reads the keys again for every 16 queries."""
MOST_SLICE = 32 * 64
"""Elements in a slice of keys or of values. More would not leave registers for the scores."""


class RegisterAttention(AttentionTemplate):
    name = "attention"

    def why_not(self) -> Reason | None:
        if (reason := super().why_not()) is not None:
            return reason
        sizes = padded(self.found.dot.axes), padded(self.found.features)
        return HEAD_TOO_LARGE if max(sizes) > LARGEST_HEAD else None

    def why_outclassed(self) -> Reason | None:
        return TENSOR_CORES_ARE_FASTER if self.on_tensor_cores else None

    def candidates(self) -> Iterator[Candidate]:
        found = self.found
        head, features = padded(found.dot.axes), padded(found.features)
        operands = (found.key, depth_axes(found.dot)), (found.value, found.features)
        fetching = [
            (VectorWork([value], found.output.axes + axes, RUN).work(), padded(axes))
            for value, axes in operands
        ]
        for warps, keys in TILES:
            if keys * max(head, features) > MOST_SLICE:
                continue
            queries, products = warps * WARP_QUERIES, keys * (head + features) / ROW_LANES
            # A read of a key or a value serves both of a thread's rows.
            reads = products / RUN + 2 * head / RUN
            turn = Work(2 * products + reads, 2 * reads + 2 * keys, waits=1, exchanges=2)
            for vector, width in fetching:
                turn = turn.plus(vector.plus(Work(1, RUN)), keys * width / RUN / warps / CUDA_WARP)
            yield self.priced(
                {"queries": queries, "keys": keys},
                (CUDA_WARP, warps),
                self.work(keys, turn),
                # The scores twice over, the outputs, and one key's values.
                live_registers=keys + features // 2 + features // ROW_LANES,
                shared_bytes=4 * ((queries + keys) * (head + RUN) + keys * (features + RUN)),
            )

    def write(self, code: Code, grid: Grid, candidate: Candidate) -> None:
        _Writer(code, grid, self, candidate.tile).write()


class _Lines:
    """Some positions of an operand, each a line of features in shared memory."""

    def __init__(self, writer: _Writer, value: Value, features: Sequence[Axis], count: int) -> None:
        self.features, self.width = Span(features), padded(features)
        size = count * (self.width + RUN)
        self.shared = writer.code.array("lines", "float32", size, scope="shared")
        self.layout = Layout.dealt(count, self.width, writer.grid.threads, RUN)
        self.staging = Staging(writer.code, Substitution(writer.at_batch)(value), self.layout)

    def at(self, line: Index, feature: Index) -> Load:
        return self.shared[line * (self.width + RUN) + feature]

    def fill(self, positions: Span) -> None:
        self.staging.fill((positions, self.features), self.at(*self.layout.position))


class _Writer(AttentionWriter):
    def __init__(
        self, code: Code, grid: Grid, template: AttentionTemplate, tile: TileChoices
    ) -> None:
        super().__init__(code, grid, template, tile, feature_lanes=RUN)
        found, head = self.found, depth_axes(self.found.dot)
        self.query = _Lines(self, found.query, head, tile["queries"])
        self.key = _Lines(self, found.key, head, self.keys)
        self.value = _Lines(self, found.value, found.features, self.keys)

    def start(self, turns: Turns) -> None:
        self.query.fill(self.queries)

    def compute_scores(self, turns: Turns, step: Index) -> None:
        code, (own_query, own_key) = self.code, self.score_layout.position
        for lines in self.key, self.value:
            lines.fill(self.keys_of(self.turn_at(turns, step)))
        code.barrier()
        run, lane = Axis.fresh(self.key.width // RUN), Axis.fresh(RUN)
        feature = flatten((run, lane))
        with code.loop(run):
            query = self._fetch(Tile((self.row,), lane), self.query.at(own_query, feature))
            with code.unrolled(*self.score_layout.registers[1:]):
                key = self._fetch(Tile((), lane), self.key.at(own_key, feature))
                with code.unrolled(self.row, lane):
                    code.assign(
                        [(self.scores, apply("add", self.scores, apply("mul", query, key)))]
                    )

    def add_values(self, step: Index) -> None:
        code, distance = self.code, Axis.fresh(ROW_LANES)
        weight = code.array("weight", "float32", 2)[self.row]
        sides = (FromIndex(i, "int32") for i in (self.grid.x.index % ROW_LANES, distance.index))
        # The keys of the lane whose weights arrive.
        _, pair, lane = self.score_layout.registers
        owner = Across(Index.of(apply("bit_xor", *sides)), ROW_LANES)
        (key,) = Layout.of([pair, owner, lane]).position
        _, run, feature = self.output_layout.registers
        source = self.value.at(key, self.output_layout.position[1])
        with code.loop(distance), code.unrolled(pair, lane):
            self.fill(weight, shuffled(self.scores, FromIndex(distance.index, "int32")))
            value = self._fetch(Tile((run,), feature), source)
            self.fill(self.outputs, apply("add", self.outputs, apply("mul", weight, value)))
        code.barrier()

    def _fetch(self, tile: Tile, source: Load) -> Load:
        registers = tile.registers(self.code, "operand", "float32")
        write_tile(self.code, tile, [(registers, source)])
        return registers
