"""Turns a loop over a window of a tensor into one over the whole axis, under a condition.

for i < end[e] - start[e]:        becomes        for row < rows:
    y[start[e] + i] = ...                            if start[e] <= row < end[e]: y[row] = ...
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fusetir.ir.index import Axis, Index
from fusetir.ir.node import Node, Rewrite, Substitution
from fusetir.ir.tir import INDEX_TYPES
from fusetir.ir.values import Load, Op, at_least, below
from fusetir.reading.expressions import Write
from fusetir.reading.loops import Nest


def with_whole_axes(nest: Nest, writes: Mapping[Load, Write]) -> tuple[Nest, Mapping[Load, Write]]:
    """With each loop that the stores move with, and whose length varies, replaced if it can be."""
    linear = Rewrite(_with_sums_written_out)
    for axis in filter(nest.is_ragged, nest.loops):
        for target in map(linear, writes):
            for index, extent in zip(target.indices, target.tensor.shape, strict=True):
                start = index - axis
                if axis in index.free and start.free <= _outside(nest, axis):
                    return with_whole_axes(*_replaced(nest, writes, axis, start, extent))
    return nest, writes


def _with_sums_written_out(node: Node) -> Node:
    """Sums of data are opaque, as they may wrap. One that serves as an index does not."""
    return node.map_children(_as_a_sum) if isinstance(node, Index) else node


def _as_a_sum(atom: Node) -> Node:
    match atom:
        case Op("add", (left, right), dtype) if dtype in INDEX_TYPES:
            return Index.of(_as_a_sum(left)) + _as_a_sum(right)
        case Op("sub", (left, right), dtype) if dtype in INDEX_TYPES:
            return Index.of(_as_a_sum(left)) - _as_a_sum(right)
        case Op("cast", (source,), "int64") if source.dtype == "int32":
            return _as_a_sum(source)
    return atom


def _outside(nest: Nest, axis: Axis) -> set[Axis]:
    axes = list(nest.loops)
    return set(axes[: axes.index(axis)])


def _replaced(
    nest: Nest, writes: Mapping[Load, Write], axis: Axis, start: Index, extent: Index
) -> tuple[Nest, Mapping[Load, Write]]:
    whole, outside = Axis.fresh(extent), _outside(nest, axis)
    position = whole.index - start
    linear, shift = Rewrite(_with_sums_written_out), Substitution({axis: position})

    def place(node: Any) -> Any:
        return shift(linear(node))

    def renamed(each: Axis) -> Axis:
        return whole if each is axis else each

    # The window may be looked up only where the conditions outside its loop hold.
    enclosing = nest.conditions[: nest.conditions_of_init]
    depth = next((n for n, c in enumerate(enclosing) if not c.free <= outside), len(enclosing))
    conditions = list(map(place, nest.conditions))
    conditions[depth:depth] = at_least(position, 0), below(position, linear(nest.loops[axis]))
    moved = Nest(
        {renamed(a): extent if a is axis else place(stop) for a, stop in nest.loops.items()},
        conditions,
        {place(target): place(value) for target, value in nest.inits.items()},
        list(map(renamed, nest.restarts_with)),
        None if nest.conditions_of_init is None else nest.conditions_of_init + 2,
    )
    return moved, {
        place(target): replace(write, value=place(write.value), condition=place(write.condition))
        for target, write in writes.items()
    }
