"""Runs TIR that could not be read as a stage, as it is written. There is nothing to choose.

Each iteration of its independent outer loops gets a thread. With no such loops, one thread runs it.
"""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from fusetir.backends.gpu.device import Device
from fusetir.backends.gpu.template import MOST_REGISTERS, THREADS, Grid
from fusetir.codegen.code import Code
from fusetir.ir.index import Index, flatten, unflatten, volume
from fusetir.ir.kernel import Opaque
from fusetir.ir.tir import cast, dtype_of
from fusetir.ir.values import below
from fusetir.partition.backend import LaunchConfig


@dataclass(frozen=True)
class SerialLaunch:
    step: Opaque
    device: Device

    family = "serial"
    uses_tensor_cores = False

    @property
    def config(self) -> LaunchConfig:
        return LaunchConfig(self.blocks.typical, (self._threads, 1), registers=MOST_REGISTERS)

    @property
    def blocks(self) -> Index:
        return volume(self.step.parallel.values()).ceil_div(self._threads)

    def write(self, code: Code, grid: Grid) -> None:
        axes, position = list(self.step.parallel.values()), flatten((grid.block, grid.x))
        coordinates = unflatten(position, axes)
        with code.when(below(position, volume(axes))):
            for var, axis in self.step.parallel.items():
                code.emit(tirx.Bind(var, cast(code.evaluate(coordinates[axis]), dtype_of(var))))
            code.emit(self.step.statement)

    @property
    def _threads(self) -> int:
        return self.device.block_of(THREADS) if self.step.parallel else 1
