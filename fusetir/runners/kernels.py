"""Run a scheduled module's CUDA or WebGPU kernels, on the GPU or without one."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import tvm

from fusetir.machine import has_gpu
from fusetir.runners import vm
from fusetir.runners.device import OnDevice
from fusetir.runners.emulator import Conditions, Emulator
from fusetir.runners.errors import KernelFault
from fusetir.runners.host import HostProgram, check_host_code
from fusetir.runners.launch import TIMEOUT, Launch
from fusetir.runners.lowering import Lowered, lower
from fusetir.runners.webgpu import UnderWgpu

FORWARDS = Conditions(backwards=False, poison=vm.POISON)
BACKWARDS = Conditions(backwards=True, poison=vm.OTHER_POISON)


def run_kernels(
    scheduled: tvm.IRModule,
    target: tvm.target.Target | str,
    args: Sequence[Any],
    *,
    entry: str = "main",
) -> list[vm.Array]:
    """Run a module scheduled for CUDA or WebGPU. Arguments and results are as in `run_on_cpu`."""
    return build_kernels(scheduled, target, entry=entry)(args)


def build_kernels(
    scheduled: tvm.IRModule,
    target: tvm.target.Target | str,
    *,
    entry: str = "main",
    timeout: float = TIMEOUT,
    use_gpu: bool = True,
) -> Callable[[Sequence[Any]], list[vm.Array]]:
    """Build once for many calls: `build_kernels(mod, target)(args)` is `run_kernels`.

    `timeout` is the seconds that a launch may take. With `use_gpu=False` CUDA kernels run on the
    CPU, where more of their faults are caught, even if there is a GPU.
    """
    lowered = lower(scheduled, target, ("cuda", "webgpu"))
    check_host_code(lowered)
    if lowered.target.kind.name == "webgpu":
        return UnderWgpu(lowered, entry, timeout)
    if use_gpu and has_gpu("The kernels run on the CPU"):
        return OnDevice(scheduled, lowered.target, entry, timeout)
    return _Emulated(lowered, entry, timeout)


class _Emulated:
    """Runs the module twice, under conditions that must make no difference."""

    def __init__(self, lowered: Lowered, entry: str, timeout: float) -> None:
        self._host = HostProgram(lowered)
        self._emulator = Emulator(lowered.source, timeout)
        self._entry = entry

    def __call__(self, args: Sequence[Any]) -> list[vm.Array]:
        first, second = self._run(args, FORWARDS), self._run(args, BACKWARDS)
        if not vm.same_bits(first, second):
            raise KernelFault(self._explain_difference(args))
        return first

    def _run(
        self,
        args: Sequence[Any],
        conditions: Conditions,
        after_launch: Callable[[Launch], None] = lambda _: None,
    ) -> list[vm.Array]:
        def execute(launch: Launch) -> None:
            self._emulator.execute(launch, conditions)
            after_launch(launch)

        return self._host.run(self._entry, args, execute, conditions.poison)

    def _trace(self, args: Sequence[Any], conditions: Conditions) -> list[tuple[str, str, int]]:
        """A checksum of each argument after each launch."""
        trace: list[tuple[str, str, int]] = []

        def record(launch: Launch) -> None:
            for argument in launch.arguments:
                trace.append((launch.kernel, argument.name, zlib.crc32(argument.memory.data)))

        self._run(args, conditions, record)
        return trace

    def _explain_difference(self, args: Sequence[Any]) -> str:
        """Change one condition at a time, and name the first launch on which it tells."""
        causes = {
            Conditions(True, vm.POISON): "has a race: {} depends on the order of its threads",
            BACKWARDS: "leaves part of {} unwritten, or computes it from uninitialised memory",
        }
        baseline = self._trace(args, FORWARDS)
        for conditions, cause in causes.items():
            for expected, actual in zip(baseline, self._trace(args, conditions), strict=False):
                if expected != actual:
                    kernel, buffer, _ = expected
                    return f"{kernel} {cause.format(buffer)}"
        return f"{self._entry} returns memory that no kernel wrote"
