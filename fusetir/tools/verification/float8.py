"""Holds the unfused module's float8 values in float32, which has them all exactly.

    B[i] = float8(A[i])     ->     B[i] = A[i], rounded to 4 bits and cut off at 448

TVM's own conversions on a CPU are no reference: they make 2^-7 of a zero, and wrap round where a
GPU's saturate.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from fusetir.ir.tir import cast, dtype_of, find
from fusetir.queries import functions_by_name
from fusetir.runners.vm import Array
from fusetir.tools.verification.precision import retyped_module, retyped_value

_HELD_IN = {"float8_e4m3fn": "float32", "float8_e5m2": "float32"}

Call = Callable[[Sequence[Any]], list[Array]]


def built_with_exact_float8(
    lowered: tvm.IRModule, entry: str, build: Callable[[tvm.IRModule], Call]
) -> Call:
    """What `build` makes of the module. It takes and returns float8 all the same."""
    if not any(map(_mentions_float8, lowered.functions.values())):
        return build(lowered)
    exact = lowered.clone()
    for name, kernel in functions_by_name(lowered, tirx.PrimFunc).items():
        rules = [(tirx.Cast, _rounding), (ir.Call, _decoding)]
        exact[name] = kernel.with_body(tvm_ffi.structural_map(kernel.body, rules))
    call, dtypes = build(retyped_module(exact, _HELD_IN)), list(_dtypes(lowered[entry].ret_ty))

    def run(inputs: Sequence[Any]) -> list[Array]:
        results = zip(call(retyped_value(tuple(inputs), _HELD_IN)), dtypes, strict=True)
        return [array.astype(dtype) if dtype in _HELD_IN else array for array, dtype in results]

    return run


def _mentions_float8(function: Any) -> bool:
    dtypes = {dtype for param in function.params for dtype in _dtypes(param.ty)}
    if isinstance(function, tirx.PrimFunc):
        conversions = find(function.body, (tirx.Cast, ir.Call))
        dtypes.update(map(dtype_of, (*function.params, *conversions)))
    return not dtypes.isdisjoint(_HELD_IN)


def _dtypes(ty: Any) -> Iterator[str]:
    """One for each array that a value of this type is flattened to."""
    if isinstance(ty, ir.TupleType):
        yield from (dtype for field in ty.fields for dtype in _dtypes(field))
    elif not isinstance(ty, relax.AnyType):
        yield str(getattr(ty, "dtype", ""))


def _format(dtype: str) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def _rounding(conversion: Any) -> Any:
    if (dtype := dtype_of(conversion)) not in _HELD_IN:
        return conversion
    limits, value = _format(dtype), cast(conversion.value, "float32")
    size = tirx.Select(tirx.abs(value) > float(limits.max), float(limits.max), tirx.abs(value))
    exponent = tirx.max(tirx.floor(tirx.log2(size)), float(limits.minexp))
    step = tirx.exp2(exponent - limits.nmant)
    return tirx.Cast(dtype, tirx.copysign(tirx.nearbyint(size / step) * step, value))


def _decoding(call: Any) -> Any:
    """Of a byte that is reinterpreted as a float8."""
    if (dtype := dtype_of(call)) not in _HELD_IN or call.op.name != "tirx.reinterpret":
        return call
    limits, byte = _format(dtype), cast(call.args[0], "int32")
    code, one = byte & 0x7F, 1 << limits.nmant
    significand = cast(code % one + tirx.min(code // one, 1) * one, "float32")
    exponent = tirx.max(code // one, 1) - 1 + limits.minexp - limits.nmant
    size = significand * tirx.exp2(cast(exponent, "float32"))
    for special, value in enumerate(np.arange(128, dtype="uint8").view(dtype).astype("float32")):
        if not np.isfinite(value):
            size = tirx.Select(tirx.EQ(code, special), tirx.const(float(value), "float32"), size)
    return tirx.Cast(dtype, tirx.Select(tirx.EQ(byte & 0x80, 0), size, -size))
