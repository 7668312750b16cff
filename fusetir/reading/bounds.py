"""The upper bounds that functions declare for their symbolic sizes, by name, as TVM's passes read.

They guide the choice of kernels. A kernel is still right for a size that exceeds its bound.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from fusetir.ir.index import TYPICAL_SIZE, Index, Size
from fusetir.ir.tir import INDEX_TYPES, dtype_of, find
from fusetir.ir.values import FromIndex
from fusetir.reading.calls import KernelCall
from fusetir.reading.expressions import ExpressionReader

BOUNDS_ATTRIBUTE = "tir_var_upper_bound"


def size_of(var: Any, function: Any, *, is_extent: bool) -> Size:
    """A variable of a Relax function or of a PrimFunc."""
    return Size(var, is_extent, typical_size(var, function), _declared_bound(var, function))


def typical_size(var: Any, function: Any) -> int:
    """What such a variable counts as in a price."""
    return int(min(_declared_bound(var, function), TYPICAL_SIZE))


def with_bounds_of_callers(function: Any, calls: Sequence[KernelCall]) -> Any:
    """The PrimFunc, with a bound for each size that all of its calls have one for."""
    if not calls or not all(
        call.caller and BOUNDS_ATTRIBUTE in call.caller.attrs for call in calls
    ):
        return function
    bounds: dict[str, float] = {}
    for call in calls:
        for var, given in call.sizes(function).items():
            if dtype_of(var) in INDEX_TYPES:
                bounds[var.name] = max(bounds.get(var.name, 1), _at_bounds(given, call.caller))
    known = {name: int(bound) for name, bound in bounds.items() if bound < math.inf}
    return function.with_attr(BOUNDS_ATTRIBUTE, known) if known else function


def _declared_bound(var: Any, function: Any) -> float:
    bounds = {} if function is None else function.attrs.get(BOUNDS_ATTRIBUTE, {})
    return max(int(bounds[var.name]), 1) if var.name in bounds else math.inf


def _at_bounds(size: Any, caller: Any) -> float:
    """What `size` is when each of its variables is at its bound."""
    known = {}
    for var in [] if isinstance(size, tirx.IntImm) else find(size, ir.Var):
        bound = _declared_bound(var, caller)
        if dtype_of(var) not in INDEX_TYPES or bound == math.inf:
            return math.inf
        known[var] = FromIndex(Index.of(Size(var, True, int(bound))), dtype_of(var))
    return ExpressionReader({}, known).index(size).typical
