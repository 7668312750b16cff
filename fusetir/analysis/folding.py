"""Evaluates what has become constant in a mask, once its conditions on positions are decided.

select(0 < int64(True), x, -inf)    is    x
x + (1 - float32(False)) * -65504   is    x + -65504
"""

from __future__ import annotations

import operator

from fusetir.ir.dtypes import is_float, is_plain, nearest, working_type
from fusetir.ir.node import Node, Rewrite
from fusetir.ir.values import COMPARISONS, Const, Op, Value

_ARITHMETIC = ("add", "sub", "mul")
_SMALL = range(2**7)
"""The numbers that every type of integer holds."""


def folded(value: Value) -> Value:
    """The same value, but for the sign of a zero."""
    return Rewrite(_folded)(value)


def _folded(node: Node) -> Node:
    match node:
        case Op(name, (Const(left), Const(right)), dtype) if name in COMPARISONS:
            return Const(bool(getattr(operator, name)(left, right)), dtype)
        case Op(name, (Const(left), Const(right)), dtype) if name in _ARITHMETIC:
            result = getattr(operator, name)(left, right)
            return _constant(result, dtype, working_type(dtype)) or node
        case Op("cast" | "round", (Const(value),), dtype):
            return _constant(value, dtype, dtype) or node
        case Op("declare", (Const(value),), dtype):
            return Const(value, dtype)
        case Op("add", (other, Const(0)) | (Const(0), other), dtype) if other.dtype == dtype:
            return other
    return node


def _constant(value: float, dtype: str, rounded_to: str) -> Const | None:
    if dtype == "bool":
        return Const(bool(value), dtype)
    if is_float(dtype):
        return Const(nearest(value, rounded_to), dtype) if is_plain(dtype) else None
    return Const(int(value), dtype) if value in _SMALL else None
