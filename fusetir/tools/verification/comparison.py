"""Decides whether two runs differ by more than rounding explains."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from fusetir.ir.dtypes import is_float
from fusetir.runners.vm import Array

TOLERANCES = {"float32": 2e-5, "float64": 1e-11}
"""Relative. These leave room for sums in another order, and for the GPU's fast functions."""
ROUNDINGS_IN_NARROW_TYPES = 4
TIMES_THE_UNFUSED_ERROR = 4
ENOUGH_NUMBERS = 0.25
"""The least share of a result that must be finite. A causal mask leaves just over a half."""


@dataclass(frozen=True)
class Doubts:
    """What can excuse an element that is far from the unfused module's. Each takes time to get.

    The results hold the compared elements alone, as `picked` gives them.
    """

    exact: Callable[[], Sequence[Array] | None] = lambda: None
    """The results in float64."""
    nudged: Callable[[], Sequence[Sequence[Array]]] = tuple
    """The same, for inputs that are off by about a rounding."""
    has_infinite_inputs: Callable[[], bool] = bool


def difference(actual: Sequence[Array], expected: Sequence[Array], doubts: Doubts) -> str | None:
    """How the first wrong result is wrong. A masked element of `actual` is not compared."""
    if (found := _types(actual)) != (wanted := _types(expected)):
        return f"the results are {found}, and should be {wanted}"
    exact, nudged = cache(doubts.exact), cache(doubts.nudged)
    pairs = zip(picked(actual, actual), picked(expected, actual), strict=True)
    for position, (got, want) in enumerate(pairs):
        is_right = _is_near(got, want)
        if not is_right.all() and is_float(str(want.dtype)) and doubts.has_infinite_inputs():
            # Whether infinities meet, and so make a NaN, depends on the order of the operations.
            is_right |= np.isnan(want) | (np.isinf(want) & np.isnan(got))
        if not is_right.all() and (truths := exact()) is not None:
            is_right = _is_as_near_as_unfused(got, want, truths[position], is_right)
            if not is_right.all():
                is_right |= _is_unstable(got, truths[position], [n[position] for n in nudged()])
        if not is_right.all():
            return _describe(position, actual[position], expected[position], is_right)
    return None


def picked(results: Sequence[Array], actual: Sequence[Array]) -> list[Array]:
    """The elements of each result that are not masked in `actual`, in one dimension."""
    return [
        np.asarray(result)[~np.ma.getmaskarray(like)].ravel()
        for result, like in zip(results, actual, strict=True)
    ]


def share_of_numbers(results: Sequence[Array]) -> float:
    """The least share of any result's elements that are finite."""
    floats = (array for array in results if is_float(str(array.dtype)) and array.size)
    return min((float(np.isfinite(array).mean()) for array in floats), default=1.0)


def _types(arrays: Sequence[Array]) -> str:
    return ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)


@np.errstate(all="ignore")
def _is_near(actual: Array, expected: Array, slack: Array | float = 0.0) -> Any:
    dtype = str(actual.dtype)
    if not is_float(dtype):
        return np.asarray(actual == expected)
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    roundings = ROUNDINGS_IN_NARROW_TYPES if actual.itemsize > 1 else 1
    tolerance = TOLERANCES.get(dtype) or roundings * float(limits.eps)
    got, want = actual.astype("float64"), expected.astype("float64")
    # Terms that cancel leave an error of the size of a usual element, not of this one.
    floor = tolerance * _usual_size(want) + float(limits.smallest_normal)
    is_close = np.isfinite(want) & (np.abs(got - want) <= tolerance * np.abs(want) + floor + slack)
    return is_close | (actual == expected.astype(actual.dtype)) | (np.isnan(got) & np.isnan(want))


def _usual_size(values: Array) -> float:
    """From the lower quartile, which the huge values that mask most of a score do not reach."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return 2 * float(np.quantile(sizes, 0.25)) if sizes.size else 0.0


@np.errstate(all="ignore")
def _is_as_near_as_unfused(got: Array, unfused: Array, exact: Array, is_right: Array) -> Array:
    """The unfused module rounds more often than a fused one, so it sets the error to allow."""
    if not is_float(str(got.dtype)):
        is_right = is_right | (got == exact)
        is_rare = (~is_right).sum() <= TIMES_THE_UNFUSED_ERROR * (unfused != exact).sum()
        return is_right | is_rare
    errors = np.abs(unfused.astype("float64") - exact)
    slack = TIMES_THE_UNFUSED_ERROR * float(errors[np.isfinite(errors)].max(initial=0))
    overflows = ~np.isfinite(unfused) & ~_is_near(unfused, exact)
    return is_right | _is_near(got, exact, slack) | overflows


@np.errstate(all="ignore")
def _is_unstable(got: Array, exact: Array, nudged: Sequence[Array]) -> Any:
    """Whether a rounding of the inputs moves an element as far, as it may just beside a step."""
    if not is_float(str(got.dtype)):
        return np.any([other != exact for other in nudged], axis=0)
    moves = [np.where(other == exact, 0, np.abs(other - exact)) for other in nudged]
    spread = np.fmax.reduce([np.zeros(exact.shape), *moves])
    return _is_near(got, exact, TIMES_THE_UNFUSED_ERROR * spread)


def _describe(position: int, actual: Array, expected: Array, is_right: Array) -> str:
    compared = np.flatnonzero(~np.ma.getmaskarray(actual))
    wrong = compared[~is_right]
    at = tuple(map(int, np.unravel_index(wrong[0], actual.shape)))
    which = "sampled elements" if compared.size < actual.size else "elements"
    return (
        f"{len(wrong)} of {compared.size} {which} of result {position} are wrong; "
        f"at {list(at)} it is {actual[at]!s}, and should be {expected[at]!s}"
    )
