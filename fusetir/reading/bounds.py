"""The upper bounds that functions declare for their symbolic sizes, by name, as TVM's passes read.

They guide the choice of kernels. A kernel is still right for a size that exceeds its bound.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from fusetir.ir.index import TYPICAL_SIZE, Index, Size
from fusetir.ir.tir import INDEX_TYPES, dtype_of, find
from fusetir.ir.values import FromIndex
from fusetir.reading.calls import KernelCall
from fusetir.reading.expressions import ExpressionReader

BOUNDS_ATTRIBUTE = "tir_var_upper_bound"


def typical_size(var: Any, function: Any) -> int:
    """What a variable of a Relax function or of a PrimFunc counts as in a price."""
    bounds = {} if function is None else function.attrs.get(BOUNDS_ATTRIBUTE, {})
    bound = bounds.get(var.name, TYPICAL_SIZE)
    return max(min(int(bound), TYPICAL_SIZE), 1)


def with_bounds_of_callers(function: Any, calls: Sequence[KernelCall]) -> Any:
    """The PrimFunc, with a bound for each size that all of its calls keep small."""
    if not calls or not all(
        call.caller and BOUNDS_ATTRIBUTE in call.caller.attrs for call in calls
    ):
        return function
    bounds: dict[str, int] = {}
    for call in calls:
        for var, given in call.sizes(function).items():
            if dtype_of(var) in INDEX_TYPES:
                bounds[var.name] = max(bounds.get(var.name, 1), _typical(given, call.caller))
    small = {name: bound for name, bound in bounds.items() if bound < TYPICAL_SIZE}
    return function.with_attr(BOUNDS_ATTRIBUTE, small) if small else function


def _typical(size: Any, caller: Any) -> int:
    variables = [] if isinstance(size, tirx.IntImm) else find(size, ir.Var)
    if any(dtype_of(var) not in INDEX_TYPES for var in variables):
        return TYPICAL_SIZE
    known = {
        var: FromIndex(Index.of(Size(var, True, typical_size(var, caller))), dtype_of(var))
        for var in variables
    }
    return ExpressionReader({}, known).index(size).typical
