"""For stages that work out positions, and keep them in tensors of their own."""

from __future__ import annotations

from collections.abc import Sequence

from fusetir.ir.index import Axis, Index
from fusetir.ir.values import Const, FromIndex, Load, Tensor, Value, apply

POSITION = "int32"
"""The type of a stored position. Every target has it."""


def element_of(name: str, axes: Sequence[Axis], dtype: str, *, widened: bool = False) -> Load:
    """The element at `axes` of a new tensor that they span."""
    tensor = Tensor(name, tuple(axis.extent for axis in axes), dtype, widened=widened)
    return Load(tensor, tuple(axis.index for axis in axes))


def at(element: Load, position: Index) -> Load:
    """Another element of the same row."""
    return Load(element.tensor, (*element.indices[:-1], position))


def position_of(index: Index | int) -> Value:
    return FromIndex(Index.of(index), POSITION)


def clamped(position: Value, extent: Index) -> Index:
    """The nearest position within `extent`, in a form that shows its bounds."""
    below_extent = apply("min", position, position_of(extent - 1))
    return Index.of(apply("max", below_extent, Const(0, POSITION)))
