"""Tunes a model's kernels, the slowest first, on the very tensors that the model gives them."""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi

from fusetir.backends.backend import TemplateBackend
from fusetir.backends.choice import backend_for
from fusetir.backends.measurements import Measurement
from fusetir.backends.schedule import Schedule
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import deep_recursion
from fusetir.ir.structure import structure_of
from fusetir.names import identifier
from fusetir.partition.backend import Candidate
from fusetir.passes.pipelines import Phase, run_phases
from fusetir.passes.scheduling.module import plan_module
from fusetir.runtime.execution import Executor
from fusetir.runtime.loading import Loader
from fusetir.runtime.program import build_program
from fusetir.runtime.tensors import to_numpy
from fusetir.runtime.timing import for_each_kernel_call, job_of_model, time_jobs
from fusetir.runtime.tuning.records import TunedKernel, Tuning
from fusetir.runtime.tuning.trials import Trial
from fusetir.targets import name_of_target

_log = logging.getLogger(__name__)

MOST_CANDIDATES = 9
PRICE_RANGE = 3
"""Prices are rough, but not by this factor."""
MODEL_SECONDS = 2.0
"""For the last check, of the whole model with and without the new choices."""

Progress = Callable[[int, int], None]
"""Is told how many kernels are done, of how many."""


def tune(
    mod: tvm.IRModule,
    target: tvm.target.Target,
    entry: str,
    arguments: Sequence[Any],
    seconds: float,
    progress: Progress,
) -> Tuning:
    """No kernel is started after `seconds`. Each result is on disk as soon as it is known."""
    deadline, backend = time.monotonic() + seconds, backend_for(target)
    before = Loader(build_program(mod, target, entry)).executor()
    _log.info("Recording the inputs of each kernel")
    trials = _distinct(_trials(mod, target, backend, before, arguments), backend)
    new = [trial for trial in trials if backend.measurements.read(trial.kernel) is None]
    tuned: list[tuple[Kernel, TunedKernel]] = []
    for trial in new:
        progress(len(tuned), len(new))
        if time.monotonic() >= deadline:
            break
        tuned.append((trial.kernel, _tuned(trial, backend, target, before.device)))
    progress(len(tuned), len(new))
    result = Tuning(
        name_of_target(target),
        str(backend.measurements.folder),
        tuple(record for _, record in tuned),
        known=len(trials) - len(new),
        left=len(new) - len(tuned),
    )
    if all(record.best == record.default for _, record in tuned):
        return result
    _log.info("Timing the tuned model")
    after = Loader(build_program(mod, target, entry)).executor()
    jobs = {"before": job_of_model(before, arguments), "after": job_of_model(after, arguments)}
    old, now = (each.median for each in time_jobs(jobs, MODEL_SECONDS).values())
    if now < old:
        return replace(result, seconds_before=old, seconds_after=now)
    # A kernel is timed with its operands in the cache, where the model may not have them.
    for kernel, record in tuned:
        backend.measurements.write(kernel, Measurement(record.default, record.seconds))
    return replace(result, kernels=tuple(replace(k, best=k.default) for k in result.kernels))


@deep_recursion()
def _trials(
    mod: tvm.IRModule,
    target: tvm.target.Target,
    backend: TemplateBackend[Any],
    executor: Executor,
    arguments: Sequence[Any],
) -> list[Trial]:
    """One for each kernel that the model runs, the most costly first."""
    schedules: dict[str, Schedule] = {}
    for var, schedule in plan_module(run_phases(mod, target, last=Phase.FUSION), backend).items():
        name = identifier(var.name_hint) if backend.is_gpu else var.name_hint
        schedules |= {name: schedule, f"{name}_with_scratch": schedule}
    operands, costs = {}, dict[str, float]()

    def record(name: str, _function: Any, given: Sequence[Any]) -> None:
        if name in schedules and name not in operands:
            own = given[: len(schedules[name].program.function.params)]
            operands[name] = [to_numpy(x) if isinstance(x, tvm_ffi.Tensor) else x for x in own]
        if name in schedules:
            price = sum(offer.best.seconds for offer in schedules[name].offers if offer)
            costs[name] = costs.get(name, 0) + price

    for_each_kernel_call(executor, arguments, record, before=True)
    return [
        Trial(name, schedules[name], position, operands[name])
        for name in sorted(costs, key=costs.__getitem__, reverse=True)
        for position, variant in enumerate(schedules[name].variants)
        if isinstance(variant.step, Kernel)
    ]


@deep_recursion()
def _distinct(trials: Sequence[Trial], backend: TemplateBackend[Any]) -> list[Trial]:
    first: dict[Any, Trial] = {}
    for trial in trials:
        if trial.is_reached and len(backend.offer(trial.kernel).candidates) > 1:
            first.setdefault(structure_of(trial.kernel), trial)
    return list(first.values())


def _tuned(
    trial: Trial, backend: TemplateBackend[Any], target: tvm.target.Target, device: Any
) -> TunedKernel:
    candidates = _worth_timing(backend.offer(trial.kernel).candidates)
    outcome = trial.run(candidates, backend, target, device)
    for name in outcome.wrong:
        message = f"The candidate '{name}' for {trial.function} is not timed, as its values differ"
        warnings.warn(
            f"{message} from the default's; try fusetir verify.", RuntimeWarning, stacklevel=1
        )
    seconds = {name: timing.median for name, timing in outcome.timings.items()}
    backend.measurements.write(trial.kernel, Measurement(outcome.best, seconds))
    return TunedKernel(trial.function, str(candidates[0]), outcome.best, seconds, outcome.wrong)


def _worth_timing(candidates: Sequence[Candidate]) -> list[Candidate]:
    limit = PRICE_RANGE * candidates[0].seconds
    return [each for each in candidates[:MOST_CANDIDATES] if each.seconds <= limit]
