"""Finds the sizes at which the host chooses another kernel, from the conditions of its launches.

if rows <= 4: ...    if 5 <= rows: ...        ->        rows = 1, 4 and 5
"""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import groupby, product
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from fusetir.ir.tir import cast, dtype_of, find
from fusetir.queries import evaluate
from fusetir.reading.calls import uses_of_globals
from fusetir.tools.verification.inputs import size_bounds

LAST_SIZE_TRIED = 1025


def sizes_of_variants(
    optimized: tvm.IRModule,
    function: Any,
    sizes: Mapping[str, int],
    fixed: Collection[str],
    *,
    at_both_ends: bool,
) -> list[dict[str, int]]:
    """One for each variant that `sizes` do not reach, or else both ends of every variant's range.

    All keep to the bounds that `function` declares.
    """
    conditions = [each for each in _conditions(optimized) if _is_decided_by(each, sizes)]
    ranges = _ranges(conditions, function, sizes, fixed)
    if at_both_ends and len(ranges) > 1:
        return [point for ends in ranges.values() for point in ends if point != sizes]
    reached = _choice(conditions, sizes)
    return [ends[-1] for choice, ends in ranges.items() if choice != reached]


def _ranges(
    conditions: list[Any], function: Any, sizes: Mapping[str, int], fixed: Collection[str]
) -> dict[tuple[int, ...], list[dict[str, int]]]:
    """For each choice, its first sizes and any last ones, as one size grows and the rest are 1."""
    largest = max((abs(each.value) for each in find(conditions, tirx.IntImm)), default=0)
    bounds = {name: size_bounds(function, name) for name in sizes if name not in fixed}
    least = {**sizes, **{name: max(lowest, 1) for name, (lowest, _) in bounds.items()}}
    ranges: dict[tuple[int, ...], list[dict[str, int]]] = {}
    for name, (_, highest) in bounds.items():
        last = min(highest, largest + 1, LAST_SIZE_TRIED)
        points = [{**least, name: size} for size in range(least[name], last + 1)]
        for choice, alike in groupby(points, partial(_choice, conditions)):
            first, *others = alike
            ranges.setdefault(choice, [first, *(end for end in others[-1:] if end[name] < last)])
    return ranges


def _choice(conditions: list[Any], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(each, lambda var: sizes[var.name]) for each in conditions)


def _is_decided_by(condition: Any, sizes: Collection[str]) -> bool:
    is_arithmetic = not find(condition, (ir.TensorLoad, ir.Call))
    return is_arithmetic and all(var.name in sizes for var in find(condition, ir.Var))


def _conditions(optimized: tvm.IRModule) -> Iterator[Any]:
    """In the callers' terms."""
    calls, _ = uses_of_globals(optimized)
    for callee, its_calls in calls.items():
        kernel = optimized[callee]
        for call, condition in product(its_calls, _outside_loops(kernel.body)):
            yield tvm_ffi.structural_map(condition, _to_the_caller(call.sizes(kernel)))


def _to_the_caller(given: Mapping[Any, Any]) -> list[Any]:
    def size(var: Any) -> Any:
        return cast(given[var], dtype_of(var)) if var in given else var

    return [(ir.Var, size), (ir.Call, _unmarked)]


def _unmarked(call: Any) -> Any:
    return call.args[0] if getattr(call.op, "name", "") == "tirx.tvm_thread_invariant" else call


def _outside_loops(stmt: Any) -> Iterator[Any]:
    if isinstance(stmt, tirx.IfThenElse):
        yield stmt.condition
        inner = [stmt.then_case, stmt.else_case]
    elif isinstance(stmt, s_tir.SBlockRealize):
        inner = [stmt.block.body]
    else:
        inner = [stmt.body] if isinstance(stmt, tirx.AttrStmt) else getattr(stmt, "seq", [])
    for each in inner:
        yield from _outside_loops(each)
