"""The literals, functions and formats of floats that TVM would not write as valid, exact WGSL."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from fusetir.codegen.wgsl.statements import Statements, bitcast, builtin, u32
from fusetir.ir.tir import cast, dtype_of

_SIGN, _INFINITY, _SMALLEST_NORMAL = 0x80000000, 0x7F800000, 0x00800000


@dataclass(frozen=True)
class Format:
    """A float that WGSL lacks. A kernel holds its bits, and can widen them to float32."""

    exponent_bits: int
    fraction_bits: int
    has_infinities: bool = True


FORMATS = {
    "float8_e4m3fn": Format(4, 3, has_infinities=False),
    "float8_e5m2": Format(5, 2),
}


def literal(value: float, dtype: str, statements: Statements) -> Any:
    """TVM prints seven digits of the nine that a float32 needs, and WGSL cannot spell infinity."""
    number = np.dtype(dtype).type(value)
    if math.isfinite(number) and np.dtype(dtype).type(f"{value:e}") == number:
        return tirx.const(value, dtype)
    bits = statements.hold(u32(int(np.float32(number).view("uint32"))))
    return cast(bitcast(bits, "float32"), dtype)


def widened(bits: Any, form: Format, statements: Statements) -> Any:
    """The float32 that the low bits of a uint32 stand for."""
    bits, width = statements.hold(bits), form.exponent_bits + form.fraction_bits
    bias, size = 2 ** (form.exponent_bits - 1) - 1, bits & u32(2**width - 1)
    aligned = size << u32(23 - form.fraction_bits)
    unit = literal(2.0 ** (1 - bias - form.fraction_bits), "float32", statements)
    subnormal = bitcast(cast(size, "float32") * unit, "uint32")
    normal = aligned + u32(127 - bias << 23)
    finite = tirx.Select(size < u32(2**form.fraction_bits), subnormal, normal)
    first_special = 2**width - (2**form.fraction_bits if form.has_infinities else 1)
    magnitude = tirx.Select(size < u32(first_special), finite, aligned | u32(_INFINITY))
    return bitcast(magnitude | bits >> u32(width) << u32(31), "float32")


def half_from_bits(bits: Any) -> Any:
    both = builtin("unpack2x16float", "float32x2", bitcast(bits, "uint32"))
    return cast(tirx.Shuffle([both], [0]), "float16")


def bits_of_half(value: Any) -> Any:
    both = builtin("pack2x16float", "uint32", tirx.Broadcast(cast(value, "float32"), 2))
    return both & u32(0xFFFF)


def function(name: str, args: Sequence[Any], statements: Statements) -> Any | None:
    """An intrinsic on floats, unless TVM's own translation of it is right."""
    if name not in _FUNCTIONS:
        return None
    operands = [statements.hold(cast(arg, "float32")) for arg in args]
    result = _FUNCTIONS[name](statements, *operands)
    return result if dtype_of(result) == "bool" else cast(result, dtype_of(args[0]))


def _is_nan(_: Statements, x: Any) -> Any:
    # A shader's compiler may assume that there is no NaN, and so that `x != x` is false.
    return _size_bits(x) > u32(_INFINITY)


def _with_sign_of(_: Statements, x: Any, y: Any) -> Any:
    return bitcast(_size_bits(x) | bitcast(y, "uint32") & u32(_SIGN), "float32")


def _keeping_nan(statements: Statements, x: Any, result: Any) -> Any:
    return tirx.Select(_is_nan(statements, x), x, result)


def _angle(statements: Statements, y: Any, x: Any) -> Any:
    """WGSL's is undefined at the origin, where the sign of `x` decides."""
    side = tirx.Select(tirx.EQ(x, _f32(0)), _with_sign_of(statements, _f32(1), x), x)
    on_axis = tirx.Select(side < 0.0, literal(math.pi, "float32", statements), _f32(0))
    size = tirx.Select(tirx.EQ(y, _f32(0)), on_axis, tirx.atan2(y, x))
    angle = _with_sign_of(statements, size, y)
    return _keeping_nan(statements, x, _keeping_nan(statements, y, angle))


