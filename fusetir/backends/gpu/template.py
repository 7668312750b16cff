"""What all templates for a GPU share: a grid of threads, and the way to price it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from fusetir.backends.gpu.counting import PROLOGUE
from fusetir.backends.gpu.device import Device
from fusetir.backends.gpu.machine import Work, price
from fusetir.backends.template import BaseTemplate, TileChoices, power_of_two_from
from fusetir.codegen.code import Code
from fusetir.codegen.layouts import Across, across
from fusetir.ir.index import Axis
from fusetir.partition.backend import Candidate, LaunchConfig
from fusetir.report import Reason

THREADS = 256
"""In a block, unless a template has a reason: eight such blocks fill a processor."""
FEWEST_REGISTERS = 64
"""That ptxas is ever limited to. It leaves room for 1024 threads."""
MOST_REGISTERS = 256
SPARE_REGISTERS = 28
"""For addresses, accumulators and temporaries, beside a thread's elements."""
WIDE_INDEX_REGISTERS = 16
"""More of those where sizes are symbolic, and so indices take two registers."""


@dataclass(frozen=True)
class Grid:
    """The axes of a launch. Threads with neighbouring `x` are neighbours in a warp."""

    block: Axis
    x: Axis
    y: Axis

    @property
    def threads(self) -> Across:
        return across(self.y, self.x)


class Template(BaseTemplate[Device]):
    shares_lines: ClassVar[bool] = False
    """Whether many blocks read the same lines at about the same time."""
    limits_registers: ClassVar[bool] = False
    """Whether to tell ptxas how many to use. Left to guess, it bloats short kernels."""
    overlays_shared_memory: ClassVar[bool] = False
    """Whether it lays one array over another, for which they must be parts of a pool."""

    def excess(self, candidate: Candidate) -> Reason | None:
        launch, device = candidate.launch, self.device
        blocks = launch.blocks
        if blocks > device.blocks and self.blocks(candidate.tile).constant is None:
            blocks = 0
        for needed, limit, what in (
            (launch.threads[0] * launch.threads[1], device.threads, "threads in a block"),
            (blocks, device.blocks, "blocks"),
            (launch.shared_bytes, device.most_shared_bytes, "bytes of shared memory"),
        ):
            if needed > limit:
                return Reason("over-limit", f"it needs {needed} {what}; the target allows {limit}")
        return None

    def write(self, code: Code, grid: Grid, candidate: Candidate) -> None:
        """The kernel's body, for one of this template's candidates. It cannot refuse."""
        raise NotImplementedError

    def priced(
        self,
        tile: TileChoices,
        threads: tuple[int, int],
        work: Work,
        *,
        live_registers: int,
        shared_bytes: int = 0,
        stages: int = 1,
    ) -> Candidate:
        """The candidate in which each thread does `work`, and holds `live_registers` of data."""
        blocks = self.blocks(tile)
        needed = live_registers + SPARE_REGISTERS
        needed += WIDE_INDEX_REGISTERS if blocks.constant is None else 0
        wanted = max(power_of_two_from(needed), FEWEST_REGISTERS)
        limit = min(wanted, MOST_REGISTERS) if self.limits_registers else MOST_REGISTERS
        # The limit allows for all loads and results at once, but results mostly take loads' places.
        likely = needed - live_registers // 2 if self.limits_registers else needed
        launch = LaunchConfig(blocks.typical, threads, shared_bytes, limit)
        seconds = price(
            launch,
            work.plus(Work(PROLOGUE)),
            self.device,
            registers=min(likely, limit),
            memory_bytes=self.anatomy.memory_bytes,
            shares_lines=self.shares_lines,
        )
        return Candidate(self.name, tile, launch, seconds, stages)
