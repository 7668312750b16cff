"""Recognises a quantised weight from the arithmetic that unpacks it.

    (float16((words[n, k // 8] >> k % 8 * 4) & 15) - 7) * scales[n, k // 32]

is a field of 4 bits at position `k % 8 * 4`, with the zero point 7 and a scale for each group.
Nothing depends on this for being right: it lets a template unpack in fewer instructions.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace

from fusetir.ir.dtypes import bytes_of, is_float
from fusetir.ir.index import Index
from fusetir.ir.values import Const, FromIndex, Load, Op, Value, apply, arguments_of

WIDEST_CODE = 8
MOST_CODES_IN_A_WORD = 32
_ON_INDICES = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


@dataclass(frozen=True)
class Field:
    """Some neighbouring bits of an integer in memory, as a number."""

    word: Load
    position: Index
    """Of its lowest bit. All of its bits lie within the word."""
    bits: int
    is_signed: bool


@dataclass(frozen=True)
class Quantised:
    """`(code - zero) * scale + offset`, less the parts that are None."""

    code: Field | Load
    """A load is of an 8-bit float."""
    zero: Value | None = None
    """A float, or an integer if it is subtracted before the code is converted."""
    scale: Value | None = None
    offset: Value | None = None

    @property
    def load(self) -> Load:
        return self.code.word if isinstance(self.code, Field) else self.code


def holds_codes(dtype: str) -> bool:
    """Whether quantised weights are ever stored in this type."""
    return bytes_of(dtype) == 1 if is_float(dtype) else "int" in dtype and bytes_of(dtype) <= 4


def find_quantised(value: Value) -> Quantised | None:
    """It leaves out roundings to 16 bits or more, which can only keep more precision."""
    value = _without_wide_casts(value)
    if is_float(value.dtype) and bytes_of(value.dtype) == 1:
        return Quantised(value) if isinstance(value, Load) else None
    if not isinstance(value, Op) or not is_float(value.dtype):
        return None
    if value.name == "cast":
        return _of_integer(value.args[0])
    if value.name not in ("add", "sub", "mul"):
        return None
    sides = [value.args] if value.name == "sub" else [value.args, value.args[::-1]]
    # A scale or a zero point may be quantised too, but is the smaller tensor.
    found = [(inner, other) for one, other in sides if (inner := find_quantised(one))]
    if not found:
        return None
    inner, other = max(found, key=lambda pair: pair[0].load.tensor.size.typical)
    return _followed_by(inner, value.name, other)


def _followed_by(inner: Quantised, operation: str, operand: Value) -> Quantised | None:
    if inner.offset is not None:
        return None
    if operation == "mul":
        return replace(inner, scale=operand) if inner.scale is None else None
    if inner.scale is None and inner.zero is None:
        return replace(inner, zero=operand if operation == "sub" else _negated(operand))
    return replace(inner, offset=operand if operation == "add" else _negated(operand))


def _negated(value: Value) -> Value:
    if isinstance(value, Const):
        return Const(-value.value, value.dtype)
    return apply("mul", value, Const(-1, value.dtype))


def _without_wide_casts(value: Value) -> Value:
    match value:
        case Op("cast" | "round" | "declare", (source,), dtype) if is_float(source.dtype):
            if is_float(dtype) and bytes_of(dtype) > 1:
                return _without_wide_casts(source)
    return value


def _of_integer(value: Value) -> Quantised | None:
    if (code := find_field(value)) is not None:
        return Quantised(code)
    terms = arguments_of(value, "sub")
    if not terms or (code := find_field(terms[0])) is None:
        return None
    zero = terms[1]
    if isinstance(zero, Const):
        largest = abs(zero.value)
    elif (field := find_field(zero)) is not None:
        largest = 1 << field.bits
    else:
        return None
    cannot_wrap = (
        _is_signed(value.dtype) and (1 << code.bits) + largest < 1 << _bits(value.dtype) - 1
    )
    return Quantised(code, zero) if cannot_wrap else None


def find_field(value: Value) -> Field | None:
    """The field that an integer is, if that has at most 8 bits."""
    found = _field(value)
    return found if found is not None and found.bits <= WIDEST_CODE else None


def _field(value: Value) -> Field | None:
    match value:
        case Load() if "int" in value.dtype and _bits(value.dtype) <= 32:
            return Field(value, Index.of(0), _bits(value.dtype), _is_signed(value.dtype))
        case Op("cast", (source,), dtype) if "int" in dtype and (inner := _field(source)):
            return _converted(inner, dtype)
        case Op("bit_and", (source, Const(mask)) | (Const(mask), source)) if not mask & mask + 1:
            return _lowest(source, mask.bit_length()) if mask > 0 else None
        case Op("shift_right", (source, Const(distance)), dtype):
            return _highest(source, _bits(dtype) - distance)
    return None


def _converted(field: Field, dtype: str) -> Field | None:
    if _bits(dtype) <= field.bits:
        return replace(field, bits=_bits(dtype), is_signed=_is_signed(dtype))
    return field if _is_signed(dtype) or not field.is_signed else None


def _lowest(value: Value, bits: int) -> Field | None:
    """The lowest `bits` of a field that may have been shifted right."""
    if (source := arguments_of(value, "cast")) and "int" in source[0].dtype:
        return _lowest(source[0], bits) if bits <= _bits(value.dtype) else None
    whole, distance = arguments_of(value, "shift_right") or (value, Const(0, "int32"))
    return _part(_field(whole), _as_index(distance), bits, is_signed=False)


def _highest(value: Value, bits: int) -> Field | None:
    """The highest `bits` of a field that may have been shifted left, as one extends a sign."""
    whole, distance = arguments_of(value, "shift_left") or (value, Const(0, "int32"))
    field, left = _field(whole), _as_index(distance)
    if field is None or left is None or not left.is_nonnegative:
        return None
    position = -left + (_bits(value.dtype) - bits)
    if field.bits < _bits(value.dtype) and whole is value:
        # Above a narrow field there are only copies of its sign.
        rest = field.bits - (_bits(value.dtype) - bits)
        return _part(field, position, rest, is_signed=field.is_signed)
    return _part(field, position, bits, is_signed=_is_signed(value.dtype))


def _part(whole: Field | None, start: Index | None, bits: int, *, is_signed: bool) -> Field | None:
    if whole is None or start is None or bits < 1:
        return None
    if not start.is_within(Index.of(whole.bits - bits + 1)):
        return None
    return Field(whole.word, whole.position + start, bits, is_signed)


def _as_index(value: Value) -> Index | None:
    """A small number that is computed from positions alone, in any integer type."""
    match value:
        case Const() | FromIndex():
            index = Index.of(value)
        case Op("cast", (source,)) if "int" in source.dtype and (inner := _as_index(source)):
            index = inner
        case Op(name, (a, b)) if (
            name in _ON_INDICES and (x := _as_index(a)) and (y := _as_index(b))
        ):
            index = _ON_INDICES[name](x, y)
        case _:
            return None
    return index if index.is_within(Index.of(1 << _bits(value.dtype) - 1)) else None


def _bits(dtype: str) -> int:
    return 8 * bytes_of(dtype)


def _is_signed(dtype: str) -> bool:
    return dtype.startswith("int")
