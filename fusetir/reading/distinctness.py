"""Proves that different iterations, or different stores, reach different elements."""

from __future__ import annotations

from collections.abc import Iterable

from fusetir.ir.index import Axis, Index
from fusetir.ir.node import Node, free_in
from fusetir.ir.values import Load


def determined_by(indices: Iterable[Index]) -> frozenset[Node]:
    """The axes whose values follow from the values of `indices`."""
    return free_in(index for index in indices if is_one_to_one(index))


def tells_apart(indices: Iterable[Index], axes: Iterable[Axis]) -> bool:
    determined = determined_by(indices)
    return all(axis in determined or axis.extent.constant == 1 for axis in axes)


def never_meet(one: Load, other: Load) -> bool:
    """Whether two accesses differ whatever the axes are, as `pages[i, 0]` and `pages[j, 1]` do."""
    pairs = zip(one.indices, other.indices, strict=True)
    return any(not ours.free and (ours - theirs).constant for ours, theirs in pairs)


def is_one_to_one(index: Index) -> bool:
    """Whether it is linear in its axes, each of which steps past all the smaller ones together."""
    axes = [atom for atom in index.children if atom.free]
    strides = []
    for axis in axes:
        stride = index.stride(axis)
        if not isinstance(axis, Axis) or stride.free:
            return False
        strides.append((stride if stride.is_nonnegative else -stride, axis.extent))
    reach = Index.of(0)
    for stride, extent in sorted(strides, key=lambda pair: pair[0].typical):
        if not (stride - reach - 1).is_nonnegative:
            return False
        reach += stride * (extent - 1)
    return True
