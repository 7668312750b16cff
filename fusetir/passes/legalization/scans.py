"""Legalizes `cumsum` and `cumprod` as their recurrences, which the reader takes for scans.

It must come before TVM's DispatchSortScan, which would put in kernels that nothing can fuse with.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from tvm import relax, tirx, topi

from fusetir.compat import graph
from fusetir.ir.dtypes import working_type
from fusetir.module_pass import Pass
from fusetir.passes.legalization.loops import in_loops, written_by
from fusetir.queries import functions_by_name, is_for_another_compiler, subexpressions

_OPERATORS = {"relax.cumsum": (tirx.Add, 0), "relax.cumprod": (tirx.Mul, 1)}


class LegalizeScans(Pass):
    def __init__(self) -> None:
        super().__init__(_legalized)


def _legalized(mod: Any) -> Any:
    functions = {
        name: function
        for name, function in functions_by_name(mod, relax.Function).items()
        if not is_for_another_compiler(function) and any(map(_is_scan, subexpressions(function)))
    }
    if not functions:
        return mod
    legalizer = _Legalizer(mod.clone())
    for name, function in functions.items():
        legalizer.builder_.update_func(mod.get_global_var(name), legalizer.visit_expr(function))
    return legalizer.builder_.finalize()


def _is_scan(expr: Any) -> bool:
    return isinstance(expr, relax.Call) and getattr(expr.op, "name", "") in _OPERATORS


@relax.expr_functor.mutator
class _Legalizer(relax.PyExprMutator):
    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        if not _is_scan(call):
            return call
        name, dtype = call.op.name, graph.dtype_in(graph.type_of(call))
        if not dtype or graph.shape_in(graph.type_of(call.args[0])) is None:
            return call
        compute = partial(_scan, name, call.attrs.axis, bool(call.attrs.exclusive), dtype)
        hint = name.removeprefix("relax.")
        return self.builder_.call_te(compute, call.args[0], primfunc_name_hint=hint)


def _scan(name: str, axis: int | None, is_exclusive: bool, dtype: str, data: Any) -> Any:
    if axis is not None and not data.shape:
        return topi.reshape(_scan(name, None, is_exclusive, dtype, data), [])
    if axis is None:
        data = topi.reshape(data, [topi.utils.prod(data.shape)])
    terms = _cast(_cast(data, dtype), working_type(dtype))
    along = int(axis or 0) % len(terms.shape)
    operator, identity = _OPERATORS[name]

    def step(totals: Any, terms: Any, point: list[Any]) -> Any:
        previous = [*point[:along], point[along] - 1, *point[along + 1 :]]
        term = terms[tuple(previous if is_exclusive else point)]
        first = tirx.const(identity, str(term.ty.dtype)) if is_exclusive else term
        later = operator(totals[tuple(previous)], term)
        return tirx.BufferStore(totals, tirx.if_then_else(point[along] > 0, later, first), point)

    def loops(*buffers: Any) -> Any:
        return in_loops(terms.shape, partial(step, *buffers), independent=along)

    return _cast(written_by(loops, [terms], terms, name.removeprefix("relax.")), dtype)


def _cast(tensor: Any, dtype: str) -> Any:
    return tensor if str(tensor.dtype) == dtype else topi.cast(tensor, dtype)
