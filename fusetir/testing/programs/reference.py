"""The inputs of a description, and its results as NumPy computes them."""

import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from fusetir.testing.programs.enclosure import Array, Enclosure
from fusetir.testing.programs.program import Input, Program

FILLS = ("quarters", "noise", "below_zero", "masked")
AWKWARD_FILLS = ("noise", "large", "huge", "large_mean", "whole", "zeros", "masked_rows")


# Reproducers carry a copy of this function, so it may use nothing but NumPy.
def random_tensor(seed: int, shape: tuple[int, ...], dtype: str, fill: str) -> Any:
    rng = np.random.default_rng(seed)
    if "float" not in dtype:
        low, high = {"bool": (0, 2), "uint8": (0, 9)}.get(dtype, (-4, 9))
        return np.asarray(rng.integers(low, high, shape)).astype(dtype)
    # Sums of quarters are exact, in any order.
    values = rng.uniform(-2, 2, shape) if fill == "noise" else rng.integers(-8, 9, shape) / 4
    if fill == "below_zero":
        values = values - 3
    if fill == "large":  # Where a rounding is more than 1.
        values = rng.uniform(-2, 2, shape) * {"float16": 500, "bfloat16": 500}.get(dtype, 1e10)
    if fill == "huge":  # Up to the type's end, where a reciprocal is subnormal.
        values = rng.uniform(-2, 2, shape) * (3e4 if dtype == "float16" else 1.5e38)
    if fill == "large_mean":
        values = values + {"float16": 64, "bfloat16": 16}.get(dtype, 8192)
    if fill == "whole":  # With some that a product with their own reciprocal does not make 1.
        values = rng.choice([1.0, 3, 7, 41, 47, 55, 61, 82], shape)
    if fill == "zeros":
        values = rng.choice([-0.0, 0, -1, 1, -3], shape)
    if fill.startswith("masked"):
        values = np.where(rng.random(shape) < 0.4, -np.inf, values)
    if fill == "masked_rows":  # One whole line along each axis.
        for axis in range(len(shape)):
            values[
                (slice(1),) * axis + (slice(None),) + (slice(1),) * len(shape[axis + 1 :])
            ] = -np.inf
    return np.asarray(values).astype(dtype)


def recipe(program: Program, x: Input) -> tuple[int, tuple[int, ...], str, str]:
    """The arguments of `random_tensor` that give `x`. They outlast the removal of other inputs."""
    seed = zlib.crc32(x.name.encode(), program.seed) % 1000
    return seed, x.type.sizes, x.type.dtype, x.fill


def input_array(program: Program, x: Input) -> Array:
    return random_tensor(*recipe(program, x))


def branch_condition(program: Program) -> bool:
    """Which way main goes, if it branches."""
    return program.seed % 2 == 0


def evaluate(
    program: Program, *, wide_sums: bool = False, strict: bool = False
) -> dict[str, Enclosure]:
    """Every value, by its name. The options are those of `Enclosure`."""
    values = {
        x.name: Enclosure.exactly(input_array(program, x), wide_sums=wide_sums, strict=strict)
        for x in program.inputs
    }
    if "tf32" in program.traits:
        values = {name: replace(value, tf32=True) for name, value in values.items()}
    with np.errstate(all="ignore"):
        for node in program.nodes:
            results = node.operator.evaluate([values[name] for name in node.operands])
            values.update(zip(program.names_defined_by(node), results, strict=True))
    return values
