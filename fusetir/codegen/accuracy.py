"""Makes up for `--use_fast_math`, with which TVM compiles all CUDA source.

Under that flag the compiler contracts a product into a sum wherever it likes, and these are the
bounds that NVIDIA documents, in units in the last place (ulp) of float32:

    a / b          2 ulp, but 0 or NaN for |b| > 2**126
    sqrt, rsqrt    1 and 2 ulp
    exp(x)         2 + 1.173 |x| ulp
    log(x)         3 ulp, but from 0.5 to 2 an absolute 2**-21.41
    sin, cos       an absolute 2**-21.19 up to pi, and more beyond
    tanh           a relative 2**-11
    pow(x, y)      as exp2(y * log2(x)), and so NaN for a negative base

Each operation is written here in a form that meets its `Accuracy`, and that leaves the compiler no
choice of result. Subnormal float32 numbers count as zero in all of them.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from fusetir.ir.dtypes import is_narrow, nearest, working_type
from fusetir.ir.values import APPROXIMATED, Accuracy, Op, arguments_of

Name = Callable[[Any], Any]
"""Binds an expression that is about to be used more than once."""

_LARGEST_QUICK_DIVISOR = 2.0**126
_LARGEST_QUICK_ANGLE = 2.0**20
"""Beyond it, too little is left of an angle's fraction of a turn in float64."""
_TANH_IS_ONE_FROM = 9.02
_ERF_IS_LINEAR_BELOW = 2.0**-8
_BITS_OF_ERFC = (0.002286175, -0.02655954, 0.1442435, 0.9205986, 1.627772)
"""A minimax fit of -log2(erfc(x)) / x, from the highest power down. It leaves a relative 2**-13 in
erf, and in erfc, which is a GELU's tail, until that is lost in float32's rounding of erf."""
_UNCONTRACTED = {
    ("add", "float32"): "__fadd_rn",
    ("sub", "float32"): "__fsub_rn",
    ("fma", "float32"): "__fmaf_rn",
    ("add", "float64"): "__dadd_rn",
    ("sub", "float64"): "__dsub_rn",
    ("fma", "float64"): "__fma_rn",
}
_CORRECTLY_ROUNDED = {"div": "__fdiv_rn", "tirx.sqrt": "__fsqrt_rn", "tirx.rsqrt": "__frsqrt_rn"}
_PER_NATURAL_LOGARITHM = {
    "tirx.log": 1,
    "prim.log2": 1 / math.log(2),
    "tirx.log10": 1 / math.log(10),
}
_WAVES = ("tirx.sin", "tirx.cos", "tirx.tan")


def accurately(op: Op, operands: Sequence[Any], name: Name) -> Any | None:
    """`op` for CUDA, if what TVM would write for it will not do."""
    working = working_type(op.dtype)
    if intrinsic := _UNCONTRACTED.get((op.name, working)):
        return tirx.call_pure_extern(working, intrinsic, *operands)
    if working != "float32" or op.name not in APPROXIMATED:
        return None
    if op.accuracy is Accuracy.EXACT:
        intrinsic = _CORRECTLY_ROUNDED.get(op.name)
        return _cuda(intrinsic, *operands) if intrinsic else _in_float64(op.name, operands)
    forms = _Quick(name, op) if op.accuracy is Accuracy.QUICK else _Close(name, op)
    return forms.of(op.name, *operands)


def float64_literal(value: float) -> Any | None:
    """The constant by its bits, if the 15 decimals that TVM prints for CUDA would change it."""
    if not math.isfinite(value) or float(f"{value:.15f}") == value:
        return None
    bits = int.from_bytes(struct.pack("<d", value), "little", signed=True)
    return tirx.call_pure_extern("float64", "__longlong_as_double", tirx.const(bits, "int64"))


