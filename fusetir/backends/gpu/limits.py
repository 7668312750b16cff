"""Keeps each launch to what the device's API can take, or refuses it."""

from __future__ import annotations

from typing import Any

from tvm import ir, tirx

from fusetir.backends.gpu.device import Device
from fusetir.codegen.expressions import Expressions
from fusetir.codegen.wgsl.translation import lacking_types, refuse
from fusetir.errors import FusionError
from fusetir.ir.index import Index
from fusetir.ir.kernel import Kernel, Opaque, Step
from fusetir.ir.tir import cast
from fusetir.ir.values import Tensor
from fusetir.reading.opaque import binds_threads
from fusetir.rewrites.fission import tensors_of, within
from fusetir.rewrites.words import in_whole_words

_REMEDY = "Pass its tensors in parts along their first axis."


def can_launch(kernel: Kernel, device: Device) -> bool:
    """Whether it can run as it is, however a template deals its elements to threads."""
    return len(tensors_of(kernel)) <= device.arguments and not _narrow_outputs(kernel, device)


def launchable(step: Step, device: Device) -> list[Step]:
    if isinstance(step, Opaque):
        _check_as_written(step, device)
        return [step]
    parts = within(step, device.arguments)
    return [each for part in parts for each in in_whole_words(part, _narrow_outputs(part, device))]


def check_foreign(name: str, function: Any, device: Device) -> None:
    """TVM would write invalid WGSL for a type that WGSL lacks, and say nothing."""
    if device.kind != "webgpu" or not isinstance(function, tirx.PrimFunc):
        return
    if binds_threads(function.body) and (dtype := next(lacking_types(function.body), None)):
        refuse(dtype, f"of '{name}', which is already scheduled, uses it")


def grid_checks(blocks: Index, most: int, host: Expressions) -> list[Any]:
    """What the host must assert, or too many blocks would wrap round in silence.

    Raises `FusionError` if that can never hold.
    """
    fewest, possible = blocks.bounds
    if fewest > most:
        raise FusionError(f"A kernel needs {fewest} blocks, and a GPU can launch {most}. {_REMEDY}")
    if possible <= most:
        return []
    fits = cast(host.evaluate(blocks), "int64") <= tirx.IntImm("int64", most)
    message = f"A kernel needs more blocks than the {most} that a GPU can launch. {_REMEDY}"
    # The condition comes first, whatever TVM's Python signature calls it.
    return [tirx.AssertStmt(fits, ir.StringImm("ValueError"), [ir.StringImm(message)])]


def _narrow_outputs(kernel: Kernel, device: Device) -> list[Tensor]:
    return [tensor for tensor in kernel.writes if device.shares_words(tensor.stored_type)]


def _check_as_written(step: Opaque, device: Device) -> None:
    if not step.is_launch and (count := len({*step.reads, *step.writes})) > device.arguments:
        raise FusionError(
            f"A loop runs as written, because it {step.reason}. It takes {count} tensors, and the "
            f"target allows a kernel {device.arguments}. Stack some of them, or divide the loop."
        )
