"""Reads each PrimFunc in the terms of a call: the caller's tensors and the caller's sizes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from tvm import ir, relax, tirx

from fusetir.ir.index import Index
from fusetir.ir.kernel import Kernel, Opaque
from fusetir.ir.node import Node, Rewrite
from fusetir.ir.tir import find
from fusetir.ir.values import Load, Tensor, Value
from fusetir.passes.scheduling.selection import needs_schedule
from fusetir.reading.calls import KernelCall
from fusetir.reading.expressions import ExpressionReader
from fusetir.reading.functions import read_body, scalar_for, scalars_of, tensor_for
from fusetir.reading.opaque import why_host_only
from fusetir.rewrites.variance import with_centred_variances


class Callees:
    """Remembers what it has read, since a model calls the same few functions in every layer."""

    def __init__(self, mod: Any, caller: Any = None, *, on_gpu: bool) -> None:
        self._mod, self._function, self._on_gpu = mod, caller, on_gpu
        self._caller = ExpressionReader({}, {})
        self._read: dict[Hashable, tuple[Sequence[Tensor | None], tuple[Kernel, ...]] | str] = {}

    def tensor(self, name: str, ty: Any) -> Tensor | None:
        """A new tensor of a Relax type, if its shape and element type are known."""
        shape = getattr(ty, "shape", None)
        if not isinstance(ty, relax.TensorType) or not isinstance(shape, relax.ShapeExpr):
            return None
        if ty.dtype is None or str(ty.dtype) in ("", "void"):
            return None
        return Tensor(
            name, tuple(Index.of(self._value(n, True)) for n in shape.values[:]), str(ty.dtype)
        )

    def stages(
        self, call: KernelCall, tensors: Sequence[Tensor | None]
    ) -> tuple[Kernel, ...] | str:
        """What the call computes, given a tensor for each parameter, or why that is not known."""
        pairs = zip(call.arguments, tensors, strict=False)
        scalars = tuple(
            self._value(argument, False) for argument, tensor in pairs if tensor is None
        )
        key = (
            call.callee,
            scalars,
            call.is_elsewhere(self._on_gpu),
            tuple(t and (t.shape, t.dtype) for t in tensors),
        )
        known = self._read.get(key)
        # Reductions bind axes, which two calls in one kernel must not have in common.
        if known is None or (not isinstance(known, str) and any(s.reductions for s in known[1])):
            placeholders = [tensor and replace(tensor) for tensor in tensors]
            stages = self._read_callee(call, placeholders)
            known = self._read[key] = stages if isinstance(stages, str) else (placeholders, stages)
        return known if isinstance(known, str) else _renamed(known[1], known[0], tensors)

    def _value(self, expr: Any, is_extent: bool) -> Value:
        for var in () if isinstance(expr, tirx.IntImm) else find(expr, ir.Var):
            if var not in self._caller.variables:
                self._caller.variables[var] = scalar_for(
                    var, self._function, is_extent=is_extent and var.same_as(expr)
                )
        return self._caller.value(expr)

    def _read_callee(
        self, call: KernelCall, tensors: Sequence[Tensor | None]
    ) -> tuple[Kernel, ...] | str:
        function = self._mod[call.callee]
        if not needs_schedule(function, [call], on_gpu=self._on_gpu) or why_host_only(function):
            return "its callee is scheduled already, or runs on the host"
        sizes = call.sizes(function)
        if len(tensors) != len(function.params) or not scalars_of(function).keys() <= sizes.keys():
            return "its callee has sizes, strides or offsets that the call does not give"
        variables = {var: self._value(size, False) for var, size in sizes.items()}
        buffers = {p: t for p, t in zip(function.params[:], tensors, strict=True) if t is not None}
        if not all(_is_plain(param, tensor, variables) for param, tensor in buffers.items()):
            return "its callee wants a tensor in a shape, layout or scope of its own"
        reader = ExpressionReader(buffers, variables, for_a_gpu=self._on_gpu)
        steps, checks = read_body(function.body, reader)
        for step in steps:
            if isinstance(step, Opaque):
                return f"its callee {step.reason}"
        # ScheduleGPU will do this too, and it changes which stage reads which.
        steps = with_centred_variances(steps, set(buffers.values()))
        stages = tuple(step for step in steps if isinstance(step, Kernel))
        arguments = set(tensors[: len(call.arguments)])
        if checks or any(arguments.intersection(stage.writes) for stage in stages):
            return "its callee makes assertions, or writes an argument"
        return stages


def _is_plain(param: Any, tensor: Tensor, variables: dict[Any, Value]) -> bool:
    if not tirx.is_buffer_var(param) or param.scope() != "global":
        return False
    declared = tensor_for(param, variables)
    layout = declared.shape, declared.dtype, declared.strides, declared.start
    return layout == (tensor.shape, tensor.dtype, (), Index.of(0))


def _renamed(
    stages: Sequence[Kernel],
    placeholders: Sequence[Tensor | None],
    tensors: Sequence[Tensor | None],
) -> tuple[Kernel, ...]:
    """The stages on `tensors`, and with temporaries of their own."""
    actual = {old: new for old, new in zip(placeholders, tensors, strict=True) if old and new}

    def rename(node: Node) -> Node:
        # `a and b` becomes `a` if both are one tensor, and that load then comes here again.
        if not isinstance(node, Load) or node.tensor in actual.values():
            return node
        if node.tensor not in actual:
            actual[node.tensor] = replace(node.tensor)
        return Load(actual[node.tensor], node.indices)

    rewrite = Rewrite(rename)
    return tuple(stage.mapped(rewrite) for stage in stages)
