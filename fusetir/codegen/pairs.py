"""Computes two neighbouring 16-bit weights into one register, as the tensor cores take them.

Converting an integer to a float is slow. But the float16 with the bits `0x6400 | code` is exactly
`1024 + code`, so a pair of codes takes four instructions:

    pick their bytes        mask, and set the exponents        subtract 1024 + zero        scale

Only the last one rounds, as the graph's own multiplication does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusetir.analysis.casts import narrowest
from fusetir.analysis.quantised import Field, Quantised, find_field, find_quantised
from fusetir.codegen import ptx
from fusetir.codegen.halves import joined
from fusetir.ir.dtypes import is_float
from fusetir.ir.index import Index
from fusetir.ir.values import Const, FromIndex, Load, Value, apply

Placement = Callable[[Any], Any]
"""Turns a weight, or a part of one, into its value at one element."""

_FRACTION_BITS = {"float16": 10, "bfloat16": 7}
_IN_BOTH_HALVES = 0x10001


@dataclass(frozen=True)
class PairedCodes:
    """A quantised weight whose every step, done in `dtype`, is as precise as the graph's."""

    weight: Quantised
    field: Field
    dtype: str

    @staticmethod
    def of(value: Value) -> PairedCodes | None:
        weight, dtype = find_quantised(value), value.dtype
        if weight is None or not isinstance(field := weight.code, Field):
            return None
        factors = (narrowest(each) for each in (weight.scale, weight.offset) if each)
        if field.bits > _FRACTION_BITS[dtype] or any(each.dtype != dtype for each in factors):
            return None
        found = PairedCodes(weight, field, dtype)
        zero = found._varying_zero
        return found if zero is None or zero.dtype == dtype or found._is_a_code(zero) else None

    @property
    def instructions(self) -> float:
        """For a pair, with its share of the shifts."""
        scales = self.weight.scale or self.weight.offset
        return 3.25 + bool(self._varying_zero) + bool(scales)

    def value(self, sides: Sequence[Placement]) -> Value:
        weight, one = self.weight, self._constant(1)

        def pair(value: Value) -> Value:
            half = apply("cast", narrowest(value), dtype=self.dtype)
            return joined(*(side(half) for side in sides))

        bias = self._power + self._sign_bit + (self._constant_zero or 0)
        result = self._multiply_add(self._biased(sides), one, self._constant(-bias))
        if (zero := self._varying_zero) is not None:
            result = self._multiply_add(pair(zero), self._constant(-1), result)
        if weight.scale is None and weight.offset is None:
            return result
        # Adding -0 changes nothing, not even the sign of a zero.
        offset = pair(weight.offset) if weight.offset else self._constant(-0.0)
        return self._multiply_add(result, pair(weight.scale) if weight.scale else one, offset)

    def _biased(self, sides: Sequence[Placement]) -> Value:
        """Flipping a signed code's top bit adds a constant to it, and makes it unsigned."""
        sources, selector = [], Index.of(0x5410)
        for side, digits in zip(sides, (0x11, 0x1100), strict=True):
            word, start = _with_its_neighbours(side(self.field.word))
            position = side(self.field.position) + start
            shifted = word, _unsigned(FromIndex(position % 8, "int32"))
            sources.append(apply("shift_right", *shifted))
            selector += position // 8 * digits
        # After a word's last byte there is none to pick, and the mask drops whichever is.
        valid = _unsigned(FromIndex(selector, "int32")), Const(0x7777, "uint32")
        picked = ptx.permute_bytes(sources[0], sources[1], apply("bit_and", *valid))
        mask, flipped = (1 << self.field.bits) - 1, self._bits(self._power) | self._sign_bit
        return ptx.mask_and_flip(picked, _in_both_halves(mask), _in_both_halves(flipped))

    @property
    def _power(self) -> int:
        """The float whose last place is worth 1."""
        return 1 << _FRACTION_BITS[self.dtype]

    @property
    def _sign_bit(self) -> int:
        return self.field.is_signed << self.field.bits - 1

    @property
    def _constant_zero(self) -> int | None:
        """The zero point, if it can be subtracted together with the bias."""
        zero = self.weight.zero
        if not isinstance(zero, Const) or not float(zero.value).is_integer():
            return None
        return int(zero.value) if abs(zero.value + self._sign_bit) <= self._power else None

    @property
    def _varying_zero(self) -> Value | None:
        return self.weight.zero if self._constant_zero is None else None

    def _is_a_code(self, zero: Value) -> bool:
        """Whether it is so small a whole number that subtracting it is exact."""
        if is_float(zero.dtype):
            found = find_quantised(zero)
            field = found.code if found and found == Quantised(found.code) else None
        else:
            field = find_field(zero)
        return isinstance(field, Field) and field.bits <= _FRACTION_BITS[self.dtype]

    def _multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return ptx.multiply_add_pairs(self.dtype, a, b, c)

    def _constant(self, value: float) -> Value:
        return _in_both_halves(self._bits(value))

    def _bits(self, value: float) -> int:
        if self.dtype == "float16":
            return int(np.float16(value).view("uint16"))
        return int(np.float32(value).view("uint32")) >> 16


def pair_of(weight: Value, sides: Sequence[Placement]) -> Value:
    """The weight at two elements."""
    codes = PairedCodes.of(weight)
    return codes.value(sides) if codes else joined(*(side(weight) for side in sides))


def _with_its_neighbours(element: Load) -> tuple[Value, Index]:
    """The register that holds a fetched element, and at which bit that starts.

    The device's compiler sees that the parts came in one register, and so never takes them apart.
    """
    tensor, bits = element.tensor, 8 * element.tensor.itemsize
    count = 32 // bits
    if tensor.scope != "local" or count == 1 or tensor.size.exact_div(count) is None:
        return _unsigned(element), Index.of(0)
    parts = (
        apply(
            "bit_and",
            _unsigned(tensor[element.offset // count * count + n]),
            Const((1 << bits) - 1, "uint32"),
        )
        for n in range(count)
    )
    shifted = (apply("shift_left", part, Const(n * bits, "uint32")) for n, part in enumerate(parts))
    return functools.reduce(
        lambda a, b: apply("bit_or", a, b), shifted
    ), element.offset % count * bits


def _unsigned(value: Value) -> Value:
    return apply("cast", value, dtype="uint32")


def _in_both_halves(bits: int) -> Value:
    return Const(bits * _IN_BOTH_HALVES, "uint32")
