"""The micro-kernel for quantised weights: each word is loaded once, and unpacked in registers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from fusetir.analysis.accesses import points
from fusetir.backends.cpu.components.multiplying import IN_FLIGHT
from fusetir.backends.cpu.components.runs import START_CYCLES, cycles_of_vector
from fusetir.backends.cpu.components.staging import Span, fill, stage
from fusetir.backends.cpu.components.unpacking import as_float32, level_of
from fusetir.backends.cpu.components.walks import Walk
from fusetir.backends.cpu.counting import GATHERED_LANE, LOOP, SIMPLE, cycles_of
from fusetir.codegen.code import Assignment
from fusetir.codegen.simd.code import SimdCode
from fusetir.codegen.simd.frames import registers, scratch
from fusetir.codegen.simd.lanes import Lane, lane_of
from fusetir.ir.index import Axis, Index, volume
from fusetir.ir.node import Substitution
from fusetir.ir.values import Const, Load, Tensor, Value, apply, below

FEWEST_ROWS_SCALED_EARLY = 4
"""From here, to scale each weight is cheaper than a second set of totals for each group."""
LINE_BYTES = 64
AHEAD_BYTES, STRIDED_AHEAD_BYTES = 2048, 256
"""How far ahead words are prefetched. The CPU's own prefetcher stops at the end of each page."""
ZERO = Const(0, "float32")

Totals = dict[tuple[int, int], Load]
"""By the row, and the vector of words."""


