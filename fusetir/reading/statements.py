"""Runs straight-line TIR on symbolic values, to find what it leaves in each element."""

from __future__ import annotations

from typing import Any

from tvm import s_tir, tirx

from fusetir.ir.index import Index
from fusetir.ir.node import free_in
from fusetir.ir.safety import branch, in_turn
from fusetir.ir.tir import dtype_of
from fusetir.ir.values import FALSE, TRUE, FromIndex, Load, Value, apply
from fusetir.reading.distinctness import determined_by
from fusetir.reading.expressions import ExpressionReader, Unreadable, Write


def execute(statement: Any, reader: ExpressionReader) -> dict[Load, Write]:
    """What the statement writes to memory that outlives it."""
    writes = _writes_after(statement, reader, {})
    return {target: each for target, each in writes.items() if target.tensor.scope == "global"}


def bind_iterators(realize: Any, reader: ExpressionReader) -> list[Index]:
    """Tell `reader` what a block's iterators stand for, and which axes it declares spatial."""
    positions = [reader.index(binding) for binding in realize.iter_values[:]]
    spatial, others = list[Index](), list[Index]()
    for iterator, position in zip(realize.block.iter_vars[:], positions, strict=True):
        reader.variables[iterator.var] = FromIndex(position, dtype_of(iterator.var))
        (spatial if iterator.iter_type == tirx.IterVar.DataPar else others).append(position)
    reader.declared_spatial = (reader.declared_spatial | determined_by(spatial)) - free_in(others)
    return positions


def _writes_after(
    statement: Any | None, reader: ExpressionReader, before: dict[Load, Write]
) -> dict[Load, Write]:
    reader.stored = dict(before)
    if statement is not None:
        _run(statement, reader)
    after, reader.stored = reader.stored, {}
    return after


def _run(statement: Any, reader: ExpressionReader) -> None:
    if isinstance(statement, tirx.BufferStore):
        write = Write(reader.value(statement.value), TRUE, reader.declared_spatial)
        reader.stored[reader.element(statement.buffer, statement.indices)] = write
    elif isinstance(statement, tirx.SeqStmt):
        for part in statement.seq[:]:
            _run(part, reader)
    elif isinstance(statement, tirx.Bind):
        reader.variables[statement.var] = reader.value(statement.value)
    elif isinstance(statement, tirx.AllocBuffer):
        reader.declare_registers(statement.buffer)
    elif isinstance(statement, tirx.IfThenElse):
        condition = reader.value(statement.condition)
        _run_branches(condition, statement.then_case, statement.else_case, reader)
    elif isinstance(statement, s_tir.SBlockRealize) and _is_plain(statement.block):
        _run_block(statement, reader)
    elif isinstance(statement, tirx.Evaluate):
        reader.value(statement.value)
    else:
        raise Unreadable(f"has a {type(statement).__name__} among its statements")


def _is_plain(block: Any) -> bool:
    return block.init is None and not block.match_buffers


def _run_block(realize: Any, reader: ExpressionReader) -> None:
    condition, declared_outside = reader.value(realize.predicate), reader.declared_spatial
    bind_iterators(realize, reader)
    for buffer in realize.block.alloc_buffers[:]:
        reader.declare_registers(buffer)
    _run_branches(condition, realize.block.body, None, reader)
    reader.declared_spatial = declared_outside


def _run_branches(condition: Value, then: Any, otherwise: Any, reader: ExpressionReader) -> None:
    before = reader.stored
    taken, skipped = (_writes_after(case, reader, before) for case in (then, otherwise))
    if condition is TRUE or condition is FALSE:
        reader.stored = taken if condition is TRUE else skipped
        return
    reader.stored = {
        target: _either(condition, taken.get(target), skipped.get(target))
        for target in taken | skipped
    }


def _either(condition: Value, then: Write | None, otherwise: Write | None) -> Write:
    if then is None:
        return _either(apply("not", condition), otherwise, None)
    if otherwise is None:
        return Write(then.value, in_turn([condition, then.condition]), then.declared_spatial)

    def pick(one: Value, other: Value) -> Value:
        return one if one is other else branch(condition, one, other)

    return Write(
        pick(then.value, otherwise.value),
        pick(then.condition, otherwise.condition),
        then.declared_spatial & otherwise.declared_spatial,
    )
