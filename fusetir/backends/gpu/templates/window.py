"""Depthwise convolutions and pools, whose windows overlap, with the channels first or last.

A thread computes a patch of outputs. It fetches the lines of the image under the patch once, in
aligned vectors, and adds each line to every row of the patch whose windows cover it. What
neighbouring patches have in common comes from the caches.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import product, starmap
from typing import NamedTuple

from fusetir.analysis.accesses import (
    VECTOR_BYTES,
    in_memory_order,
    in_vectors,
    points,
    step,
    vector_width,
    widest_lanes,
)
from fusetir.analysis.products import factors_of
from fusetir.analysis.windows import Slide, Window, find_window
from fusetir.backends.gpu.components.filters import SharedFilters
from fusetir.backends.gpu.counting import ADDRESS, instructions, work_of_stores
from fusetir.backends.gpu.machine import LINE_BYTES, Work
from fusetir.backends.gpu.template import Grid, Template
from fusetir.backends.template import TileChoices, powers_of_two
from fusetir.codegen.code import Code
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.codegen.layouts import Layout, Span
from fusetir.codegen.tiles import REGISTER_BYTES, Tile, write_prefetch, write_tile
from fusetir.ir.dtypes import bytes_of, is_float, working_type
from fusetir.ir.index import Axis, Index, flatten, unflatten, volume
from fusetir.ir.node import Substitution, derived, walk
from fusetir.ir.safety import as_padded_load, is_in_bounds
from fusetir.ir.values import Load, Op, Value, all_of, at_least, below, loads_in
from fusetir.partition.backend import Candidate
from fusetir.report import Reason

THREADS = 64
"""Threads live long and hold many registers, so small blocks fill a processor better."""
LONGEST_SIDE = 8
MOST_CHANNELS = 2
"""Each needs its own weights, so registers are better spent on more rows and columns."""
WIDEST_PATCH = 14
"""An image up to this wide may be taken whole, since no vector need divide its width."""
MOST_UNROLLED_TAPS = 81
"""A larger window is taken a line at a time, in a loop."""
MOST_UNROLLED_TERMS = 1600
"""At 16 bytes for an instruction, this keeps a kernel to about 32 KB of code."""
MOST_LIVE_REGISTERS = 180
"""Of a thread's 255. The rest are for addresses, and for what is fused after the window."""
LEAN_REGISTERS, MOST_LEAN_LIVE_REGISTERS = 96, 144
"""ptxas needs only two thirds of the live registers where it can read weights from shared memory as
it goes, and fetch the last lines late in a few vectors. It takes more unless it is told not to."""
FEWEST_SHARED_TAPS = 16
"""With fewer, a thread loads its own weights in less time than a block would share them."""
GUARD = 2
"""Instructions to test whether a vector is padding, and to clear its registers."""

NO_WINDOW = Reason("no-sliding-window", "it has no windows that overlap")


@dataclass(frozen=True)
class _Line:
    """The aligned vectors that cover one line under a patch."""

    vectors: int
    lanes: int
    early: int
    """How many elements the first has before the patch. The compiler loads few of those."""


@dataclass(frozen=True)
class _Fetched:
    """The registers that hold the image under a patch."""

    corner: Sequence[Index]
    """The patch's first output."""
    cover: _Line
    line: Axis
    lane: Axis
    vectors: dict[Index, Load]
    """By each element's place in its line."""


class _Patch(NamedTuple):
    """The outputs of one thread. It has several channels only if those are contiguous."""

    rows: int
    columns: int
    channels: int


