"""Reads a loop nest, and gives each of the nests inside its loops a copy of those loops.

    for e < 2:                                   for e < 2, n < N, k < K:
        dense = alloc(N, K)                          dense[e, n, k] = unpack(w[chosen[e], n, k])
        for n, k: dense[n, k] = ...      ->      for e < 2, n < N:
        for n, k: y[e, n] += ...                     y[e, n] = sum(x[k] * dense[e, n, k] for k < K)

The stages are ordinary ones, so the partitioner computes `dense` where it is used.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tvm import s_tir, tirx

from fusetir.fusion.outline import statements_of
from fusetir.ir.index import Axis, volume
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import Node
from fusetir.ir.tir import find
from fusetir.ir.values import Load, Tensor, loads_in
from fusetir.reading.distinctness import tells_apart
from fusetir.reading.expressions import ExpressionReader, Unreadable
from fusetir.reading.loops import Nest
from fusetir.reading.nests import read_innermost
from fusetir.reading.opaque import is_small

MOST_COPIES = 4096
"""Of a small buffer. With more iterations than that, a thread for each keeps a GPU busy."""


def read_nest(statement: Any, reader: ExpressionReader, nest: Nest | None = None) -> list[Kernel]:
    """The stages that `statement` computes, inside `nest` if there is one."""
    nest, reader = Nest() if nest is None else nest.copy(), reader.copy()
    body = nest.enter(statement, reader)
    if nest.inits or not isinstance(body, tirx.SeqStmt) or not find(body, tirx.For):
        return read_innermost(body, nest, reader)
    parts = _read_parts(statements_of(body), nest, reader)
    _check_independent(parts, nest, reader)
    stages = [stage for part in parts for stage in part]
    return [s.with_axes({axis: (Axis.fresh(axis.extent),) for axis in s.axes}) for s in stages]


def _read_parts(statements: list[Any], nest: Nest, reader: ExpressionReader) -> list[list[Kernel]]:
    parts = []
    while statements:
        statement = statements.pop(0)
        if isinstance(statement, tirx.AllocBuffer):
            _declare_copies(statement.buffer, nest, reader)
        elif isinstance(statement, tirx.Bind):
            reader.variables[statement.var] = reader.value(statement.value)
        elif statements and (stages := _as_an_init(statement, statements[0], nest, reader)):
            parts.append(stages)
            del statements[0]
        else:
            parts.append(read_nest(statement, reader, nest))
    return parts


def _declare_copies(buffer: Any, nest: Nest, reader: ExpressionReader) -> None:
    """A buffer of each iteration's own becomes a slice of one tensor."""
    has_many = is_small(buffer) and volume(nest.loops).typical > MOST_COPIES
    shape = [reader.index(extent) for extent in buffer.shape[:]]
    is_ragged = any(map(nest.is_ragged, nest.loops)) or any(n.free or n.reads_memory for n in shape)
    if has_many or is_ragged:
        raise Unreadable("declares buffers inside a loop")
    tensor = Tensor(buffer.name, (*(axis.extent for axis in nest.loops), *shape), str(buffer.dtype))
    reader.private[buffer] = tensor, tuple(axis.index for axis in nest.loops)


def _as_an_init(fill: Any, loop: Any, nest: Nest, reader: ExpressionReader) -> list[Kernel]:
    """The one stage for both, if the first statement only starts the reduction in the second."""
    is_one_store = isinstance(fill, tirx.BufferStore | s_tir.SBlockRealize)
    if is_one_store and not find(fill, tirx.For) and isinstance(loop, tirx.For):
        with contextlib.suppress(Unreadable):
            started, reader = nest.copy(), reader.copy()
            started.start_with(fill, list(nest.loops), reader)
            return read_nest(loop, reader, started)
    return []


def _check_independent(
    parts: Sequence[Sequence[Kernel]], nest: Nest, reader: ExpressionReader
) -> None:
    """Raise unless each part can finish all iterations before the next part starts any."""
    written = {tensor for part in parts for stage in part for tensor in stage.writes}
    outside: list[Node] = [*nest.conditions, *nest.loops.values(), *reader.variables.values()]
    if any(load.tensor in written for load in loads_in(outside)):
        raise Unreadable("overwrites what its loops or their conditions depend on")
    accesses: defaultdict[Tensor, list[tuple[int, Load]]] = defaultdict(list)
    for number, part in enumerate(parts):
        for stage in part:
            for access in (*stage.loads, *(store.target for store in stage.stores)):
                accesses[access.tensor].append((number, access))
    for tensor in written.difference(tensor for tensor, _ in reader.private.values()):
        users, loads = zip(*accesses[tensor], strict=True)
        dimensions = zip(*(load.indices for load in loads), strict=True)
        common = [indices[0] for indices in dimensions if len(set(indices)) == 1]
        if len(set(users)) > 1 and not tells_apart(common, nest.loops):
            raise Unreadable("reads elements that other iterations write")
