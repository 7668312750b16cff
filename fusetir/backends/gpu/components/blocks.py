"""How the warps of a block share one tile of a product on tensor cores.

A *team* of warps covers the tile. Where tiles are few, a block has several teams, each of which
takes a share of every slice's terms: more warps then wait less, and load no more fragments.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusetir.backends.gpu.components.slices import CHUNK, FRAGMENT
from fusetir.backends.gpu.template import Grid
from fusetir.backends.template import TileChoices
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.codegen.layouts import Across
from fusetir.ir.index import Index
from fusetir.ir.node import derived

INTERLEAVED_COLUMNS = 4 * CHUNK
"""Of one warp, that `interleaved` permutes among themselves."""
TOTAL_BYTES = 4
EXCHANGE_PADDING = 8
"""Words after each row of totals, so that the four rows that half a warp writes share no bank."""


@dataclass(frozen=True)
class Block:
    """It computes `rows` by `columns` of the output, and takes `depth` terms at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    teams: int = 1

    @staticmethod
    def of(tile: TileChoices) -> Block:
        return Block(*(tile[name] for name in Block.__match_args__))

    @property
    def sides(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def threads(self) -> int:
        return self.warps * CUDA_WARP

    @derived
    def team(self) -> tuple[int, int] | None:
        """Its warps along each side, so that they load the fewest fragments; None if none fit."""
        count = self.warps // self.teams
        splits = ((down, count // down) for down in range(count, 0, -1) if count % down == 0)
        fitting = (
            split
            for split in splits
            if not any(side % (n * FRAGMENT) for side, n in zip(self.sides, split, strict=True))
        )
        return min(fitting, key=lambda split: sum(self._shares(split)), default=None)

    @property
    def warp_sides(self) -> tuple[int, ...]:
        assert self.team is not None
        return self._shares(self.team)

    @property
    def fragments(self) -> tuple[int, ...]:
        """Of one warp, along each side."""
        return tuple(side // FRAGMENT for side in self.warp_sides)

    @property
    def totals(self) -> int:
        """In each thread."""
        return self.rows * self.columns * self.teams // self.threads

    @property
    def exchange_pitch(self) -> int:
        return self.columns + EXCHANGE_PADDING

    @property
    def exchange_bytes(self) -> int:
        """Of all the teams' totals, in shared memory."""
        return self.teams * self.rows * self.exchange_pitch * TOTAL_BYTES

    def beside(self, lanes: int) -> int:
        """Threads that take neighbouring vectors of a row, after the totals are exchanged."""
        return math.gcd(self.columns // lanes, self.threads)

    def place_of_warp(self, grid: Grid) -> tuple[Index, tuple[Across, Across]]:
        """Its team, and where it is in that."""
        assert self.team is not None
        (down, beside), warp = self.team, grid.y.index
        place = Across(warp // beside % down, down), Across(warp % beside, beside)
        return warp // (down * beside), place

    def _shares(self, split: Sequence[int]) -> tuple[int, ...]:
        return tuple(side // count for side, count in zip(self.sides, split, strict=True))


def interleaved(column: Index) -> Index:
    """Swaps the two base-4 digits of each pair's number within 32 columns.

    The cores leave a thread 2 of every 8 columns. With the operand's columns in this order, those
    are 8 neighbouring columns of the output: one 16-byte store.
    """
    return column // 32 * 32 + column // 2 % 4 * 8 + column // 8 % 4 * 2 + column % 2
