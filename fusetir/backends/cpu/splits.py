"""Which splits of a long reduction with few results are worth pricing."""

from __future__ import annotations

from fusetir.analysis.accesses import bytes_touched, points
from fusetir.analysis.anatomy import Anatomy
from fusetir.backends.cpu.components.layers import find_layer
from fusetir.backends.cpu.components.multiplying import FEWEST_ROWS
from fusetir.ir.kernel import Kernel
from fusetir.rewrites.splitting import split, splittable

PARTS = 16, 64
"""Fixed, since the order of a sum must not depend on the number of threads."""
ENOUGH_ROWS = 64
"""To keep all cores busy with no split, or that many vectors of neighbouring rows."""
WIDEST_STRIP = 1024
SMALLEST_PART_BYTES = 32 << 10
"""What a core reads in about the time of a second fork."""
PART_ALIGNMENT = 64


class Splits:
    def __init__(self, anatomy: Anatomy) -> None:
        self._whole, self.are_needed = anatomy, False
        self.counts: list[int] = []
        load, is_tiled = anatomy.main_load, anatomy.attention or anatomy.product_of(FEWEST_ROWS)
        if (
            load is None
            or anatomy.is_chained
            or is_tiled
            or find_layer(anatomy)
            or not splittable(anatomy)
        ):
            return
        rows = points(anatomy.rows) // (WIDEST_STRIP if anatomy.keeps_contiguous_axis else 1)
        length = anatomy.kernel.reductions[0].length.typical
        most = min(bytes_touched(load) // SMALLEST_PART_BYTES, length // PART_ALIGNMENT)
        if rows < ENOUGH_ROWS:
            self.counts = [count for count in PARTS if count <= most]

    def halves(self, count: int) -> tuple[Kernel, Kernel]:
        return split(self._whole, count, PART_ALIGNMENT)
