"""Stores the tensors between convolutions with their channels last.

    y = conv(x, W)               y_last = conv_1(to_last(x), W_last)
    z = relu(y)         ->       z_last = relu_1(y_last)
                                 z = to_first(z_last)        # dropped if nothing needs it

Each callee is the same computation with its buffers' axes permuted, so any choice of layouts is
right. The layout starts at a convolution that gains from it, and spreads to all that keeps the
channels where they are.

A CPU's vectors then run along the outputs' channels. Tensor cores sum along the inputs' channels,
where padding never cuts a vector. A GPU gains nothing from it without them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, s_tir, tirx, topi

from fusetir.analysis.anatomy import LARGEST_WINDOW
from fusetir.analysis.products import LONGEST_PERIOD, core_operands, factors_of
from fusetir.backends.gpu.device import Device
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import deep_recursion
from fusetir.ir.tir import find
from fusetir.ir.values import Tensor, loads_in
from fusetir.passes.grouping.callees import Callees
from fusetir.passes.grouping.effects import writes_in_place
from fusetir.queries import functions_by_name, is_for_another_compiler, is_gpu, subexpressions
from fusetir.reading.calls import KernelCall

FEWEST_CHANNELS = 8
"""Of a convolution's result. With fewer, vectors are better filled along an image's rows."""
FEWEST_TERMS, FEWEST_PIXELS = 256, 256
"""From which an image's transposes, and a weight's, are a small part of a convolution."""
SMALL_WEIGHT = 1 << 19
"""Elements that a GPU permutes in little more than the time of a launch, whatever the pixels."""
MANY_OUTPUTS, MANY_MULTIPLICATIONS = 64, 1 << 28
"""From which a GPU would spend longer gathering an image of few channels than transposing it."""

Order = tuple[int, ...]


@deep_recursion()
def with_channels_stored_last(mod: tvm.IRModule) -> tvm.IRModule:
    target = tvm.target.Target.current()
    if writes_in_place(mod) or (is_gpu(target) and not Device.of(target).has_tensor_cores):
        return mod
    mutator, changed = _ChannelsLast(mod.clone(), is_gpu(target)), False
    for name, function in functions_by_name(mod, relax.Function).items():
        is_ours = not is_for_another_compiler(function) and not function.attrs.get("Primitive")
        calls = filter(None, map(KernelCall.of, subexpressions(function)))
        if is_ours and any(mutator.weight_of(call) is not None for call in calls):
            result = relax.analysis.remove_all_unused(mutator.visit_expr(function))
            mutator.builder_.update_func(mod.get_global_var(name), result)
            changed = True
    return relax.transform.DeadCodeElimination()(mutator.builder_.get()) if changed else mod


@dataclass(frozen=True)
class _Reading:
    """What a call with one result of three or more axes computes."""

    arguments: Sequence[Tensor | None]
    result: Tensor
    stages: Sequence[Kernel]


@relax.expr_functor.mutator
class _ChannelsLast(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule, on_gpu: bool) -> None:
        super().__init__(mod)
        self.mod, self.on_gpu, self.callees = mod, on_gpu, Callees(mod, on_gpu=on_gpu)
        self.twins: dict[Any, Any] = {}
        """For a variable of the current block, the same tensor with its channels last."""
        self.permuted: dict[Any, Any] = {}

    def visit_binding_block_(self, block: Any) -> Any:
        self.twins, self.is_dataflow = {}, False
        return super().visit_binding_block_(block)

    def visit_dataflow_block_(self, block: Any) -> Any:
        self.twins, self.is_dataflow = {}, True
        return super().visit_dataflow_block_(block)

    def visit_var_binding_(self, binding: Any) -> None:
        call = KernelCall.of(binding.value) if self.is_dataflow else None
        weight = self.weight_of(call) if call else None
        is_affected = call and (weight is not None or any(a in self.twins for a in call.arguments))
        if call is None or not is_affected or (reading := self._read(call)) is None:
            super().visit_var_binding_(binding)
            return
        arguments, orders = self._arguments(call, weight)
        rank, result_type = len(reading.result.shape), call.result_types[0]
        if is_last := weight is not None or _keeps_channels(reading, orders):
            orders[len(arguments)] = _to_last(rank)
            shape = [result_type.shape.values[axis] for axis in _to_last(rank)]
            result_type = relax.TensorType(shape, result_type.dtype, result_type.vdevice)
        value = relax.call_tir(self._callee(call.callee, orders), arguments, result_type)
        if is_last:
            twin = self.twins[binding.var] = self.builder_.emit(value, binding.var.name)
            value = self.builder_.call_te(topi.transpose, twin, [0, rank - 1, *range(1, rank - 1)])
        self.builder_.emit_normalized(relax.VarBinding(binding.var, self.builder_.normalize(value)))

    def weight_of(self, call: KernelCall) -> int | None:
        """The position of the weight, if the call is a convolution to store channels last."""
        result, arguments = call.call.ty, enumerate(call.arguments)
        filters = [n for n, each in arguments if _is_filter(each, result, on_gpu=self.on_gpu)]
        if self.on_gpu:
            filters = [n for n in filters if _suits_tensor_cores(call.arguments[n])]
        reading = self._read(call) if filters else None
        if reading is None or not 3 <= len(reading.result.shape) <= 5:
            return None
        for stage in reading.stages:
            channel = stage.stores[0].target.indices[1:2]
            factors = factors_of(stage.reductions[0]) if len(stage.reductions) == 1 else ()
            if self.on_gpu and not (factors and core_operands(*factors, has_float8=True)):
                continue
            for load in loads_in(factors) if stage.writes[0].shape == reading.result.shape else ():
                is_filter = (
                    load.indices[:1] == channel and load.free & {*stage.axes} == channel[0].free
                )
                if is_filter and load.tensor.shape[0].typical >= FEWEST_CHANNELS:
                    return next((n for n in filters if reading.arguments[n] is load.tensor), None)
        return None

    def _read(self, call: KernelCall) -> _Reading | None:
        if call.in_place != [-1] or isinstance(call.call.ty, ir.TupleType):
            return None
        *arguments, result = (
            self.callees.tensor("t", each.ty) for each in (*call.arguments, call.call)
        )
        pairs = zip(arguments, call.arguments, strict=True)
        if result is None or not all(tensor or ir.is_prim_expr(each) for tensor, each in pairs):
            return None
        stages = self.callees.stages(call, [*arguments, result])
        has_views = any(b.match_buffers for b in find(self.mod[call.callee].body, s_tir.SBlock))
        return None if isinstance(stages, str) or has_views else _Reading(arguments, result, stages)

    def _arguments(
        self, call: KernelCall, weight: int | None
    ) -> tuple[list[Any], dict[int, Order]]:
        """With the order of the axes of each one that is permuted."""
        arguments, orders = [], {}
        for position, argument in enumerate(call.arguments):
            rank = getattr(argument.ty, "ndim", 0)
            if position == weight:
                orders[position] = _to_last(rank) if self.on_gpu else (*range(2, rank), 1, 0)
                argument = self._transposed(argument, orders[position])
            elif argument in self.twins or (weight is not None and rank == call.call.ty.ndim):
                orders[position] = _to_last(rank)
                if argument not in self.twins:
                    self.twins[argument] = self._transposed(argument, _to_last(rank))
                argument = self.twins[argument]
            elif self.on_gpu and _is_depthwise_filter(argument, call.call.ty):
                orders[position] = (*range(2, rank), 1, 0)
                argument = self._transposed(argument, orders[position])
            arguments.append(argument)
        return arguments, orders

    def _transposed(self, tensor: Any, order: Order) -> Any:
        if _is_constant(tensor):
            return relax.const(tensor.value.numpy().transpose(order).copy())
        return self.builder_.emit_te(topi.transpose, tensor, list(order))

    def _callee(self, callee: Any, orders: Mapping[int, Order]) -> Any:
        if (key := (callee, tuple(orders.items()))) not in self.permuted:
            function = _with_axes_permuted(self.mod[callee], orders).without_attr("global_symbol")
            self.permuted[key] = self.builder_.add_func(
                s_tir.renew_defs(function), callee.name_hint
            )
        return self.permuted[key]


def _to_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _is_constant(argument: Any) -> bool:
    return isinstance(argument, ir.Constant) and isinstance(argument.value, tvm_ffi.Tensor)


def _is_filter(argument: Any, result: Any, *, on_gpu: bool) -> bool:
    """Whether it may be one. Unless it is constant or small, the work must hide its transposes."""
    shapes = [getattr(getattr(ty, "shape", None), "values", ()) for ty in (argument.ty, result)]
    if min(map(len, shapes)) < 3 or argument.ty.vdevice is not None:
        return False
    if _is_constant(argument):
        return True
    (outputs, inputs, *window), (batch, channels, *image) = (
        [getattr(extent, "value", 0) for extent in shape] for shape in shapes
    )
    places, pixels = math.prod(window), batch * math.prod(image)
    if outputs != channels or not 1 < places <= LARGEST_WINDOW:
        return False
    elements = outputs * inputs * places
    is_wide = outputs >= MANY_OUTPUTS and elements * pixels >= MANY_MULTIPLICATIONS
    is_heavy = inputs * places >= FEWEST_TERMS or (on_gpu and is_wide)
    # Gathering a larger window costs more than any transpose does.
    has_pixels = pixels >= FEWEST_PIXELS or places > LONGEST_PERIOD
    return is_heavy and (has_pixels or (on_gpu and elements <= SMALL_WEIGHT))


def _is_depthwise_filter(argument: Any, result: Any) -> bool:
    """Whether it has the shape of one. Threads with neighbouring channels read it together."""
    shapes = [getattr(getattr(ty, "shape", None), "values", ()) for ty in (argument.ty, result)]
    filters, image = ([getattr(extent, "value", 0) for extent in shape] for shape in shapes)
    fits = len(filters) == len(image) >= 3 and filters[:2] == [image[1], 1]
    return fits and min(filters[0], math.prod(filters[2:])) > 1 and argument.ty.vdevice is None


def _suits_tensor_cores(weight: Any) -> bool:
    """Unless the inputs' channels fill a vector, the gain would not pay for permuting a weight."""
    inputs = getattr(weight.ty.shape.values[1], "value", 1)
    return inputs > 1 if _is_constant(weight) else inputs >= FEWEST_CHANNELS


