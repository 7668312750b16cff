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
    """In the order in which TVM numbers their kernels, which skips a loop of no turns."""
    if _binding(stmt):
        bindings = map(_binding, find(stmt, (tirx.For, tirx.AttrStmt)))
        yield Grid(stmt, dict(filter(None, bindings)))
        return
    if isinstance(stmt, tirx.For) and tvm.sym.Analyzer().can_prove(stmt.extent <= 0):
        return
    parts = (getattr(stmt, field, None) for field in ("block", "body", "then_case", "else_case"))
    for inner in (*getattr(stmt, "seq", ()), *(part for part in parts if part is not None)):
        yield from grids_in(inner)


def _binding(stmt: Any) -> tuple[str, Any] | None:
    """The tag that it binds, and the extent."""
    if isinstance(stmt, tirx.For) and stmt.thread_binding is not None:
        return str(stmt.thread_binding.thread_tag), stmt.extent
    if isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == "thread_extent":
        return str(stmt.node.thread_tag), stmt.value
    return None
