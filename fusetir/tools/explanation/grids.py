"""Reads the grids and blocks of TIR that came with its threads bound."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from fusetir.ir.tir import cast, find


@dataclass(frozen=True)
class Grid:
    """One launch."""

    statement: Any
    extents: dict[str, Any]
    """By the thread's tag."""

    @property
    def blocks(self) -> Any:
        return self._product("blockIdx.x", "blockIdx.y", "blockIdx.z")

    @property
    def threads(self) -> tuple[Any, Any]:
        return self._product("threadIdx.x"), self._product("threadIdx.y", "threadIdx.z")

    def _product(self, *tags: str) -> Any:
        extents = (cast(self.extents[tag], "int64") for tag in tags if tag in self.extents)
        return tvm.sym.Analyzer().simplify(math.prod(extents, start=tirx.const(1, "int64")))


def grids_in(stmt: Any) -> Iterator[Grid]:
    """In the order in which TVM numbers their kernels."""
    if _binding(stmt):
        bindings = map(_binding, find(stmt, (tirx.For, tirx.AttrStmt)))
        yield Grid(stmt, dict(filter(None, bindings)))
    else:
        yield from (grid for inner in _live_parts(stmt) for grid in grids_in(inner))


def _live_parts(stmt: Any) -> list[Any]:
    """Without those that can never run, of which TVM makes no kernel."""
    can_prove = tvm.sym.Analyzer().can_prove
    if isinstance(stmt, tirx.IfThenElse):
        cases = (stmt.then_case, tirx.Not(stmt.condition)), (stmt.else_case, stmt.condition)
        return [case for case, is_skipped in cases if not can_prove(is_skipped)]
    if isinstance(stmt, tirx.For) and can_prove(stmt.extent <= 0):
        return []
    inner = (getattr(stmt, field) for field in ("block", "body") if hasattr(stmt, field))
    return [*getattr(stmt, "seq", ()), *inner]


def _binding(stmt: Any) -> tuple[str, Any] | None:
    """The tag that it binds, and the extent."""
    if isinstance(stmt, tirx.For) and stmt.thread_binding is not None:
        return str(stmt.thread_binding.thread_tag), stmt.extent
    if isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == "thread_extent":
        return str(stmt.node.thread_tag), stmt.value
    return None
