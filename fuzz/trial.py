"""One module through the oracles."""

from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

import tvm
from tvm import relax
from tvm_ffi import structural_equal

import fusetir
from fusetir import testing
from fusetir.testing.example import Example
from fusetir.testing.oracles import structure
from fusetir.testing.oracles.regions import check_regions
from fusetir.testing.programs.enclosure import Array
from fusetir.testing.programs.prim_func import BODIES
from fusetir.testing.programs.rules import has_control
from fuzz import paths
from fuzz.faults import Fault, Outcome
from fuzz.subjects import STOCK, Subject, cpu_target, cuda_target

GPU_ORACLES = ("kernels", "optimize", "races", "nvcc", "verify")
KERNEL_ORACLES = (*GPU_ORACLES, "vectors")
ORACLES = ("structure", "stock", "cpu", *KERNEL_ORACLES)
UNFUSED = "unfused"
"""In place of the oracles: only ask whether TVM can run the module as it is."""
STANDS_ALONE = {
    "scheduled",
    "early_return",
    "bare_return",
    "packed_call",
    "host_function",
    "used_handle",
}
"""Callees that can share a kernel with no other."""
NOT_FOR_ANY_DEVICE = {"separated", "unlegalized"}
NOT_FOR_A_GPU = {*NOT_FOR_ANY_DEVICE, *STANDS_ALONE, "scoped"}
MAY_SPLIT_A_GROUP = {
    *STANDS_ALONE,
    "scoped",
    "unlegalized",
    "foreign_group",
    "unknown_shape",
    "match_cast",
    "alias",
    "cumsum",
}
NOT_AS_STOCK = {
    *BODIES[1:],
    *("aligned", "offset", "compact_strides", "symbolic_strides", "scoped", "separated"),
    *("nothing", "foreign_group", "public_group", "unlegalized"),
}
"""With these the pass is meant to differ from stock, even where stock's values are right."""
NOT_AS_STOCK_AT_LEVEL_0 = {"tuple_parameters", "dead_call"}
MOST_INTERPRETED_ELEMENTS = 20_000
"""Oclgrind takes seconds for this many."""


