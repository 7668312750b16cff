"""Builds one kernel in several ways, checks that they agree, and times them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir

from fusetir.backends.backend import TemplateBackend
from fusetir.backends.schedule import Schedule, with_offers, write_function
from fusetir.ir.index import Index
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import Substitution, deep_recursion
from fusetir.ir.values import FALSE
from fusetir.partition.backend import Candidate, Offer
from fusetir.runners.building import build
from fusetir.runtime.agreement import TOLERANCES, difference
from fusetir.runtime.tensors import Array, copy_into, copy_to, to_numpy
from fusetir.runtime.timing import Job, Timing, job_for, time_jobs

SECONDS_FOR_EACH = 0.1
LEAST_GAIN = 0.03
"""A smaller one may come from where the code or its data happen to lie."""


@dataclass(frozen=True)
class Outcome:
    best: str
    timings: Mapping[str, Timing]
    wrong: tuple[str, ...]


@dataclass(frozen=True)
class Trial:
    """One variant of a step of a function, and what the model gives that function."""

    function: str
    schedule: Schedule
    step: int
    operands: Sequence[Any]

    @property
    def kernel(self) -> Kernel:
        kernel = self.schedule.variants[self.step].step
        assert isinstance(kernel, Kernel)
        return kernel

    @property
    def is_reached(self) -> bool:
        """Whether the host may choose this variant for these operands. If not, it has no time."""
        program, when = self.schedule.program, self.schedule.variants[self.step].when
        given = dict(zip(program.function.params, self.operands, strict=True))
        sizes = {
            size: Index.of(actual)
            for tensor, buffer in program.buffers.items()
            if buffer in given
            for extent, actual in zip(tensor.shape, given[buffer].shape, strict=False)
            for size in extent.children
            if extent is Index.of(size)
        }
        return when is None or Substitution(sizes)(when.condition) is not FALSE

    def run(
        self,
        candidates: Sequence[Candidate],
        backend: TemplateBackend[Any],
        target: tvm.target.Target,
        device: Any,
    ) -> Outcome:
        """The first candidate is the default. The others are held to its values."""
        library = build(self._variants(candidates, backend), target, None).jit()
        operands = [copy_to(device, x) if isinstance(x, np.ndarray) else x for x in self.operands]
        calls = {
            str(c): partial(library[f"variant_{n}"], *operands) for n, c in enumerate(candidates)
        }
        results = {name: self._results(call, operands) for name, call in calls.items()}
        default, expected = next(iter(results.items()))
        tolerance = max(TOLERANCES.get(t.dtype, TOLERANCES["float32"]) for t in self._tensors)
        wrong = tuple(n for n in calls if not difference(results[n], expected) <= tolerance)
        jobs = {name: job_for(device, call) for name, call in calls.items() if name not in wrong}
        timings = time_jobs(jobs, SECONDS_FOR_EACH)
        return Outcome(_winner(default, jobs, timings), timings, wrong)

    @deep_recursion()
    def _variants(self, candidates: Sequence[Candidate], backend: TemplateBackend[Any]) -> Any:
        steps, functions = [each.step for each in self.schedule.variants], {}
        offers = [backend.offer(step) if isinstance(step, Kernel) else None for step in steps]
        for number, candidate in enumerate(candidates):
            offers[self.step] = Offer((candidate,), {})
            chosen, name = with_offers(self.schedule, offers, backend), f"variant_{number}"
            function = s_tir.renew_defs(write_function(chosen, backend, takes_scratch=False))
            functions[name] = function.with_attr("global_symbol", name)
        return tvm.IRModule(functions)

    @property
    def _tensors(self) -> list[Any]:
        return [*self.kernel.reads, *self.kernel.writes]

    def _results(self, call: Any, operands: Sequence[Any]) -> list[Array]:
        """From the model's own values, with all that is only written spoiled beforehand."""
        program = self.schedule.program
        read = {program.buffers.get(t) for step in program.steps for t in step.reads}
        written = {program.buffers.get(t) for step in program.steps for t in step.writes}
        outputs = []
        for param, saved, operand in zip(
            program.function.params, self.operands, operands, strict=True
        ):
            if param in written and isinstance(operand, tvm_ffi.Tensor):
                spoiled = (
                    np.full(saved.nbytes, 0xFF, "uint8").view(saved.dtype).reshape(saved.shape)
                )
                outputs.append(copy_into(operand, saved if param in read else spoiled))
        call()
        return list(map(to_numpy, outputs))


def is_clearly_faster(one: Timing, other: Timing) -> bool:
    is_apart = one.upper_quartile < other.lower_quartile
    return is_apart and one.median < (1 - LEAST_GAIN) * other.median


def _winner(default: str, jobs: Mapping[str, Job], timings: Mapping[str, Timing]) -> str:
    """The fastest must win a second time, since the least of several noisy times is too low."""
    fastest = min(timings, key=lambda name: timings[name].median)
    if not is_clearly_faster(timings[fastest], timings[default]):
        return default
    again = time_jobs({name: jobs[name] for name in (default, fastest)}, 2 * SECONDS_FOR_EACH)
    return fastest if is_clearly_faster(again[fastest], again[default]) else default
