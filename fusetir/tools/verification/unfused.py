"""The unfused module, built for the CPU in each of the forms that a comparison needs."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import tvm
from tvm import relax, tirx

from fusetir.passes.pipelines import Phase, run_phases
from fusetir.queries import functions_by_name
from fusetir.reading.functions import is_scheduled
from fusetir.runners.cpu import build_for_cpu
from fusetir.runners.isolation import Crash
from fusetir.runners.vm import Array
from fusetir.tools.verification.budget import Budget
from fusetir.tools.verification.errors import CannotRun, InvalidIndex, first_line
from fusetir.tools.verification.float8 import Call, built_with_exact_float8
from fusetir.tools.verification.guards import with_checked_indices, with_checked_operations
from fusetir.tools.verification.precision import widened_module, widened_value
from fusetir.tools.verification.products import with_fast_products
from fusetir.tools.verification.roles import Roles, roles_of

_log = logging.getLogger(__name__)

Form = Literal["plain", "strict", "float64"]
"""A strict run raises `Undefined` where right kernels may differ from it."""
Selection = Callable[[list[Array]], list[Array]]


@dataclass(frozen=True)
class Conditions:
    """What all the unfused runs of one verification share."""

    budget: Budget
    widens_sums: bool
    """Whether the kernels under test sum narrow floats in float32, so that the reference may."""


class Unfused:
    """Each form is built when it is first run. A failure of any kind raises `CannotRun`."""

    def __init__(self, mod: tvm.IRModule, entry: str, conditions: Conditions) -> None:
        for name, function in functions_by_name(mod, tirx.PrimFunc).items():
            if is_scheduled(function.body):
                raise CannotRun(
                    f"{name} came scheduled for a GPU, so there is nothing to compare with"
                )
        cpu = tvm.target.Target("llvm")
        self.lowered = run_phases(mod, cpu, last=Phase.LOWERING, schedules=False)
        self.entry, self.function = entry, self.lowered[entry]
        self._conditions = conditions
        self._builds: dict[tuple[Form, bool], Call] = {}

    @cached_property
    def roles(self) -> Roles:
        return roles_of(self.lowered, self.entry)

    def run(
        self, inputs: Sequence[Any], form: Form, is_large: bool, select: Selection = list
    ) -> list[Array]:
        """The selected results. If the run `is_large`, NumPy computes its products."""
        budget = self._conditions.budget
        try:
            if (form, is_large) not in self._builds:
                budget.left()
                self._builds[form, is_large] = self._build(form, is_large)
            call = self._builds[form, is_large]
            return budget.run(lambda: select(call(tuple(inputs))))
        except InvalidIndex:
            raise
        except Crash as crash:
            raise CannotRun(f"the unfused module crashes on the CPU: {crash}") from crash
        except (RuntimeError, TypeError, ValueError, AttributeError, MemoryError) as error:
            _log.debug("The unfused module failed", exc_info=True)
            raise CannotRun(f"the unfused module fails on the CPU: {first_line(error)}") from error

    def _build(self, form: Form, is_large: bool) -> Call:
        def build(lowered: tvm.IRModule) -> Call:
            mod = widened_module(lowered) if form == "float64" else lowered
            if is_large:
                mod = with_fast_products(mod, widens_sums=self._conditions.widens_sums)
            if form == "strict":
                mod = with_checked_operations(mod)
            # In a dataflow block TVM looks for reshapes, and fails on a callee that has no blocks.
            mod = relax.transform.ToNonDataflow()(with_checked_indices(mod))
            # A reference needs no plan of its memory, and so cannot have that plan's faults.
            with tvm.transform.PassContext(disabled_pass=["StaticPlanBlockMemory"]):
                call = build_for_cpu(mod, entry=self.entry)
            return (lambda inputs: call(widened_value(inputs))) if form == "float64" else call

        return built_with_exact_float8(self.lowered, self.entry, build)
