"""Checks the IR, and that the kernels that GroupOps plans are those that are built."""

from collections.abc import Callable

import tvm

from fusetir.backends.choice import backend_for
from fusetir.backends.schedule import Schedule
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import deep_recursion
from fusetir.ir.printer import format_steps
from fusetir.ir.verifier import verify_steps
from fusetir.passes.scheduling.module import plan_module
from fusetir.passes.stages import Stages
from fusetir.reading.calls import uses_of_globals


@deep_recursion()
def check_plans(
    mod: tvm.IRModule, target: tvm.target.Target, watch: Callable[[Schedule], None] = lambda _: None
) -> int:
    """Raise AssertionError if `optimize(target)` would build other kernels. Else count them."""
    stages, backend = Stages(mod, target), backend_for(target)
    fused, _ = stages.fusion
    calls, count = uses_of_globals(fused)[0], 0
    for var, schedule in plan_module(fused, backend).items():
        watch(schedule)
        verify_steps([*schedule.program.steps, *(each.step for each in schedule.launches)])
        if (planned := stages.grouping.kernels.get(name := var.name_hint)) is None:
            continue
        built = schedule.partition.steps
        verify_steps([*planned, *built])
        if [_outline(step) for step in built if isinstance(step, Kernel)] != list(
            map(_outline, planned)
        ):
            raise AssertionError(
                f"{name} is not built as planned:\n{format_steps(planned)}\n\n"
                f"was planned, and this is built:\n{format_steps(built)}"
            )
        count += len(built) * len(calls[var])
    return count


def _outline(kernel: Kernel) -> tuple[int, int]:
    """What stays the same when a callee is more general than its call, in sizes or in operands."""
    return len(kernel.reductions), len(kernel.stores)
