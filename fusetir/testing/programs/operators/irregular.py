"""Scans and scatters, whose elements depend on each other or on where data sends them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusetir.testing.programs import enclosure as bounds
from fusetir.testing.programs.enclosure import Array, Enclosure
from fusetir.testing.programs.operators.base import Chooser, Drawn, Operator, Value, draw_axis
from fusetir.testing.programs.tensors import Tensor, require


@dataclass(frozen=True)
class ExclusiveSum(Operator):
    """Each element's total leaves out its own term."""

    axis: int

    RANKS = range(1, 5)
    DTYPES = ("float32", "float16", "int32")

    @classmethod
    def draw(cls, choose: Chooser, x: Value) -> Drawn:
        return cls(draw_axis(choose, x)), (x,)

    @property
    def name(self) -> str:
        return "cumsum"

    def infer(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        require(self.axis < operands[0].rank and operands[0].elements, "it must not be empty")
        return operands

    def script(self, operands: Sequence[Value]) -> str:
        return f"R.cumsum({operands[0]}, axis={self.axis}, exclusive=True)"

    def evaluate(self, operands: Sequence[Enclosure]) -> Sequence[Enclosure]:
        def totals(array: Array) -> Array:
            return np.delete(np.insert(array, 0, 0, self.axis), -1, self.axis).cumsum(self.axis)

        return [bounds.accumulate(totals, operands[0], operands[0].value.shape[self.axis])]


@dataclass(frozen=True)
class Scatter(Operator):
    """`scatter_elements`, with any integers for positions, taken modulo the axis' length."""

    axis: int
    reduction: str

    RANKS = range(1, 4)
    DTYPES = ("float32", "float16", "int32")

    @classmethod
    def draw(cls, choose: Chooser, x: Value) -> Drawn:
        axis, shape = draw_axis(choose, x), list(x.type.shape)
        shape[axis] = choose.extent(x.type.elements // max(int(shape[axis]), 1))
        positions = choose.operand(Tensor(tuple(shape), choose.choice(["int64", "int32"])))
        updates = choose.operand(Tensor(tuple(shape), x.type.dtype))
        return cls(axis, choose.choice(["update", "add"])), (x, positions, updates)

    def infer(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        x, positions, updates = operands
        require(self.axis < x.rank == updates.rank, "the ranks must agree")
        require(x.elements and isinstance(x.shape[self.axis], int), "the length must be known")
        require(positions.dtype in ("int32", "int64"), "the positions must be integers")
        require(positions.shape == updates.shape and x.dtype == updates.dtype, "they must match")
        others = [axis for axis in range(x.rank) if axis != self.axis]
        require(all(x.shape[a] == updates.shape[a] for a in others), "the other axes must match")
        return [x]

    def script(self, operands: Sequence[Value]) -> str:
        x, positions, updates = operands
        length = f'R.const({x.type.shape[self.axis]}, "{positions.type.dtype}")'
        arguments = f"{x}, R.floor_mod({positions}, {length}), {updates}"
        return f'R.scatter_elements({arguments}, axis={self.axis}, reduction="{self.reduction}")'

    def evaluate(self, operands: Sequence[Enclosure]) -> Sequence[Enclosure]:
        x, positions, updates = operands
        length, count = x.value.shape[self.axis], updates.value.shape[self.axis]
        is_open = (positions.low != positions.high) | (positions.magnitude >= 2**31)
        places = list(np.indices(updates.value.shape))
        places[self.axis] = np.where(is_open, 0, positions.value).astype("int64") % length

        def scattered(both: Array) -> Array:
            result, new = np.split(both.copy(), [length], self.axis)
            if self.reduction == "add":
                np.add.at(result, tuple(places), new)
            else:
                # NumPy assigns in order, so the last of several wins.
                result[tuple(places)] = new
            return result

        both = x.moved(lambda *arrays: np.concatenate(arrays, self.axis), updates)
        adds = self.reduction == "add"
        result = bounds.accumulate(scattered, both, count + 1) if adds else both.moved(scattered)
        return [result.unknown_where(is_open.any(self.axis, keepdims=True))]
