"""Gathers statements, for an expression that takes several in WGSL."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import ir, tirx

from fusetir.fusion.outline import sequence_of
from fusetir.ir.tir import dtype_of


class Statements:
    def __init__(self) -> None:
        self._current: list[Any] = []

    def finish(self) -> Any:
        return sequence_of(self._current)

    def emit(self, statement: Any) -> None:
        self._current.append(statement)

    @contextmanager
    def scope(self) -> Iterator[list[Any]]:
        """Collects what is emitted meanwhile."""
        enclosing, self._current = self._current, []
        yield self._current
        self._current = enclosing

    def register(self, value: Any) -> Any:
        """An array of one element, which starts as `value`."""
        register = tirx.decl_buffer((1,), dtype_of(value), "word", scope="local", layout=None)
        self.emit(tirx.AllocBuffer(register))
        self.assign(register, value)
        return register

    def assign(self, register: Any, value: Any) -> None:
        self.emit(tirx.BufferStore(register, value, [0]))

    def read(self, register: Any) -> Any:
        var = ir.Var("w", str(register.dtype))
        self.emit(tirx.Bind(var, register[0]))
        return var

    def hold(self, value: Any) -> Any:
        """A name for `value` that neither TVM's simplifier nor WGSL's folding can see through."""
        return self.read(self.register(value))


def builtin(name: str, dtype: str, *args: Any) -> Any:
    return tirx.call_pure_extern(dtype, name, *args)


def u32(value: int) -> Any:
    return tirx.const(value, "uint32")


def bitcast(expr: Any, dtype: str) -> Any:
    return expr if dtype_of(expr) == dtype else tirx.reinterpret(dtype, expr)
