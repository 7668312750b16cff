"""Brings a tile of an operand into shared memory, with zeros beyond the operand's edges.

That takes two steps, so that a kernel can work between them while the loads are on their way:

    request     start an asynchronous copy, or else evaluate the operand into registers
    deliver     store those registers

The template says how the tile is dealt out to threads and where each element goes, and places the
barriers.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap

from fusetir.analysis.accesses import points, vector_width
from fusetir.codegen import ptx
from fusetir.codegen.code import Assignment, Code
from fusetir.codegen.layouts import Layout, Span
from fusetir.codegen.tiles import write_prefetch, write_tile
from fusetir.ir.index import Index
from fusetir.ir.node import Substitution
from fusetir.ir.safety import as_padded_load
from fusetir.ir.values import Const, Load, PaddedTensor, Value, all_of, below, choose


class Staging:
    def __init__(
        self, code: Code, operand: Value, layout: Layout, *, may_copy: bool = False
    ) -> None:
        """`may_copy` says that the device has `cp.async`, and that the caller will wait for it."""
        self._code, self._operand, self._layout, self._may_copy = code, operand, layout, may_copy
        self._registers: Load | None = None
        self._undelivered: list[Assignment] = []

    def request(self, spans: Sequence[Span], target: Load) -> None:
        """Start on the tile at `spans`. `target` is each element's place in shared memory."""
        value, shared, self._undelivered = self._padded(spans), target.tensor, []
        if self._may_copy and self._copy(target, value):
            return
        self._registers = self._registers or self._layout.allocate(
            self._code, "next", shared.dtype, widened=shared.widened
        )
        write_prefetch(self._code, self._layout.tile, self._registers, value)
        self._undelivered = [(target, self._registers)]

    def deliver(self) -> None:
        """Finish the last request. The later this is, the more of memory's latency is hidden."""
        write_tile(self._code, self._layout.tile, self._undelivered)
        self._undelivered = []

    def fill(self, spans: Sequence[Span], target: Load) -> None:
        """Both steps at once, for a kernel that has nothing to do between them."""
        write_tile(self._code, self._layout.tile, [(target, self._padded(spans))])

    def _padded(self, spans: Sequence[Span]) -> Value:
        tile, place = self._layout.over(spans)
        exists = all_of(starmap(below, tile.limits))
        return choose(exists, place(self._operand), Const(0, self._operand.dtype))

    def _copy(self, target: Load, value: Value) -> bool:
        """Start asynchronous copies, if each vector of `value` is one aligned load or zeros."""
        tile = self._layout.tile
        if (padded := as_padded_load(value)) is None:
            return False
        load, exists = padded
        first = Substitution({tile.lane: Index.of(0)})
        if isinstance(load.tensor, PaddedTensor):
            exists = first(exists)
        # Its address is computed even where it does not exist, which a gather's cannot be.
        if tile.lane in exists.free or load.offset.reads_memory or load.tensor.widened:
            return False
        lanes = points([tile.lane])
        size = lanes * load.tensor.itemsize
        if vector_width(load, tile.lane) != lanes or size not in ptx.COPY_SIZES:
            return False
        with self._code.unrolled(*tile.steps):
            ptx.copy_async(self._code, first(target), first(load), size, exists)
        return True