class Trial:
    """The steps that a module goes through. A failed step stops only those that need its result."""

    def __init__(self, example: Example, subject: Subject, announce: Callable[[str], None]) -> None:
        self.example, self.subject, self.announce = example, subject, announce
        program = example.program
        self.features = program.features() | program.operator_names()
        self.faults: list[Fault] = []
        self.excused: list[Fault] = []
        self.passed: list[str] = []
        self.templates: list[str] = []
        self._last_run: tuple[tvm.IRModule, list[Array]] | None = None
        """What the `kernels` oracle ran, which is often what `optimize` gives, and the results."""

    def run(self, oracles: Collection[str]) -> Outcome:
        if self._step("prepare", lambda: self.example.module) is None:
            self.excused.append(self.faults.pop())
        elif UNFUSED in oracles:
            self.announce(UNFUSED)
            self.excused += filter(None, [self._unfused_fault])
        else:
            # FuseOps may move a call past an update, so no pass after it could be blamed.
            if self.example.program.is_grouped or "in_place" not in self.features:
                self._check_the_pass(oracles)
            if self.subject.is_ours and self.example.error_mentions is None:
                if self._suits_a_gpu:
                    self._check_the_pipeline(oracles)
                if "vectors" in oracles and self.features.isdisjoint(NOT_FOR_ANY_DEVICE):
                    self._running_step("vectors", self._check_vectors)
        return Outcome(
            tuple(self.faults), tuple(self.excused), tuple(self.passed), tuple(self.templates)
        )

    def _check_the_pass(self, oracles: Collection[str]) -> None:
        """The subject's own steps, on what TVM's passes have prepared."""
        if self._step("prepare", lambda: self.example.grouped) is None:
            self.excused.append(self.faults.pop())
        elif self.example.error_mentions is not None:
            # Stock has no FusionError to give.
            if self.subject.is_ours:
                self._step("refuse", self._check_refusal)
        else:
            fused = self._step("fuse", structure.run_untouched, self._fuse, self.example.grouped)
            if fused is not None and self._step("well_formed", structure.check_well_formed, fused):
                self._check_fused(fused, oracles)

    def _check_the_pipeline(self, oracles: Collection[str]) -> None:
        """`optimize`, from the module as it is written. That TVM fails too excuses no exception."""
        if "optimize" in oracles and (whole := self._step("optimize", self._optimize)) is not None:
            self._step("plans", self._check_plans)
            if self._can_run_optimized:
                self._running_step("optimized", self._check_optimized, whole)
            if has_control(self.example.program):
                self._running_step("optimized_for_the_cpu", self._check_optimized_for_the_cpu)
        if "verify" in oracles and self._can_run_optimized:
            self._running_step("verify", self._check_verdict)

    @property
    def _suits_a_gpu(self) -> bool:
        return self.features.isdisjoint(NOT_FOR_A_GPU)

    @property
    def _can_run(self) -> bool:
        """Unless `optimize` legalizes it, cumsum is TVM's own kernel, which has a race."""
        return self._can_run_optimized and "cumsum" not in self.features

    @property
    def _can_run_optimized(self) -> bool:
        """The runners refuse results that no kernel has written."""
        return "nothing" not in self.features

    @cached_property
    def _target(self) -> tvm.target.Target:
        return tvm.target.Target(cuda_target(self.example.program), host="llvm")

    def _step(self, name: str, action: Callable[..., Any], *arguments: Any) -> Any:
        """The action's result, True if it has none, or None if it fails."""
        self.announce(name)
        try:
            result = action(*arguments)
        except testing.MissingTool:
            raise
        except Exception as error:
            self.faults.append(Fault.from_error(name, error))
            return None
        self.passed.append(name)
        return True if result is None else result

    def _running_step(self, name: str, action: Callable[..., Any], *arguments: Any) -> Any:
        """A step that is excused if the unfused module fails alike on the CPU."""
        result = self._step(name, action, *arguments)
        if result is None:
            self.announce(UNFUSED)
            if self._unfused_fault and self._unfused_fault.cause == self.faults[-1].cause:
                self.excused.append(self.faults.pop())
        return result

    @cached_property
    def _unfused_fault(self) -> Fault | None:
        try:
            # TVM's memory planning has faults that our pipeline must work round.
            with tvm.transform.PassContext(disabled_pass=["StaticPlanBlockMemory"]):
                self._check_on_cpu(self.example.module)
        except Exception as error:
            return Fault.from_error(UNFUSED, error)
        return None

    def _fuse(self, mod: tvm.IRModule, subject: Subject | None = None) -> tvm.IRModule:
        with tvm.transform.PassContext(opt_level=self.example.opt_level):
            return (subject or self.subject).fuse(**self.example.options)(mod)

    def _check_refusal(self) -> None:
        example = self.example
        try:
            self._fuse(example.grouped)
        except fusetir.FusionError as error:
            missing = [word for word in example.error_mentions or () if word not in str(error)]
            if missing:
                raise AssertionError(f"the refusal is vague: no {missing} in: {error}") from None
        else:
            raise AssertionError(f"a conflict was let through: {example.error_mentions}")

    def _check_fused(self, fused: tvm.IRModule, oracles: Collection[str]) -> None:
        if "structure" in oracles:
            self._check_structure(fused)
        if "stock" in oracles and self.subject.is_ours and self._should_equal_stock:
            self._step("stock", self._check_against_stock, fused)
        if "cpu" in oracles and "separated" not in self.features:
            self._running_step("cpu", self._check_on_cpu, fused)
        if self._suits_a_gpu and set(oracles) & set(GPU_ORACLES):
            self._check_on_gpu(fused, oracles)

    def _check_structure(self, fused: tvm.IRModule) -> None:
        grouped = self.example.grouped
        # As in stock, the symbol of a group that is named by FuseOps counts for nothing.
        if "fuse_ops_names" not in self.features:
            self._step("signature", structure.check_signature, grouped, fused)
        if "unlegalized" not in self.features:
            self._step("groups", structure.check_groups_are_gone, grouped, fused)
        self._step("regions", check_regions, fused)
        self._step("calls", structure.check_calls, fused)
        if self.features & {"aligned", "scoped", "separated"}:
            self._step("storage", structure.check_storage, grouped, fused)
        if "root_annotation" in self.features and "dead_call" not in self.features:
            self._step("annotations", structure.check_annotations, grouped, fused)
        if self.subject.is_ours:
            self._step("report", self._check_report)
        self._step("second_run", self._check_second_run, fused)

    def _check_report(self) -> None:
        may_split = not self.features.isdisjoint(MAY_SPLIT_A_GROUP)
        structure.check_report(self.example.grouped, may_split=may_split)

    def _check_second_run(self, fused: tvm.IRModule) -> None:
        structure.check_equal(self._fuse(fused), fused, "a second run changes the module")

    @property
    def _should_equal_stock(self) -> bool:
        unlike = NOT_AS_STOCK | (
            NOT_AS_STOCK_AT_LEVEL_0 if "opt_level_0" in self.features else set()
        )
        return self.features.isdisjoint(unlike)

    def _check_against_stock(self, fused: tvm.IRModule) -> None:
        fuse, grouped = partial(self._fuse, subject=STOCK), self.example.grouped
        self.announce("peer")
        try:
            stock = fuse(grouped)
            if structural_equal(stock, fused):
                self.passed.append("equal_to_stock")
                return
            structure.check_pass(fuse, grouped)
            structure.check_domains(grouped, stock)
            structure.check_groups_are_gone(grouped, stock)
            self._check_on_cpu(stock)
        except Exception:
            return  # Stock is wrong here, so there is nothing to equal.
        structure.check_equal(fused, stock, "differs from stock")

    def _lifted(self, mod: tvm.IRModule) -> tvm.IRModule:
        """TVM builds no local functions."""
        return relax.transform.LambdaLift()(mod) if "local_function" in self.features else mod

    def _check_on_cpu(self, mod: tvm.IRModule) -> None:
        self.example.assert_results(testing.run_on_cpu(self._lifted(mod), self.example.inputs))

    def _check_on_gpu(self, fused: tvm.IRModule, oracles: Collection[str]) -> None:
        target, scheduled, can_run = self._target, None, self._can_run
        if "kernels" in oracles or "nvcc" in oracles:
            scheduled = self._running_step("schedule", self._schedule, fused, target)
        if scheduled is not None and "kernels" in oracles and can_run:
            self._running_step("kernels", self._check_kernels, self._run_unaided, scheduled, target)
        if scheduled is not None and "nvcc" in oracles:
            self._running_step("nvcc", testing.compile_kernels, scheduled, target)
        types = self.example.program.types.values()
        is_small = sum(its_type.elements for its_type in types) <= MOST_INTERPRETED_ELEMENTS
        # TVM generates no OpenCL for bfloat16, and Oclgrind cannot run the conversions of float8.
        is_typed = self.features.isdisjoint({"bfloat16", "float8linear"})
        if "races" in oracles and can_run and is_small and is_typed:
            self._running_step("races", self._check_races, fused, testing.opencl_target(target))

    def _schedule(self, fused: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
        with target:
            return self._noting_templates(self.subject.schedule()(self._lifted(fused)))

    def _optimize(self) -> tvm.IRModule:
        optimize = fusetir.optimize(self._target)
        return self._noting_templates(optimize(self._lifted(self.example.module)))

    def _check_optimized(self, whole: tvm.IRModule) -> None:
        if self._last_run and structural_equal(whole, self._last_run[0]):
            results = self._last_run[1]
        else:
            results = testing.run_kernels(whole, self._target, self.example.inputs)
        self.example.assert_results(results, strict=True)

    def _check_optimized_for_the_cpu(self) -> None:
        self._check_on_cpu(fusetir.optimize("llvm")(self.example.module))

    def _check_vectors(self) -> None:
        target = tvm.target.Target(cpu_target(self.example.program))
        scheduled = fusetir.optimize(target, schedule=True)(self._lifted(self.example.module))
        for func in structure.prim_funcs(scheduled):
            self.templates += [f"{name} (CPU)" for name in func.attrs.get("fusetir.templates", ())]
        results = testing.run_on_cpu(scheduled, self.example.inputs)
        self.example.assert_results(results, strict=True)

    def _check_verdict(self) -> None:
        module = self._lifted(self.example.module)
        verdict = fusetir.verify(
            module, self._target, seed=self.example.program.seed, reproducer_dir=None
        )
        if verdict.status == "mismatch":
            raise AssertionError(f"wrong values: {verdict.message}")

    def _check_plans(self) -> None:
        # Imported late: it is written against one release, and the other oracles run on all.
        from fusetir.testing.oracles.plans import check_plans

        def note(schedule: Any) -> None:
            self.templates += paths.in_schedule(schedule)

        check_plans(self._lifted(self.example.module), self._target, watch=note)

    def _noting_templates(self, scheduled: tvm.IRModule) -> tvm.IRModule:
        for func in structure.prim_funcs(scheduled):
            self.templates += paths.in_function(func)
        return scheduled

    def _check_kernels(
        self, runner: Callable[..., Any], scheduled: tvm.IRModule, target: tvm.target.Target
    ) -> None:
        results = runner(scheduled, target, self.example.inputs)
        self.example.assert_results(results, wide_sums=self.subject.is_ours)

    def _run_unaided(self, scheduled: tvm.IRModule, *arguments: Any) -> list[Array]:
        with tvm.transform.PassContext(disabled_pass=self.subject.needless_passes):
            self._last_run = scheduled, testing.run_kernels(scheduled, *arguments)
        return self._last_run[1]

    def _check_races(self, fused: tvm.IRModule, target: tvm.target.Target) -> None:
        self._check_kernels(testing.check_races, self._schedule(fused, target), target)
