"""Frees the loops of a function that binds only its outermost ones, and only to blocks.

Mixtures of experts are written so, with one block for each expert and the rest left to a scheduler.
As it stands, such a function has one thread in each block.
"""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import tirx

from fusetir.ir.kernel import Kernel
from fusetir.ir.tir import find
from fusetir.module_pass import Pass
from fusetir.queries import functions_by_name
from fusetir.reading.functions import read_function


class UnbindOuterLoops(Pass):
    def __init__(self) -> None:
        super().__init__(_in_every_function)


def _in_every_function(mod: Any) -> Any:
    result = mod.clone()
    for name, function in functions_by_name(mod, tirx.PrimFunc).items():
        result[name] = with_outer_loops_unbound(function)
    return result


def with_outer_loops_unbound(function: Any) -> Any:
    """The function as it is, unless all of it can then be read as stages."""
    if function.attrs.get("tirx.is_scheduled"):
        return function
    bound = [loop for loop in find(function.body, tirx.For) if loop.thread_binding is not None]
    if not bound or not all(map(_leaves_work_to_one_thread, bound)):
        return function
    unbound = function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, _unbound)))
    is_readable = all(isinstance(step, Kernel) for step in read_function(unbound).steps)
    return unbound if is_readable else function


def _leaves_work_to_one_thread(loop: Any) -> bool:
    has_plain_loops = any(inner.thread_binding is None for inner in find(loop.body, tirx.For))
    return has_plain_loops and loop.thread_binding.thread_tag.startswith("blockIdx")


def _unbound(loop: Any) -> Any:
    if loop.thread_binding is None:
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)
