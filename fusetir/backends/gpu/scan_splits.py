"""Which splits of a long scan are worth pricing."""

from __future__ import annotations

import math

from fusetir.analysis.scans import Scan
from fusetir.backends.gpu.device import Device
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.ir.index import Index
from fusetir.ir.kernel import Kernel
from fusetir.rewrites.scan_splitting import split_scan

BLOCKS_PER_PROCESSOR = 4
"""What the finest split aims at, so that uneven shares of blocks cost little."""
SPLITS_PRICED = 3
"""The finest, and then each time half as many parts."""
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
        most = BLOCKS_PER_PROCESSOR * device.processors // -(-rows // together)
        if scan.length.constant is not None:
            most = min(most, -(-scan.length.constant // self._unit))
        is_open = any(axis.extent.constant is None for axis in kernel.axes)
        wanted = [most >> n for n in range(1 if is_open else SPLITS_PRICED)]
        self.counts = [n for n in wanted if n > 1] if most >= FEWEST_PARTS else []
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
