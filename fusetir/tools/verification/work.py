"""How much a function computes: the stores that its loops make, one operator at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tvm
from tvm import ir, relax, tirx

from fusetir.ir.tir import find
from fusetir.queries import evaluate, subexpressions

_UNKNOWN_EXTENT = 16
"""The least that is assumed of an extent that comes from data."""

Sizes = dict[Any, int]


def work_of(mod: tvm.IRModule, entry: str, sizes: Mapping[str, int]) -> int:
    """Both branches of an `If` count, and a recursive call does not."""
    known: dict[tuple[Any, ...], int] = {}

    def work(name: str, sizes: Sizes) -> int:
        key = (name, *sizes.values())
        if key not in known:
            known[key], function = 0, mod[name]
            if isinstance(function, tirx.PrimFunc):
                known[key] = _stores(function.body, sizes)
            elif isinstance(function, relax.Function):
                calls = _calls(function)
                known[key] = sum(work(f, _bind(mod[f], given, sizes)) for f, given in calls)
        return known[key]

    return work(entry, _by_variable(mod[entry], sizes))


def elements_of_inputs(function: Any, sizes: Mapping[str, int]) -> int:
    """A gather may read few of them, so they can far exceed the work."""
    known = _by_variable(function, sizes)

    def elements(ty: Any) -> int:
        if isinstance(ty, ir.TupleType):
            return sum(map(elements, ty.fields))
        extents = _extents_of_type(ty) if isinstance(ty, relax.TensorType) else ()
        return math.prod(_value(extent, known) for extent in extents)

    return sum(elements(param.ty) for param in function.params)


def _by_variable(function: Any, sizes: Mapping[str, int]) -> Sizes:
    variables = find([param.ty for param in function.params], ir.Var)
    return {var: sizes[var.name] for var in variables if var.name in sizes}


def _calls(function: Any) -> Iterator[tuple[str, list[Any]]]:
    """Each callee, with the extents of its arguments and then of its results."""
    for call in subexpressions(function):
        if not isinstance(call, ir.Call):
            continue
        if isinstance(call.op, ir.GlobalVar):
            yield call.op.name_hint, [_extents(arg) for arg in call.args]
        elif len(call.args) > 1 and isinstance(call.args[0], ir.GlobalVar):
            arguments = map(_extents, getattr(call.args[1], "fields", ()))
            results = map(_extents_of_type, getattr(call.ty, "fields", [call.ty]))
            yield call.args[0].name_hint, [*arguments, *results]


def _extents(value: Any) -> Sequence[Any]:
    return [value] if isinstance(value.ty, ir.PrimType) else _extents_of_type(value.ty)


def _extents_of_type(ty: Any) -> Sequence[Any]:
    shape = getattr(ty, "shape", ty)
    listed = getattr(shape, "values", shape)
    return listed[:] if isinstance(listed, Sequence) else ()


def _bind(callee: Any, given: Sequence[Sequence[Any]], sizes: Sizes) -> Sizes:
    return {
        extent: _value(actual, sizes)
        for param, extents in zip(getattr(callee, "params", ()), given, strict=False)
        for extent, actual in zip(_extents(param), extents, strict=False)
        if isinstance(extent, ir.Var) and "int" in str(extent.ty.dtype)
    }


def _value(extent: Any, sizes: Sizes) -> int:
    if isinstance(extent, tirx.IntImm):
        return int(extent.value)
    unknown = max([_UNKNOWN_EXTENT, *sizes.values()])
    if find(extent, (ir.TensorLoad, ir.Call)):
        return unknown
    return evaluate(extent, lambda var: sizes.get(var, unknown))


def _stores(stmt: Any, sizes: Sizes) -> int:
    if isinstance(stmt, tirx.For):
        return max(_value(stmt.extent, sizes), 0) * _stores(stmt.body, sizes)
    parts = (getattr(stmt, field, None) for field in ("block", "body", "then_case", "else_case"))
    inner = [*getattr(stmt, "seq", ()), *(part for part in parts if part is not None)]
    return isinstance(stmt, tirx.BufferStore) + sum(_stores(part, sizes) for part in inner)
