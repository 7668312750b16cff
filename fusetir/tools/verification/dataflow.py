"""Follows each tensor of a function's arguments through its tuples and its calls, to kernels.

def main(x, weights):
    y = layer(x, weights[1])     ->     matmul(x, (1, 1)), relu(that), ...
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import ir, relax, tirx

from fusetir.compat.graph import bindings_in
from fusetir.ir.tir import dtype_of
from fusetir.queries import globals_behind
from fusetir.reading.calls import KernelCall

Path = tuple[int, ...]
"""The position of a parameter, and then that of a field in each tuple round the tensor."""


@dataclass(frozen=True, eq=False)
class Node:
    """An argument of the entry, or all the results of one call."""

    ty: Any
    operands: tuple["Node", ...] = ()
    kernels: tuple[Any, ...] = ()
    """The PrimFuncs that may run."""
    is_direct: bool = False
    """Whether the operands are the first arguments of the only kernel."""
    path: Path | None = None
    """Where an argument of the entry is."""

    @property
    def dtype(self) -> str:
        return dtype_of(self)


def dataflow(lowered: tvm.IRModule, entry: str) -> list[Node]:
    """Each node comes after its operands."""
    nodes: list[Node] = []

    def added(node: Node) -> Node:
        nodes.append(node)
        return node

    def argument(ty: Any, path: Path) -> Any:
        if isinstance(ty, ir.TupleType):
            return tuple(argument(field, (*path, i)) for i, field in enumerate(ty.fields))
        return added(Node(ty, path=path))

    def call(name: str, arguments: list[Any], callers: frozenset[str]) -> Any:
        scope = dict(zip(lowered[name].params, arguments, strict=True))
        return value(lowered[name].body, scope, callers | {name})

    def value(expr: Any, scope: dict[Any, Any], callers: frozenset[str]) -> Any:
        """A node, or a tuple of values."""

        def values(exprs: Any) -> list[Any]:
            return [value(each, scope, callers) for each in exprs]

        if isinstance(expr, ir.Var) and expr in scope:
            return scope[expr]
        if isinstance(expr, relax.Tuple):
            return tuple(values(expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            (whole,) = values([expr.tuple_value])
            return whole[expr.index] if isinstance(whole, tuple) else whole
        if isinstance(expr, relax.SeqExpr):
            for binding in bindings_in(expr):
                (scope[binding.var],) = values([binding.value])
            return value(expr.body, scope, callers)
        if isinstance(expr, relax.If):
            branches = values([expr.true_branch, expr.false_branch])
            return added(Node(expr.ty, tuple(_leaves(branches))))
        name, arguments = _as_call(expr)
        if name and isinstance(lowered[name], tirx.PrimFunc):
            operands = tuple(_leaves(values(arguments)))
            return added(Node(expr.ty, operands, (lowered[name],), is_direct=True))
        if name and isinstance(lowered[name], relax.Function) and name not in callers:
            return call(name, values(arguments), callers)
        operands = tuple(_leaves([scope.get(var, ()) for var in relax.analysis.free_vars(expr)]))
        behind = (lowered[each] for each in globals_behind(lowered, expr))
        kernels = tuple(each for each in behind if isinstance(each, tirx.PrimFunc))
        return added(Node(expr.ty, operands, kernels))

    params = enumerate(lowered[entry].params)
    call(entry, [argument(param.ty, (position,)) for position, param in params], frozenset())
    return nodes


def _as_call(expr: Any) -> tuple[str | None, list[Any]]:
    if call := KernelCall.of(expr):
        return str(call.callee.name_hint), call.arguments
    if isinstance(expr, ir.Call) and isinstance(expr.op, ir.GlobalVar):
        return str(expr.op.name_hint), expr.args[:]
    return None, []


def _leaves(value: Any) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    else:
        for item in value:
            yield from _leaves(item)
