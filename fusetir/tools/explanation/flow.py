"""Reads which calls of PrimFuncs a module makes, and how results flow between them."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import ir, relax, tirx

from fusetir.passes.grouping.graph import variables_in
from fusetir.queries import functions_by_name, subexpressions
from fusetir.reading.calls import KernelCall


@dataclass(frozen=True)
class Site:
    """One call of a PrimFunc."""

    caller: str
    callee: str
    inputs: tuple[int, ...]
    """The positions of the sites whose results it reads, through views and tuples too."""
    result_names: list[str]
    """Its variable, and then those that are views or fields of it."""


def call_sites(mod: tvm.IRModule) -> list[Site]:
    sites: list[Site] = []
    for caller, function in functions_by_name(mod, relax.Function).items():
        producers: defaultdict[Any, set[int]] = defaultdict(set)
        for binding in _bindings(function.body):
            inputs = set().union(*(producers[var] for var in variables_in(binding.value)))
            if callee := _kernel_called(mod, binding.value):
                producers[binding.var] = {len(sites)}
                sites.append(Site(caller, callee, tuple(sorted(inputs)), [binding.var.name]))
                continue
            producers[binding.var] = inputs
            if len(inputs) == 1:
                sites[min(inputs)].result_names.append(binding.var.name)
    return sites


def unfused_callees(mod: tvm.IRModule, name: str) -> list[str]:
    """The PrimFunc of each call that a function makes, with the groups that it calls opened."""
    function = mod[name]
    if isinstance(function, tirx.PrimFunc):
        return [name]
    callees = []
    for expr in subexpressions(function):
        if callee := _kernel_called(mod, expr):
            callees.append(callee)
        elif isinstance(expr, ir.Call) and _is_group(mod, expr.op):
            callees += unfused_callees(mod, expr.op.name_hint)
    return callees


def left_to_the_runtime(mod: tvm.IRModule, called: Collection[str]) -> list[str]:
    """The other PrimFuncs that can run: those that are passed to something, or are public."""
    functions = functions_by_name(mod, relax.Function).values()
    parts = (part for function in functions for part in subexpressions(function))
    passed = {str(part.name_hint) for part in parts if isinstance(part, ir.GlobalVar)}
    return [
        name
        for name, kernel in functions_by_name(mod, tirx.PrimFunc).items()
        if name not in called and (name in passed or "global_symbol" in kernel.attrs)
    ]


def _kernel_called(mod: tvm.IRModule, expr: Any) -> str | None:
    call = KernelCall.of(expr)
    callee = call.callee if call else getattr(expr, "op", None)
    is_kernel = isinstance(callee, ir.GlobalVar) and isinstance(mod[callee], tirx.PrimFunc)
    return str(callee.name_hint) if callee is not None and is_kernel else None


def _is_group(mod: tvm.IRModule, callee: Any) -> bool:
    return isinstance(callee, ir.GlobalVar) and bool(mod[callee].attrs.get("Primitive"))


def _bindings(sequence: Any) -> Iterator[Any]:
    """In order, with those of branches and local functions."""
    for block in sequence.blocks[:]:
        for binding in block.bindings[:]:
            if isinstance(binding.value, relax.If):
                yield from _bindings(binding.value.true_branch)
                yield from _bindings(binding.value.false_branch)
            elif isinstance(binding.value, relax.Function):
                yield from _bindings(binding.value.body)
            yield binding