class _Quick:
    """Forms whose relative error is below a 16-bit float's rounding, for angles up to 2**30."""

    def __init__(self, name: Name, op: Op) -> None:
        self.name, self.dtype = name, op.dtype
        self.divides_by_root = bool(arguments_of(op.args[-1], "tirx.sqrt"))

    def of(self, operation: str, x: Any, *others: Any) -> Any | None:
        if operation in _PER_NATURAL_LOGARITHM:
            return self.logarithm(x) * _f32(_PER_NATURAL_LOGARITHM[operation])
        if operation in _WAVES:
            quick = self.wave(operation, x)
            if self.dtype == "float16":
                return quick
            is_far = tirx.GT(tirx.abs(x), _f32(_LARGEST_QUICK_ANGLE))
            return tirx.if_then_else(is_far, _in_float64(operation, [x]), quick)
        if operation == "div":
            return self.quotient(x, *others)
        if operation == "tirx.pow":
            return self.power(x, *others)
        if operation == "tirx.erf":
            return self.erf(x)
        return self.tanh(x) if operation == "tirx.tanh" and not is_narrow(self.dtype) else None

    def quotient(self, a: Any, b: Any) -> Any:
        # Not `/`, which the compiler merges with a square root if it happens to see one.
        return _cuda("__fdividef", *self.in_range(a, b))

    def refined_quotient(self, a: Any, b: Any) -> Any:
        """With one of Newton's steps, which makes 41 / 41 one, and has no branch."""
        reciprocal = self.name(_cuda("__fdividef", _f32(1), b))
        first = self.name(tirx.Mul(a, reciprocal))
        rest = self.name(_cuda("__fmaf_rn", -b, first, a))
        # It is no smaller only for zeros, infinities and NaNs, which are right as they are.
        is_small = tirx.LT(tirx.abs(rest), tirx.abs(a))
        return tirx.Select(is_small, _cuda("__fmaf_rn", rest, reciprocal, first), first)

    def in_range(self, a: Any, b: Any) -> tuple[Any, Any]:
        """Both, scaled down if the reciprocal of `b` would be subnormal."""
        is_known = isinstance(b, tirx.FloatImm) and abs(b.value) <= _LARGEST_QUICK_DIVISOR
        # A finite square root is at most 2**64.
        if is_known or self.divides_by_root or self.dtype == "float16":
            return a, b
        is_huge = tirx.GT(tirx.abs(b), _f32(_LARGEST_QUICK_DIVISOR))
        scale = self.name(tirx.Select(is_huge, _f32(0.25), _f32(1)))
        return self.name(a * scale), self.name(b * scale)

    def logarithm(self, x: Any) -> Any:
        is_near_one = tirx.And(tirx.GE(x, _f32(0.5)), tirx.LE(x, _f32(2)))
        near = _cuda("log1pf", _sum(x, -1))
        return tirx.Select(is_near_one, near, _cuda("logf", x))

    def wave(self, operation: str, angle: Any) -> Any:
        """From the functions of half turns, which fast math leaves alone."""
        if operation == "tirx.tan":
            return _cuda("__fdividef", self.wave("tirx.sin", angle), self.wave("tirx.cos", angle))
        phase = tirx.const(0.5 if operation == "tirx.cos" else 0.0, "float64")
        wide, per_radian = tirx.Cast("float64", angle), float64_literal(1 / math.pi)
        half_turns = self.name(
            tirx.call_pure_extern("float64", "__fma_rn", wide, per_radian, phase)
        )
        whole = self.name(tirx.nearbyint(half_turns))
        size = self.name(_cuda("sinpif", tirx.Cast("float32", half_turns - whole)))
        is_even = _is_whole(whole * tirx.const(0.5, "float64"))
        result = tirx.Select(is_even, size, -size)
        return result if operation == "tirx.cos" else tirx.Select(_is(angle, 0), angle, result)

    def power(self, base: Any, exponent: Any) -> Any:
        size = self.name(self.power_of_positive(self.name(tirx.abs(base)), exponent))
        size = tirx.Select(tirx.Or(_is(exponent, 0), _is(tirx.abs(base), 1)), _f32(1), size)
        size, is_whole = self.name(size), _is_whole(exponent)
        is_odd = tirx.And(is_whole, tirx.Not(_is_whole(exponent * _f32(0.5))))
        is_negative = tirx.And(tirx.LT(base, _f32(0)), tirx.GT(base, _f32(-math.inf)))
        signed = tirx.Select(is_odd, _cuda("copysignf", size, base), size)
        return tirx.Select(tirx.And(is_negative, tirx.Not(is_whole)), _f32(math.nan), signed)

    def power_of_positive(self, base: Any, exponent: Any) -> Any:
        if _is_a_root(exponent):
            return _cuda("sqrtf" if exponent.value > 0 else "rsqrtf", base)
        return _cuda("expf", tirx.Mul(exponent, self.logarithm(base)))

    def erf(self, x: Any) -> Any:
        """In half the instructions of CUDA's own, which would outlast a GELU's loads."""
        size = self.name(tirx.abs(x))
        rate = functools.reduce(
            lambda total, term: _cuda("__fmaf_rn", total, size, term), map(_f32, _BITS_OF_ERFC)
        )
        result = _cuda("__fsub_rn", _f32(1), _cuda("exp2f", tirx.Mul(-size, rate)))
        is_small = tirx.LT(size, _f32(_ERF_IS_LINEAR_BELOW))
        linear = tirx.Mul(x, _f32(2 / math.sqrt(math.pi)))
        return tirx.Select(is_small, linear, _cuda("copysignf", result, x))

    def tanh(self, x: Any) -> Any:
        grown = self.name(_cuda("expm1f", tirx.abs(x) * _f32(2)))
        size = self.refined_quotient(grown, self.name(_sum(grown, 2)))
        is_one = tirx.GT(tirx.abs(x), _f32(_TANH_IS_ONE_FROM))
        return _cuda("copysignf", tirx.Select(is_one, _f32(1), size), x)


