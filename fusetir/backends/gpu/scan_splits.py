"""Whether splitting a long scan is worth pricing, and into how many parts."""

from __future__ import annotations

import math

from fusetir.analysis.scans import Scan
from fusetir.backends.gpu.device import Device
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.ir.index import Index
from fusetir.ir.kernel import Kernel
from fusetir.rewrites.scan_splitting import split_scan

BLOCKS_PER_PROCESSOR = 16
"""What a split aims at. A block waits for each of its tiles in turn, so it should have few."""
BUSY_ENOUGH = 2
"""Blocks for each processor, from which reading all the terms twice cannot pay."""
SMALLEST_PART = 4096
"""Elements: four vectors for each of 256 threads, which a block takes in one round of loads."""
FEWEST_PARTS = 6
"""Rounds of loads that take about as long as a second launch."""


class ScanSplits:
    """A symbolic number of rows may be 1, and a symbolic length may be anything."""

    def __init__(self, kernel: Kernel, scan: Scan, device: Device) -> None:
        self._kernel, self._scan = kernel, scan
        rows = math.prod(axis.extent.constant or 1 for axis in scan.rows)
        together = min(rows, CUDA_WARP) if scan.is_strided else 1
        self._unit = SMALLEST_PART >> (together - 1).bit_length()
        blocks = -(-rows // together)
        most = BLOCKS_PER_PROCESSOR * device.processors // blocks
        if scan.length.constant is not None:
            most = min(most, -(-scan.length.constant // self._unit))
        is_open = any(axis.extent.constant is None for axis in kernel.axes)
        may_pay = most >= FEWEST_PARTS and blocks < BUSY_ENOUGH * device.processors
        self.counts = [most] if may_pay else []
        """The most parts that each split has."""
        self.are_needed = bool(self.counts) and is_open
        """Whether to split whatever the prices say, since they cannot know the sizes."""

    def halves(self, count: int) -> tuple[Kernel, Kernel]:
        """If a symbolic length is short there is no whole part, and so no first launch."""
        length = self._scan.length
        if length.constant is None:
            units = length // (count * self._unit) + 1
        else:
            units = Index.of(-(-length.constant // (count * self._unit)))
        return split_scan(self._kernel, self._scan, units * self._unit)
