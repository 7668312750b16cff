"""Turns a field of a word into a float, less its zero point, in two instructions and exactly.

Set into the mantissa of 2^23, a code `q` reads as the float `2^23 + q`, and subtracting
`2^23 + zero` leaves `q - zero`. A field further up the word goes into a smaller power of two, and
so needs no shift.
"""

from __future__ import annotations

from fusetir.analysis.quantised import Field, Quantised, find_field
from fusetir.backends.cpu.components.operands import converted
from fusetir.codegen.simd.lanes import Placement
from fusetir.ir.dtypes import bytes_of, is_float
from fusetir.ir.index import Index
from fusetir.ir.values import Const, FromIndex, Op, Value, apply

MANTISSA_BITS, EXPONENT_BIAS = 23, 127
WINDOW = 16
"""Bits of a word that one shift serves. 8 that start among them end within the mantissa."""
LARGEST_ZERO = 1 << 16


def level_of(weight: Quantised, place: Placement, place_zero: Placement) -> Value:
    """`code - zero` in float32, with each at its own place."""
    code, zero = weight.code, weight.zero and place_zero(weight.zero)
    if not isinstance(code, Field) or code.bits == 8 * bytes_of(code.word.dtype):
        return _less(as_float32(place(weight.load)), zero)
    biased, bias = _in_mantissa(code, place)
    if zero is None or not _is_small_integer(zero):
        return _less(apply("sub", biased, Const(bias, "float32")), zero)
    if isinstance(zero, Const):
        return apply("sub", biased, Const(bias + zero.value, "float32"))
    return apply("sub", biased, apply("add", Const(bias, "float32"), as_float32(zero)))


def _in_mantissa(code: Field, place: Placement) -> tuple[Value, float]:
    """A float that exceeds the code by some number, and that number."""
    position: Index = place(code.position)
    low = (position.constant or 0) % WINDOW
    word = apply("cast", place(code.word), dtype="uint32")
    if (distance := position - low).constant != 0:
        shift = apply("cast", FromIndex(distance, "int32"), dtype="uint32")
        word = apply("shift_right", word, shift)
    # With its top bit turned over, a signed code is an unsigned one that is so much larger.
    sign, exponent = code.is_signed << code.bits - 1, MANTISSA_BITS - low
    field = apply("bit_and", word, Const((1 << code.bits) - 1 << low, "uint32"))
    power = Const(EXPONENT_BIAS + exponent << MANTISSA_BITS | sign << low, "uint32")
    biased = apply("tirx.reinterpret", apply("bit_xor", field, power), dtype="float32")
    return biased, 2.0**exponent + sign


def _is_small_integer(zero: Value) -> bool:
    """Whether it can be added to a power of two without rounding."""
    match zero:
        case Const(value):
            return abs(value) < LARGEST_ZERO and value == int(value)
        case Op("cast", (source,)) if is_float(zero.dtype) and not is_float(source.dtype):
            return find_field(source) is not None
    return not is_float(zero.dtype)


def as_float32(value: Value) -> Value:
    return converted(value, "float32")


def _less(value: Value, zero: Value | None) -> Value:
    return value if zero is None else apply("sub", value, as_float32(zero))
