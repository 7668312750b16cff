"""Which thread holds which element of a block's tile, and in which register.

Each coordinate of an element is a number in a mixed radix. A digit either picks a register or comes
from the thread's index. With 256 threads that each hold 4 vectors of 8 lanes:

    Layout.of([4, across(thread), 8])        element = (step * 256 + thread) * 8 + lane

A template states its layouts, and `Layout.over` gives the indices and the guards that follow.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fusetir.codegen.code import Assignment, Code
from fusetir.codegen.tiles import Tile, write_tile
from fusetir.ir.index import Axis, Index, flatten, product, unflatten, volume
from fusetir.ir.kernel import Store
from fusetir.ir.node import Substitution
from fusetir.ir.values import Load


@dataclass(frozen=True)
class Across:
    """A digit that differs from thread to thread, from 0 to `count - 1`."""

    index: Index
    count: Index | int


def across(*threads: Axis) -> Across:
    return Across(flatten(threads), volume(threads))


@dataclass(frozen=True)
class Span:
    """The axes of a kernel that one dimension of a tile runs along, as one row-major range."""

    axes: Sequence[Axis]
    start: Index | int = 0
    stop: Index | None = None
    """Where the range ends, if before the axes do."""

    @property
    def ends(self) -> tuple[Index, ...]:
        return (volume(self.axes), *([] if self.stop is None else [self.stop]))


@dataclass(frozen=True)
class Layout:
    position: tuple[Index, ...]
    """An element's coordinates within the tile, in terms of a thread and its registers."""
    registers: tuple[Axis, ...]
    """The digits that pick a register. The last runs over the lanes of a vector."""

    @staticmethod
    def of(*dimensions: Sequence[Across | Axis | int]) -> Layout:
        """From the digits of each dimension, the highest first. A number is so many registers."""
        position, registers = [], []
        for digits in dimensions:
            coordinate = Index.of(0)
            for digit in digits:
                if isinstance(digit, Across):
                    coordinate = coordinate * digit.count + digit.index
                else:
                    registers.append(digit if isinstance(digit, Axis) else Axis.fresh(digit))
                    coordinate = coordinate * registers[-1].extent + registers[-1]
            position.append(coordinate)
        return Layout(tuple(position), tuple(registers))

    @staticmethod
    def dealt(lines: int, width: int, threads: Across, lanes: int) -> Layout:
        """A matrix whose vectors are dealt to the threads in turn, line by line."""
        steps = lines * width // lanes // Index.of(threads.count).typical
        flat = Layout.of([steps, threads, lanes])
        (element,) = flat.position
        return replace(flat, position=(element // width, element % width))

    @staticmethod
    def tiled(lines: int, width: int, threads: Across, lanes: int) -> Layout:
        """The same matrix under a rectangle of threads, each of which keeps to its own columns."""
        count = Index.of(threads.count).typical
        beside = math.gcd(width // lanes, count)
        down = count // beside
        return Layout.of(
            [lines // down, Across(threads.index // beside, down)],
            [width // lanes // beside, Across(threads.index % beside, beside), lanes],
        )

    def __mul__(self, other: Layout) -> Layout:
        """Each element of this with each of the other, as rows are with columns."""
        return Layout(self.position + other.position, self.registers + other.registers)

    @property
    def transposed(self) -> Layout:
        return replace(self, position=self.position[::-1])

    @property
    def tile(self) -> Tile:
        return Tile(self.registers[:-1], self.registers[-1])

    def allocate(self, code: Code, name: str, dtype: str, *, widened: bool = True) -> Load:
        """A register for each of a thread's elements."""
        return self.tile.registers(code, name, dtype, widened=widened)

    def over(
        self, spans: Sequence[Span], fixed: Mapping[Axis, Index] | None = None
    ) -> tuple[Tile, Substitution]:
        """A thread's elements within `spans`, and the point of the kernel's axes that each is."""
        point, limits = dict(fixed or {}), []
        for within, span in zip(self.position, spans, strict=True):
            point |= unflatten(within + span.start, span.axes)
            limits += [(within + span.start, end) for end in span.ends]
        return replace(self.tile, limits=tuple(limits)), Substitution(point)

    def store(
        self,
        code: Code,
        stores: Sequence[Store],
        spans: Sequence[Span],
        fixed: Mapping[Axis, Index] | None = None,
    ) -> None:
        """Carry out the stores at each of a thread's elements that exists."""
        write_tile(code, *self.assignments(stores, spans, fixed))

    def assignments(
        self,
        stores: Sequence[Store],
        spans: Sequence[Span],
        fixed: Mapping[Axis, Index] | None = None,
    ) -> tuple[Tile, list[Assignment]]:
        """A thread's elements, and what the stores come to at each."""
        tile, place = self.over(spans, fixed)
        return tile, [(place(store.target), place(store.value)) for store in stores]


@dataclass(frozen=True)
class Tiling:
    """Which tile each block takes. Neighbouring blocks are neighbours along the last dimension."""

    batch: tuple[Axis, ...]
    """The axes of which a block takes one point."""
    dimensions: tuple[tuple[Sequence[Axis], int], ...]
    """For each, the axes that it runs along and the side of a tile."""

    @property
    def blocks(self) -> Index:
        return volume(self.batch) * product(self._counts)

    def at(self, block: Axis) -> tuple[dict[Axis, Index], list[Span]]:
        """The block's point of the batch, and where its tile starts."""
        counts = list(map(Axis.fresh, self._counts))
        point = unflatten(block.index, (*self.batch, *counts))
        pairs = zip(self.dimensions, counts, strict=True)
        spans = [Span(axes, point[count] * side) for (axes, side), count in pairs]
        return {axis: point[axis] for axis in self.batch}, spans

    @property
    def _counts(self) -> list[Index]:
        return [volume(axes).ceil_div(side) for axes, side in self.dimensions]
