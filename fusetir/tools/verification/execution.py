"""Runs an optimized module in the best way that this machine has."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import tvm
from tvm import relax

from fusetir.machine import why_no_gpu
from fusetir.queries import functions_by_name, is_gpu, subexpressions
from fusetir.runners.cpu import build_for_cpu
from fusetir.runners.errors import KernelFault, MissingTool, RunnerLimit
from fusetir.runners.isolation import Crash
from fusetir.runners.kernels import build_kernels
from fusetir.runners.oclgrind import build_for_oclgrind
from fusetir.runners.sampling import Sample, SampledKernels
from fusetir.runners.vm import Array
from fusetir.tools.verification.budget import Budget
from fusetir.tools.verification.errors import CannotRun, first_line

LAUNCH_SECONDS = 3600
"""Without a GPU, one large matrix product takes many minutes."""
_PLACES = {"cuda": "on the CPU runner", "opencl": "under Oclgrind", "webgpu": "under wgpu"}


def is_emulated(target: tvm.target.Target) -> bool:
    return is_gpu(target) and not (target.kind.name == "cuda" and why_no_gpu() is None)


def is_on_a_gpu(target: tvm.target.Target) -> bool:
    return is_gpu(target) and not is_emulated(target)


def place(target: tvm.target.Target) -> str:
    """Where an `Optimized` runs."""
    if not is_emulated(target):
        return "on the GPU" if is_gpu(target) else "on the CPU"
    return _PLACES.get(target.kind.name, "nowhere")


def require_runner(target: tvm.target.Target) -> None:
    if is_gpu(target) and target.kind.name not in _PLACES:
        raise CannotRun(
            f"{target.kind.name} kernels cannot be run here; CUDA, OpenCL and WebGPU ones can"
        )


class Optimized:
    """Raises `KernelFault` if a kernel is at fault, and `CannotRun` if this machine is."""

    def __init__(
        self, mod: tvm.IRModule, target: tvm.target.Target, entry: str, budget: Budget
    ) -> None:
        self.mod, self._target, self._entry, self._budget = mod, target, entry, budget

    def sample(self, inputs: Sequence[Any], share: float, seed: int) -> Sample | None:
        """About `share` of the blocks; None if it is all of them, or they cannot be run apart."""
        is_cuda = self._target.kind.name == "cuda"
        if share >= 1 or not is_cuda or not is_emulated(self._target) or not _is_static(self.mod):
            return None
        self._budget.left()
        with self._blaming():
            return self._sampled.choose(inputs, share, seed)

    def run(self, inputs: Sequence[Any], sample: Sample | None = None) -> Sequence[Array]:
        """With a sample, the elements that it does not compute are masked."""
        self._budget.left()
        with self._blaming():
            if sample is not None:
                return self._budget.run(partial(self._sampled.run, inputs, sample))
            # A GPU's kernels have a process of their own already.
            run = partial(self._whole, inputs)
            return run() if is_on_a_gpu(self._target) else self._budget.run(run)

    @cached_property
    def _sampled(self) -> SampledKernels:
        return SampledKernels(self.mod, self._target, self._entry, LAUNCH_SECONDS)

    @cached_property
    def _whole(self) -> Callable[[Sequence[Any]], list[Array]]:
        if not is_gpu(self._target):
            return build_for_cpu(self.mod, entry=self._entry)
        build = build_for_oclgrind if self._target.kind.name == "opencl" else build_kernels
        return build(self.mod, self._target, entry=self._entry, timeout=LAUNCH_SECONDS)

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except MissingTool as missing:
            raise CannotRun(str(missing)) from missing
        except Crash as crash:
            raise KernelFault(f"it crashes: {crash}") from crash
        except RunnerLimit as limit:
            if is_emulated(self._target):
                raise CannotRun(first_line(limit)) from limit
            raise
        except (RuntimeError, TypeError, ValueError, MemoryError) as error:
            raise CannotRun(f"it cannot be built or run: {first_line(error)}") from error


def _is_static(mod: tvm.IRModule) -> bool:
    """Whether its launches can be known without running them: no branch, and no packed call."""
    functions = functions_by_name(mod, relax.Function).values()
    parts = (part for function in functions for part in subexpressions(function))
    return not any(isinstance(part, relax.If | relax.ExternFunc) for part in parts)
