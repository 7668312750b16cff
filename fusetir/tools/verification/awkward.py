"""Inputs on which kernels tend to go wrong, made by changing ordinary ones."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fusetir.runners.vm import Array
from fusetir.tools.verification.inputs import (
    arrays_by_path,
    arrays_in,
    over_the_whole_range,
    size_bounds,
    with_arrays,
)
from fusetir.tools.verification.roles import Roles, is_index

LARGE_MEANS = {"float16": 64.0, "bfloat16": 16.0, "float32": 1e4, "float64": 1e8}
"""Beside each, a spread of 1 still has a few bits, and none beside its square."""
LARGE_SCALES = {"float16": 2e3, "bfloat16": 1e4, "float32": 1e10, "float64": 1e20}
"""At each, a rounding is more than 1, so a value that is rounded in two ways breaks an `exp`."""
LARGEST_FLOAT8 = 448
"""That of e4m3. A sum of larger ones overflows float16."""
MASKED_SHARE = 0.4
MOST_TENSORS_TRIED = 6
MOST_ELEMENTS_CHANGED = 2**23
"""A larger tensor of floats, such as a table of embeddings, takes seconds to draw again."""
LONG_SIZES = (70_002, 4102, 1030, 262, 70)
"""The first, and the square of the fourth, is more than float16 can count or a grid's y can be."""

_WHOLE = np.arange(1, 64, dtype="float32")
_TIES = np.concatenate([_WHOLE[:3], _WHOLE[_WHOLE * (1 / _WHOLE) != 1]])
"""A few small numbers, and those that a product with their own reciprocal does not make 1."""

Change = Callable[[Array, np.random.Generator], Array]


@dataclass(frozen=True)
class Trial:
    """One kind of awkward input."""

    name: str
    candidates: Iterator[list[Any]]
    """To be tried in turn, since the unfused module may have no defined result for one."""
    wanted: int = 1


def awkward_trials(
    inputs: Sequence[Any], roles: Roles, seed: int, *, with_floats: bool
) -> Iterator[Trial]:
    """Indices keep their values."""
    arrays = arrays_in(inputs)
    is_fixed = [is_index(roles, path) for path in arrays_by_path(inputs)]
    integers = [i for i, x in enumerate(arrays) if x.dtype.kind in "iu" and not is_fixed[i]]
    eights = [i for i, x in enumerate(arrays) if str(x.dtype).startswith("float8")]
    floats = [i for i, x in enumerate(arrays) if str(x.dtype) in LARGE_MEANS]
    floats = [i for i in floats if 0 < arrays[i].size <= MOST_ELEMENTS_CHANGED]
    floats.sort(key=lambda i: -arrays[i].size)
    largest = [i for i in floats if arrays[i].size == arrays[floats[0]].size]

    def changing(change: Change, *choices: Collection[int]) -> Iterator[list[Any]]:
        for chosen in dict.fromkeys(map(frozenset, choices[: MOST_TENSORS_TRIED + 1])):
            random = np.random.default_rng(seed)
            new = (_changed(x, change, random) if i in chosen else x for i, x in enumerate(arrays))
            yield with_arrays(inputs, new)

    if integers:
        candidates = changing(_whole_range, integers, *([i] for i in integers))
        yield Trial("integers over their whole range", candidates)
    if eights:
        yield Trial("float8 of every exponent", changing(_every_exponent, eights, eights[:1]))
    if floats and with_floats:
        yield Trial("a large mean", changing(_large_mean, largest, largest[:1]))
        yield Trial("large values", changing(_large_values, largest[:1], largest[-1:]))
        yield Trial("ties", changing(_ties, floats, largest))
        yield Trial("signed zeros", changing(_signed_zeros, floats, largest[:1]))
        yield Trial("masks of -inf", changing(_masked, *([i] for i in floats)), wanted=2)


def long_sizes(
    function: Any,
    sizes: Mapping[str, int],
    fixed: Collection[str],
    is_affordable: Callable[[Mapping[str, int]], bool],
) -> Iterator[Iterator[dict[str, int]]]:
    """For each free size, and then for all at once: longer values, from the longest down."""
    free = [name for name in sizes if name not in fixed]

    def longer(names: Sequence[str], length: int) -> dict[str, int]:
        return {
            **sizes,
            **{n: max(sizes[n], min(length, size_bounds(function, n)[1])) for n in names},
        }

    for names in [[name] for name in free] + [free] * (len(free) > 1):
        candidates = map(partial(longer, names), LONG_SIZES)
        yield (each for each in candidates if each != sizes and is_affordable(each))


@np.errstate(over="ignore")
def _changed(array: Array, change: Change, random: np.random.Generator) -> Array:
    return np.asarray(change(array, random)).astype(array.dtype)


def _normal(array: Array, random: np.random.Generator) -> Array:
    return random.standard_normal(array.shape, np.float32)


def _whole_range(array: Array, random: np.random.Generator) -> Array:
    return over_the_whole_range(random, array.shape, array.dtype)


def _every_exponent(array: Array, random: np.random.Generator) -> Array:
    values = np.arange(256, dtype="uint8").view(array.dtype)
    usable = values[np.abs(values.astype("float32")) <= LARGEST_FLOAT8]
    return usable[random.integers(0, usable.size, array.shape, "uint8")]


def _large_mean(array: Array, random: np.random.Generator) -> Array:
    return np.add(_normal(array, random), LARGE_MEANS[str(array.dtype)], dtype="float64")


def _large_values(array: Array, random: np.random.Generator) -> Array:
    return _normal(array, random) * LARGE_SCALES[str(array.dtype)]


def _ties(array: Array, random: np.random.Generator) -> Array:
    return random.choice(_TIES, array.shape)


def _signed_zeros(array: Array, random: np.random.Generator) -> Array:
    return random.choice(np.array([-0.0, 0.0, -1.0, 1.0], "float32"), array.shape)


def _masked(array: Array, random: np.random.Generator) -> Array:
    """Scattered, and over the first half of the first row, all the last row and one column."""
    is_masked = np.atleast_1d(random.random(array.shape) < MASKED_SHARE)
    rows = is_masked.reshape(-1, is_masked.shape[-1])
    rows[0, : rows.shape[1] // 2] = True
    if min(rows.shape) > 1:
        rows[-1] = rows[:, 0] = True
    return np.where(is_masked.reshape(array.shape), -np.inf, array.astype("float64"))
