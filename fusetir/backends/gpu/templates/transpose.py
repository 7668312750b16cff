"""A map whose input and output are contiguous along different axes.

A block reads a square of the input along the input's contiguous axes into shared memory, then
computes and writes that square along the output's.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fusetir.analysis.accesses import (
    aligned_lanes,
    bytes_touched,
    contiguous_run,
    largest,
    points,
    step,
    widest_lanes,
)
from fusetir.backends.gpu.counting import VectorWork, work_of_stores
from fusetir.backends.gpu.machine import BANKS, Work
from fusetir.backends.gpu.template import THREADS, Grid, Template
from fusetir.backends.template import TileChoices
from fusetir.codegen.code import Code
from fusetir.codegen.layouts import Layout, Tiling
from fusetir.codegen.staging import Staging
from fusetir.codegen.tiles import REGISTER_BYTES
from fusetir.ir.index import Axis, Index
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import Substitution, derived, walk
from fusetir.ir.reductions import unconditional
from fusetir.ir.values import Load
from fusetir.partition.backend import Candidate
from fusetir.report import Reason

BANK_BYTES = 4
SIDES = (64, 32)
SHORTEST_SIDE = 12
"""Below this most of a square would be empty, and the cache serves a plain map well."""
MOST_SQUARE_BYTES = 24 << 10
"""For the larger side. More would be 24 registers or over for each thread, and few blocks."""


@dataclass(frozen=True)
class _Crossing:
    loads: tuple[Load, ...]
    """Those that go through shared memory."""
    read: tuple[Axis, ...]
    """The axes that are contiguous together in the largest of them."""
    written: tuple[Axis, ...]
    """Those that are in the output."""


class Transpose(Template):
    """A tile is a square of `side` elements."""

    name = "transpose"

    def why_not(self) -> Reason | None:
        return self._found if isinstance(self._found, Reason) else None

    def candidates(self) -> Iterator[Candidate]:
        loads, read, written = self._crossing.loads, self._crossing.read, self._crossing.written
        threads = self.device.block_of(THREADS)
        element_bytes = sum(map(self._bytes_of, loads))
        for side in SIDES:
            shared_bytes = side * sum(self._pitch(side, a) * self._bytes_of(a) for a in loads)
            elements = side * side // threads
            if side > SIDES[-1] and shared_bytes > MOST_SQUARE_BYTES:
                continue
            reading, writing = self._lanes(side)
            filling = VectorWork(loads, written + read, reading).work(side // reading)
            storing = work_of_stores(self.kernel.stores, read + written, writing)
            # Each element is written to shared memory and read back by itself. A line of the
            # square that is longer than there are banks meets each of them more than once.
            turning = 2 * elements * len(loads)
            has_other_loads = len(storing.loaded) > len(loads)
            work = Work(turning, turning * side / BANKS, waits=1 + has_other_loads, exchanges=2)
            work = work.plus(filling, elements / reading)
            held = [load.tensor for load in loads]
            work = work.plus(storing.work(side // writing, held), elements / writing)
            live = (
                elements
                * max(element_bytes, len(loads) * REGISTER_BYTES // reading)
                // REGISTER_BYTES
            )
            yield self.priced(
                {"side": side}, (threads, 1), work, live_registers=live, shared_bytes=shared_bytes
            )

    def blocks(self, tile: TileChoices) -> Index:
        return self._tiling(tile["side"]).blocks

    def write(self, code: Code, grid: Grid, candidate: Candidate) -> None:
        side = candidate.tile["side"]
        at_batch, spans = self._tiling(side).at(grid.block)
        reading, writing = (Layout.dealt(side, side, grid.threads, n) for n in self._lanes(side))
        reading = reading.transposed
        from_shared, stagings = {}, []
        for load in self._crossing.loads:
            pitch = self._pitch(side, load)
            square = code.array("square", load.dtype, side * pitch, scope="shared", widened=False)
            filled, from_shared[load] = (
                square[written * pitch + read]
                for read, written in (reading.position, writing.position)
            )
            stagings.append(Staging(code, Substitution(at_batch)(load), reading))
            stagings[-1].request(spans, filled)
        for staging in stagings:
            staging.deliver()
        code.barrier()
        writing.store(code, self.kernel.mapped(Substitution(from_shared)).stores, spans, at_batch)

    @derived
    def _found(self) -> _Crossing | Reason:
        if self.kernel.reductions or self.anatomy.has_conditions:
            return Reason("not-a-map", "it is not a map")
        return _find_crossing(self.kernel)

    @property
    def _crossing(self) -> _Crossing:
        assert isinstance(self._found, _Crossing)
        return self._found

    def _tiling(self, side: int) -> Tiling:
        read, written = self._crossing.read, self._crossing.written
        others = tuple(axis for axis in self.kernel.axes if axis not in read + written)
        return Tiling(others, ((read, side), (written, side)))

    def _lanes(self, side: int) -> list[int]:
        """Of the vectors that are read, and of those that are written."""
        most = min(self.device.lanes, side * side // self.device.block_of(THREADS))
        load, target = max(self._crossing.loads, key=bytes_touched), self.kernel.stores[0].target
        sides = (load, self._crossing.read), (target, self._crossing.written)
        return [aligned_lanes(access, run, widest_lanes([access], most)) for access, run in sides]

    def _pitch(self, side: int, load: Load) -> int:
        """Spare elements in each line spread a column of the square over all the banks."""
        lines_apart = self._lanes(side)[1]
        return side + max(BANK_BYTES // (lines_apart * self._bytes_of(load)), 1)

    def _bytes_of(self, load: Load) -> int:
        return self.device.bytes_in_a_block(load.tensor.stored_type)


def _find_crossing(kernel: Kernel) -> _Crossing | Reason:
    if any(set(store.axes) != set(kernel.axes) for store in kernel.stores):
        return Reason("different-outputs", "its outputs have different axes")
    written = contiguous_run(kernel.stores[0].target, kernel.axes)
    nodes = walk((store.value for store in kernel.stores), unconditional)
    loads = [node for node in nodes if isinstance(node, Load)]
    crossing = [load for load in loads if written and _crosses(load, written[-1], kernel)]
    if (main := largest(crossing)) is None:
        return Reason("no-transpose", "its inputs and outputs are contiguous along the same axis")
    read = _after(written[-1], contiguous_run(main, kernel.axes))
    written = written[max((i + 1 for i, axis in enumerate(written) if axis in read), default=0) :]
    if min(points(read), points(written)) < SHORTEST_SIDE:
        return Reason("short-run", "one of the two contiguous runs is short")
    return _Crossing(tuple(load for load in crossing if step(load, read[-1]) == 1), read, written)


def _crosses(load: Load, innermost: Axis, kernel: Kernel) -> bool:
    return step(load, innermost) > 1 and bool(contiguous_run(load, kernel.axes))


def _after(axis: Axis, run: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return run[run.index(axis) + 1 :] if axis in run else run
