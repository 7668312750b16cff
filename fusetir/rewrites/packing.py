"""Lays a product's constant operand out in panels, once, when the model is built.

sum(k: x[i, k] * w[j, k])    becomes    sum(k: x[i, k] * packed[j // 32, k, j % 32])
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusetir.analysis.periods import period_of
from fusetir.ir.index import Axis, Index, flatten, unflatten, volume
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import Substitution
from fusetir.ir.safety import is_in_bounds
from fusetir.ir.values import Load, Tensor


@dataclass(frozen=True)
class Panels:
    """How to make the packed array of the original one."""

    start: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    """Of a view of the original, whose axes are those of the batch, the depth and the columns."""
    shape: tuple[int, int, int, int]
    """The batch, the panels, the depth, and the columns of one panel."""

    def pack(self, array: NDArray[Any]) -> NDArray[Any]:
        (batch, panels, depth, width), flat = self.shape, array.reshape(-1)[self.start :]
        strides = [stride * array.itemsize for stride in self.strides]
        matrices = np.lib.stride_tricks.as_strided(flat, self.extents, strides, writeable=False)
        matrices = matrices.reshape(batch, depth, -1)
        packed = np.zeros(self.shape, array.dtype)
        for panel in range(panels):
            columns = matrices[:, :, panel * width : (panel + 1) * width]
            packed[:, panel, :, : columns.shape[-1]] = columns
        return packed


@dataclass(frozen=True)
class Packing:
    source: Tensor
    packed: Tensor
    panels: Panels
    kernel: Kernel
    """It reads `packed` in place of `source`."""


def in_panels(
    kernel: Kernel, load: Load, axes: Sequence[Sequence[Axis]], width: int
) -> Packing | None:
    """`axes` are the batch, the depth and the columns. None unless `load` is a strided view.

    Neighbouring terms may share an element, as the fields of a word do. The kernel's other loads
    of the tensor must be the same view further on, as the halves of a gated layer are.
    """
    source, period = load.tensor.base, period_of(load, axes[1]) or 1
    batch, columns = [a for a in axes[0] if a in load.free], axes[2]
    depth = axes[1] if period == 1 else [Axis.fresh(volume(axes[1]).ceil_div(period))]
    uses = _uses(kernel, source, axes[1], flatten(depth) * period)
    views = sorted({view for view, _ in uses.values()}, key=lambda view: _start(view).typical)
    part = Axis.fresh(len(views))
    gap, every = views[1 % len(views)] - views[0], (part, *batch, *depth, *columns)
    start, strides = _start(views[0]), [gap, *map(views[0].stride, every[1:])]
    numbers = start, *strides, *(axis.extent for axis in every)
    affine = sum((s * a for s, a in zip(strides[1:], every[1:], strict=True)), start)
    is_affine = all(view is affine + gap * number for number, view in enumerate(views))
    if not is_affine or not all(n.constant is not None and n.is_nonnegative for n in numbers):
        return None
    is_expanded = not 0 < volume(every).typical <= source.size.typical
    is_alike = all(period_of(use, terms) % period == 0 for use, (_, terms) in uses.items())
    if is_expanded or source.strides or not is_alike or not all(map(is_in_bounds, uses)):
        return None
    shape = volume([part, *batch]), volume(columns).ceil_div(width), volume(depth), Index.of(width)
    packed, column = Tensor(f"{source.name}_packed", shape, source.dtype), flatten(columns)
    elements = {}
    for use, (view, terms) in uses.items():
        matrix = volume(batch) * views.index(view) + flatten(batch)
        indices = matrix, column // width, flatten(terms) // period, column % width
        elements[use] = Load(packed, indices)
    panels = Panels(
        start.typical,
        tuple(axis.extent.typical for axis in every),
        tuple(stride.typical for stride in strides),
        (shape[0].typical, shape[1].typical, shape[2].typical, width),
    )
    return Packing(source, packed, panels, kernel.mapped(Substitution(elements)))


def _uses(
    kernel: Kernel, source: Tensor, depth: Sequence[Axis], term: Index
) -> dict[Load, tuple[Index, Sequence[Axis]]]:
    """For each load of `source`, its offset at `term`, and what it has in place of `depth`."""
    extents = [axis.extent for axis in depth]
    others = (r.axes for r in kernel.reductions if [axis.extent for axis in r.axes] == extents)
    depths, uses = [depth, *others], {}
    for load in kernel.loads:
        if load.tensor.base is source:
            terms = next((each for each in depths if load.free.intersection(each)), depth)
            uses[load] = Substitution(unflatten(term, terms))(load.offset), terms
    return uses


def _start(offset: Index) -> Index:
    return Substitution(dict.fromkeys(offset.free, Index.of(0)))(offset)
