"""Attention with an online softmax: the scores of a few queries and keys at a time, never stored.

Vectors run along the queries. A softmax over the keys is then elementwise, and both products
broadcast their left operand:

    scores[key, query]    = sum(d: K[key, d] * Q[d, query])
    outputs[feature, query] += sum(key: V[feature, key] * weights[key, query])

Under a mask of positions, a panel of queries takes only the keys that some of them can see.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from fusetir.analysis import attention
from fusetir.analysis.accesses import in_memory_order, largest, points
from fusetir.analysis.attention import ONE
from fusetir.analysis.bands import Band, find_band
from fusetir.backends.cpu.components.multiplying import (
    VECTORS,
    Element,
    multiply,
    multiplying_cycles,
    tile_heights,
)
from fusetir.backends.cpu.components.operands import LeftOperand, RightOperand
from fusetir.backends.cpu.components.runs import cycles_of_vector
from fusetir.backends.cpu.components.staging import TRANSPOSING_CYCLES, Span, fill, stage_transposed
from fusetir.backends.cpu.template import Template
from fusetir.backends.template import TileChoices
from fusetir.codegen.simd.code import SimdCode
from fusetir.codegen.simd.frames import registers, scratch
from fusetir.codegen.simd.lanes import Lane, placed
from fusetir.ir.index import Axis, Index, flatten, volume
from fusetir.ir.node import Node, Substitution, derived
from fusetir.ir.values import (
    FALSE,
    Const,
    Load,
    Tensor,
    Value,
    all_of,
    apply,
    at_least,
    below,
    declared_as,
    least,
    loads_in,
)
from fusetir.partition.backend import Candidate
from fusetir.report import Reason

KEYS = 128, 64, 256
"""In a slice, about. The first is the best unless measurement shows otherwise."""
MOST_PANELS = 8
"""Of queries in a task, which share the staging of the keys and the values."""
SOFTMAX_CYCLES = 12.0
ZERO = Const(0, "float32")


class Attention(Template):
    """A tile is `keys` keys by two vectors of queries."""

    name = "attention"

    def why_not(self) -> Reason | None:
        return None if self.anatomy.attention else Reason("not-attention", "it is not attention")

    def candidates(self) -> Iterator[Candidate]:
        found, keys = self.found, points(self.found.output.axes)
        scoring = cycles_of_vector(self._scoring, found.queries, self.lane.width, self.device)
        each_key = VECTORS * (scoring + SOFTMAX_CYCLES) + sum(
            multiplying_cycles(rows, length) * -(-other // rows) / keys
            for rows, length, other in (
                (self.key_rows, points(found.dot.axes), keys),
                (self.feature_rows, keys, points(found.features)),
            )
        )
        ends = VECTORS * TRANSPOSING_CYCLES * (points(found.dot.axes) + points(found.features))
        panels = points(found.batch) * self.panels.typical
        seen = min(keys, self.band.typical_width(1 / 2) + self.lane.width) if self.band else keys
        for rank, size in enumerate(dict.fromkeys(map(self._slice, KEYS))):
            cycles = panels * (seen * each_key + ends) * (1 + rank / 50)
            yield self.priced({"keys": size}, cycles, tasks=panels)

    def blocks(self, tile: TileChoices) -> Index:
        return volume(self.found.batch) * self.panels.ceil_div(self.panels_in_a_task)

    def write(self, code: SimdCode, tile: TileChoices) -> None:
        _Writer(code, self, tile["keys"]).write()

    @derived
    def found(self) -> attention.Attention:
        assert self.anatomy.attention is not None
        return self.anatomy.attention

    @derived
    def band(self) -> Band | None:
        return find_band(self.found)

    @derived
    def lane(self) -> Lane:
        return Lane.of(self.device.lanes_of("float32"))

    @derived
    def panels(self) -> Index:
        return volume(self.found.queries).ceil_div(VECTORS * self.lane.width)

    @derived
    def panels_in_a_task(self) -> int:
        """Fewer where the cores would otherwise get unequal shares."""
        batch, panels = volume(self.found.batch).constant or 1, max(self.panels.typical, 1)

        def time(count: int) -> float:
            return -(-batch * -(-panels // count) // self.device.cores) * (count + 1 / 4)

        return min(range(min(panels, MOST_PANELS), 0, -1), key=time)

    @derived
    def key_rows(self) -> int:
        return self._height(points(self.found.output.axes), points(self.found.dot.axes))

    @derived
    def feature_rows(self) -> int:
        return self._height(points(self.found.features), KEYS[0])

    def _height(self, rows: int, depth: int) -> int:
        heights = tile_heights(self.device)
        return min(heights, key=lambda each: -(-rows // each) * multiplying_cycles(each, depth))

    def _slice(self, most: int) -> int:
        """Equal slices, made of whole tiles."""
        tiles = -(-points(self.found.output.axes) // self.key_rows)
        slices = -(-tiles // -(-most // self.key_rows))
        return -(-tiles // slices) * self.key_rows

    @derived
    def _scoring(self) -> list[Value]:
        found, (dot,) = self.found, self.found.dot.results
        given = Substitution({dot: scratch("scores", dot.dtype, 1)[flatten(found.queries[-1:])]})
        return [
            given(value) for value in ((self.band or found).score, found.counted, found.applied)
        ]


class _Writer:
    def __init__(self, code: SimdCode, template: Attention, keys: int) -> None:
        self.code, self.template, self.found = code, template, template.found
        self.lane, self.width, self.keys = template.lane, VECTORS * template.lane.width, keys
        self.band = template.band
        self.panel = Axis.fresh(template.panels_in_a_task)
        self.queries = template.panels_in_a_task * self.width
        self.depth = in_memory_order(self.found.dot.axes, largest(loads_in([self.found.key])))
        self.features = _padded(points(self.found.features), template.feature_rows)
        self.scores = scratch("scores", "float32", keys * self.width)
        self.outputs = scratch("outputs", "float32", self.features * self.queries)
        self.peaks, self.totals, self.scales = (
            scratch(name, "float32", self.queries) for name in ("peaks", "totals", "scales")
        )

    def write(self) -> None:
        code, found, device = self.code, self.found, self.template.device
        task = Axis.fresh(self.template.panels.ceil_div(self.template.panels_in_a_task))
        part = Axis.fresh(found.output.length.ceil_div(self.keys))
        depth = Span.of(self.depth, Index.of(0), points(self.depth))
        features = Span(found.features, Index.of(0), self.features, volume(found.features))
        with code.each((*found.batch, task)):
            start = self._in_balanced_order(task) * self.queries
            end = least(volume(found.queries), start + self.queries)
            queries = Span(found.queries, start, self.queries, end)
            operand = RightOperand(found.query, depth.axes, found.queries, "float32", device)
            query = operand.stage(code, depth, queries)
            self._start()
            first, stop = self._reach(start, end - 1)
            with code.loop(part, (stop - first).ceil_div(self.keys)):
                at = part.index * self.keys
                at = at if first.constant == 0 else code.named(first + at, found.output.length)
                keys = Span(found.output.axes, at, self.keys, stop)
                key, value = (
                    LeftOperand(source, rows.axes, columns.axes, "float32", device).stage(
                        code, rows, columns
                    )
                    for source, rows, columns in (
                        (found.key, keys, depth),
                        (found.value, features, keys),
                    )
                )
                for seen, is_interior in self._panels(queries, keys):
                    self._compute_scores(key, query, seen, depth)
                    self._turn_into_weights(queries, seen, is_interior)
                    self._add_values(value, seen)
            self._store(queries)

    def _in_balanced_order(self, task: Axis) -> Index:
        """Threads take runs of tasks. Under a mask, short ones alternate with long ones."""
        if self.band is None:
            return task.index
        pair, is_second = task.index // 2, task.index % 2
        return self.code.named(pair + is_second * (task.extent - 1 - pair * 2), task.extent)

    def _reach(self, first: Index, last: Index) -> tuple[Index, Index]:
        """The start and the stop of the keys for these queries, and those between them."""
        if self.band is None:
            return Index.of(0), self.found.output.stop
        return self.band.reach(first, last)

    def _panels(self, queries: Span, keys: Span) -> Iterator[tuple[Span, Value]]:
        """Loops over those that see any of `keys`. Gives which, and whether none is masked."""
        with self.code.loop(self.panel, queries.count.ceil_div(self.width)):
            if self.band is None:
                yield keys, FALSE
                return
            first = queries.start + self.panel.index * self.width
            ends = first, least(first + self.width, queries.end) - 1
            (start, stop), (low, high) = self.band.reach(*ends), self.band.interior(*ends)
            seen = replace(keys, end=least(stop, keys.end))
            end = seen.start + seen.count
            with self.code.when(all_of([below(start, end), at_least(seen.count, 1)])):
                yield seen, all_of([at_least(seen.start, low), at_least(high, end)])

    def _start(self) -> None:
        floor = declared_as("float32", self.found.peak.inits[0])
        for tensor, value in (self.peaks, floor), (self.totals, ZERO), (self.outputs, ZERO):
            fill(self.code, tensor[0], tensor.size.typical, value, self.lane)

    def _compute_scores(self, key: Element, query: Element, keys: Span, depth: Span) -> None:
        rows = self.template.key_rows
        tile, left = Axis.fresh(self.keys // rows), self.panel.index * self.width
        with self.code.loop(tile, keys.count.ceil_div(rows)):
            top = tile.index * rows
            totals = multiply(
                self.code,
                lambda i, d: key(top + i, d),
                lambda d, j: query(d, left + j),
                (rows, self.lane, "float32"),
                (depth.size, depth.count),
            )
            self.code.assign((self._score(top + i, j), total) for (i, j), total in totals.items())

    def _turn_into_weights(self, queries: Span, keys: Span, is_interior: Value) -> None:
        code, found, lane = self.code, self.found, Lane.of(self.width)
        within = self.panel.index * self.width + lane
        peak, total = (registers(name, "float32", lane) for name in ("peak", "total"))
        code.assign([(peak, self.peaks[within]), (total, ZERO)])
        masks = {
            m: scratch("mask", "float32", self.keys * self.width)
            for m in (found.counted, found.applied)
            if m is not ONE
        }
        if self.band is not None:
            with code.when(is_interior):
                self._adjust_scores(self.band.score, masks, peak, queries, keys)
        with code.when(apply("not", is_interior)):
            self._adjust_scores(found.score, masks, peak, queries, keys)
        code.evaluate(peak)
        number = Axis.fresh(self.keys)
        with code.loop(number, keys.count):
            score = self._score(number.index, lane.index)
            weight = apply("tirx.exp", apply("sub", score, peak))
            counted, applied = (
                weight if mask is ONE else apply("mul", weight, masks[mask][score.offset])
                for mask in (found.counted, found.applied)
            )
            code.assign([(score, applied), (total, apply("add", total, counted))])
        scale = apply("tirx.exp", apply("sub", self.peaks[within], peak))
        grown = apply("fma", self.totals[within], scale, total)
        code.assign(
            [(self.scales[within], scale), (self.peaks[within], peak), (self.totals[within], grown)]
        )

    def _adjust_scores(
        self, score: Value, masks: Mapping[Value, Tensor], peak: Load, queries: Span, keys: Span
    ) -> None:
        """Put `score` in the place of each dot product, raise `peak`, and compute the masks."""
        code, lane, (dot,) = self.code, Lane.of(self.width), self.found.dot.results
        query = queries.start + self.panel.index * self.width + lane
        for key in keys.points(code):
            held = self._score(key, lane.index)
            given: dict[Node, Node] = {dot: declared_as(dot.dtype, held)}
            place = placed((self.found.queries, query), given=given)
            adjusted = declared_as("float32", place(score))
            weights = [(t[held.offset], declared_as("float32", place(m))) for m, t in masks.items()]
            with code.where(below(query, queries.end)):
                # A NaN need not win the maximum: it reaches the total through its own weight.
                code.assign([(held, adjusted), (peak, apply("max", adjusted, peak)), *weights])

    def _add_values(self, value: Element, keys: Span) -> None:
        rows = self.template.feature_rows
        tile, left = Axis.fresh(self.features // rows), self.panel.index * self.width
        with self.code.loop(tile):
            top = tile.index * rows
            totals = multiply(
                self.code,
                lambda i, k: value(top + i, k),
                self._score,
                (rows, self.lane, "float32"),
                (self.keys, keys.count),
            )
            outputs = {at: self._output(top + at[0], left + at[1]) for at in totals}
            self.code.assign(
                (output, apply("fma", output, self.scales[left + at[1]], totals[at]))
                for at, output in outputs.items()
            )

    def _store(self, queries: Span) -> None:
        code, found, lane = self.code, self.found, self.lane
        features = Span.of(found.features, Index.of(0), points(found.features))
        pitch = _padded(features.size, lane.width)
        turned = scratch("turned", "float32", self.queries * pitch)
        query, feature = Axis.fresh(self.queries), Axis.fresh(features.size)
        # With no keys at all the sum is empty, and so 0; with all of them masked it is 0 / 0.
        sums = self._output(feature.index, query.index)
        has_keys = at_least(found.output.stop, 1)
        output = apply("select", has_keys, apply("div", sums, self.totals[query]), sums)
        rows, columns = (Span.of([a], Index.of(0), a.extent.typical) for a in (query, feature))
        stage_transposed(code, output, rows, columns, lambda i, j: turned[i * pitch + j], lane)
        for row in queries.points(code):
            for column, _ in features.vectors(code, lane):
                held = turned[row * pitch + column], self.peaks[row], self.totals[row]
                results = (each.results[0] for each in (found.output, found.peak, found.total))
                given = {r: declared_as(r.dtype, h) for r, h in zip(results, held, strict=True)}
                place = placed((found.features, column), given=given)
                code.assign((place(s.target), place(s.value)) for s in self.template.kernel.stores)

    def _score(self, key: Index, query: Index) -> Load:
        return self.scores[key * self.width + query]

    def _output(self, feature: Index, query: Index) -> Load:
        panel = query // self.width
        return self.outputs[(panel * self.features + feature) * self.width + query % self.width]


def _padded(count: int, step: int) -> int:
    return -(-count // step) * step
