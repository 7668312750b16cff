"""Takes any kernel: each lane computes one output, with loops of its own for any reductions.

That is the best way for elementwise work, broadcasts, gathers, slices and concatenations.
"""

from __future__ import annotations

from collections.abc import Iterator

from fusetir.analysis.accesses import in_memory_order, points
from fusetir.backends.cpu.components.runs import Run, best_run, roots_of
from fusetir.backends.cpu.counting import cycles_of_reductions
from fusetir.backends.cpu.template import Template
from fusetir.backends.template import TileChoices
from fusetir.codegen.simd.code import SimdCode
from fusetir.codegen.simd.lanes import Lane, invariants, placed
from fusetir.ir.index import Axis, Index, volume
from fusetir.ir.kernel import Store
from fusetir.ir.node import derived
from fusetir.partition.backend import Candidate
from fusetir.report import Reason

PIECE = 4096
"""Outputs in one task: enough to hide its start, and few enough to share out evenly."""
REDUCING_PIECE = 128


class Map(Template):
    """A tile is `lanes` outputs. Where all would be gathered, one lane is as fast."""

    name = "map"

    def why_not(self) -> Reason | None:
        return None

    def why_outclassed(self) -> Reason | None:
        if self.anatomy.attention or self.anatomy.is_chained:
            return Reason("last-resort", "it shares nothing between the reductions of a row")
        return super().why_outclassed()

    def candidates(self) -> Iterator[Candidate]:
        for lanes in self.lanes, 1:
            yield self.priced(
                {"lanes": lanes}, sum(map(self._cycles, self._groups, self._runs(lanes)))
            )

    def blocks(self, tile: TileChoices) -> Index:
        counts = (
            volume(r.outer) * r.length.ceil_div(self._piece) for r in self._runs(tile["lanes"])
        )
        return max(counts, key=lambda count: count.typical)

    def write(self, code: SimdCode, tile: TileChoices) -> None:
        lane = Lane.of(tile["lanes"])
        for stores, run in zip(self._groups, self._runs(lane.width), strict=True):
            piece = Axis.fresh(run.length.ceil_div(self._piece))
            start = piece.index * self._piece
            size = run.length if piece.extent.constant == 1 else Index.of(self._piece)
            with code.each((*run.outer, piece)):
                if not self.anatomy.has_conditions:
                    code.hoist(roots_of(stores), run.inner)
                for position in code.vectors(lane, size, run.length - start):
                    place = placed((run.inner, start + position))
                    with code.when(place(stores[0].condition)):
                        code.assign((place(store.target), place(store.value)) for store in stores)

    def _cycles(self, stores: list[Store], run: Run) -> float:
        """Each task works out for itself what a whole run has in common."""
        common = cycles_of_reductions(invariants(roots_of(stores), run.inner), self.device)
        return run.cycles + points(run.outer) * -(-points(run.inner) // self._piece) * common

    @property
    def _piece(self) -> int:
        return REDUCING_PIECE if self.kernel.reductions and not self.anatomy.broadcasts else PIECE

    @derived
    def _groups(self) -> list[list[Store]]:
        """The stores that are made in one loop."""
        groups: dict[object, list[Store]] = {}
        for store in self.kernel.stores:
            groups.setdefault((frozenset(store.axes), store.condition), []).append(store)
        return list(groups.values())

    def _runs(self, lanes: int) -> list[Run]:
        if lanes not in self._known_runs:
            self._known_runs[lanes] = [
                best_run(roots_of(g), in_memory_order(g[0].axes, g[0].target), lanes, self.device)
                for g in self._groups
            ]
        return self._known_runs[lanes]

    @derived
    def _known_runs(self) -> dict[int, list[Run]]:
        return {}
