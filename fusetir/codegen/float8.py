"""8-bit floats as bytes, for a device that does not have them.

TVM's own stand-ins are wrong for zero, subnormals and NaN, and fail on bindings and local arrays.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tvm import tirx

from fusetir.codegen.dialect import Dialect
from fusetir.ir.tir import as_wide_as, broadcast, cast, lanes_of


class Format(NamedTuple):
    mantissa_bits: int
    bias: int
    overflow: int
    """The code that follows the largest number's: an infinity, or else NaN."""


E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
FORMATS = {E4M3: Format(3, 7, 0x7F), E5M2: Format(2, 15, 0x7C)}
_NAN = 0x7F


def is_emulated(dtype: str, device: Dialect) -> bool:
    return dtype in FORMATS and not device.has_float8


def from_bits(byte: Any, dtype: str) -> Any:
    """The float32 that an int8 stands for, by way of float16, which devices convert from."""
    bits = cast(byte, "int16")
    if dtype == E5M2:
        return _from_half(bits << _i16(8))
    # That leaves a copy of the sign in the exponent's top bit, which must be 0, or 1 for NaN.
    # Only NaN has ones in all the bits below, and so carries into it.
    moved = bits << _i16(7)
    return _from_half(moved ^ ((moved + _i16(0x80)) & _i16(0x4000))) * tirx.const(256, "float32")


def to_bits(value: Any, dtype: str, *, saturates: bool) -> Any:
    """Of the nearest to a float32, and of two the even one. A cast saturates, as in CUDA."""
    form, bits = FORMATS[dtype], _reinterpreted(value, "int32")
    size, dropped = bits & 0x7FFF_FFFF, 23 - form.mantissa_bits
    rebiased = size - (127 - form.bias << 23)
    normal = rebiased + ((1 << dropped - 1) - 1) + (size >> dropped & 1) >> dropped
    # In a sum with this power of two, the last place is that of the smallest subnormal.
    exponent = dropped + 1 - form.bias
    anchored = _reinterpreted(size, "float32") + tirx.const(2.0**exponent, "float32")
    subnormal = _reinterpreted(anchored, "int32") - (127 + exponent << 23)

    def each(number: int) -> Any:
        return broadcast(tirx.const(number, "int32"), lanes_of(value))

    code = tirx.Select(rebiased < each(1 << 23), subnormal, normal)
    code = tirx.Select(
        tirx.isnan(value), each(_NAN), tirx.Min(code, each(form.overflow - saturates))
    )
    return cast(code | bits >> 24 & 0x80, "int8")


def _from_half(bits: Any) -> Any:
    return cast(_reinterpreted(bits, "float16"), "float32")


def _reinterpreted(value: Any, dtype: str) -> Any:
    return tirx.reinterpret(as_wide_as(value, dtype), value)


def _i16(value: int) -> Any:
    return tirx.const(value, "int16")
