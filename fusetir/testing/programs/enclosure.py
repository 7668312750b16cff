"""Interval arithmetic: for each element, the values that a correct kernel may give.

A fixed tolerance is too tight after a cancellation and too loose for a short sum. Here each
operation rounds its bounds outwards to the dtype, so the bounds hold for a kernel that rounds every
step, for one that keeps more precision, and for any order of a sum. Where the arithmetic is exact
the bounds coincide, and an error of any size shows.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Function: TypeAlias = Callable[..., Any]

LIBRARY_ULPS = 8
"""The allowance for a division or a library function. CUDA's are within 4 units of the truth."""


@dataclass(frozen=True)
class Format:
    """A binary floating-point format."""

    bits: int
    tiny: float
    """The smallest normal number."""
    huge: float


FORMATS = {
    "float16": Format(11, 2.0**-14, 65504.0),
    "bfloat16": Format(8, 2.0**-126, 255 * 2.0**120),
    "float32": Format(24, 2.0**-126, float(np.finfo("float32").max)),
    # The bounds are themselves float64, so they leave room for their own rounding.
    "float64": Format(36, 2.0**-1000, 2.0**1000),
}
TF32 = Format(11, 2.0**-126, 2047 * 2.0**117)


@dataclass(frozen=True, eq=False)
class Enclosure:
    """A tensor computed in float64, with bounds on what a kernel may make of it.

    Bounds of (-inf, inf) admit anything, NaN included. Bounds of NaN demand NaN.
    """

    value: Array
    low: Array
    high: Array
    dtype: str
    wide_sums: bool = False
    """Whether the rules of fusetir's kernels hold, such as that sums accumulate in float32."""
    strict: bool = False
    """Whether a search for an extreme must start from an infinity, unlike TVM's own."""
    tf32: bool = False
    """Whether a float32 product may round its operands to TF32."""

    @staticmethod
    def exactly(array: Array, *, wide_sums: bool = False, strict: bool = False) -> Enclosure:
        value = array.astype("float64")
        return Enclosure(value, value, value, str(array.dtype), wide_sums or strict, strict)

    @property
    def is_an_input(self) -> bool:
        """Only `exactly` gives one array as the value and as a bound."""
        return self.low is self.value

    @property
    def is_unknown(self) -> Array:
        return (self.low == -np.inf) & (self.high == np.inf)

    @property
    def is_nan(self) -> Array:
        return np.isnan(self.low)

    @property
    def magnitude(self) -> Array:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    def admits(self, actual: Array) -> Array:
        """For each element of `actual`, whether a correct kernel could have given it."""
        found = actual.astype("float64")
        within = (self.low <= found) & (found <= self.high)
        return within | self.is_unknown | (self.is_nan & np.isnan(found))

    def moved(self, move: Function, *others: Enclosure) -> Enclosure:
        """The result of a function that copies elements, or is increasing and exact."""
        operands = (self, *others)
        return replace(
            self,
            value=np.asarray(move(*(x.value for x in operands))),
            low=np.asarray(move(*(x.low for x in operands))),
            high=np.asarray(move(*(x.high for x in operands))),
        )

    def bounded(self, mask: Array | np.bool_, low: Array | float, high: Array | float) -> Enclosure:
        """The same, with other bounds where `mask` holds."""
        return replace(
            self, low=np.where(mask, low, self.low), high=np.where(mask, high, self.high)
        )

    def unknown_where(self, mask: Array | np.bool_) -> Enclosure:
        return self.bounded(mask, -np.inf, np.inf)

    def constant(self, number: float | Array) -> Enclosure:
        """A literal in this tensor's dtype."""
        value = np.asarray(number, "float64")
        return replace(self, value=value, low=value, high=value).rounded()

    def widened(self, ulps: float, at_least: Array | float = 0.0) -> Enclosure:
        """Allow an error of `ulps` units in the last place of the value, or of `at_least`."""
        form = FORMATS[self.dtype]

        def slack(bound: Array) -> Array:
            scale = np.maximum(np.where(np.isfinite(bound), np.abs(bound), 0), at_least)
            return ulps * 2.0 ** (1 - form.bits) * scale + form.tiny

        return replace(self, low=self.low - slack(self.low), high=self.high + slack(self.high))

    def rounded(self) -> Enclosure:
        """Round the bounds outwards to the dtype. An integer that may overflow is unknown."""
        if self.dtype in FORMATS:
            form = FORMATS[self.dtype]
            return replace(
                self, low=_round_down(self.low, form), high=-_round_down(-self.high, form)
            )
        if self.dtype == "bool":
            return self
        limits = np.iinfo(self.dtype)
        fits = (self.low >= max(limits.min, -(2**52))) & (self.high <= min(limits.max, 2**52))
        return self.unknown_where(~fits)


