"""Keeps two kinds of constant out of a module: those that are overwritten, and empty ones."""

from functools import partial
from typing import Any

import tvm
from tvm import relax
from tvm.ir.transform import Sequential

from fusetir.compat import graph
from fusetir.module_pass import Pass
from fusetir.passes.grouping.effects import writes_in_place
from fusetir.queries import functions_by_name, subexpressions


class FoldUnwrittenConstants(Pass):
    """FoldConstant, unless a write in place could reach a constant and last into the next run."""

    def __init__(self, *, keeps_codes: bool = False) -> None:
        """`keeps_codes` leaves quantised weights packed, for kernels that will unpack them."""
        fold = Sequential([relax.transform.FoldConstant()])
        if keeps_codes:
            # Imported late: it is written against one release.
            from fusetir.passes.legalization.packed_constants import folded_but_for_codes

            fold = partial(folded_but_for_codes, fold=fold)
        super().__init__(lambda mod: mod if writes_in_place(mod) else fold(mod))


class ComputeEmptyConstants(Pass):
    """Replaces each empty constant by a call, since TVM cannot load a library that has one."""

    def __init__(self) -> None:
        super().__init__(_without_empty_constants)


def _without_empty_constants(mod: tvm.IRModule) -> tvm.IRModule:
    functions = functions_by_name(mod, relax.Function)
    affected = [name for name, f in functions.items() if any(map(_is_empty, subexpressions(f)))]
    if not affected:
        return mod
    result = mod.clone()
    for name in affected:
        result[name] = graph.replace_constants(mod, functions[name], _computed_if_empty)
    return relax.transform.LegalizeOps()(result)


def _is_empty(expr: Any) -> bool:
    shape = graph.shape_in(graph.type_of(expr)) if isinstance(expr, graph.Constant) else None
    return any(int(extent) == 0 for extent in shape or ())


def _computed_if_empty(constant: Any) -> Any:
    its_type = graph.type_of(constant)
    return (
        relax.op.zeros(its_type.shape, graph.dtype_in(its_type))
        if _is_empty(constant)
        else constant
    )
