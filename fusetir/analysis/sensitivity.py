"""What an operation makes of the rounding errors in its operands.

A step, such as a comparison or `floor`, can turn the least error into a large one. A carrier, such
as `max`, gives an operand back with its error untouched. All else is arithmetic.
"""

from __future__ import annotations

import math
from typing import Any

from tvm import ir, tirx

from fusetir.analysis.products import factors_of
from fusetir.ir.dtypes import bytes_of, is_float, is_narrow
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import Node
from fusetir.ir.reductions import Operator, Position, Reduced, Running
from fusetir.ir.tir import BINARY, dtype_of, find
from fusetir.ir.values import COMPARISONS, Choose, Const, Op, Value

_TO_WHOLE_NUMBERS = frozenset(
    {"prim.ceil", "tirx.floor", "tirx.trunc", "tirx.round", "tirx.nearbyint"}
)
_STEPS = COMPARISONS | _TO_WHOLE_NUMBERS
_STEPS |= {"mod", "tirx.fmod", "tirx.reinterpret", "tirx.nextafter"}
_NEED_NO_ROUNDING = _TO_WHOLE_NUMBERS | {"cast", "round", "declare"}


def operands_of(value: Node) -> tuple[Value, ...]:
    """The values that it is computed from; for a reduction's result, the terms."""
    match value:
        case Op(_, args):
            return args
        case Choose(condition, then, otherwise):
            return condition, then, otherwise
        case Reduced(reduction):
            return reduction.terms
    return ()


def is_step(value: Node) -> bool:
    if not any(is_float(operand.dtype) for operand in operands_of(value)) or _tests_range(value):
        return False
    if isinstance(value, Reduced):
        return isinstance(value.reduction.combiner, Position)
    is_truncation = isinstance(value, Op) and value.name == "cast" and not is_float(value.dtype)
    return is_truncation or (isinstance(value, Op) and value.name in _STEPS)


def has_a_step(statement: Any) -> bool:
    """`is_step`, for TIR that runs as written."""
    comparisons = tuple(BINARY[name] for name in COMPARISONS)
    casts = (each for each in find(statement, tirx.Cast) if not is_float(dtype_of(each)))
    return (
        any(is_float(dtype_of(each.a)) for each in find(statement, comparisons))
        or any(is_float(dtype_of(each.value)) for each in casts)
        or any(getattr(each.op, "name", "") in _STEPS for each in find(statement, ir.Call))
    )


def carried_by(value: Node) -> tuple[int, ...]:
    """The positions of the operands, one of which is the result but for its sign."""
    match value:
        case Choose() | Op("select"):
            return 1, 2
        case Op("max" | "min" | "max_or_nan" | "min_or_nan"):
            return 0, 1
        case Op("tirx.fabs") | Op("mul", (_, Const(1 | -1))):
            return (0,)
        case Op("cast", (source,), dtype) if is_float(dtype) and is_float(source.dtype):
            return (0,) if bytes_of(dtype) > bytes_of(source.dtype) else ()
        case Reduced(reduction) if reduction.combiner in (Operator("max"), Operator("min")):
            return (0,)
    return ()


def rounds_its_operand(value: Node) -> bool:
    """Whether it must see an operand as memory would hold it."""
    if isinstance(value, Op) and value.name in ("cast", "round"):
        return is_narrow(value.dtype)
    return _tests_range(value) and is_narrow(operands_of(value)[0].dtype)


def is_unrounded(value: Value) -> bool:
    """Whether a register that holds it may have digits that its type has not."""
    if not is_narrow(value.dtype) or carried_by(value):
        return False
    if isinstance(value, Op):
        return value.name not in _NEED_NO_ROUNDING
    return isinstance(value, Const | Reduced)


def is_dot_product(value: Node | None) -> bool:
    return isinstance(value, Reduced) and len(set(factors_of(value.reduction))) == 2


def is_plain_sum(value: Node | None) -> bool:
    is_sum = isinstance(value, Reduced) and value.reduction.combiner == Operator("add")
    return is_sum and not is_dot_product(value)


def depends_on_order(kernel: Kernel) -> bool:
    """Whether it has a reduction whose last bits depend on how threads share it."""
    inexact = Operator("add"), Operator("mul"), Running("add"), Running("mul")
    return any(r.combiner in inexact and is_float(r.inits[0].dtype) for r in kernel.reductions)


def _tests_range(value: Node) -> bool:
    """Whether it looks for infinities, as a masked softmax does. Small errors do not show."""
    if not isinstance(value, Op) or value.name not in COMPARISONS:
        return isinstance(value, Op) and value.name in ("tirx.isinf", "tirx.isfinite")
    return any(isinstance(arg, Const) and abs(arg.value) == math.inf for arg in value.args)
