"""Which PrimFuncs are to be scheduled, and what each of those does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from fusetir.codegen import float8
from fusetir.errors import FusionError
from fusetir.fusion.lifting import lift_loops
from fusetir.ir.dtypes import is_plain
from fusetir.ir.kernel import Kernel, Opaque
from fusetir.ir.tir import find
from fusetir.ir.values import Value
from fusetir.passes.legalization.identities import with_true_identities
from fusetir.passes.legalization.unbinding import with_outer_loops_unbound
from fusetir.queries import is_gpu
from fusetir.reading.calls import KernelCall
from fusetir.reading.functions import Program, is_scheduled, read_function, read_in_order
from fusetir.reading.opaque import why_host_only


def needs_schedule(function: Any, calls: Sequence[KernelCall] = (), *, on_gpu: bool = True) -> bool:
    """Whether it is a PrimFunc for that kind of device that no one has scheduled."""
    if not isinstance(function, tirx.PrimFunc):
        return False
    attrs = function.attrs
    if attrs.get("tirx.is_scheduled") or attrs.get("tirx.is_host_func"):
        return False
    if "target" in attrs and is_gpu(attrs["target"]) != on_gpu:
        return False
    returns_a_value = any(
        not isinstance(each.value, tirx.IntImm) for each in find(function.body, tirx.Return)
    )
    if returns_a_value or (calls and all(call.is_elsewhere(on_gpu) for call in calls)):
        return False
    return not is_scheduled(with_outer_loops_unbound(function).body)


def read_for_gpu(name: str, function: Any, calls: Sequence[KernelCall]) -> Program:
    if (reason := why_host_only(function)) is not None:
        raise FusionError(
            f"Cannot make a GPU kernel of '{name}': it {reason}. If it is meant to run on the "
            "host, give it the attribute 'tirx.is_host_func'; otherwise write that part as loops."
        )
    return read_program(_prepared(function), calls, for_a_gpu=True)


def read_for_cpu(function: Any, calls: Sequence[KernelCall]) -> Program | str:
    """Or why it is left as it is, which a CPU can always run. That completes "it ..."."""
    if (reason := why_host_only(function)) is not None:
        return reason
    program = read_program(_prepared(function), calls)
    if (opaque := next((s for s in program.steps if isinstance(s, Opaque)), None)) is not None:
        return opaque.reason
    nodes = [node for step in program.steps if isinstance(step, Kernel) for node in step.nodes]
    dtypes = {node.dtype for node in nodes if isinstance(node, Value)}
    dtypes.update(tensor.dtype for tensor in program.buffers)
    odd = sorted(dtype for dtype in dtypes - {"str", *float8.FORMATS} if not is_plain(dtype))
    return f"computes with {odd[0]}, which has no vectors" if odd else program


def read_program(
    function: Any, calls: Sequence[KernelCall] = (), *, for_a_gpu: bool = False
) -> Program:
    may_overlap = not function.attrs.get("tirx.noalias") and any(c.writes_an_alias for c in calls)
    return read_in_order(function) if may_overlap else _read(function, for_a_gpu)


def _prepared(function: Any) -> Any:
    return with_true_identities(with_outer_loops_unbound(function))


def _read(function: Any, for_a_gpu: bool) -> Program:
    """The function as it is written, or with its loops in blocks if that shows more stages."""
    program = read_function(function, for_a_gpu=for_a_gpu)
    if not _opaque_steps(program) or isinstance(lifted := lift_loops(function), str):
        return program
    return min(program, read_function(lifted, for_a_gpu=for_a_gpu), key=_opaque_steps)


def _opaque_steps(program: Program) -> int:
    return sum(isinstance(step, Opaque) for step in program.steps)
