"""How vectors walk through the words of a quantised matrix. That follows from its layout."""

from __future__ import annotations

from dataclasses import dataclass

from fusetir.backends.cpu.components.layers import QuantisedSum
from fusetir.backends.cpu.components.multiplying import VECTORS
from fusetir.backends.cpu.components.operands import largest_divisor
from fusetir.backends.cpu.device import Cpu
from fusetir.codegen.simd.lanes import Lane, Placement, lane_stride, placed
from fusetir.ir.index import Axis, Index, volume
from fusetir.ir.node import derived

LONGEST_RUN = 256
"""Terms that are summed before they are scaled."""
STRIDED_WORDS = 8
"""In a slice whose words each lie in another run of memory. The cache has as many ways."""
CACHED_ACTIVATIONS = 4096
"""In a slice, where each is broadcast from the first-level cache."""
LONGEST_SLICE = 8192
"""Terms, where vectors run along the depth. Each slice ends by adding up their lanes."""


@dataclass(frozen=True)
class Walk:
    """A vector holds words that are neighbours in memory: of one column, or one of each of many."""

    sum: QuantisedSum
    columns: tuple[Axis, ...]
    device: Cpu

    def at(self, column: Index, word: Index) -> Placement:
        return placed((self.columns, column), ((self.sum.word,), word))

    @derived
    def panel(self) -> int:
        """The columns that are laid out side by side, if the weights are constants."""
        return VECTORS * self.device.lanes_of("float32")

    @derived
    def is_along_depth(self) -> bool:
        column, lane = Axis.fresh(volume(self.columns)), Lane.of(self.panel)
        return lane_stride(self.at(column.index, lane.index)(self.sum.load)) == 1

    @derived
    def is_strided(self) -> bool:
        """Whether a tile's next words are far from its last."""
        step = self.sum.load.offset.stride(self.sum.word).typical
        return not self.is_along_depth and step > self.panel

    @derived
    def registers(self) -> int:
        """For one vector of words. Two share the cost of a scale, where a word has few fields."""
        return 1 if self.is_along_depth and len(self.sum.fields) > 2 else VECTORS

    @derived
    def lane(self) -> Lane:
        return Lane.of(self.registers * self.device.lanes_of("float32"))

    @derived
    def abreast(self) -> int:
        """The vectors of words in a tile. Along the depth, they take an eighth of the registers."""
        return max(self.device.registers // 8 // self.registers, 1) if self.is_along_depth else 1

    @property
    def most_rows(self) -> int:
        """Beside its totals, a vector has its words, scales and weights. Masks need two more."""
        return (self.device.registers - 2) // (self.abreast * self.registers) - 3

    @derived
    def run(self) -> int:
        """Words of a column for which one vector of scales holds."""
        if self.is_along_depth:
            return self.lane.width
        most = STRIDED_WORDS if self.is_strided else LONGEST_RUN // len(self.sum.fields)
        return largest_divisor(self.sum.group, most) if self.sum.group else most

    def slice(self, rows: int) -> int:
        """The words of a column that meet one staging of the activations: equal, and whole runs."""
        terms = LONGEST_SLICE if self.is_along_depth else CACHED_ACTIVATIONS // rows
        words = STRIDED_WORDS if self.is_strided else terms // len(self.sum.fields)
        most, runs = max(words // self.run, 1), self.sum.word.extent.ceil_div(self.run).constant
        return self.run * (-(-runs // -(-runs // most)) if runs else most)
