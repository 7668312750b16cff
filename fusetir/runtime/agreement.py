"""How far apart two sides' results are. A time means nothing unless they compute the same."""

import math
from collections.abc import Sequence

import numpy as np
import tvm

from fusetir.ir.tir import find
from fusetir.passes.precision.api import wants_tf32
from fusetir.runtime.tensors import Array

TOLERANCES = {"bfloat16": 1e-1, "float16": 2e-2, "float32": 1e-3}
"""By a model's narrowest type. Each layer rounds, so these only tell right from wrong."""


def tolerance_for(mod: tvm.IRModule) -> float:
    dtypes = {str(ty.dtype) for ty in find(list(mod.functions.values()), tvm.ir.PrimType)}
    # TF32 has the digits of float16.
    dtypes.add("float16" if wants_tf32(mod) else "float32")
    return max(TOLERANCES.get(dtype, 0) for dtype in dtypes)


def difference(ours: Sequence[Array], theirs: Sequence[Array]) -> float:
    """The largest of each result's relative difference; infinite if they are not alike at all."""
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return math.inf
    return max(map(_relative_difference, ours, theirs), default=0.0)


def _relative_difference(actual: Array, expected: Array) -> float:
    """In the Euclidean norm. Of integers, the share that differ: a near tie may go either way."""
    if "float" not in actual.dtype.name:
        return float(np.mean(actual != expected)) if actual.size else 0.0
    actual, expected = actual.astype("float64"), expected.astype("float64")
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    error, size = (
        np.linalg.norm(actual[finite] - expected[finite]),
        np.linalg.norm(expected[finite]),
    )
    if not error:
        return 0.0
    return float(error / size) if size and math.isfinite(error) else math.inf
