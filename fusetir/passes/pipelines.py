"""The passes in order, from high-level Relax to something that TVM can compile."""

from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any

import tvm
from tvm import relax
from tvm.ir.transform import Sequential

from fusetir.compat.kernels import SUPPORTS_KERNELS, require_kernel_support
from fusetir.errors import FusionError
from fusetir.fusion.api import FuseTIRPlus
from fusetir.module_pass import ONE_THREAD_AT_A_TIME, Pass
from fusetir.passes.branches import OutlineBranches
from fusetir.passes.grouping.api import GroupOps
from fusetir.passes.grouping.fences import FenceWrites
from fusetir.passes.legalization.api import (
    StoreChannelsLast,
    WriteOutChoices,
    dispatch,
    legalize,
)
from fusetir.passes.legalization.constants import ComputeEmptyConstants, FoldUnwrittenConstants
from fusetir.passes.legalization.preparing import PrepareOperators
from fusetir.passes.legalization.refusals import LowerOperators, RefuseLeftovers
from fusetir.passes.precision.api import RoundProducts, check_precision, with_precision
from fusetir.passes.scheduling.api import ScheduleCPU, ScheduleGPU
from fusetir.queries import is_cpu, is_gpu
from fusetir.targets import resolve_target


def optimize(
    target: Any = None, *, schedule: bool | None = None, precision: str | None = None
) -> Pass:
    """A pass that legalizes, groups and fuses a module, and schedules it if `target` is a GPU.

    `target` is a `Target` or anything that makes one; by default, the one that is current when
    the pass runs. With `schedule=True` it schedules for a CPU too, and with `False` for neither.
    `precision` is as for `fusetir.compile`. TVM's "default_build" pipeline compiles the result.
    """
    if schedule:
        require_kernel_support("Scheduling", "leave out schedule=True")
    return Optimize(
        target, lambda chosen: is_gpu(chosen) if schedule is None else schedule, precision
    )


def pipeline(target: Any = None, *, precision: str | None = None) -> Sequential:
    """`optimize` and then TVM's lowering, for `tvm.compile(mod, target, relax_pipeline=...)`.

    It schedules wherever it can.
    """
    return Sequential([Optimize(target, has_backend, precision), build_pipeline()], name="fusetir")


def has_backend(target: tvm.target.Target) -> bool:
    return is_gpu(target) or (is_cpu(target) and SUPPORTS_KERNELS)


def build_pipeline() -> Pass:
    """TVM's "default_build", safe for any module. It follows the `PassContext` as that does."""
    return BuildForVM()


class Phase(IntEnum):
    """The parts of `optimize`, in their order."""

    LOWERING = auto()
    GROUPING = auto()
    FUSION = auto()
    SCHEDULING = auto()


def run_phases(
    mod: tvm.IRModule,
    target: tvm.target.Target,
    first: Phase = Phase.LOWERING,
    last: Phase = Phase.SCHEDULING,
    *,
    schedules: bool | None = None,
) -> tvm.IRModule:
    """Run `optimize`, or the part of it from `first` to `last`. It `schedules` if it can."""
    schedules = has_backend(target) if schedules is None else schedules
    with ONE_THREAD_AT_A_TIME, target:
        phases = (phase for phase in Phase if first <= phase <= last)
        passes = [each for phase in phases for each in _passes_of(phase, target, schedules)]
        return Sequential(passes)(mod)


def _passes_of(phase: Phase, target: tvm.target.Target, schedules: bool) -> list[Any]:
    match phase:
        case Phase.LOWERING if is_gpu(target) or schedules:
            if is_gpu(target):
                require_kernel_support("Optimizing for a GPU", "use FuseTIRPlus and then dlight")
            return [
                lower_operators(legalize(), keeps_codes=True),
                WriteOutChoices(),
                StoreChannelsLast(),
            ]
        case Phase.LOWERING:
            return [lower_operators(legalize())]
        case Phase.GROUPING if is_gpu(target) or schedules:
            return [GroupOps()]
        case Phase.GROUPING:
            stock = [relax.transform.AnnotateTIROpPattern(), relax.transform.FuseOps()]
            # FuseOps fails on a binding that nothing uses, if it is in a branch.
            return [OutlineBranches(), FenceWrites(), *stock]
        case Phase.FUSION:
            return [FuseTIRPlus()]
        case Phase.SCHEDULING if schedules:
            return [ScheduleGPU() if is_gpu(target) else ScheduleCPU(), OutlineBranches()]
        case Phase.SCHEDULING:
            return [OutlineBranches()]


def lower_operators(legalizing: Any, *, keeps_codes: bool = False) -> Pass:
    """The pass that turns operators into calls of PrimFuncs, under the current target."""
    folding = [FoldUnwrittenConstants(keeps_codes=keeps_codes), ComputeEmptyConstants()]
    return LowerOperators([PrepareOperators(), *dispatch(), legalizing, RoundProducts(), *folding])


class Optimize(Pass):
    def __init__(
        self, target: Any, schedules: Callable[[tvm.target.Target], bool], precision: str | None
    ) -> None:
        check_precision(precision)
        chosen = None if target is None else resolve_target(target, may_guess=True)
        if chosen is not None and is_gpu(chosen):
            require_kernel_support("Optimizing for a GPU", "use FuseTIRPlus and then dlight")

        def run(mod: tvm.IRModule) -> tvm.IRModule:
            target = chosen or _current_target()
            return run_phases(with_precision(mod, precision), target, schedules=schedules(target))

        super().__init__(run)


class BuildForVM(Pass):
    def __init__(self) -> None:
        # TVM's own has no code for a local function, and a crash for a branch that allocates.
        repairs = [relax.transform.LambdaLift(), OutlineBranches()]
        lowering = [relax.get_pipeline("default_build"), RefuseLeftovers()]
        super().__init__(Sequential([*repairs, *lowering]))


def _current_target() -> tvm.target.Target:
    target = tvm.target.Target.current(allow_none=True)
    if target is None:
        raise FusionError(
            "There is no target to optimize for. Pass one, as in "
            'fusetir.optimize("nvidia/nvidia-h100"), or run the pass inside `with target:`.'
        )
    return target


if "fusetir" not in relax.pipeline.PIPELINE_MAP:
    relax.register_pipeline("fusetir")(pipeline)
