"""A map whose output has lines that are no whole number of vectors, and inputs that follow them.

The vectors of `map` then straddle lines, so each element needs divisions to find its place, and
nothing is shared along a line. Here a warp takes a stretch of a few lines instead, in narrower
vectors that are aligned.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from fusetir.analysis.accesses import aligned_lanes, in_memory_order, points, widest_lanes
from fusetir.backends.gpu.components.outputs import straddles_lines
from fusetir.backends.gpu.counting import CONSTANT_DIVISION, work_of_stores
from fusetir.backends.gpu.machine import Work
from fusetir.backends.gpu.template import THREADS, Grid, Template
from fusetir.backends.template import TileChoices, powers_of_two
from fusetir.codegen.code import Code
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.codegen.layouts import Across, Layout, Tiling, across
from fusetir.codegen.tiles import REGISTER_BYTES, register_bytes
from fusetir.ir.index import Axis, Index, unflatten, volume
from fusetir.ir.node import derived
from fusetir.ir.values import below
from fusetir.partition.backend import Candidate
from fusetir.report import Reason

FEWEST_VECTORS, MOST_VECTORS = 4, 16
"""For each thread. They are narrow, so it takes many to have enough bytes in flight."""
TILE_BYTES = 192
"""Of registers for those."""
SHORTEST_LINE = 24
"""That leaves few of a warp's threads idle. A line of symbolic length may be shorter."""


class Lines(Template):
    """A tile is `steps` vectors of `lanes` elements in each of `lines` lines, for each thread."""

    name = "lines"
    family = "map"
    limits_registers = True

    def why_not(self) -> Reason | None:
        kernel = self.kernel
        if kernel.reductions or self.anatomy.has_conditions:
            return Reason("not-a-map", "it is not a map")
        if any(set(store.axes) != set(kernel.axes) for store in kernel.stores):
            return Reason("different-outputs", "its outputs have different axes")
        if not straddles_lines(kernel.stores[0], self._widest):
            return Reason("whole-vectors", "its lines are whole numbers of vectors")
        if (self._axes[-1].extent.constant or 0) < SHORTEST_LINE:
            return Reason("short-lines", "its lines may be too short for a warp")
        return None

    def candidates(self) -> Iterator[Candidate]:
        kernel, along, threads = self.kernel, self._axes[-1], self._threads
        lanes = aligned_lanes(kernel.stores[0].target, [along], self._widest)
        step_bytes = register_bytes(kernel.loads, [along], lanes)
        counted = work_of_stores(kernel.stores, [along], lanes)
        finding = Work(counted.once + CONSTANT_DIVISION * (len(self._axes) - 2))
        needed = math.ceil(points([along]) / (threads[0] * lanes))
        most = min(max(TILE_BYTES // step_bytes, FEWEST_VECTORS), MOST_VECTORS)
        for vectors in powers_of_two(FEWEST_VECTORS, most):
            # Blocks share a line evenly, so that the last of them is not nearly empty.
            steps = math.ceil(needed / math.ceil(needed / vectors))
            lines, line = vectors // steps, finding.plus(counted.work(), steps)
            yield self.priced(
                {"lines": lines, "steps": steps, "lanes": lanes},
                threads,
                Work(waits=1 + counted.gathers).plus(line, lines),
                live_registers=lines * steps * step_bytes // REGISTER_BYTES,
            )

    def blocks(self, tile: TileChoices) -> Index:
        return self._tiling(tile).blocks

    def write(self, code: Code, grid: Grid, candidate: Candidate) -> None:
        tile, stores = candidate.tile, self.kernel.stores
        _, (down, along) = self._tiling(tile).at(grid.block)
        digits: list[Across | int] = [tile["steps"], across(grid.x), tile["lanes"]]
        if tile["lines"] > 1:
            Layout.of([across(grid.y), tile["lines"]], digits).store(code, stores, [down, along])
            return
        # With the line known to exist, what its elements have in common is computed once.
        line, lines = grid.y.index + down.start, volume(down.axes)
        with code.when(below(line, lines)):
            at_line = unflatten(code.clamped(line, lines), down.axes)
            Layout.of(digits).store(code, stores, [along], at_line)

    def _tiling(self, tile: TileChoices) -> Tiling:
        (width, height), (*others, along) = self._threads, self._axes
        stretch = tile["steps"] * width * tile["lanes"]
        return Tiling((), ((others, height * tile["lines"]), ([along], stretch)))

    @property
    def _threads(self) -> tuple[int, int]:
        threads = self.device.block_of(THREADS)
        return min(CUDA_WARP, threads), max(threads // CUDA_WARP, 1)

    @derived
    def _axes(self) -> tuple[Axis, ...]:
        return in_memory_order(self.kernel.axes, self.kernel.stores[0].target)

    @derived
    def _widest(self) -> int:
        return widest_lanes([self.kernel.stores[0].target, *self.kernel.loads], self.device.lanes)