class Decoding:
    """Of one quantised sum, for tiles of `rows` rows."""

    def __init__(self, walk: Walk, rows: int) -> None:
        self.walk, self.sum, self.rows, self.lane = walk, walk.sum, rows, walk.lane
        self.fields, self.words = len(self.sum.fields), walk.slice(rows)
        self.is_scaled_late = self._subtotals > 0 and self.sum.fields[0].offset is None

    def cycles(self) -> tuple[float, float]:
        """For one column, and for staging the activations."""
        walk, device, lanes = self.walk, self.walk.device, self.walk.device.lanes_of("float32")
        panel, step = Axis.fresh(volume(walk.columns)), Axis.fresh(self.sum.word.extent)
        column, word = panel.index * walk.panel + self.lane, step.index * walk.run
        if walk.is_along_depth:
            column, word = panel.index, word + self.lane
        weights = [self._weight(column, word, word, field) for field in range(self.fields)]
        parameters = list(map(walk.at(column, word), self.sum.parameters))
        shared = cycles_of(parameters, (self.lane, step, panel), device) / walk.registers
        each = cycles_of(weights, (self.lane, step, panel), device) / walk.registers + LOOP
        each += self.fields * self.rows * SIMPLE
        if not walk.is_along_depth:
            # Scales are fetched once for a run, and an early one was counted with each word.
            each += shared / walk.run - (0 if self.is_scaled_late else shared)
        slices = -(-self.sum.word.extent.typical // self.words)
        ending = self.rows * (lanes.bit_length() if walk.is_along_depth else 1 / lanes)
        staging = cycles_of_vector([self.sum.activation], self.sum.depth, lanes, device) / lanes
        staging += GATHERED_LANE * self._is_dealt
        staging = self.rows * (points(self.sum.depth) * staging + slices * START_CYCLES)
        return self.sum.word.extent.typical * each / lanes + slices * ending, staging

    def write(self, code: SimdCode, rows: Span, columns: Span, sums: Tensor) -> None:
        """Add the products to `sums`, whose rows have room for all that `columns` may span."""
        walk, part = self.walk, Axis.fresh(self.sum.word.extent.ceil_div(self.words))
        with code.loop(part):
            start = part.index * self.words
            staged = self._stage(code, rows, start)
            for position in self._tiles(code, columns):
                tile = [columns.start + position + n for n in range(walk.abreast)]
                if walk.is_along_depth and volume(walk.columns).exact_div(walk.abreast) is None:
                    tile = [code.clamped(column, volume(walk.columns)) for column in tile]
                totals = self._multiply(code, staged, tile, start)
                places = [sums[position + row * columns.size + n] for row, n in totals]
                wholes = [self._whole(code, total) for total in totals.values()]
                code.assign(zip(places, map(_add, places, wholes), strict=True))

    @property
    def _subtotals(self) -> int:
        """Sets of them for each run. With few in a set, two take turns to keep the units busy."""
        if self.rows >= FEWEST_ROWS_SCALED_EARLY:
            return 0
        in_flight = self.rows * self.walk.abreast * self.walk.registers
        return 2 if in_flight < IN_FLIGHT // 2 and self.fields > 1 else 1

    @property
    def _late_scale(self) -> Value:
        scale = self.sum.fields[0].scale if self.is_scaled_late else None
        return as_float32(scale or Const(1, "float32"))

    @property
    def _is_dealt(self) -> bool:
        """Whether the activations are sorted by field, so that a vector has one for each word."""
        return self.walk.is_along_depth and self.fields > 1

    def _stage(self, code: SimdCode, rows: Span, start: Index) -> Tensor:
        """Zeros stand for the rows that are missing, and for the last word's unused fields."""
        size, length = self.words * self.fields, volume(self.sum.depth)
        lane = Lane.of(self.walk.device.lanes_of("float32"))
        plain = scratch("activations", "float32", self.rows * size)
        terms = Span(self.sum.depth, start * self.fields, size, length)
        is_short = below(rows.end, rows.start + rows.size)
        if length.exact_div(self.fields) is None:
            is_short = apply("or", is_short, below(length, terms.start + size))
        with code.when(is_short):
            fill(code, plain[0], self.rows * size, ZERO, lane)
        activation = as_float32(self.sum.activation)
        stage(code, activation, rows, terms, lambda i, k: plain[i * size + k], lane)
        if not self._is_dealt:
            return plain
        dealt = scratch("dealt", "float32", self.rows * size)
        row, field = Axis.fresh(self.rows), Axis.fresh(self.fields)
        with code.loop(row), code.loop(field):
            for word in code.vectors(lane, Index.of(self.words)):
                source = plain[row.index * size + word * self.fields + field]
                code.assign([(dealt[self._offset(row.index, word, field.index)], source)])
        return dealt

    def _offset(self, row: Index | int, word: Index, field: Index | int) -> Index:
        """Of an activation, once it is staged."""
        start = Index.of(row) * self.words * self.fields
        if self._is_dealt:
            return start + Index.of(field) * self.words + word
        return start + word * self.fields + field

    def _tiles(self, code: SimdCode, columns: Span) -> Iterator[Index]:
        if not self.walk.is_along_depth:
            yield from (position for position, _ in columns.vectors(code, self.lane))
            return
        tile = Axis.fresh(columns.size // self.walk.abreast)
        with code.loop(tile, (columns.end - columns.start).ceil_div(self.walk.abreast)):
            yield tile.index * self.walk.abreast

    def _multiply(
        self, code: SimdCode, staged: Tensor, tile: Sequence[Index], start: Index
    ) -> Totals:
        """One slice, which begins at the word `start`."""
        totals = self._zeroed(code)
        for first, words in self._runs(code, self.sum.word.extent - start):
            places = [self.walk.at(column, start + first) for column in tile]
            for place, parameter in itertools.product(places, self.sum.parameters):
                code.evaluate(place(parameter))
            chains = [self._zeroed(code) for _ in range(self._subtotals)]
            for word in words:
                self._fetch(code, tile, start + word)
                for field, chain in zip(range(self.fields), itertools.cycle(chains or [totals])):
                    weights = [self._weight(c, start + first, start + word, field) for c in tile]
                    code.assign(
                        _accumulated(total, staged[self._offset(i, word, field)], weights[n])
                        for (i, n), total in chain.items()
                    )
            for (i, n), total in totals.items() if chains else ():
                subtotal = _add(chains[0][i, n], chains[1][i, n]) if chains[1:] else chains[0][i, n]
                code.assign([_accumulated(total, subtotal, places[n](self._late_scale))])
        return totals

    def _runs(self, code: SimdCode, stop: Index) -> Iterator[tuple[Index, Iterable[Index]]]:
        """Loops over a slice's runs. Gives each one's first word, and a loop over its words."""
        walk, size = self.walk, Index.of(self.words)
        if walk.is_along_depth and not self.sum.group:
            yield Index.of(0), code.vectors(self.lane, size, stop)
        elif walk.is_along_depth:
            yield from ((word, [word]) for word in code.vectors(self.lane, size, stop))
        else:
            run = Axis.fresh(self.words // walk.run)
            with code.loop(run, stop.ceil_div(walk.run)):
                yield run.index * walk.run, self._words(code, run.index * walk.run, stop)

    def _words(self, code: SimdCode, first: Index, stop: Index) -> Iterator[Index]:
        word, is_whole = Axis.fresh(self.walk.run), self.sum.word.extent.exact_div(self.walk.run)
        with code.loop(word, None if is_whole else stop - first):
            yield first + word

    def _weight(self, column: Index, first: Index, word: Index, field: int) -> Value:
        """Of a run that begins at the word `first`, and without a scale that comes late."""
        weight, place = self.sum.fields[field], self.walk.at(column, first)
        value = level_of(weight, self.walk.at(column, word), place)
        scale, offset = (each and as_float32(place(each)) for each in (weight.scale, weight.offset))
        if scale and offset:
            return apply("fma", value, scale, offset)
        if scale and not self.is_scaled_late:
            return apply("mul", value, scale)
        return _add(value, offset) if offset else value

    def _fetch(self, code: SimdCode, tile: Sequence[Index], word: Index) -> None:
        """Load a tile's words, and prefetch those of a later one."""
        walk, itemsize = self.walk, self.sum.load.tensor.itemsize
        ahead = Index.of((STRIDED_AHEAD_BYTES if walk.is_strided else AHEAD_BYTES) // itemsize)
        if walk.is_along_depth:
            ahead = self.sum.load.offset.stride(walk.columns[-1]) * walk.abreast
        for column in tile:
            words = walk.at(column, word)(self.sum.load)
            code.evaluate(words)
            first = Substitution({lane_of(words) or self.lane: Index.of(0)})(words.offset)
            for line in range(0, self.lane.width, LINE_BYTES // itemsize):
                code.prefetch(words.tensor[first + ahead + line])

    def _zeroed(self, code: SimdCode) -> Totals:
        places = itertools.product(range(self.rows), range(self.walk.abreast))
        totals = {place: registers("total", "float32", self.lane) for place in places}
        code.assign((total, ZERO) for total in totals.values())
        return totals

    def _whole(self, code: SimdCode, total: Load) -> Value:
        """A column's sum, which may still be spread over the lanes."""
        if not self.walk.is_along_depth:
            return total
        for bit in reversed(range(self.lane.width.bit_length() - 1)):
            other = apply("shuffle", total, Const(1 << bit, "int32"), dtype="float32")
            code.assign([(total, _add(total, other))])
        return total.tensor[0]


def _add(one: Value, other: Value) -> Value:
    return apply("add", one, other)


def _accumulated(total: Load, one: Value, other: Value) -> Assignment:
    return total, _add(total, apply("mul", one, other))
