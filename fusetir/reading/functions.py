"""Reads a whole PrimFunc as a sequence of steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tvm import ir, s_tir, tirx

from fusetir.ir.index import Index
from fusetir.ir.kernel import Step
from fusetir.ir.node import derived
from fusetir.ir.tir import INDEX_TYPES, dtype_of, find
from fusetir.ir.values import FromIndex, Parameter, Tensor, Value
from fusetir.reading.bounds import size_of
from fusetir.reading.distribution import read_nest
from fusetir.reading.expressions import ExpressionReader, Unreadable
from fusetir.reading.opaque import allocations, binds_threads, read_opaque


@dataclass(frozen=True)
class Program:
    """What a PrimFunc does, in order."""

    function: Any
    steps: tuple[Step, ...]
    buffers: Mapping[Tensor, Any]
    """The function's buffer for each parameter and temporary."""
    checks: tuple[Any, ...] = ()
    """Assertions on scalars, which stay on the host."""

    @derived
    def parameters(self) -> frozenset[Tensor]:
        params = set(self.function.params[:])
        return frozenset(tensor for tensor, buffer in self.buffers.items() if buffer in params)


def read_function(function: Any, *, for_a_gpu: bool = False) -> Program:
    reader = _reader_for(function, for_a_gpu=for_a_gpu)
    steps, checks = read_body(function.body, reader)
    return Program(function, steps, _inverted(reader.tensors), checks)


def read_in_order(function: Any) -> Program:
    """The function as one opaque step, for when its parameters may be the same memory."""
    reader = _reader_for(function)
    step = read_opaque(
        [function.body], reader, "is given one tensor twice, and writes it", in_order=True
    )
    return Program(function, (step,), _inverted(reader.tensors))


def _reader_for(function: Any, *, for_a_gpu: bool = False) -> ExpressionReader:
    variables = scalars_of(function)
    tensors = {p: tensor_for(p, variables) for p in function.params[:] if tirx.is_buffer_var(p)}
    return ExpressionReader(tensors, variables, for_a_gpu=for_a_gpu)


def _inverted(tensors: Mapping[Any, Tensor]) -> dict[Tensor, Any]:
    return {tensor: buffer for buffer, tensor in tensors.items()}


def scalars_of(function: Any) -> dict[Any, Value]:
    """What each scalar parameter, and each variable in a buffer's description, stands for."""
    scalars = []
    extents = {n for buffer in allocations(function.body) for n in buffer.shape[:]}
    for param in function.params[:]:
        if tirx.is_buffer_var(param):
            scalars += find([*param.shape[:], *param.strides[:], param.elem_offset], ir.Var)
            extents.update(param.shape[:])
        elif ir.is_prim_var(param):
            scalars.append(param)
    return {var: scalar_for(var, function, is_extent=var in extents) for var in scalars}


def scalar_for(var: Any, function: Any = None, *, is_extent: bool) -> Value:
    dtype = dtype_of(var)
    if dtype in INDEX_TYPES:
        return FromIndex(Index.of(size_of(var, function, is_extent=is_extent)), dtype)
    return Parameter(var, dtype)


def tensor_for(buffer: Any, variables: Mapping[Any, Value]) -> Tensor:
    read = ExpressionReader({}, variables).index
    return Tensor(
        buffer.name,
        tuple(map(read, buffer.shape[:])),
        str(buffer.dtype),
        strides=tuple(map(read, buffer.strides[:])),
        start=read(buffer.elem_offset),
        alignment=buffer.data_alignment,
    )


def read_body(body: Any, reader: ExpressionReader) -> tuple[tuple[Step, ...], tuple[Any, ...]]:
    """The steps and the host's checks. The body's temporaries are declared to `reader`."""
    steps: list[Step] = []
    checks = []
    statements = list(_top_level(body))
    for position, statement in enumerate(statements):
        if isinstance(statement, tirx.AllocBuffer):
            reader.declare_temporary(statement.buffer)
        elif isinstance(statement, tirx.AssertStmt) and not find(statement, ir.TensorLoad):
            checks.append(statement)
        elif binds_threads(statement):
            steps.append(read_opaque([statement], reader, "is scheduled already"))
        elif isinstance(statement, tirx.Bind | tirx.DeclBuffer):
            reason = "defines a value or a view that the rest of the function uses"
            steps.append(read_opaque(statements[position:], reader, reason))
            break
        else:
            try:
                steps += read_nest(statement, reader)
            except Unreadable as reason:
                if find(statement, tirx.Return):
                    steps.append(read_opaque(statements[position:], reader, "may return early"))
                    break
                steps.append(read_opaque([statement], reader, str(reason)))
    return tuple(steps), tuple(checks)


def is_scheduled(body: Any) -> bool:
    """Whether it binds threads, and leaves no nest of blocks unbound, as TVM's scatter_nd does."""
    unbound = (statement for statement in _top_level(body) if not binds_threads(statement))
    return binds_threads(body) and not any(find(each, s_tir.SBlock) for each in unbound)


def _top_level(statement: Any) -> Iterator[Any]:
    """The statements that run once, one after another, with enclosing blocks dissolved."""
    if isinstance(statement, tirx.SeqStmt):
        for part in statement.seq[:]:
            yield from _top_level(part)
    elif isinstance(statement, tirx.AttrStmt) and statement.attr_key.startswith("pragma_"):
        yield from _top_level(statement.body)
    elif isinstance(statement, s_tir.SBlockRealize) and _only_encloses(statement):
        yield from map(tirx.AllocBuffer, statement.block.alloc_buffers[:])
        yield from _top_level(statement.block.body)
    else:
        yield statement


def _only_encloses(realize: Any) -> bool:
    block = realize.block
    always = isinstance(realize.predicate, tirx.IntImm) and realize.predicate.value
    return bool(always and not block.iter_vars and not block.match_buffers and block.init is None)
