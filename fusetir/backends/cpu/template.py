"""What all templates for a CPU share: tasks for the threads, and the way to price them."""

from __future__ import annotations

from collections.abc import Collection

from fusetir.backends.cpu.components.layers import find_layer
from fusetir.backends.cpu.device import Cpu
from fusetir.backends.cpu.machine import Work, price, threads_for
from fusetir.backends.template import BaseTemplate, TileChoices
from fusetir.codegen.simd.code import SimdCode
from fusetir.ir.node import derived
from fusetir.ir.values import Tensor
from fusetir.partition.backend import Candidate, LaunchConfig
from fusetir.report import Reason
from fusetir.rewrites.packing import Packing


class Template(BaseTemplate[Cpu]):
    def why_outclassed(self) -> Reason | None:
        if find_layer(self.anatomy):
            return Reason("quantised", "it would load a word again for each weight in it")
        return None

    def write(self, code: SimdCode, tile: TileChoices) -> None:
        """The kernel's body, for one of this template's candidates. It cannot refuse."""
        raise NotImplementedError

    def packing(self, constants: Collection[Tensor]) -> Packing | None:
        """Another layout for one of `constants`, if this template would be faster for it."""
        return None

    def priced(
        self, tile: TileChoices, cycles: float, *, passes: float = 1, tasks: int | None = None
    ) -> Candidate:
        """The candidate that takes `cycles` on one core, and reads memory `passes` times."""
        blocks = self.blocks(tile)
        work = Work(cycles, self.anatomy.memory_bytes * passes)
        tasks = blocks.typical if tasks is None else tasks
        is_open = any(store.size.constant is None for store in self.kernel.stores)
        is_shared = threads_for(work, tasks) > 1 or (is_open and blocks.constant != 1)
        launch = LaunchConfig(blocks.typical, (self.device.cores if is_shared else 1, 1))
        return Candidate(self.name, tile, launch, price(work, tasks))

    @derived
    def lanes(self) -> int:
        """Of one register, for the widest floats in the kernel."""
        tensors = self.kernel.reads + self.kernel.writes
        is_wide = any(tensor.dtype == "float64" for tensor in tensors)
        return self.device.lanes_of("float64" if is_wide else "float32")
