"""Groups the calls in every dataflow block of a module."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import ir, relax

from fusetir.backends.backend import TemplateBackend
from fusetir.backends.choice import backend_for
from fusetir.compat.graph import typed
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import deep_recursion
from fusetir.module_pass import collector_paused
from fusetir.passes.grouping.building import Builder
from fusetir.passes.grouping.callees import Callees
from fusetir.passes.grouping.effects import may_write, writes_in_place
from fusetir.passes.grouping.graph import read_graph, variables_in
from fusetir.passes.grouping.groups import decide_groups
from fusetir.passes.handover import plans_of, with_plans
from fusetir.queries import is_for_another_compiler
from fusetir.report import Reason


@dataclass(frozen=True)
class Boundary:
    """A tensor that is stored for another kernel to load."""

    function: str
    tensor: str
    reason: Reason


@dataclass(frozen=True)
class Grouping:
    mod: Any
    boundaries: tuple[Boundary, ...]
    kernels: Mapping[str, tuple[Kernel, ...]] = field(default_factory=dict)
    """What was priced for each group, by the name of its function."""


@deep_recursion()
@collector_paused()
def group_module(mod: Any) -> Grouping:
    grouper = _Grouper(mod, backend_for(tvm.target.Target.current(allow_none=True)))
    functions = {}
    for var, function in sorted(mod.functions.items(), key=lambda item: item[0].name_hint):
        functions[var] = grouper.function(var.name_hint, function)
    functions |= grouper.builder.functions
    result = tvm.IRModule(functions, attrs=mod.attrs, global_infos=mod.global_infos)
    groups = {name: group for name, group in grouper.builder.planned.items() if group.kernels}
    # One stage is one kernel, with no need of a plan.
    plans = {name: g.plan for name, g in groups.items() if g.plan and g.plan.stages > 1}
    kernels = {name: group.kernels for name, group in groups.items()}
    return Grouping(with_plans(result, plans_of(mod) | plans), tuple(grouper.boundaries), kernels)


class _Grouper:
    def __init__(self, mod: Any, backend: TemplateBackend[Any]) -> None:
        self.mod, self.backend = mod, backend
        self.callees: dict[str, Callees] = {}
        self.builder = Builder({var.name_hint for var in mod.get_global_vars()})
        self.boundaries: list[Boundary] = []
        self.has_writes = writes_in_place(mod)

    def function(self, name: str, function: Any) -> Any:
        if not isinstance(function, relax.Function):
            return function
        if function.attrs.get("Primitive") or is_for_another_compiler(function):
            return function
        self.callees.setdefault(name, Callees(self.mod, function, on_gpu=self.backend.is_gpu))
        body = self._sequence(name, function.body)
        return relax.Function(
            function.params, body, function.ret_ty, function.is_pure, function.attrs, function.span
        )

    def _sequence(self, name: str, sequence: Any) -> Any:
        blocks = []
        for block in sequence.blocks[:]:
            bindings = [self._nested(name, binding) for binding in block.bindings[:]]
            if isinstance(block, relax.DataflowBlock):
                blocks.append(relax.DataflowBlock(list(self._grouped(name, bindings)), block.span))
            else:
                blocks.append(relax.BindingBlock(bindings, block.span))
        return typed(relax.SeqExpr(blocks, sequence.body, sequence.span), sequence.ty)

    def _nested(self, name: str, binding: Any) -> Any:
        value = binding.value
        if isinstance(binding, relax.VarBinding) and isinstance(value, relax.Function):
            return relax.VarBinding(binding.var, self.function(name, value))
        if isinstance(binding, relax.VarBinding) and isinstance(value, relax.If):
            branches = (self._sequence(name, b) for b in (value.true_branch, value.false_branch))
            return relax.VarBinding(binding.var, typed(relax.If(value.cond, *branches), value.ty))
        return binding

    def _grouped(self, name: str, bindings: Sequence[Any]) -> Iterator[Any]:
        """The block's bindings, grouped in the runs between those that nothing may move across."""
        fences = [p for p, binding in enumerate(bindings) if _is_fence(binding, self.has_writes)]
        last_use = {}
        for position in range(fences[0] if fences else len(bindings), len(bindings)):
            last_use.update(dict.fromkeys(variables_in(bindings[position].value), position))
        for start, end in zip([0, *(p + 1 for p in fences)], [*fences, len(bindings)], strict=True):
            run = bindings[start:end]
            used_later = {b.var for b in run if last_use.get(b.var, -1) >= end}
            graph = read_graph(run, used_later, self.callees[name])
            decision = decide_groups(graph, self.backend, make_views=not self.has_writes)
            self.boundaries += [
                Boundary(name, t.name, why) for t, why in decision.boundaries.items()
            ]
            yield from self.builder.bindings(graph, decision)
            yield from bindings[end : end + 1]


def _is_fence(binding: Any, has_writes: bool) -> bool:
    """Whether it defines sizes or scalars for what follows, or overwrites what came before."""
    return (
        isinstance(binding, relax.MatchCast)
        or isinstance(binding.var.ty, ir.PrimType)
        or (has_writes and may_write(binding.value))
    )