def _remainder(statements: Statements, x: Any, y: Any) -> Any:
    """By long division, each step of which is exact. WGSL's `%` rounds the quotient."""
    divisor, infinity = _size_bits(y), u32(_INFINITY)
    has_divisor = tirx.And(divisor >= u32(_SMALLEST_NORMAL), divisor <= infinity)
    is_defined = tirx.And(has_divisor, _size_bits(x) < infinity)
    # As integers, the bits of sizes are in the sizes' order, and a binade is a fixed step.
    rest = statements.register(_size_bits(x))
    with statements.scope() as step:
        left = statements.read(rest)
        multiple = bitcast(divisor + (left - divisor & infinity), "float32")
        statements.assign(rest, bitcast(bitcast(left, "float32") - multiple, "uint32"))
    statements.emit(tirx.While(tirx.And(is_defined, rest[0] >= divisor), tirx.stmt_seq(*step)))
    result = _with_sign_of(statements, statements.read(rest), x)
    return tirx.Select(is_defined, result, literal(math.nan, "float32", statements))


def _power(statements: Statements, x: Any, y: Any) -> Any:
    """WGSL's is defined for a positive base alone."""
    nan, infinity = (literal(value, "float32", statements) for value in (math.nan, math.inf))
    base, zero, one = tirx.abs(x), _f32(0), _f32(1)
    size = tirx.Select(tirx.EQ(x, zero), tirx.Select(y < 0.0, infinity, zero), tirx.pow(base, y))
    size = statements.hold(tirx.Select(tirx.EQ(base, one), one, size))
    is_whole, is_even = tirx.EQ(tirx.floor(y), y), tirx.EQ(tirx.floor(y * 0.5) * 2.0, y)
    of_whole = tirx.Select(is_even, size, _with_sign_of(statements, size, x))
    of_fraction = tirx.Select(tirx.And(x < 0.0, base < infinity), nan, size)
    result = tirx.Select(is_whole, of_whole, of_fraction)
    result = _keeping_nan(statements, x, _keeping_nan(statements, y, result))
    return tirx.Select(tirx.Or(tirx.EQ(y, zero), tirx.EQ(x, one)), one, result)


def _log_of_one_plus(statements: Statements, x: Any) -> Any:
    # WGSL's logarithm near 1 is only accurate in absolute terms, so a series takes over there.
    s = statements.hold(x / (x + 2.0))
    series = _f32(0)
    for denominator in 9, 7, 5, 3, 1:
        series = series * (s * s) + literal(2 / denominator, "float32", statements)
    return tirx.Select(tirx.abs(x) < 0.5, s * series, tirx.log(x + 1.0))


def _hypotenuse(statements: Statements, x: Any, y: Any) -> Any:
    longer = statements.hold(tirx.Max(tirx.abs(x), tirx.abs(y)))
    ratio = statements.hold(tirx.Min(tirx.abs(x), tirx.abs(y)) / longer)
    return tirx.Select(longer > 0.0, longer * tirx.sqrt(ratio * ratio + 1.0), longer)


def _size_bits(x: Any) -> Any:
    return bitcast(x, "uint32") & u32(_SIGN - 1)


def _f32(value: float) -> Any:
    return tirx.const(value, "float32")


_FUNCTIONS: dict[str, Any] = {
    "tirx.atan": lambda s, x: _keeping_nan(s, x, tirx.atan(x)),
    "tirx.atan2": _angle,
    "tirx.atanh": lambda _, x: builtin("atanh", "float32", x),
    "tirx.copysign": _with_sign_of,
    "tirx.erf": lambda s, x: _keeping_nan(s, x, tirx.erf(x)),
    "tirx.exp10": lambda s, x: tirx.exp2(x * literal(math.log2(10), "float32", s)),
    "tirx.fmod": _remainder,
    "tirx.hypot": _hypotenuse,
    "tirx.isnan": _is_nan,
    "tirx.log10": lambda s, x: tirx.log2(x) * literal(math.log10(2), "float32", s),
    "tirx.log1p": _log_of_one_plus,
    "tirx.pow": _power,
}