def _keeps_channels(reading: _Reading, orders: Mapping[int, Order]) -> bool:
    """Whether the result has the channels of a permuted argument as its own second axis."""
    permuted = [reading.arguments[position] for position in orders]
    if not any(each and len(each.shape) == len(reading.result.shape) for each in permuted):
        return False
    for stage in reading.stages:
        indices = stage.stores[0].target.indices
        others = {axis for n, index in enumerate(indices) if n != 1 for axis in index.free}
        channels = (load.indices[1] for load in stage.loads if load.tensor in permuted)
        if len(indices) == len(reading.result.shape) and any(c.free & others for c in channels):
            return False
    return True


def _with_axes_permuted(function: Any, orders: Mapping[int, Order]) -> Any:
    """The same computation, on parameters whose axes are stored in the given orders.

    What it allocates, such as a padded copy of an image, has its channels last too.
    """
    params, rank = function.params[:], max(map(len, orders.values()))
    allocated = (
        each for block in find(function.body, s_tir.SBlock) for each in block.alloc_buffers
    )
    wanted = {each: _to_last(rank) for each in allocated if len(each.shape) == rank}
    wanted |= {params[position]: order for position, order in orders.items()}
    new = {old: (_reordered(old, order), order) for old, order in wanted.items()}

    def renewed(buffers: Sequence[Any]) -> list[Any]:
        return [new[each][0] if each in new else each for each in buffers]

    def block(node: Any) -> Any:
        parts = node.iter_vars, node.reads, node.writes, node.name_hint, node.body, node.init
        return s_tir.SBlock(*parts, renewed(node.alloc_buffers), [], node.annotations)

    def permuted(make: Any, buffer: Any, places: Sequence[Any], node: Any) -> Any:
        if buffer not in new:
            return node
        return make(new[buffer][0], [places[axis] for axis in new[buffer][1]])

    def store(node: Any) -> Any:
        return permuted(
            lambda b, at: tirx.BufferStore(b, node.value, at), node.buffer, node.indices, node
        )

    rules = [
        (ir.TensorLoad, lambda node: permuted(tirx.BufferLoad, node.source, node.indices, node)),
        (tirx.BufferStore, store),
        (ir.TensorRegion, lambda node: permuted(tirx.BufferRegion, node.source, node.region, node)),
        (s_tir.SBlock, block),
    ]
    body = tvm_ffi.structural_map(function.body, rules)
    return tirx.PrimFunc(renewed(params), body, attrs=function.attrs)


def _reordered(buffer: Any, order: Order) -> Any:
    shape = [buffer.shape[axis] for axis in order]
    return tirx.decl_buffer(shape, buffer.dtype, buffer.name, scope=buffer.scope(), layout=None)
