"""Recognises sliding windows, whose neighbouring outputs reduce mostly the same elements.

    out[y, x] = sum(image[2 * y + i, 2 * x + j] * weight[i, j])

The image depends on `x` and `j` only through one *position*, `2 * x + j`, and so for `y` and `i`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fusetir.analysis.accesses import in_memory_order, largest, step
from fusetir.analysis.products import HALF_TYPES
from fusetir.ir.index import Axis, Index
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import Node, Rewrite, Substitution, derived, free_in, walk
from fusetir.ir.reductions import Reduction, State
from fusetir.ir.values import (
    Choose,
    Const,
    Load,
    NonNegative,
    Op,
    Value,
    all_of,
    apply,
    arguments_of,
    at_least,
    choose,
    conjuncts,
    loads_in,
)


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis. The stride and the dilation have no common factor."""

    axis: Axis
    tap: Axis
    """The reduced axis that runs the same way."""
    stride: int = 1
    dilation: int = 1

    @staticmethod
    def still() -> Slide:
        """Of one output and one tap."""
        return Slide(Axis.fresh(1), Axis.fresh(1))

    @property
    def taps(self) -> int:
        return self.tap.extent.typical

    def span(self, outputs: int) -> int:
        """How many positions lie under so many neighbouring windows, gaps included."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def at(self, position: Index) -> dict[Axis, Index]:
        """An output and a tap, perhaps beyond their extents, that come to `position`."""
        outputs = pow(self.stride, -1, self.dilation)
        taps = (1 - outputs * self.stride) // self.dilation
        return {self.axis: position * outputs, self.tap: position * taps}

    @property
    def margins(self) -> tuple[Index, Index]:
        """How far a position is from the first one of all, and from the last."""
        position = self.axis.index * self.stride + self.tap.index * self.dilation
        return position, (self.axis.extent - 1) * self.stride + (self.span(1) - 1) - position


@dataclass(frozen=True)
class Window:
    reduction: Reduction
    term: Value
    image: Value
    """The one part of the term that differs between neighbouring outputs."""
    down: Slide
    across: Slide
    channel: Axis | None = None
    """The contiguous axis of the image and the output, unless the window slides across that."""

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Those along which outputs are neighbours, with the contiguous one last."""
        return self.down.axis, self.across.axis, *filter(None, [self.channel])

    @derived
    def main_load(self) -> Load:
        load = _main_load(self.image)
        assert load is not None
        return load

    @property
    def other_taps(self) -> tuple[Axis, ...]:
        """Such as a third dimension, or the channels of a group."""
        return tuple(a for a in self.reduction.axes if a not in (self.down.tap, self.across.tap))

    def pixel(self, row: Index, column: Index) -> Value:
        """The image at any position. Where no window reaches, it reads no memory."""
        place = Substitution(self.down.at(row) | self.across.at(column))
        exists = all_of(at_least(place(margin), 0) for margin in self._unguarded_margins)
        return choose(exists, place(self.image), Const(0, self.image.dtype))

    @derived
    def _unguarded_margins(self) -> list[Index]:
        """Those that the image's own padding does not keep it within."""
        image, tests = self.image, []
        if isinstance(image, Choose) and isinstance(image.otherwise, Const):
            tests = conjuncts(image.condition)
        guards = [test.index for test in tests if isinstance(test, NonNegative)]
        margins = *self.down.margins, *self.across.margins
        return [each for each in margins if not any(_implies(guard, each) for guard in guards)]


def find_window(kernel: Kernel) -> Window | None:
    """For a kernel whose stores all run over the rows of its reductions."""
    axes = in_memory_order(kernel.axes, kernel.stores[0].target)
    if len(kernel.reductions) != 1 or not axes:
        return None
    (reduction,) = kernel.reductions
    gathers = (load.offset.reads_memory for load in loads_in(reduction.terms))
    if len(reduction.terms) != 1 or reduction.is_ragged or any(gathers):
        return None
    term = Rewrite(_padded_before_cast)(reduction.terms[0])
    if (window := _window(reduction, term, axes)) is not None or not axes[1:]:
        return window
    window = _window(reduction, term, axes[:-1])
    if window is None or step(window.main_load, axes[-1]) != 1:
        return None
    return replace(window, channel=axes[-1])


def _window(reduction: Reduction, term: Value, axes: Sequence[Axis]) -> Window | None:
    """The one that overlaps along the last of `axes`, and perhaps slides down the one before."""
    image = _varying_part(term, axes[-1])
    rest = Substitution({image: State(object(), image.dtype)})(term)
    fixed = free_in([rest, *reduction.inits])
    taps = [tap for tap in reduction.axes if (tap.extent.constant or 0) > 1]
    across = next(_slides(image, axes[-1], taps), None)
    if across is None or across.axis in fixed or across.span(1) <= across.stride:
        return None
    taps.remove(across.tap)
    downs = (each for a in axes[-2:-1] if a not in fixed for each in _slides(image, a, taps))
    return Window(reduction, term, image, next(downs, Slide.still()), across)


def _implies(guard: Index, margin: Index) -> bool:
    """Whether `margin >= 0` wherever `guard >= 0`, also beyond the extents of their axes."""
    slack = margin - guard
    return not slack.free and slack.is_nonnegative


def _padded_before_cast(node: Node) -> Node:
    """So that an image which is summed in a wider type is still a padded load."""
    if not isinstance(node, Choose) or node.otherwise is not Const(0, node.dtype):
        return node
    match arguments_of(node.then, "cast"):
        case (Load() as load,) if load.dtype in HALF_TYPES:
            padded = choose(node.condition, load, Const(0, load.dtype))
            return apply("cast", padded, dtype=node.dtype)
    return node


def _varying_part(value: Value, axis: Axis) -> Value:
    varying = {arg for arg in value.args if axis in arg.free} if isinstance(value, Op) else set()
    return _varying_part(varying.pop(), axis) if len(varying) == 1 else value


def _main_load(image: Value) -> Load | None:
    return largest(loads_in([image]))


def _slides(image: Value, axis: Axis, taps: list[Axis]) -> Iterator[Slide]:
    """The ways in which the image slides along `axis`, the one with the nearest taps first."""
    if (load := _main_load(image)) is None or not step(load, axis):
        return
    indices = [node for node in walk([image]) if isinstance(node, Index)]
    for tap in reversed(in_memory_order([tap for tap in taps if step(load, tap)], load)):
        unit = math.gcd(step(load, axis), step(load, tap))
        slide = Slide(axis, tap, step(load, axis) // unit, step(load, tap) // unit)
        if all(_follows_position(index, slide) for index in indices):
            yield slide


def _follows_position(index: Index, slide: Slide) -> bool:
    """Whether it is linear in the position, and depends on the axis and the tap in no other way."""
    by_axis, by_tap = index.stride(slide.axis), index.stride(slide.tap)
    rest = index - by_axis * slide.axis - by_tap * slide.tap
    is_linear = not (by_axis.free or by_tap.free or rest.free & {slide.axis, slide.tap})
    return is_linear and by_axis * slide.dilation is by_tap * slide.stride