class SlidingWindow(Template):
    """A tile is a patch."""

    name = "window"

    def why_not(self) -> Reason | None:
        return NO_WINDOW if self._found is None else None

    def candidates(self) -> Iterator[Candidate]:
        taps = self._window.down.taps * self._window.across.taps
        for patch in self._choices():
            if math.prod(patch) * taps > MOST_UNROLLED_TERMS:
                continue
            if (live := self._live_registers(patch)) <= MOST_LIVE_REGISTERS:
                yield self._priced(patch, live)

    def blocks(self, tile: TileChoices) -> Index:
        return volume(self._patches(_Patch(**tile))).ceil_div(self.device.block_of(THREADS))

    def write(self, code: Code, grid: Grid, candidate: Candidate) -> None:
        window, patch = self._window, _Patch(**candidate.tile)
        patches, sides = self._patches(patch), patch[: len(window.axes)]
        reduction, number = window.reduction, flatten((grid.block, grid.x))
        # A thread past the last patch repeats that one, so as to reach the barrier. As axes, the
        # patch's coordinates have bounds, by which most guards are known to hold.
        for axis, coordinate in unflatten(code.clamped(number, volume(patches)), patches).items():
            code.known[axis] = code.evaluate(coordinate)
        corner = [a.index * n for a, n in zip(patches[-len(sides) :], sides, strict=True)]
        layout = Layout.of(*([side] for side in sides))
        total = layout.allocate(code, "total", reduction.inits[0].dtype)
        with code.unrolled(*layout.registers):
            code.assign([(total, reduction.inits[0])])
        with ExitStack() as loops:
            for tap in window.other_taps:
                loops.enter_context(code.loop(tap))
            fetched, term = self._fetch(code, patch, corner), window.term
            if (filters := self._shared_filters(patch)) is not None:
                shared = filters.bring(code, grid.block, grid.threads)
                term = Substitution({filters.weight: shared})(term)
            self._accumulate(code, layout, fetched, total, term)
        stores = self.kernel.mapped(Substitution({reduction.results[0]: total})).stores
        spans = [Span([axis], start) for axis, start in zip(window.axes, corner, strict=True)]
        with code.when(below(number, volume(patches))):
            layout.store(code, stores, spans)

    def _fetch(self, code: Code, patch: _Patch, corner: Sequence[Index]) -> _Fetched:
        """Start loading the image under the patch whose first output is at `corner`."""
        window, cover, dtype = self._window, self._line(patch), self._window.image.dtype
        line, lane = Axis.fresh(window.down.span(patch.rows)), Axis.fresh(cover.lanes)
        tile, vectors = Tile((line,), lane), {}
        row, left = corner[0] * window.down.stride + line, corner[1] * window.across.stride
        # nvcc may wait to take apart the vector before the patch, so that one is loaded last.
        for vector in reversed(range(cover.vectors)):
            along = lane.index + vector * cover.lanes
            pixel = window.pixel(row, left + along // patch.channels - cover.early)
            vectors[along] = tile.registers(code, "fetched", dtype, widened=not self._is_copied)
            pixel = self._in_channel(corner, along % patch.channels)(pixel)
            write_prefetch(code, tile, vectors[along], pixel)
        return _Fetched(corner, cover, line, lane, vectors)

    def _accumulate(
        self, code: Code, layout: Layout, fetched: _Fetched, total: Load, term: Value
    ) -> None:
        """Add each line to the rows of the patch whose windows cover it."""
        window, cover, (row, column, *channel) = self._window, fetched.cover, layout.registers
        down, across, combiner = window.down, window.across, window.reduction.combiner
        pixels = code.array("pixels", window.image.dtype, cover.vectors * cover.lanes)
        distance = fetched.line.index - row.index * down.stride
        covers = at_least(distance, 0), below(distance, down.span(1))
        is_tap = all_of([*covers, below(distance % down.dilation, 1)])
        position = column.index * across.stride + across.tap.index * across.dilation + cover.early
        pixel = pixels[position * volume(channel) + flatten(channel)]
        term = Substitution({window.image: pixel})(term)
        term = Substitution({down.tap: distance // down.dilation})(term)
        term = self._in_channel(fetched.corner, flatten(channel))(term)
        (updated,) = combiner.combine([total], [term])
        with code.unrolled(fetched.line):
            with code.unrolled(fetched.lane):
                code.assign((pixels[along], held) for along, held in fetched.vectors.items())
            with code.unrolled(row), code.when(is_tap), code.unrolled(across.tap):
                write_tile(code, layout.tile.without_steps([row]), [(total, updated)])

    def _in_channel(self, corner: Sequence[Index], number: Index) -> Substitution:
        channel = self._window.channel
        return Substitution({} if channel is None else {channel: corner[-1] + number})

    @derived
    def _found(self) -> Window | None:
        anatomy = self.anatomy
        if anatomy.why_not_shared or anatomy.broadcasts or anatomy.product:
            return None
        window = find_window(self.kernel)
        if window is not None and window.down.taps * window.across.taps > MOST_UNROLLED_TAPS:
            return replace(window, down=Slide.still())
        return window

    @property
    def _window(self) -> Window:
        assert self._found is not None
        return self._found

    @derived
    def _is_copied(self) -> bool:
        """Whether the image can wait in registers as memory holds it."""
        padded = as_padded_load(self._window.image)
        return padded is not None and not padded[0].tensor.widened

    def _patches(self, patch: _Patch) -> tuple[Axis, ...]:
        """The axes that number the patches. The last ones run along the patch's sides."""
        sides = dict(zip(self._window.axes, patch, strict=False))
        axes = in_memory_order(self.kernel.axes, self.kernel.stores[0].target)
        counts = (Axis.fresh(axis.extent.ceil_div(side)) for axis, side in sides.items())
        return *(axis for axis in axes if axis not in sides), *counts

    def _choices(self) -> Iterator[_Patch]:
        window = self._window
        if window.channel is None:
            lanes = widest_lanes([self.kernel.stores[0].target], self.device.lanes)
            width, depths = points([window.across.axis]), [1]
            widths = [each for each in powers_of_two(1, lanes) if each < width]
            widths = [width, *widths] if width <= WIDEST_PATCH else widths
        else:
            widths = _even_parts(window.across.axis)
            depths = powers_of_two(1, min(MOST_CHANNELS, self.device.lanes))
            depths = [n for n in depths if window.channel.extent.exact_div(n)]
        return starmap(_Patch, product(_even_parts(window.down.axis), widths, depths))

    def _priced(self, patch: _Patch, live: int) -> Candidate:
        filters, threads = self._shared_filters(patch), (self.device.block_of(THREADS), 1)
        shared_bytes, work = filters.shared_bytes if filters else 0, self._work(patch, filters)
        candidate = self.priced(
            patch._asdict(), threads, work, live_registers=live, shared_bytes=shared_bytes
        )
        is_lean = filters and live <= MOST_LEAN_LIVE_REGISTERS and self._has_full_vectors(patch)
        if is_lean and self.blocks(candidate.tile).constant:
            return replace(candidate, launch=replace(candidate.launch, registers=LEAN_REGISTERS))
        return candidate

    def _has_full_vectors(self, patch: _Patch) -> bool:
        itemsize = self._window.main_load.tensor.itemsize
        return self._is_copied and self._line(patch).lanes * itemsize == VECTOR_BYTES

    def _line(self, patch: _Patch) -> _Line:
        window, across, load = self._window, self._window.across, self._window.main_load
        span, shift = across.span(patch.columns), 0
        if window.channel is None:
            number = Axis.fresh(across.axis.extent.ceil_div(patch.columns))
            lane = Axis.fresh(self.device.lanes)
            position = number.index * (patch.columns * across.stride) + lane
            offset = Substitution(across.at(position))(load.offset)
            shift = dict(offset.terms).get((), 0)
            lanes = vector_width(load.tensor[offset - shift], lane)
        else:
            lanes = vector_width(*in_vectors(load, [window.channel], patch.channels))
        if lanes == 4 and load.tensor.itemsize == 2 and self.device.kind == "cuda":
            # TVM copies four halves as a structure, which nvcc takes apart under the load's own
            # condition. A thread would then wait for one line after another.
            lanes = 2
        early = shift % lanes
        return _Line(math.ceil((early + span * patch.channels) / lanes), lanes, early)

    def _shared_filters(self, patch: _Patch) -> SharedFilters | None:
        window, (*planes, down, across) = self._window, self._patches(patch)
        taps, sharers = (window.down.tap, window.across.tap), volume([down, across]).constant
        if window.channel or window.other_taps or points(taps) < FEWEST_SHARED_TAPS or not sharers:
            return None
        match self._weights:
            case [weight] if is_float(weight.dtype) and is_in_bounds(weight):
                threads = self.device.block_of(THREADS)
                return SharedFilters(weight, tuple(planes), taps, threads, sharers)
        return None

    def _live_registers(self, patch: _Patch) -> int:
        window, lanes = self._window, self._line(patch).lanes
        span = window.across.span(patch.columns)
        wide = max(bytes_of(working_type(window.image.dtype)), REGISTER_BYTES)
        held = window.main_load.tensor.itemsize if self._is_copied else wide
        fetched = window.down.span(patch.rows) * span * max(held, REGISTER_BYTES // lanes)
        weights = min(patch.rows, window.down.taps) * window.across.taps * len(self._weights)
        computed = patch.rows * patch.columns + span + weights
        return patch.channels * (fetched + computed * wide) // REGISTER_BYTES

    @derived
    def _weights(self) -> list[Load]:
        """The loads that a term has beside the image's."""
        image = set(loads_in([self._window.image]))
        return [load for load in loads_in([self._window.term]) if load not in image]

    def _work(self, patch: _Patch, filters: SharedFilters | None) -> Work:
        window, load, (rows, columns, channels) = self._window, self._window.main_load, patch
        down, across = window.down, window.across
        contiguous, lanes = window.axes[-1], patch[len(window.axes) - 1]
        lines, taps = down.span(rows), down.taps * across.taps
        pixels = lines * across.span(columns) * channels
        sliding = [each for each in loads_in([window.image]) if across.axis in each.free]
        fetches = lines * self._line(patch).vectors * len(sliding)
        per_pixel, per_term = self._arithmetic
        terms = math.prod(patch) * taps * per_term
        # A warp's patches lie side by side as far as the contiguous axis goes, and then elsewhere.
        neighbours = min(math.ceil(points([contiguous]) / lanes), CUDA_WARP)
        apart = lanes * step(load, contiguous) * load.tensor.itemsize
        per_fetch = min(CUDA_WARP / neighbours * (1 + neighbours * apart / LINE_BYTES), CUDA_WARP)
        if window.channel is None:
            own_bytes = apart * rows * down.stride
            per_fetch = min(per_fetch, 1 + CUDA_WARP * own_bytes / LINE_BYTES)
        else:
            own_bytes = pixels * load.tensor.itemsize
        turn = Work(
            instructions=fetches * (1 + ADDRESS + GUARD) + pixels * per_pixel + terms,
            lines=fetches * per_fetch,
            cached_bytes=own_bytes * len(sliding),
            multiply_adds=terms,
            waits=1,
        )
        if filters is not None:
            turn = turn.plus(filters.work)
        else:
            for weight in self._weights:
                turn = turn.plus(self._work_of_weight(weight, patch), taps)
        storing = work_of_stores(self.kernel.stores, [contiguous], lanes, self.kernel.axes)
        stored = Work(math.prod(patch), waits=bool(storing.loaded))
        stored = stored.plus(storing.work(neighbours), math.prod(patch) // lanes)
        return stored.plus(turn, points(window.other_taps))

    def _work_of_weight(self, weight: Load, patch: _Patch) -> Work:
        """To load and widen one tap's. A warp's threads have others if they have other channels."""
        if (channel := self._window.channel) is None:
            return Work(instructions=2, lines=1)
        loads = patch.channels // vector_width(*in_vectors(weight, [channel], patch.channels))
        apart = patch.channels * step(weight, channel) * weight.tensor.itemsize
        neighbours = min(points([channel]) // patch.channels, CUDA_WARP)
        lines = max(neighbours * min(apart / LINE_BYTES, 1), 1)
        return Work(instructions=loads + patch.channels, lines=loads * lines)

    @derived
    def _arithmetic(self) -> tuple[float, float]:
        """Instructions for each element of the image, and for each term."""
        window = self._window
        own, whole = (
            sum(instructions(n) for n in walk(roots) if isinstance(n, Op) and n.reads_memory)
            for roots in ([window.image], [window.term])
        )
        # A product and its addition are one instruction.
        return 1 + own, whole - own + (not factors_of(window.reduction))


def _even_parts(axis: Axis) -> list[int]:
    """Lengths for a side. Each is the least that needs no more patches than a power of two does."""
    length = points([axis])
    counts = (math.ceil(length / most) for most in powers_of_two(1, LONGEST_SIDE))
    return list(dict.fromkeys(math.ceil(length / count) for count in counts))
