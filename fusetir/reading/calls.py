"""The Relax side of a PrimFunc: what its calls pass, and how they come to allocate its scratch.

    y = call_tir(f, (x,), Y)        becomes        both = call_tir(f, (x,), [Y, Scratch])
                                                   y = both[0]

Memory planning then reuses scratch like any other tensor, and a CUDA graph can capture the call.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, relax, tirx

from fusetir.queries import is_gpu, subexpressions

CALL_TIR, CALL_TIR_INPLACE = ir.Op.get("relax.call_tir"), ir.Op.get("relax.call_tir_inplace")


@dataclass(frozen=True)
class KernelCall:
    """A `call_tir` or a `call_tir_inplace` whose arguments are written out."""

    call: Any
    is_in_a_branch: bool = False
    """Known only for the calls that `uses_of_globals` finds, as is `caller`."""
    caller: Any = None

    @staticmethod
    def of(expr: Any) -> KernelCall | None:
        is_call = isinstance(expr, ir.Call) and (
            expr.op.same_as(CALL_TIR) or expr.op.same_as(CALL_TIR_INPLACE)
        )
        is_plain = (
            is_call
            and isinstance(expr.args[0], ir.GlobalVar)
            and isinstance(expr.args[1], ir.Tuple)
        )
        return KernelCall(expr) if is_plain else None

    @property
    def callee(self) -> Any:
        return self.call.args[0]

    @property
    def arguments(self) -> list[Any]:
        return self.call.args[1].fields[:]

    @property
    def result_types(self) -> list[Any]:
        result = self.call.ty_args[0]
        return result.fields[:] if isinstance(result, ir.TupleType) else [result]

    @property
    def in_place(self) -> list[int]:
        """For each result, the argument that it overwrites, or -1."""
        if self.call.op.same_as(CALL_TIR):
            return [-1] * len(self.result_types)
        return [int(index) for index in self.call.attrs.inplace_indices]

    @property
    def writes_an_alias(self) -> bool:
        arguments = self.arguments
        written = (arguments[index] for index in self.in_place if index >= 0)
        return any(sum(map(argument.same_as, arguments)) > 1 for argument in written)

    def is_elsewhere(self, on_gpu: bool) -> bool:
        """Whether its result is declared to be on the other kind of device."""
        device = getattr(self.result_types[0], "vdevice", None) if self.result_types else None
        return device is not None and is_gpu(device.target) != on_gpu

    def sizes(self, function: Any) -> dict[Any, Any]:
        """The caller's expression for each variable of `function` that the call determines."""
        fresh = [
            ty for ty, index in zip(self.result_types, self.in_place, strict=True) if index < 0
        ]
        arguments = self.arguments
        sizes = {
            param: argument
            for param, argument in zip(function.params[:], arguments, strict=False)
            if ir.is_prim_var(param) and ir.is_prim_expr(argument)
        }
        types = [argument.ty for argument in arguments] + fresh
        for param, ty in zip(function.params[:], types, strict=False):
            has_shape = isinstance(getattr(ty, "shape", None), relax.ShapeExpr)
            if has_shape and tirx.is_buffer_var(param):
                pairs = zip(param.shape[:], ty.shape.values[:], strict=False)
                sizes |= {own: given for own, given in pairs if isinstance(own, ir.Var)}
        return sizes


def uses_of_globals(mod: Any) -> tuple[dict[Any, list[KernelCall]], set[Any]]:
    """The calls of each PrimFunc, and the functions that are also used in some other way."""
    calls: defaultdict[Any, list[KernelCall]] = defaultdict(list)
    used_otherwise: set[Any] = set()
    functions = (each for each in mod.functions.values() if isinstance(each, relax.Function))
    expressions = [(expr, function) for function in functions for expr in subexpressions(function)]
    branches = (expr for expr, _ in expressions if isinstance(expr, relax.If))
    in_branches = {expr for branch in branches for expr in subexpressions(branch)}
    for expr, function in expressions:
        if (call := KernelCall.of(expr)) is not None:
            calls[call.callee].append(KernelCall(expr, expr in in_branches, function))
        elif isinstance(expr, ir.Call):
            used_otherwise.update(
                e for e in (expr.op, *expr.args[:]) if isinstance(e, ir.GlobalVar)
            )
        elif isinstance(expr, relax.SeqExpr):
            values = (binding.value for block in expr.blocks[:] for binding in block.bindings[:])
            used_otherwise.update(value for value in values if isinstance(value, ir.GlobalVar))
    return calls, used_otherwise


@dataclass(frozen=True)
class Redirection:
    """What becomes of a call once its callee is scheduled."""

    callee: Any
    scratch: Sequence[Any]
    """The types of its further results."""
    arguments: Mapping[int, Any]
    """Those that replace the call's own, by position."""


@relax.expr_functor.mutator
class _Redirector(relax.PyExprMutator):
    def __init__(self, mod: Any, redirections: Mapping[Any, Redirection]) -> None:
        super().__init__(mod)
        self.redirections = redirections

    def visit_call_(self, call: Any) -> Any:
        visited = self.visit_expr_post_order(call)
        if (new := self.redirections.get(call)) is None:
            return visited
        old = KernelCall(visited)
        arguments = relax.Tuple([new.arguments.get(*each) for each in enumerate(old.arguments)])
        types = [*old.result_types, *new.scratch] if new.scratch else call.ty_args[0]
        if call.op.same_as(CALL_TIR):
            wider = relax.call_tir(new.callee, arguments, types)
        else:
            indices = old.in_place + [-1] * len(new.scratch)
            wider = relax.call_tir_inplace(new.callee, arguments, indices, types)
        if not new.scratch:
            return wider
        everything = self.builder_.emit(wider)
        results = [relax.TupleGetItem(everything, i) for i in range(len(old.result_types))]
        return relax.Tuple(results) if isinstance(call.ty, ir.TupleType) else results[0]


def redirected(mod: Any, redirections: Mapping[Any, Redirection]) -> dict[Any, Any]:
    """The Relax functions, with each of the given calls changed."""
    mutator, functions = _Redirector(mod, redirections), mod.functions.items()
    return {var: mutator.visit_expr(f) for var, f in functions if isinstance(f, relax.Function)}