class _Close(_Quick):
    """Forms that are within a few units in the last place of float32, for every operand."""

    def of(self, operation: str, x: Any, *others: Any) -> Any | None:
        match operation:
            case "tirx.sqrt":
                return _cuda("__fsqrt_rn", x)
            case "tirx.exp":
                return self.exponential(x, math.e)
            case "tirx.exp10":
                return self.exponential(x, 10)
            case "tirx.sigmoid":
                decayed = self.name(self.exponential(self.name(-x), math.e))
                return _cuda("__fdividef", _f32(1), _sum(decayed, 1))
            case "tirx.erf":
                return None
            case "tirx.tanh":
                return self.tanh(x)
            case "tirx.pow" if not _is_a_root(*others):
                return _in_float64(operation, [x, *others])
            case _ if operation in _WAVES:
                return _in_float64(operation, [x])
        return super().of(operation, x, *others)

    def quotient(self, a: Any, b: Any) -> Any:
        if isinstance(b, tirx.FloatImm) and abs(math.frexp(b.value)[0]) == 0.5:
            return super().quotient(a, b)
        return self.refined_quotient(*self.in_range(a, b))

    def exponential(self, x: Any, base: float) -> Any:
        """A power of two, corrected for what its exponent lost in rounding."""
        bits = self.name(tirx.Mul(x, _f32(math.log2(base))))
        per_bit = math.log(2, base)
        leading = nearest(per_bit, "float32")
        parts = _f32(-leading), _f32(leading - per_bit)
        lost = functools.reduce(lambda rest, part: _cuda("__fmaf_rn", bits, part, rest), parts, x)
        factor = _cuda("__fmaf_rn", lost, _f32(math.log(base)), _f32(1))
        # Where the power is 0 or infinite, the factor may be anything, even a NaN.
        return tirx.Mul(_cuda("exp2f", bits), _cuda("fmaxf", factor, _f32(0.5)))


def _in_float64(operation: str, operands: Sequence[Any]) -> Any:
    wide = (tirx.Cast("float64", operand) for operand in operands)
    return tirx.Cast("float32", tirx.call_intrin("float64", operation, *wide))


def _is_a_root(exponent: Any) -> bool:
    return isinstance(exponent, tirx.FloatImm) and abs(exponent.value) == 0.5


def _is_whole(x: Any) -> Any:
    return tirx.EQ(tirx.floor(x), x)


def _is(x: Any, value: float) -> Any:
    return tirx.EQ(x, _f32(value))


def _sum(x: Any, constant: float) -> Any:
    return _cuda("__fadd_rn", x, _f32(constant))


def _cuda(function: str, *operands: Any) -> Any:
    return tirx.call_pure_extern("float32", function, *operands)


def _f32(value: float) -> Any:
    return tirx.const(float(value), "float32")
