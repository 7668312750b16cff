"""Writes an operator as plain loops, where no `te.compute` can express it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from fusetir.ir.tir import cast


def in_loops(shape: Sequence[Any], body: Callable[[list[Any]], Any], independent: int = 0) -> Any:
    """`body` at each point of `shape`. One of the first `independent` axes is parallel."""
    point = [tirx.Var(f"i{axis}", "int64") for axis in range(len(shape))]
    shared = next((a for a in range(independent) if getattr(shape[a], "value", None) != 1), None)
    statement = body(point)
    for axis in reversed(range(len(shape))):
        kind = tirx.ForKind.PARALLEL if axis == shared else tirx.ForKind.SERIAL
        start, extent = tirx.const(0, "int64"), cast(shape[axis], "int64")
        statement = tirx.For(point[axis], start, extent, kind, statement)
    return statement


def written_by(statement: Callable[..., Any], operands: Sequence[Any], like: Any, name: str) -> Any:
    """A tensor `like` another. `statement` takes a buffer for it, and one for each operand."""

    def buffer(tensor: Any, name: str) -> Any:
        return tirx.decl_buffer(tensor.shape, tensor.dtype, name, layout=None)

    return te.extern(
        [like.shape],
        list(operands),
        lambda inputs, outputs: statement(*outputs, *inputs),
        name=name,
        in_buffers=[buffer(each, each.op.name) for each in operands],
        out_buffers=[buffer(like, name)],
    )
