"""The arguments of a Relax function: checks those that are given, and generates others."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import ml_dtypes
import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax

from fusetir.ir.dtypes import bytes_of, is_float
from fusetir.ir.tir import find
from fusetir.queries import evaluate
from fusetir.runners.vm import Array
from fusetir.tools.verification.dataflow import Path
from fusetir.tools.verification.errors import BadArguments, CannotRun
from fusetir.tools.verification.roles import Role, Roles, first_weight
from fusetir.tools.verification.stubs import is_object

DEFAULT_SIZES = (6, 10, 14, 18)
"""Different, so that a mix-up of two axes shows; even, and no multiple of a tile."""


@dataclass(frozen=True)
class Recipe:
    positive_up_to_rank: float
    """Floats of this rank or less have no sign, as a variance or a logarithm's argument needs."""
    integers: range
    """The values of integers that are neither indices nor quantised weights."""
    bits_of_a_byte: int
    """Those that packed words may have. Without the second, no byte is a NaN as a float8."""


RECIPES = (
    Recipe(-1, range(1, 8), 0xFF),
    Recipe(1, range(2), 0xBF),
    Recipe(math.inf, range(1, 2), 0xBF),
)
"""From the most telling to the most likely to give numbers. Zeros and ones suit a mask."""


def choose_sizes(function: Any, given: Mapping[str, int]) -> dict[str, int]:
    """A value for each symbolic size in the signature, within any bounds that it declares."""
    types = [param.ty for param in function.params]
    used = {var: None for var in find(types, ir.Var) if ir.is_prim_var(var)}
    names = list(dict.fromkeys(var.name for var in used))
    for name, size in given.items():
        if name not in names:
            known = f"It has {', '.join(names)}." if names else "It has none."
            raise BadArguments(f"The function has no symbolic size named {name!r}. {known}")
        if size < 0:
            raise BadArguments(f"The size {name} is {size}, and cannot be negative.")
    check_bounds(function, given)
    return {
        name: given.get(name, int(np.clip(size, *size_bounds(function, name))))
        for name, size in zip(names, cycle(DEFAULT_SIZES))
    }


def size_bounds(function: Any, name: str) -> tuple[int, int]:
    """The least and the most that the function declares for a symbolic size."""
    lowest, highest = (
        function.attrs.get(f"tir_var_{end}_bound") or {} for end in ("lower", "upper")
    )
    return int(lowest.get(name, 0)), int(highest.get(name, 2**62))


def check_bounds(function: Any, sizes: Mapping[str, int]) -> None:
    """Kernels and plans of memory count on the bounds, so they prove nothing beyond them."""
    for name, size in sizes.items():
        lowest, highest = size_bounds(function, name)
        if not lowest <= size <= highest:
            bound = f"at least {lowest}" if size < lowest else f"at most {highest}"
            raise BadArguments(f"The size {name} is {size}, and the function declares it {bound}.")


def sizes_of(function: Any, inputs: Sequence[Any]) -> dict[str, int]:
    """The values that these arguments give to the symbolic sizes."""

    def matches(ty: Any, value: Any) -> Iterator[tuple[Any, int]]:
        if isinstance(ty, ir.TupleType):
            for field, item in zip(ty.fields, value, strict=True):
                yield from matches(field, item)
        elif isinstance(ty, relax.ShapeType) and ty.values is not None:
            yield from zip(ty.values, value, strict=False)
        elif isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr):
            yield from zip(ty.shape.values, value.shape, strict=True)

    found = (m for p, x in zip(function.params, inputs, strict=True) for m in matches(p.ty, x))
    return {extent.name: int(size) for extent, size in found if isinstance(extent, ir.Var)}


