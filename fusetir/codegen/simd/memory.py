"""Loads and stores of vectors: whole, under a mask, picked from their neighbours, or gathered."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from fusetir.codegen.simd.operations import shuffled
from fusetir.ir.tir import broadcast, dtype_of


@dataclass(frozen=True)
class VectorAccess:
    buffer: Any
    lanes: int
    mask: Any | None
    """The lanes that may touch memory, if not all. The others read as 0."""

    def load(self, start: Any) -> Any:
        return self._load(start, self.lanes, self.mask)

    def load_picked(self, start: Any, picks: Sequence[int]) -> Any:
        """Whatever the mask. Nothing is touched before the lowest pick, or after the highest."""
        low, length = min(picks), max(picks) - min(picks) + 1
        width = min(self.lanes, length)
        firsts = [min(at, length - width) for at in range(0, length, width)]
        pieces = [self._load(start + low + first, width, None) for first in firsts]
        # TVM refuses a shuffle that is longer than its operands.
        pieces *= -(-self.lanes // length)
        homes = ((pick - low, (pick - low) // width) for pick in picks)
        return shuffled(pieces, [piece * width + at - firsts[piece] for at, piece in homes])

    def load_every_other(self, start: Any) -> Any:
        lanes = self.lanes
        none = broadcast(tirx.const(False), lanes)
        spread = [lanes if at % 2 else at // 2 for at in range(2 * lanes)]
        both = self._load(start, 2 * lanes, shuffled([self.mask, none], spread))
        return shuffled([both], range(0, 2 * lanes, 2))

    def gather(self, offsets: Any) -> Any:
        """Some lane must be active. Then the buffer has a first element, for the others to read."""
        if self.mask is not None:
            offsets = tirx.Select(self.mask, offsets, _zeros(dtype_of(offsets)))
        return tirx.BufferLoad(self.buffer, [offsets])

    def store(self, start: Any, value: Any) -> Any:
        at = _ramp(start, self.lanes)
        if self.mask is None:
            return tirx.BufferStore(self.buffer, value, [at])
        return tirx.Evaluate(tirx.op.masked_store(self.buffer, value, at, self.mask))

    def _load(self, start: Any, lanes: int, mask: Any | None) -> Any:
        at, dtype = _ramp(start, lanes), f"{self.buffer.dtype}x{lanes}"
        if mask is None:
            return tirx.BufferLoad(self.buffer, [at])
        # TVM leaves the other lanes as poison, which would spread to any mask made from them.
        return tirx.Select(mask, tirx.op.masked_load(dtype, self.buffer, at, mask), _zeros(dtype))


def _ramp(start: Any, lanes: int) -> Any:
    return tirx.Ramp(start, tirx.const(1, dtype_of(start)), lanes)


def _zeros(dtype: str) -> Any:
    element, _, lanes = dtype.partition("x")
    return tirx.Broadcast(tirx.const(0, element), int(lanes))
