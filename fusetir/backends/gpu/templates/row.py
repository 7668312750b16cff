"""Reductions along the contiguous axis, and what consumes them: norms, softmax, matrix by vector.

A team of neighbouring threads, from one to a whole block, reads its row in 16-byte vectors. Rows
that are not aligned are read in narrower ones, or if they are long, from the vector they start in.
"""

from __future__ import annotations

from collections.abc import Iterator

from fusetir.analysis.accesses import (
    aligned_lanes,
    in_memory_order,
    in_vectors,
    points,
    vector_width,
    widest_lanes,
)
from fusetir.analysis.anatomy import Anatomy
from fusetir.backends.gpu.components.reducing import FILLING_THREADS, ReducingTemplate
from fusetir.backends.gpu.components.sweeps import Teams
from fusetir.backends.gpu.device import Device
from fusetir.backends.gpu.template import THREADS
from fusetir.backends.template import TileChoices, power_of_two_from, powers_of_two
from fusetir.ir.index import Axis, Index
from fusetir.ir.node import Substitution, derived
from fusetir.report import Reason

LINE_THREADS = 8
"""Threads whose vectors make up one 128-byte cache line."""
SMALLEST_BLOCK = 128
LARGEST_BLOCK = 1024
SHORTEST_SHIFTED_ROW = 4096
"""In vectors. On a shorter row the two ragged ends would cost more than vectors save."""


class Row(ReducingTemplate):
    name = "row"

    def why_outclassed(self) -> Reason | None:
        if self.anatomy.keeps_contiguous_axis:
            return Reason("keeps-contiguous-axis", "a row's elements are far apart in memory")
        return super().why_outclassed()

    def arrangements(self) -> Iterator[TileChoices]:
        for lanes in self._vectors:
            yield from self._arrangements(lanes)

    def _arrangements(self, lanes: int) -> Iterator[TileChoices]:
        device = self.device
        most = min(device.block_of(LARGEST_BLOCK), power_of_two_from(-(-self.length // lanes)))
        fewest = min(LINE_THREADS, most)
        if self.is_open:
            filling = device.processors * FILLING_THREADS // points(self.anatomy.rows)
            fewest = min(
                max(power_of_two_from(filling), LINE_THREADS), device.block_of(LARGEST_BLOCK)
            )
        for members in powers_of_two(fewest, max(most, fewest)):
            teams = max(device.block_of(SMALLEST_BLOCK) // members, 1)
            tile = {"members": members, "teams": teams, "lanes": lanes}
            # A small team that cannot keep its row would wait for memory time after time.
            if self.is_open or members >= min(THREADS, most) or self.keeps_rows(self.teams(tile)):
                yield tile

    def teams(self, tile: TileChoices) -> Teams:
        return Teams(
            tile["members"], tile["teams"], tile["lanes"], False, self._vectors[tile["lanes"]]
        )

    @derived
    def _vectors(self) -> dict[int, Index | None]:
        return _vectors(self.anatomy, self.device)


def _vectors(anatomy: Anatomy, device: Device) -> dict[int, Index | None]:
    """How many lanes a vector may have, and how far into such a vector each row starts."""
    load = anatomy.main_load
    reduction = next(
        (r for r in anatomy.kernel.reductions if load and load.free & set(r.axes)), None
    )
    if load is None or reduction is None:
        return {1: None}
    axes = in_memory_order(reduction.axes, load)

    lanes = widest_lanes([load], device.lanes)
    aligned = aligned_lanes(load, axes, lanes)
    is_long = (reduction.length.constant or 0) >= SHORTEST_SHIFTED_ROW * lanes
    stores_along_one_axis = all(len(anatomy.own_axes(s)) <= 1 for s in anatomy.kernel.stores)
    # Half vectors should draw the same bandwidth, and leave the other tensors aligned with this.
    if 2 * aligned < lanes and is_long and stores_along_one_axis:
        shift = Substitution(dict.fromkeys(axes, Index.of(0)))(load).offset % lanes
        is_index = all(isinstance(atom, Axis) or not atom.free for atom in load.offset.children)
        if is_index and vector_width(*in_vectors(load, axes, lanes, shift)) == lanes:
            return {lanes: shift, aligned: None}
    return {aligned: None}