def leaves_of(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if type(value) is tuple or type(value) is list:
        for position, item in enumerate(value):
            yield from leaves_of(item, (*path, position))
    else:
        yield path, value


def arrays_by_path(inputs: Sequence[Any]) -> dict[Path, Array]:
    return {path: leaf for path, leaf in leaves_of(list(inputs)) if isinstance(leaf, np.ndarray)}


def arrays_in(inputs: Sequence[Any]) -> list[Array]:
    return list(arrays_by_path(inputs).values())


def float_arrays(inputs: Sequence[Any]) -> list[Array]:
    return [array for array in arrays_in(inputs) if is_float(str(array.dtype))]


def with_arrays(inputs: Sequence[Any], arrays: Iterator[Array]) -> list[Any]:
    """`inputs`, with `arrays` in place of those that `arrays_in` finds."""

    def replaced(value: Any) -> Any:
        if type(value) is tuple or type(value) is list:
            return tuple(map(replaced, value))
        return next(arrays) if isinstance(value, np.ndarray) else value

    return list(map(replaced, inputs))


def checked_inputs(function: Any, inputs: Sequence[Any]) -> list[Any]:
    """`inputs`, with NumPy arrays for tensors. TVM itself checks symbolic sizes, at the call."""
    params = function.params[:]
    if len(inputs) != len(params):
        raise BadArguments(f"The function takes {len(params)} inputs, and got {len(inputs)}.")
    checked = [_checked(p.name, p.ty, value) for p, value in zip(params, inputs, strict=True)]
    check_bounds(function, sizes_of(function, checked))
    return checked


def _checked(name: str, ty: Any, value: Any) -> Any:
    if isinstance(ty, ir.TupleType) and isinstance(value, tuple | list):
        if len(value) != len(ty.fields):
            raise BadArguments(f"{name} should have {len(ty.fields)} fields, not {len(value)}.")
        return tuple(_checked(name, *pair) for pair in zip(ty.fields, value, strict=True))
    if isinstance(ty, relax.ShapeType):
        return tvm_ffi.Shape(np.asarray(value).tolist())
    if isinstance(ty, ir.PrimType):
        return np.asarray(value).item()
    if not isinstance(ty, relax.TensorType):
        return value
    array = np.asarray(value.numpy() if isinstance(value, tvm.runtime.Tensor) else value)
    dtype = str(array.dtype if ty.dtype is None else ty.dtype.dtype)
    extents = ty.shape.values[:] if isinstance(ty.shape, relax.ShapeExpr) else array.shape
    fits = len(extents) == array.ndim and all(
        getattr(extent, "value", n) == n for extent, n in zip(extents, array.shape, strict=True)
    )
    if not fits or dtype != str(array.dtype):
        wanted = ", ".join(str(getattr(n, "name", getattr(n, "value", "?"))) for n in extents)
        found = f"{array.dtype}{list(array.shape)}"
        raise BadArguments(f"The input {name} should be {dtype}[{wanted}], and is {found}.")
    return array


def generate(
    function: Any,
    sizes: Mapping[str, int],
    roles: Roles,
    recipe: Recipe,
    seed: int,
    kept: Mapping[Path, Array],
) -> list[Any]:
    """None stands for an object of the runtime. A `kept` array is used if its shape is right."""
    random = np.random.default_rng(seed)

    def value(param: Any, ty: Any, path: Path) -> Any:
        if isinstance(ty, ir.TupleType):
            return tuple(value(param, field, (*path, i)) for i, field in enumerate(ty.fields))
        if is_object(ty):
            return None
        if isinstance(ty, ir.PrimType):
            return sizes.get(param.name) or array((), str(ty.dtype), path).item()
        shape = tuple(evaluate(n, lambda var: sizes[var.name]) for n in _extents(param, ty))
        if isinstance(ty, relax.ShapeType):
            return tvm_ffi.Shape(shape)
        is_kept = path in kept and kept[path].shape == shape
        return kept[path] if is_kept else array(shape, str(ty.dtype.dtype), path)

    def array(shape: tuple[int, ...], dtype: str, path: Path) -> Any:
        role = roles[path]
        if is_float(dtype):
            is_weight = path[0] >= first_weight(function)
            fan_in = math.prod(shape[1:]) if is_weight and all(shape) else 1
            is_positive = len(shape) <= recipe.positive_up_to_rank
            values = _floats(random, shape, fan_in, role.gain, is_positive)
        elif dtype == "bool":
            values = random.integers(0, 2, shape)
        elif role.is_index:
            values = _indices(random, shape, dtype, role)
        elif role.holds_codes:
            mask = np.full(bytes_of(dtype), recipe.bits_of_a_byte, "uint8").view(dtype)[0]
            values = over_the_whole_range(random, shape, dtype) & mask
        else:
            values = random.integers(recipe.integers.start, recipe.integers.stop, shape)
        return np.asarray(values).astype(getattr(ml_dtypes, dtype, dtype), copy=False)

    return [value(param, param.ty, (position,)) for position, param in enumerate(function.params)]


def over_the_whole_range(random: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> Array:
    limits = np.iinfo(dtype)
    return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def _extents(param: Any, ty: Any) -> list[Any]:
    if isinstance(ty, relax.ShapeType) and ty.values is not None:
        return ty.values[:]
    is_tensor = isinstance(ty, relax.TensorType) and ty.dtype is not None
    if is_tensor and isinstance(ty.shape, relax.ShapeExpr):
        return ty.shape.values[:]
    raise CannotRun(f"no input can be generated for {param.name}, of type {ty}; give the inputs")


def _indices(random: np.random.Generator, shape: tuple[int, ...], dtype: str, role: Role) -> Array:
    limit, count = int(min(max(role.limit, 1), np.iinfo(dtype).max)), math.prod(shape)
    if not role.is_distinct or count < 2:
        return random.integers(0, limit, shape)
    # If there are too few places for all to differ, each row has its own, or the limit is a guess.
    length = count if count <= limit else shape[-1]
    rows = [random.choice(max(limit, length), length, False) for _ in range(count // length)]
    return np.reshape(rows, shape)


def _floats(
    random: np.random.Generator, shape: tuple[int, ...], fan_in: int, gain: float, is_positive: bool
) -> Any:
    """Weights are scaled so that each layer about keeps the size of its input."""
    if is_positive:
        return (random.random(shape, np.float32) * 0.75 + 0.25) / (gain or fan_in)
    return random.standard_normal(shape, np.float32) * (1 / gain if gain else fan_in**-0.5)
