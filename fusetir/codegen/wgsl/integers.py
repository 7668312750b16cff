"""Integers of 64 bits as two words of 32, with exact arithmetic.

The device's compiler drops the work for a high word that nothing uses, as in an index.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, tirx

from fusetir.codegen.wgsl.statements import Statements, bitcast, builtin, u32
from fusetir.fusion.outline import sequence_of
from fusetir.ir.tir import BINARY, cast, dtype_of
from fusetir.ir.values import COMPARISONS, DIVISIONS

_ALL_ONES = 2**32 - 1


@dataclass(frozen=True, eq=False)
class Pair:
    low: Any
    high: Any
    is_signed: bool
    short: Any = None
    """The same number as an int32, if it is known to be one."""

    @staticmethod
    def extending(word: Any, is_signed: bool) -> Pair:
        """An int32 or a uint32, made wider."""
        if dtype_of(word) == "uint32":
            return Pair(word, u32(0), is_signed)
        low, high = bitcast(word, "uint32"), bitcast(word >> 31, "uint32")
        return Pair(low, high, is_signed, word if is_signed else None)

    @property
    def as_int32(self) -> Any:
        return bitcast(self.low, "int32") if self.short is None else self.short

    @property
    def is_negative(self) -> Any:
        return self.high >= u32(2**31) if self.is_signed else tirx.const(False)

    @property
    def is_nonzero(self) -> Any:
        return tirx.NE(self.low | self.high, u32(0))


class Pairs:
    """Each result is held, so that an expression does not grow with each use of it."""

    def __init__(self, statements: Statements) -> None:
        self._statements, self._hold = statements, statements.hold

    def constant(self, value: int, is_signed: bool) -> Pair:
        return self._pair(u32(value & _ALL_ONES), u32(value >> 32 & _ALL_ONES), is_signed)

    def operate(self, name: str, a: Pair, b: Pair) -> Any:
        """A pair, or a bool for a comparison."""
        if a.short is not None and b.short is not None and name in {*COMPARISONS, "min", "max"}:
            result = BINARY[name](a.short, b.short)
            return result if name in COMPARISONS else Pair.extending(result, is_signed=True)
        if name in COMPARISONS:
            return _compare(name, a, b)
        a, b = self._held(a), self._held(b)
        if name in DIVISIONS:
            quotient, remainder = self._divide(a, b, floors=name.startswith("floor"))
            return quotient if name.endswith("div") else remainder
        match name:
            case "add":
                return self._add(a, b)
            case "sub":
                return self._subtract(a, b)
            case "mul":
                return self._multiply(a, b)
            case "min" | "max":
                return self.select(_compare("lt" if name == "min" else "gt", a, b), a, b)
            case "shift_left":
                return self._shift_left(a, b.low)
            case "shift_right":
                return self._shift_right(a, b.low)
        return self._pair(BINARY[name](a.low, b.low), BINARY[name](a.high, b.high), a.is_signed)

    def invert(self, a: Pair) -> Pair:
        return self._pair(~a.low, ~a.high, a.is_signed)

    def select(self, condition: Any, a: Pair, b: Pair) -> Pair:
        if a.short is not None and b.short is not None:
            return Pair.extending(tirx.Select(condition, a.short, b.short), is_signed=True)
        low, high = tirx.Select(condition, a.low, b.low), tirx.Select(condition, a.high, b.high)
        return self._pair(low, high, a.is_signed)

    def to_float32(self, a: Pair) -> Any:
        if a.short is not None:
            return cast(a.short, "float32")
        size = self._magnitude(a)
        excess = self._hold(u32(32) - builtin("countLeadingZeros", "uint32", size.high))
        top = self._shift_right(size, excess)
        # What is shifted out must still break a tie, or the number would be rounded twice.
        is_inexact = _compare("ne", self._shift_left(top, excess), size)
        digits = cast(top.low | cast(is_inexact, "uint32"), "float32")
        scale = bitcast((excess + u32(127)) << u32(23), "float32")
        return digits * tirx.Select(a.is_negative, -scale, scale)

    def from_float32(self, value: Any, is_signed: bool) -> Pair:
        value, word = self._hold(value), bitcast(self._hold(u32(127 + 32 << 23)), "float32")
        size = tirx.abs(value)
        high = self._hold(tirx.floor(size / word))
        whole = self._pair(cast(size - high * word, "uint32"), cast(high, "uint32"), is_signed)
        return self._negated_if(value < 0, whole)

    def _pair(self, low: Any, high: Any, is_signed: bool) -> Pair:
        return Pair(self._hold(low), self._hold(high), is_signed)

    def _held(self, a: Pair) -> Pair:
        are_names = isinstance(a.low, ir.Var) and isinstance(a.high, ir.Var)
        return a if are_names else self._pair(a.low, a.high, a.is_signed)

    def _add(self, a: Pair, b: Pair) -> Pair:
        low = self._hold(a.low + b.low)
        return Pair(low, self._hold(a.high + b.high + cast(low < a.low, "uint32")), a.is_signed)

    def _subtract(self, a: Pair, b: Pair) -> Pair:
        borrow = cast(a.low < b.low, "uint32")
        return self._pair(a.low - b.low, a.high - b.high - borrow, a.is_signed)

    def _multiply(self, a: Pair, b: Pair) -> Pair:
        half, mask = u32(16), u32(0xFFFF)
        a0, a1, b0, b1 = a.low & mask, a.low >> half, b.low & mask, b.low >> half
        first = self._hold(a1 * b0 + (a0 * b0 >> half))
        second = a0 * b1 + (first & mask)
        carried = a1 * b1 + (first >> half) + (second >> half)
        return self._pair(a.low * b.low, carried + a.low * b.high + a.high * b.low, a.is_signed)

    def _shift_left(self, a: Pair, distance: Any) -> Pair:
        is_far, bits = distance >= u32(32), distance & u32(31)
        low = a.low << bits
        # In two steps, as WGSL takes a distance of 32 for 0.
        high = a.high << bits | a.low >> u32(1) >> (u32(31) - bits)
        return self._pair(
            tirx.Select(is_far, u32(0), low), tirx.Select(is_far, low, high), a.is_signed
        )

    def _shift_right(self, a: Pair, distance: Any) -> Pair:
        is_far, bits = distance >= u32(32), distance & u32(31)
        low = a.low >> bits | a.high << u32(1) << (u32(31) - bits)
        fill = tirx.Select(a.is_negative, u32(_ALL_ONES), u32(0))
        high = (a.high ^ fill) >> bits ^ fill
        return self._pair(
            tirx.Select(is_far, high, low), tirx.Select(is_far, fill, high), a.is_signed
        )

    def _negated_if(self, condition: Any, a: Pair) -> Pair:
        zero = Pair(u32(0), u32(0), a.is_signed)
        return self.select(condition, self._subtract(zero, a), a)

    def _magnitude(self, a: Pair) -> Pair:
        return replace(self._negated_if(a.is_negative, self._held(a)), is_signed=False)

    def _divide(self, a: Pair, b: Pair, *, floors: bool) -> tuple[Pair, Pair]:
        """The quotient and the remainder."""
        sizes = self._divide_unsigned(self._magnitude(a), self._magnitude(b))
        if not a.is_signed:
            return sizes
        quotient, remainder = (replace(size, is_signed=True) for size in sizes)
        signs_differ = (a.high ^ b.high) >= u32(2**31)
        quotient = self._negated_if(signs_differ, quotient)
        remainder = self._negated_if(a.is_negative, remainder)
        if not floors:
            return quotient, remainder
        is_above = tirx.And(signs_differ, remainder.is_nonzero)
        lowered = self._subtract(quotient, Pair.extending(cast(is_above, "uint32"), True))
        return lowered, self.select(is_above, self._add(remainder, b), remainder)

    def _divide_unsigned(self, a: Pair, b: Pair) -> tuple[Pair, Pair]:
        """Long division, a bit at a time. Numbers that fit a word take no step of it."""
        statements = self._statements
        are_short = tirx.EQ(a.high | b.high, u32(0))
        start = (
            *(tirx.Select(are_short, tirx.Div(a.low, b.low), a.low), a.high),
            *(tirx.Select(are_short, tirx.Mod(a.low, b.low), u32(0)), u32(0)),
        )
        registers = list(map(statements.register, start))

        def state() -> tuple[Pair, Pair]:
            words = list(map(statements.read, registers))
            return Pair(words[0], words[1], False), Pair(words[2], words[3], False)

        with statements.scope() as step:
            # The dividend's bits leave the quotient's registers as the quotient's come in.
            quotient, remainder = state()
            longer = self._doubled(remainder, quotient.high >> u32(31))
            fits = tirx.Or(remainder.high >= u32(2**31), _compare("ge", longer, b))
            quotient = self._doubled(quotient, cast(fits, "uint32"))
            remainder = self.select(fits, self._subtract(longer, b), longer)
            words = quotient.low, quotient.high, remainder.low, remainder.high
            for register, word in zip(registers, words, strict=True):
                statements.assign(register, word)
        steps, serial = tirx.Select(are_short, 0, 64), tirx.ForKind.SERIAL
        statements.emit(tirx.For(ir.Var("bit", "int32"), 0, steps, serial, sequence_of(step)))
        return state()

    def _doubled(self, a: Pair, last_bit: Any) -> Pair:
        one = u32(1)
        return self._pair(a.low << one | last_bit, a.high << one | a.low >> u32(31), a.is_signed)


def _compare(name: str, a: Pair, b: Pair) -> Any:
    if name in ("eq", "ne"):
        return BINARY[name]((a.low ^ b.low) | (a.high ^ b.high), u32(0))
    highs = (bitcast(each.high, "int32" if a.is_signed else "uint32") for each in (a, b))
    return tirx.Select(tirx.EQ(a.high, b.high), BINARY[name](a.low, b.low), BINARY[name](*highs))
