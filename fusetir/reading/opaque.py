"""Makes statements that are not a stage fit to run on a device, and finds what never can."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from fusetir.compat.substitution import replace_in_block
from fusetir.fusion.dependence import independent_loops
from fusetir.fusion.regions import is_invariant
from fusetir.ir.index import Axis
from fusetir.ir.kernel import Opaque
from fusetir.ir.tir import cast, dtype_of, find
from fusetir.ir.values import Tensor
from fusetir.reading.expressions import ExpressionReader

LARGEST_LOCAL_BUFFER = 1024
"""Elements that a thread may keep on its own stack. A larger or empty buffer is scratch memory."""

_HOST_OPERATIONS = ("packed", "tvm_stack", "tvm_struct", "anylist", "call_llvm", "TVMBackend")


def why_host_only(function: Any) -> str | None:
    """What the function does that no kernel can, completing "it ..."."""
    for call in reversed(find(function.body, ir.Call)):
        if isinstance(call.op, ir.GlobalVar):
            return f"calls the function '{call.op.name_hint}'"
        if any(word in call.op.name for word in _HOST_OPERATIONS):
            named = [arg.value for arg in call.args[:1] if isinstance(arg, ir.StringImm)]
            if "packed" in call.op.name and named:
                return f"calls the packed function '{named[0]}'"
            return f"uses {call.op.name}, which only the host has"
    known = {var for param in function.params[:] for var in _variables_of(param)}
    for buffer in allocations(function.body):
        if not known.issuperset(find(buffer.shape, ir.Var)):
            return f"allocates '{buffer.name}' with a size that is not known before it starts"
    return None


def read_opaque(
    statements: Sequence[Any], reader: ExpressionReader, reason: str, *, in_order: bool = False
) -> Opaque:
    """The statements as one step. Their large buffers become temporaries of the function."""
    statement = tirx.stmt_seq(*statements)
    if binds_threads(statement):
        return Opaque(statement, *_accesses(statement, reader), reason, is_launch=True)
    local = {}
    for buffer in allocations(statement):
        if not is_small(buffer):
            reader.declare_temporary(buffer)
            in_order = True
        else:
            local[buffer] = tirx.decl_buffer(
                buffer.shape, buffer.dtype, buffer.name, scope="local", layout=None
            )
    statement = _for_a_device(statement, local)
    loops = [] if in_order else _parallel_loops(statement)
    parallel = {loop.loop_var: Axis.fresh(reader.index(loop.extent)) for loop in loops}
    body = loops[-1].body if loops else statement
    return Opaque(body, *_accesses(statement, reader), reason, parallel)


def is_small(buffer: Any) -> bool:
    """Whether a thread can keep it on its own stack."""
    elements = math.prod(getattr(n, "value", math.inf) for n in buffer.shape[:])
    return 0 < elements <= LARGEST_LOCAL_BUFFER


def binds_threads(statement: Any) -> bool:
    return any(
        node.thread_binding is not None
        if isinstance(node, tirx.For)
        else node.attr_key in ("thread_extent", "tirx.device_entry")
        for node in find(statement, (tirx.For, tirx.AttrStmt))
    )


def _accesses(
    statement: Any, reader: ExpressionReader
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """What it may read, and may write: all that it mentions, as it could go through a pointer."""
    tensors = tuple(
        {reader.tensors[v]: None for v in find(statement, ir.Var) if v in reader.tensors}
    )
    return tensors, tensors


def _parallel_loops(statement: Any) -> list[Any]:
    """The outer loops that are proved independent. A mark is not enough: TVM's own can race."""
    loops: list[Any] = []
    while isinstance(statement, tirx.For) and _is_plain_range(statement, loops):
        loops.append(statement)
        statement = statement.body
    independent = independent_loops(loops, statement, ()) if loops else set()
    return list(itertools.takewhile(lambda loop: loop.loop_var in independent, loops))


def _is_plain_range(loop: Any, outer: Sequence[Any]) -> bool:
    starts_at_zero = isinstance(loop.min, tirx.IntImm) and loop.min.value == 0
    variables = {each.loop_var for each in outer}
    return starts_at_zero and loop.step is None and is_invariant(loop.extent, variables)


def _for_a_device(statement: Any, local: dict[Any, Any]) -> Any:
    """With plain loops, few blocks, and only the allocations in `local`, as those buffers."""
    kept = set(local.values())

    def plain_loop(loop: Any) -> Any:
        serial = tirx.ForKind.SERIAL
        return tirx.For(loop.loop_var, loop.min, loop.extent, serial, loop.body, step=loop.step)

    def own_allocations(block: Any) -> Any:
        return replace_in_block(block, alloc_buffers=[b for b in block.alloc_buffers if b in kept])

    nothing = tirx.Evaluate(0)
    rules = [
        (ir.Var, lambda var: local.get(var, var)),
        (tirx.For, plain_loop),
        (s_tir.SBlock, own_allocations),
        (s_tir.SBlockRealize, _dissolved),
        (tirx.AllocBuffer, lambda allocation: allocation if allocation.buffer in kept else nothing),
        (tirx.Return, lambda _: tirx.Evaluate(tirx.call_intrin("void", "tirx.thread_return"))),
        # A kernel has no way to raise an error.
        (tirx.AssertStmt, lambda _: nothing),
    ]
    return tvm_ffi.structural_map(statement, rules)


def _dissolved(realize: Any) -> Any:
    """A block as plain statements, if it only names its iterators and allocates."""
    block = realize.block
    if block.init is not None or block.match_buffers:
        return realize
    bindings = zip(block.iter_vars[:], realize.iter_values[:], strict=True)
    values = {each.var: cast(value, dtype_of(each.var)) for each, value in bindings}
    body = tvm_ffi.structural_map(block.body, (ir.Var, lambda var: values.get(var, var)))
    body = tirx.stmt_seq(*map(tirx.AllocBuffer, block.alloc_buffers[:]), body)
    always = isinstance(realize.predicate, tirx.IntImm) and realize.predicate.value
    return body if always else tirx.IfThenElse(realize.predicate, body, None)


def allocations(statement: Any) -> list[Any]:
    return [
        buffer
        for node in find(statement, (tirx.AllocBuffer, s_tir.SBlock))
        for buffer in ([node.buffer] if isinstance(node, tirx.AllocBuffer) else node.alloc_buffers)
    ]


def _variables_of(param: Any) -> list[Any]:
    return find(param.shape, ir.Var) if tirx.is_buffer_var(param) else [param]