def _round_down(bound: Array, form: Format) -> Array:
    _, exponent = np.frexp(np.maximum(np.abs(bound), form.tiny))
    unit = np.ldexp(1.0, exponent - form.bits)
    rounded = np.minimum(np.floor(bound / unit) * unit, form.huge)
    return np.where(np.isfinite(bound), np.where(bound < -form.huge, -np.inf, rounded), bound)


def _either(masks: list[Array]) -> Array:
    return functools.reduce(np.logical_or, masks)


def apply(function: Function, *operands: Enclosure, dtype: str | None = None) -> Enclosure:
    """An elementwise function that is monotonic in each operand while the others stay fixed."""
    ends = itertools.product(*((x.low, x.high) for x in operands))
    corners = [np.asarray(function(*corner), "float64") for corner in ends]
    low, high = functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners)
    value = np.asarray(function(*(x.value for x in operands)), "float64")
    result = replace(operands[0], value=value, low=low, high=high, dtype=dtype or operands[0].dtype)
    is_loose = _either([x.low < x.high for x in operands])
    may_be_nan = _either([x.is_unknown for x in operands]) | (np.isnan(low) & is_loose)
    inherits_nan = _either([x.is_nan for x in operands]) & np.isnan(low)
    return result.unknown_where(may_be_nan & ~inherits_nan).rounded()


def approximate(function: Function, *operands: Enclosure, at_least: float = 0.0) -> Enclosure:
    """`apply` for a function that is not correctly rounded."""
    return apply(function, *operands).widened(LIBRARY_ULPS, at_least).rounded()


def add(a: Enclosure, b: Enclosure) -> Enclosure:
    return apply(np.add, a, b)


def subtract(a: Enclosure, b: Enclosure) -> Enclosure:
    # TVM folds `x - x` to 0, even for an infinity.
    is_folded = a is b and not a.wide_sums
    return apply(np.subtract, a, b).unknown_where(is_folded & ~np.isfinite(a.low + a.high))


def multiply(a: Enclosure, b: Enclosure) -> Enclosure:
    return apply(np.multiply, a, b)


def divide(a: Enclosure, b: Enclosure) -> Enclosure:
    # A kernel may multiply by the reciprocal, which overflows for a subnormal divisor.
    tiny = FORMATS[b.dtype].tiny
    return approximate(np.divide, a, b).unknown_where((b.low < tiny) & (b.high > -tiny))


def pick(function: Function, a: Enclosure, b: Enclosure) -> Enclosure:
    """A maximum or a minimum. Targets differ in which operand wins against a NaN."""
    return apply(function, a, b).unknown_where(a.is_nan | b.is_nan)


def absolute(x: Enclosure) -> Enclosure:
    result = apply(np.abs, x)
    return result.bounded((x.low < 0) & (x.high > 0) & ~x.is_unknown, 0, result.high)


def square(x: Enclosure) -> Enclosure:
    return apply(np.square, absolute(x))


def hull(a: Enclosure, b: Enclosure) -> Enclosure:
    """Admit what either admits, with the value of the first."""
    both = replace(a, low=np.minimum(a.low, b.low), high=np.maximum(a.high, b.high))
    return both.unknown_where(a.is_nan != b.is_nan)


def product(bilinear: Function, a: Enclosure, b: Enclosure, terms: int) -> Enclosure:
    """`contract`, for a matrix product or a convolution. Bytes are summed in int32."""
    if a.dtype in ("int8", "uint8"):
        a = replace(a, dtype="int32")
    return contract(bilinear, _as_a_factor(a), _as_a_factor(b), terms)


def _as_a_factor(x: Enclosure) -> Enclosure:
    """Attention rounds its weights before it divides them, so any error of that size may come."""
    if not x.tf32 or x.dtype != "float32":
        return x
    is_kept = (x.low == x.high) & (_round_down(x.low, TF32) == x.low)
    error = np.where(
        is_kept | ~np.isfinite(x.magnitude), 0, x.magnitude * 2.0**-TF32.bits + TF32.tiny
    )
    return replace(x, low=x.low - error, high=x.high + error).unknown_where(x.magnitude > TF32.huge)


