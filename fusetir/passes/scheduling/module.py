"""Schedules every PrimFunc of a module that is meant for the device and is not scheduled yet."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping
from typing import Any

import tvm
from tvm import ir, relax, s_tir

from fusetir.backends.backend import TemplateBackend
from fusetir.backends.functions import TEMPLATES_ATTRIBUTE, shape_of
from fusetir.backends.schedule import Schedule, plan_schedule, write_function
from fusetir.codegen.dialect import Dialect
from fusetir.codegen.expressions import Expressions
from fusetir.compat.graph import typed
from fusetir.compat.tir import arith
from fusetir.ir.index import Size
from fusetir.ir.kernel import Opaque
from fusetir.ir.node import deep_recursion, walk
from fusetir.module_pass import collector_paused
from fusetir.names import Names, identifier
from fusetir.partition.plans import Plan
from fusetir.passes.handover import plans_of, with_plans
from fusetir.passes.scheduling.constants import PackedConstants, constant_parameters
from fusetir.passes.scheduling.identifiers import with_identifiers
from fusetir.passes.scheduling.numbers import with_rounding_decided
from fusetir.passes.scheduling.selection import needs_schedule, read_for_cpu, read_for_gpu
from fusetir.reading.bounds import with_bounds_of_callers
from fusetir.reading.calls import KernelCall, Redirection, redirected, uses_of_globals
from fusetir.reading.functions import Program
from fusetir.reading.opaque import binds_threads

_log = logging.getLogger("fusetir.gpu.module")  # A documented name.


@deep_recursion()
@collector_paused()
def schedule_module(mod: Any, backend: TemplateBackend[Any]) -> Any:
    plans = plans_of(mod)
    if backend.is_gpu:
        plans = {identifier(name): plan for name, plan in plans.items()}
        mod = with_identifiers(mod, _has_foreign_kernels)
    names, constants = Names(var.name_hint for var in mod.get_global_vars()), PackedConstants()
    calls, used_otherwise = uses_of_globals(mod)
    functions = dict(mod.functions.items())
    redirections: dict[Any, Redirection] = {}
    for var, schedule in plan_module(mod, backend, plans).items():
        _report(var.name_hint, schedule)
        is_public = "global_symbol" in schedule.program.function.attrs or var in used_otherwise
        scratch = {call: _scratch_types(schedule, call, backend.device) for call in calls[var]}
        variants = {bool(types) for types in scratch.values()}
        if is_public or not variants:
            variants.add(False)
        del functions[var]
        for takes_scratch in sorted(variants):
            function, callee = write_function(schedule, backend, takes_scratch=takes_scratch), var
            if takes_scratch or schedule.packings:
                is_second = takes_scratch and len(variants) > 1
                name = names.fresh(f"{var.name_hint}_with_scratch") if is_second else var.name_hint
                function = function.without_attr("global_symbol")
                function = s_tir.renew_defs(function) if is_second else function
                callee = typed(ir.GlobalVar(name), function.ty)
                redirections |= {
                    call.call: Redirection(callee, types, constants.arguments(schedule, call))
                    for call, types in scratch.items()
                    if bool(types) == takes_scratch
                }
            functions[callee] = function
    for var, function in functions.items():
        backend.check_foreign(var.name_hint, function)
    result = tvm.IRModule(functions, attrs=mod.attrs, global_infos=mod.global_infos)
    for var, function in redirected(result, redirections).items() if redirections else ():
        result[var] = function
    return with_plans(result, {})


def plan_module(
    mod: Any, backend: TemplateBackend[Any], plans: Mapping[str, Plan] | None = None
) -> dict[Any, Schedule]:
    """Every decision, for each function that gets a schedule. `explain` shows these same ones."""
    plans = plans_of(mod) if plans is None else plans
    calls, used_otherwise = uses_of_globals(mod)
    programs: dict[Any, Program] = {}
    for var, function in sorted(mod.functions.items(), key=lambda item: item[0].name_hint):
        if not needs_schedule(function, calls[var], on_gpu=backend.is_gpu):
            continue
        function = with_bounds_of_callers(function, calls[var])
        if backend.is_gpu:
            programs[var] = read_for_gpu(var.name_hint, function, calls[var])
        elif isinstance(program := read_for_cpu(function, calls[var]), Program):
            programs[var] = program
    schedules = {}
    for var, program in with_rounding_decided(mod, programs).items():
        is_private = "global_symbol" not in program.function.attrs and var not in used_otherwise
        constants = constant_parameters(program, calls[var]) if is_private else []
        schedules[var] = plan_schedule(program, backend, plans.get(var.name_hint), constants)
    return schedules


def _has_foreign_kernels(function: Any) -> bool:
    """Whether it has or may get kernels, with names in them that we have not yet seen to."""
    if TEMPLATES_ATTRIBUTE in function.attrs:
        return False
    return binds_threads(function.body) or needs_schedule(function)


def _report(name: str, schedule: Schedule) -> None:
    for launch, offer in zip(schedule.launches, schedule.offers, strict=True):
        declined = {each: str(why) for each, why in offer.declined.items()} if offer else {}
        _log.debug("%s: %s template; declined: %s", name, launch.family, declined)
        if isinstance(step := launch.step, Opaque) and not (step.parallel or step.is_launch):
            warnings.warn(
                f"Part of '{name}' runs as written, on one GPU thread, because it {step.reason}. "
                "That is slow: write it as loops whose iterations are independent, or schedule "
                "it yourself.",
                RuntimeWarning,
                stacklevel=1,
            )


def _scratch_types(schedule: Schedule, call: KernelCall, device: Dialect) -> list[Any]:
    """The scratch tensors' types in the caller's terms; none if it cannot name their sizes."""
    # TVM's memory planning would let one branch use scratch that only the other has allocated.
    if not schedule.scratch or call.is_in_a_branch:
        return []
    given = call.sizes(schedule.program.function)
    extents = (extent for tensor in schedule.scratch for extent in tensor.shape)
    sizes = [node for node in walk(extents) if isinstance(node, Size)]
    if any(size.var not in given for size in sizes):
        return []
    caller = Expressions(device, {size: given[size.var] for size in sizes})
    vdevice = getattr(call.result_types[0], "vdevice", None) if call.result_types else None
    # TVM's virtual machine cannot compute an extent such as 70 // 32, which has no variable.
    simplify = arith.Analyzer().simplify
    return [
        relax.TensorType([*map(simplify, shape_of(tensor, caller))], tensor.stored_type, vdevice)
        for tensor in schedule.scratch
    ]
