"""Keeps the weights of a block's windows in shared memory, already widened.

Each plane of an image has a filter of its own, and many threads work on one plane. By itself, each
of them would load and widen every weight, one at a time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusetir.analysis.accesses import VECTOR_BYTES, points
from fusetir.backends.gpu.counting import ADDRESS, CONSTANT_DIVISION
from fusetir.backends.gpu.machine import Work
from fusetir.codegen.code import Code
from fusetir.codegen.layouts import Across, Layout, Span
from fusetir.codegen.tiles import write_tile
from fusetir.ir.dtypes import bytes_of
from fusetir.ir.index import Axis, Index, flatten, unflatten, volume
from fusetir.ir.node import Substitution
from fusetir.ir.values import Load


@dataclass(frozen=True)
class SharedFilters:
    weight: Load
    planes: tuple[Axis, ...]
    taps: tuple[Axis, ...]
    threads: int
    """In a block."""
    sharers: int
    """The consecutive threads of the grid that work on one plane."""

    @property
    def count(self) -> int:
        """The most planes that one block meets."""
        latest_start = self.sharers - math.gcd(self.sharers, self.threads)
        return math.ceil((latest_start + self.threads) / self.sharers)

    @property
    def steps(self) -> int:
        """How many weights each thread brings."""
        return math.ceil(self.count * points(self.taps) / self.threads)

    @property
    def shared_bytes(self) -> int:
        return self.count * self._pitch * bytes_of(self.weight.tensor.working_type)

    @property
    def work(self) -> Work:
        """To bring them, and to read one filter back in vectors."""
        reads = self._pitch // self._lanes
        bringing = Work(3 + ADDRESS + 2 * CONSTANT_DIVISION, lines=3)
        return Work(reads, reads, exchanges=1).plus(bringing, self.steps)

    def bring(self, code: Code, block: Axis, threads: Across) -> Load:
        """Copy the block's filters, and return what stands for `weight` from then on."""
        shared = code.array("filters", self.weight.dtype, self.count * self._pitch, scope="shared")
        first, number = block.index * self.threads // self.sharers, Axis.fresh(self.count)
        plane = first + number
        weight = Substitution(unflatten(plane, self.planes))(self.weight)
        tile, place = Layout.of([self.steps, threads, 1]).over([Span([number, *self.taps])])
        tile = tile.limited(place(plane), volume(self.planes))
        write_tile(code, tile, [(place(shared[self._at(number.index)]), place(weight))])
        code.barrier()
        return shared[self._at(flatten(self.planes) - first)]

    def _at(self, number: Index) -> Index:
        return number * self._pitch + flatten(self.taps)

    @property
    def _lanes(self) -> int:
        return VECTOR_BYTES // bytes_of(self.weight.tensor.working_type)

    @property
    def _pitch(self) -> int:
        """An odd number of vectors, so that neighbouring filters start in different banks."""
        return (math.ceil(points(self.taps) / self._lanes) | 1) * self._lanes