def contract(bilinear: Function, a: Enclosure, b: Enclosure, terms: int) -> Enclosure:
    """Sums of at most `terms` products of an element of `a` and one of `b`, in any order."""
    (a_mid, a_radius, a_wild), (b_mid, b_radius, b_wild) = _ball(a), _ball(b)
    a_size, b_size = np.abs(a_mid) + a_radius, np.abs(b_mid) + b_radius
    middle, size = bilinear(a_mid, b_mid), bilinear(a_size, b_size)
    radius = bilinear(a_radius, b_size) + bilinear(a_size, b_radius)
    is_wild = bilinear(a_wild, np.ones_like(b_mid)) + bilinear(np.ones_like(a_mid), b_wild) > 0
    if a.dtype in FORMATS:
        form = FORMATS[a.dtype]
        bits = max(form.bits, FORMATS["float32"].bits) if a.wide_sums else form.bits
        # Each product is rounded to the dtype, and each partial sum to the accumulator.
        growth = math.expm1(min(2.0**-form.bits + terms * 2.0**-bits, 100))
        rounding = growth * size + terms * form.tiny * 2.0 ** (1 - form.bits)
        is_exact = size * _denominator(a) * _denominator(b) <= 2.0**form.bits
        radius = radius + np.where(is_exact, 0, rounding)
        is_wild |= size * (1 + growth) > form.huge
    value = np.asarray(bilinear(a.value, b.value))
    result = replace(a, value=value, low=middle - radius, high=middle + radius)
    return result.unknown_where(is_wild).rounded()


def _ball(x: Enclosure) -> tuple[Array, Array, Array]:
    """The midpoints, the radii, and 1 for each element that has neither."""
    is_finite = np.isfinite(x.low) & np.isfinite(x.high)
    low, high = np.where(is_finite, x.low, 0), np.where(is_finite, x.high, 0)
    return (low + high) / 2, (high - low) / 2, np.where(is_finite, 0.0, 1.0)


def _denominator(x: Enclosure) -> float:
    """A small power of two that makes every element a known integer, or else infinity."""
    if np.array_equal(x.low, x.high):
        for scale in (1, 4, 16, 256):
            if np.array_equal(x.low * scale, np.round(x.low * scale)):
                return scale
    return math.inf


def accumulate(linear: Function, x: Enclosure, terms: int) -> Enclosure:
    """Sums of at most `terms` elements of `x`, in any order."""
    return contract(lambda array, scale: linear(array) * scale, x, x.constant(1), terms)


def count(x: Enclosure, axes: tuple[int, ...]) -> int:
    return math.prod(x.value.shape[axis] for axis in axes)


def total(x: Enclosure, axes: tuple[int, ...]) -> Enclosure:
    """The sum over `axes`, which are kept."""
    result = accumulate(lambda array: array.sum(axes, keepdims=True), x, count(x, axes))
    is_masked = (x.high == -np.inf).any(axes, keepdims=True)
    cannot_overflow = np.maximum(x.high, 0).sum(axes, keepdims=True) < FORMATS["float16"].huge / 2
    return result.bounded(is_masked & cannot_overflow, -np.inf, -np.inf)


def mean(x: Enclosure, axes: tuple[int, ...]) -> Enclosure:
    if x.wide_sums and x.dtype in ("float16", "bfloat16"):
        # Neither the sum nor the count need fit the type, but a sum may be rounded to it.
        wide = mean(replace(x, dtype="float32"), axes)
        return replace(wide, dtype=x.dtype).widened(2).rounded()
    return divide(total(x, axes), x.constant(count(x, axes)))


def largest(x: Enclosure, axes: tuple[int, ...]) -> Enclosure:
    """The maximum over `axes`, which are kept."""
    result = x.moved(lambda array: array.max(axes, keepdims=True))
    if x.dtype in FORMATS and not x.strict:
        # TVM starts from the lowest finite number, which then stands in for -inf.
        result = replace(result, high=np.maximum(result.high, -FORMATS[x.dtype].huge))
    return result.unknown_where((x.is_nan | x.is_unknown).any(axes, keepdims=True))


def has_finite_maximum(x: Enclosure, axes: tuple[int, ...]) -> Array:
    """For each row, whether it is sure to hold a number, and else only numbers and -inf."""
    is_number = np.isfinite(x.low) & np.isfinite(x.high)
    is_orderly = (is_number | (x.high == -np.inf)).all(axes, keepdims=True)
    return np.asarray(is_orderly & is_number.any(axes, keepdims=True))


def negated(x: Enclosure) -> Enclosure:
    """The exact negation, whether or not the dtype can hold it."""
    return replace(x, value=-x.value, low=-x.high, high=-x.low)
