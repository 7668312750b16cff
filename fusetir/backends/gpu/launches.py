"""Writes each launch as one nest of thread loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from fusetir.backends.functions import Body, FlatViews
from fusetir.backends.gpu.device import Device
from fusetir.backends.gpu.limits import grid_checks
from fusetir.backends.gpu.machine import REGISTERS
from fusetir.backends.gpu.serial import SerialLaunch
from fusetir.backends.gpu.siblings import SiblingLaunch
from fusetir.backends.gpu.template import Grid, Template
from fusetir.backends.template import KernelLaunch, TemplateLaunch
from fusetir.codegen.code import Code, type_in_memory
from fusetir.codegen.pool import SharedPool
from fusetir.codegen.wgsl.translation import in_wgsl
from fusetir.ir.dtypes import bytes_of, is_float
from fusetir.ir.index import Axis
from fusetir.ir.tir import cast, dtype_of
from fusetir.partition.backend import LaunchConfig

MOST_RESIDENT_BLOCKS = 16
"""That every architecture can hold on one processor."""
WEBGPU_BLOCKS_IN_A_DIMENSION = 65535


def write_launch(launch: KernelLaunch, body: Body, device: Device) -> Any:
    if not isinstance(launch, SerialLaunch):
        return _kernel(launch, body, device)
    statement = launch.step.statement if launch.step.is_launch else _kernel(launch, body, device)
    return tvm_ffi.structural_map(statement, (ir.Var, lambda var: body.replaced.get(var, var)))


def with_wide_scalars(body: Any, params: Sequence[Any]) -> Any:
    """`body` with narrow scalar parameters widened first, as a launch cannot pass them."""
    statements, narrowed = [], {}
    for param in filter(ir.is_prim_var, params):
        dtype = dtype_of(param)
        if bytes_of(dtype) < 4:
            wide = ir.Var(param.name, "float32" if is_float(dtype) else "int32")
            # Through memory, or TVM would substitute the parameter back.
            cell = tirx.decl_buffer((1,), dtype_of(wide), param.name, scope="local", layout=None)
            store = tirx.BufferStore(cell, cast(param, dtype_of(wide)), [0])
            statements += [tirx.AllocBuffer(cell), store, tirx.Bind(wide, cell[0])]
            narrowed[param] = cast(wide, dtype)
    if narrowed:
        body = tvm_ffi.structural_map(body, (ir.Var, lambda var: narrowed.get(var, var)))
    return tirx.stmt_seq(*statements, body)


def _fewest_resident_blocks(config: LaunchConfig) -> int:
    """How CUDA is told the limit on registers."""
    fitting = REGISTERS // (config.threads[0] * config.threads[1] * config.registers)
    return min(max(fitting, 1), MOST_RESIDENT_BLOCKS)


def _for_all_threads(condition: Any) -> Any:
    """Marked so that TVM does not refuse to put a barrier under it."""
    return tirx.call_intrin("bool", "tirx.tvm_thread_invariant", condition)


def _unless_surplus(body: Any, block: Any, blocks: Any) -> Any:
    """TVM's web runtime pads a long grid to fold it, and TVM's guard lets one block through."""
    # Out of sight of TVM's simplifier, which knows that there is no such block.
    exists = tirx.call_pure_extern("int32", "i32", block) < cast(blocks, "int32")
    return tirx.IfThenElse(_for_all_threads(exists), body, None)


def _pool_for(launch: KernelLaunch, device: Device) -> SharedPool | None:
    match launch:
        case SiblingLaunch() | TemplateLaunch(Template(overlays_shared_memory=True)):
            most_static = 0
        case _:
            most_static = device.shared_bytes
    return SharedPool() if launch.config.shared_bytes > most_static else None


def _kernel(launch: KernelLaunch, body: Body, device: Device) -> Any:
    views = FlatViews(body, lambda dtype: type_in_memory(dtype, device))
    code, host = Code(device, views, _pool_for(launch, device)), body.host
    grid, tags = Grid(Axis.fresh(launch.blocks), *map(Axis.fresh, launch.config.threads)), {}
    for axis, tag in (grid.x, "threadIdx.x"), (grid.y, "threadIdx.y"), (grid.block, "blockIdx.x"):
        if axis.extent.constant != 1 or axis is not grid.y:
            tags[axis] = tag
            code.known[axis] = ir.Var(tag.replace(".", "_"), "int32")
    match launch:
        case TemplateLaunch(Template() as template, candidate):
            template.write(code, grid, candidate)
        case SerialLaunch() | SiblingLaunch():
            launch.write(code, grid)
    nest, declarations = code.finish(), views.declarations()
    if device.kind == "webgpu":
        has_one_thread = launch.config.threads == (1, 1) and launch.blocks.constant == 1
        words, nest = in_wgsl(nest, owns_words=isinstance(launch, TemplateLaunch) or has_one_thread)
        declarations += words
        if launch.blocks.bounds[1] > WEBGPU_BLOCKS_IN_A_DIMENSION:
            nest = _unless_surplus(nest, code.known[grid.block], host.evaluate(launch.blocks))
    # The device's compiler unrolls: TVM would take many times as long over the expanded code.
    nest = tirx.AttrStmt(0, "pragma_unroll_explicit", tirx.const(0), nest)
    if device.kind == "cuda":
        resident = tirx.const(_fewest_resident_blocks(launch.config))
        nest = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", resident, nest)
    for axis, tag in tags.items():
        thread = tirx.IterVar(None, ir.Var(tag, "int32"), tirx.IterVar.ThreadIndex, tag)
        extent = cast(host.evaluate(axis.extent), "int32")
        nest = tirx.For(code.known[axis], 0, extent, tirx.ForKind.THREAD_BINDING, nest, thread)
    if grid.block.extent.bounds[0] < 1:
        # TVM's runtime would launch a grid of 0 blocks as one of 1.
        nest = tirx.IfThenElse(_for_all_threads(host.evaluate(grid.block.extent) > 0), nest, None)
    checks = grid_checks(launch.blocks, device.blocks, host)
    return tirx.stmt_seq(*checks, *declarations, nest)
