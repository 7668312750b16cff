"""The TIR for one operation on operands that are already in their working types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from fusetir.codegen.dialect import CUDA_WARP
from fusetir.ir import tf32
from fusetir.ir.dtypes import bytes_of, is_float, working_type
from fusetir.ir.tir import BINARY, UNARY, cast, dtype_of
from fusetir.ir.values import COMPARISONS, Op

_ON_DECLARED_TYPES = frozenset({"tirx.reinterpret", "tirx.call_pure_extern", "tirx.nextafter"})


def narrow(expr: Any, dtype: str) -> Any:
    """`expr` converted to `dtype` itself, by way of its working type, as every target can."""
    return cast(cast(expr, working_type(dtype)), dtype)


def operate(op: Op, operands: Sequence[Any]) -> Any:
    """`op`, in the working type of its declared type."""
    working = working_type(op.dtype)
    if op.name in _ON_DECLARED_TYPES:
        pairs = zip(operands, op.args, strict=True)
        declared = [x if arg.dtype == "str" else cast(x, arg.dtype) for x, arg in pairs]
        return cast(tirx.call_intrin(op.dtype, op.name, *declared), working)
    match op.name:
        case "cast" | "round":
            return cast(narrow(operands[0], op.dtype), working)
        case "declare":
            return cast(operands[0], working)
        case "tf32":
            return tf32.rounded(operands[0])
        case "reciprocal":
            return tirx.Div(tirx.const(1, working), *operands)
        case "fma" | "accumulate":
            return tirx.Add(tirx.Mul(*operands[:2]), operands[2])
        case "select":
            return tirx.Select(*operands)
        case "is_nan":
            return tirx.isnan(operands[0]) if is_float(op.args[0].dtype) else tirx.const(False)
        case "shuffle":
            return _shuffle(*operands)
        case "and" | "or" | "not":
            return {**BINARY, **UNARY}[op.name](*operands)
    if is_float(op.dtype):
        return _on_floats(op.name, operands, op.dtype)
    if op.name in COMPARISONS:
        return BINARY[op.name](*operands)
    return _on_integers(op.name, operands, op.dtype)


def _shuffle(value: Any, distance: Any) -> Any:
    dtype = dtype_of(value)
    moved = value if bytes_of(dtype) >= 4 else cast(value, "int32")
    everyone = tirx.const(0xFFFFFFFF, "uint32")
    return cast(tirx.op.tvm_warp_shuffle_xor(everyone, moved, distance, *[CUDA_WARP] * 2), dtype)


def _on_floats(name: str, operands: Sequence[Any], dtype: str) -> Any:
    working = working_type(dtype)
    if name.startswith(("max", "min")):
        # A comparison, as on the CPU: a GPU's own maximum would drop a NaN on the right as well.
        left, right = operands
        left_wins = (tirx.GT if name.startswith("max") else tirx.LT)(left, right)
        if name.endswith("_or_nan"):
            left_wins = tirx.Or(left_wins, tirx.isnan(left))
        return tirx.Select(left_wins, left, right)
    return BINARY[name](*operands) if name in BINARY else tirx.call_intrin(working, name, *operands)


def _on_integers(name: str, operands: Sequence[Any], dtype: str) -> Any:
    name = name.removesuffix("_or_nan")
    if name == "bit_not" and dtype == "bool":
        return tirx.Not(*operands)
    make = BINARY.get(name) or UNARY.get(name)
    if make is None:
        return tirx.call_intrin(dtype, name, *operands)
    if bytes_of(dtype) >= 4:
        return make(*operands)
    # C widens narrow integers silently, and TVM would not narrow the result again.
    wide = "uint32" if dtype.startswith("uint") else "int32"
    return cast(make(*(cast(operand, wide) for operand in operands)), dtype)
