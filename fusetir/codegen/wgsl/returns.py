"""An early return, for which TVM writes no WGSL, as a flag that stops all later effects."""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import tirx

from fusetir.ir.tir import find


def without_returns(body: Any) -> Any:
    """The thread goes on, which is safe as nothing in WGSL can fault, but it stores no more."""
    if not any(map(_is_return, find(body, tirx.Evaluate))):
        return body
    flag = tirx.decl_buffer((1,), "bool", "is_running", scope="local", layout=None)
    start, stop = (tirx.BufferStore(flag, tirx.const(value), [0]) for value in (True, False))
    rules = [
        (tirx.Evaluate, lambda statement: stop if _is_return(statement) else statement),
        (tirx.BufferStore, lambda store: tirx.IfThenElse(flag[0], store, None)),
        (tirx.While, lambda loop: tirx.While(tirx.And(flag[0], loop.condition), loop.body)),
    ]
    return tirx.stmt_seq(tirx.AllocBuffer(flag), start, tvm_ffi.structural_map(body, rules))


def _is_return(statement: Any) -> bool:
    return getattr(getattr(statement.value, "op", None), "name", "") == "tirx.thread_return"
