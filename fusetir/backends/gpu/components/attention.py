"""Attention in one kernel, with the scores never leaving registers: what both kinds share.

Each warp takes 16 or 32 queries, and the block goes through the keys a slice at a time. For each
slice a warp computes scores, raises its running maximum, rescales what it has summed so far, and
adds the new weights times the values. Four neighbouring lanes share every eighth row, and take
turns along them: the layout of the tensor cores' results.

Under a mask of positions, the block takes only the slices that some of its queries can see.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fusetir.analysis.accesses import points
from fusetir.analysis.attention import ONE, Attention
from fusetir.analysis.bands import Band, find_band, with_positions_outermost
from fusetir.analysis.casts import narrowest, widened
from fusetir.backends.gpu.components.slices import ROW_LANES, result_layout
from fusetir.backends.gpu.counting import VectorWork, work_of_stores
from fusetir.backends.gpu.machine import Work
from fusetir.backends.gpu.template import Grid, Template
from fusetir.backends.template import TileChoices
from fusetir.codegen.code import Code
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.codegen.layouts import Layout, Span, across
from fusetir.codegen.tiles import write_tile
from fusetir.ir.dtypes import is_narrow
from fusetir.ir.index import Axis, Index, unflatten, volume
from fusetir.ir.node import Substitution, derived, walk
from fusetir.ir.reductions import Operator
from fusetir.ir.safety import divides_integers
from fusetir.ir.values import (
    FALSE,
    Accuracy,
    Const,
    FromIndex,
    Load,
    Op,
    Value,
    all_of,
    apply,
    at_least,
    declared_as,
    least,
    loads_in,
)
from fusetir.report import Reason

WARP_QUERIES = 16
"""The fewest."""
FEATURE_STEP = 16
"""Features are padded to a multiple of this."""
SOFTMAX_INSTRUCTIONS = 6
"""For each score: the maximum, the subtraction, the exponential and the sum."""
MOST_IN_SECTION = 16
"""Heads whose blocks run together. The second-level cache holds 16 with 4,096 keys of 128."""
ZERO, MINUS_INFINITY = Const(0, "float32"), Const(-math.inf, "float32")
LOW_FLOOR = -1e38
"""Of a peak, which no score that counts is below, scaled or not."""
HEAD_TOO_LARGE = Reason("head-too-large", "a head does not fit a warp's registers")


class AttentionTemplate(Template):
    """A tile is `queries` for a block, and `keys` at a time. `grid.y` runs over the warps."""

    family = "attention"
    shares_lines = True

    def why_not(self) -> Reason | None:
        if self.anatomy.attention is None:
            return Reason("not-attention", "it is not attention")
        if not self.device.runs_attention:
            return Reason("no-warps", "the target lacks the warps or the shared memory for it")
        return None

    def blocks(self, tile: TileChoices) -> Index:
        return volume(self.found.batch) * self._tiles(tile)

    def place(self, code: Code, block: Axis, tile: TileChoices) -> tuple[dict[Axis, Index], Span]:
        """The block's point of the batch, and its queries.

        Under a mask, the batch goes in sections, and in each the longest blocks start first.
        """
        batch, most = volume(self.found.batch), MOST_IN_SECTION if self.band else 1
        size = next(n for n in range(most, 0, -1) if batch.exact_div(n) is not None)
        counts = batch // size, self._tiles(tile), Index.of(size)
        section, number, member = unflatten(block.index, list(map(Axis.fresh, counts))).values()
        if self.band and self.band.typical_width(0) <= self.band.typical_width(1):
            number = counts[1] - 1 - number
        point = unflatten(_named(code, section * size + member, batch), self.found.batch)
        at_batch = {axis: _named(code, index, axis.extent) for axis, index in point.items()}
        return at_batch, Span(self.found.queries, _named(code, number, counts[1]) * tile["queries"])

    @derived
    def found(self) -> Attention:
        assert self.anatomy.attention is not None
        return with_positions_outermost(self.anatomy.attention)

    @derived
    def band(self) -> Band | None:
        return find_band(self.found)

    @property
    def on_tensor_cores(self) -> bool:
        return self.found.for_cores is not None and self.device.has_tensor_cores

    @property
    def reads_a_mask(self) -> bool:
        return bool(self._scoring.loaded)

    @derived
    def is_quick(self) -> bool:
        """Whether the weights need only the accuracy of half precision."""
        is_half = all(is_narrow(load.dtype) for load in loads_in([self.found.value]))
        return is_half or self.found.for_cores is not None

    @derived
    def scaled(self) -> tuple[Value, float] | None:
        """The score of a key that is not hidden, as a value and the fraction that multiplies it.

        Such values are compared as they are, and the fraction joins a constant in the exponential.
        """
        band, (floor,) = self.band, self.found.peak.inits
        has_other_scores = band is not None and (band.is_finite or len(band.cases) > 1)
        if has_other_scores or not self.is_quick:
            return None
        match narrowest((band or self.found).score), floor:
            case Op("mul", (value, Const(scale))), Const(lowest) if lowest <= LOW_FLOOR:
                return (widened(value), scale) if 0 < scale < 1 else None
        return None

    def work(self, keys: int, each_slice: Work, warp_queries: int = WARP_QUERIES) -> Work:
        """Of one thread, given what it does in each slice to fetch and multiply."""
        found, share = self.found, warp_queries / CUDA_WARP
        outputs, length = padded(found.features) * share, found.output.length.typical
        # Each score and each output is dealt with by itself, so none waits for another.
        count = outputs + keys * share * SOFTMAX_INSTRUCTIONS
        rescaling = Work(count, multiply_adds=count, exchanges=4)
        turn = each_slice.plus(rescaling).plus(Work(waits=self.reads_a_mask))
        turn = turn.plus(self._scoring.work(ROW_LANES), keys * share / 2)
        storing = work_of_stores(self.kernel.stores, found.queries + found.features, 2)
        once = Work(waits=1).plus(storing.work(ROW_LANES), outputs / 2)
        if self.band is not None:
            # The slice at the edge is computed whole.
            length = min(length, self.band.typical_width(1 / 2) + keys // 2)
        return once.plus(turn, -(-length // keys))

    def _tiles(self, tile: TileChoices) -> Index:
        return volume(self.found.queries).ceil_div(tile["queries"])

    @derived
    def _scoring(self) -> VectorWork:
        found = self.found
        values = [
            self.scaled[0] if self.scaled else (self.band or found).score,
            found.counted,
            found.applied,
        ]
        return VectorWork(values, found.queries + found.output.axes, 2)


def padded(features: Sequence[Axis]) -> int:
    return -(-points(features) // FEATURE_STEP) * FEATURE_STEP


def shuffled(register: Value, distance: Value) -> Value:
    return apply("shuffle", register, distance, dtype="float32")


@dataclass(frozen=True)
class Turns:
    """The slices of keys that a block takes, one at each step."""

    first: Index
    count: Index


class AttentionWriter:
    """Subclasses fetch the operands and do the two products."""

    def __init__(
        self,
        code: Code,
        grid: Grid,
        template: AttentionTemplate,
        tile: TileChoices,
        feature_lanes: int,
        key_lanes: int = 2,
    ) -> None:
        self.code, self.grid, self.kernel = code, grid, template.kernel
        self.found, self.band, self.keys = template.found, template.band, tile["keys"]
        self.scaled, self.is_quick = template.scaled, template.is_quick
        self.at_batch, self.queries = template.place(code, grid.block, tile)
        self.key_stop = Substitution(self.at_batch)(self.found.output.stop)
        self.slices = self.found.output.length.ceil_div(self.keys)
        first = Index.of(self.queries.start)
        self.ends = first, least(first + tile["queries"], volume(self.found.queries)) - 1
        """The block's first and last query."""

        rows = tile["queries"] * ROW_LANES // points([grid.x, grid.y])
        self.row = Axis.fresh(rows)
        self.score_layout = self.layout(self.keys, key_lanes)
        self.output_layout = self.layout(padded(self.found.features), feature_lanes)
        self.scores = self.score_layout.allocate(code, "score", "float32")
        self.outputs = self.output_layout.allocate(code, "output", "float32")
        self.peak, self.total = map(self._for_each_row, ("peak", "total"))

    def start(self, turns: Turns) -> None:
        """Fetch the queries, and prepare for the first slice."""
        raise NotImplementedError

    def compute_scores(self, turns: Turns, step: Index) -> None:
        """Add the dot products for the step's slice to `scores`."""
        raise NotImplementedError

    def add_values(self, step: Index) -> None:
        """Add `scores`, which now hold weights, times the slice's values to `outputs`."""
        raise NotImplementedError

    def write(self) -> None:
        code, place = self.code, Substitution(self.at_batch)
        reach = interior = Index.of(0), self.found.output.stop
        if self.band is not None:
            reach, interior = self.band.reach(*self.ends), self.band.interior(*self.ends)
        start, stop, low, high = map(place, reach + interior)
        turns = Turns(start // self.keys, stop.ceil_div(self.keys) - start // self.keys)
        for bound in turns.first, turns.count, low, high:
            code.evaluate(bound)
        self.fill(self.peak, self.found.peak.inits[0])
        self.fill(self.total, ZERO)
        self.fill(self.outputs, ZERO)
        with code.when(at_least(turns.count, 1)):
            self.start(turns)
        step = Axis.fresh(self.slices)
        with code.loop(step, turns.count):
            turn = self.turn_at(turns, step.index)
            self.fill(self.scores, ZERO)
            self.compute_scores(turns, step.index)
            is_within = at_least(turn * self.keys, low), at_least(high, (turn + 1) * self.keys)
            self._turn_into_weights(self._adjust_scores(turn, all_of(is_within)))
            self.add_values(step.index)
        self._across_row("add", self.total)
        self._store()

    def fill(self, registers: Load, value: Value) -> None:
        """Assign at every point of the axes that pick `registers`."""
        axes = (atom for atom in registers.offset.children if isinstance(atom, Axis))
        with self.code.unrolled(*axes):
            self.code.assign([(registers, value)])

    def turn_at(self, turns: Turns, step: Index) -> Index:
        return _named(self.code, turns.first + step, self.slices)

    def keys_of(self, turn: Index) -> Span:
        return Span(self.found.output.axes, turn * self.keys, self.key_stop)

    def layout(self, columns: int, lanes: int) -> Layout:
        warps = across(self.grid.y), across()
        return result_layout(self.grid, warps, self.row, columns, lanes)

    def _for_each_row(self, name: str) -> Load:
        return self.code.array(name, "float32", points([self.row]))[self.row]

    def _adjust_scores(self, turn: Index, is_interior: Value) -> dict[Value, Load]:
        """Scale and mask each dot product, and return where the masks of the weights are.

        A key that does not exist scores minus infinity. An interior slice has no such key, and none
        that is hidden by its position.
        """
        code, found, (dot,) = self.code, self.found, self.found.dot.results
        masks = [mask for mask in dict.fromkeys((found.counted, found.applied)) if mask is not ONE]
        score = self.score_layout.allocate(code, "adjusted", "float32")
        held = [self.score_layout.allocate(code, "mask", "float32") for _ in masks]
        tile, place = self.score_layout.over((self.queries, self.keys_of(turn)), self.at_batch)
        known = Substitution({dot: declared_as(dot.dtype, self.scores)})
        at_edge, within = (
            [(at, place(known(value))) for at, value in zip([score, *held], values, strict=True)]
            for values in ([each, *masks] for each in self._scores())
        )
        needs_guards = _may_fault([value for _, value in within])
        if needs_guards and self.band is None:
            is_interior = FALSE
        for condition, assignments, is_guarded in (
            (is_interior, within, needs_guards),
            (apply("not", is_interior), at_edge, True),
        ):
            with code.when(condition):
                for at, _ in assignments if is_guarded else ():
                    self.fill(at, MINUS_INFINITY if at is score else ZERO)
                write_tile(code, tile if is_guarded else replace(tile, limits=()), assignments)
        self.fill(self.scores, score)
        return dict(zip(masks, held, strict=True))

    def _scores(self) -> tuple[Value, Value]:
        """What stands for the score in `scores` and `peak`: at an edge, and in the interior."""
        if self.scaled is None:
            return self.found.score, (self.band or self.found).score
        unscaled, is_hidden = self.scaled[0], apply("eq", self.found.score, MINUS_INFINITY)
        return apply(
            "select", is_hidden if self.band else FALSE, MINUS_INFINITY, unscaled
        ), unscaled

    def _weight(self, score: Value) -> Value:
        excess = apply("sub", score, self.peak)
        if self.scaled is not None:
            bits = Const(self.scaled[1] * math.log2(math.e), "float32")
            return apply("tirx.exp2", apply("mul", excess, bits))
        accuracy = Accuracy.QUICK if self.is_quick else Accuracy.CLOSE
        return apply("tirx.exp", excess, accuracy=accuracy)

    def _true_peak(self) -> Value:
        if self.scaled is None:
            return self.peak
        scaled = apply("mul", self.peak, Const(self.scaled[1], "float32"))
        return apply("select", apply("eq", self.peak, self.found.peak.inits[0]), self.peak, scaled)

    def _turn_into_weights(self, masks: Mapping[Value, Load]) -> None:
        code = self.code
        old, scale = map(self._for_each_row, ("old_peak", "scale"))
        self.fill(old, self.peak)
        # A NaN need not win the maximum: it reaches the total through its own weight.
        cheapest = "max_or_nan" if code.device.has_nan_extrema else "max"
        with code.unrolled(*self.score_layout.registers):
            code.assign([(self.peak, apply(cheapest, self.scores, self.peak))])
        self._across_row("max", self.peak)
        self.fill(scale, self._weight(old))
        for registers in self.total, self.outputs:
            self.fill(registers, apply("mul", registers, scale))
        weight = self._weight(self.scores)
        counted, applied = (
            weight if mask is ONE else apply("mul", weight, masks[mask])
            for mask in (self.found.counted, self.found.applied)
        )
        with code.unrolled(*self.score_layout.registers):
            code.assign([(self.scores, applied), (self.total, apply("add", self.total, counted))])

    def _across_row(self, operator: str, register: Load) -> None:
        for distance in 1, 2:
            theirs = shuffled(register, Const(distance, "int32"))
            self.fill(register, Operator(operator).combine([register], [theirs])[0])

    def _store(self) -> None:
        found = self.found
        # With no keys at all the sum is empty, and so 0; with all of them masked it is 0 / 0.
        has_keys = at_least(self.key_stop, 1)
        output = apply("select", has_keys, apply("div", self.outputs, self.total), self.outputs)
        pairs = (found.output, output), (found.peak, self._true_peak()), (found.total, self.total)
        known = {r.results[0]: declared_as(r.results[0].dtype, value) for r, value in pairs}
        stores = self.kernel.mapped(Substitution(known)).stores
        outputs = [store for store in stores if found.features[0] in store.axes]
        spans = self.queries, Span(found.features)
        self.output_layout.store(self.code, outputs, spans, self.at_batch)
        # Of the lanes that share a row, the first stores its statistics.
        statistics = [store for store in stores if store not in outputs]
        spans = self.queries, Span(())
        self.layout(ROW_LANES, 1).store(self.code, statistics, spans, self.at_batch)


def _named(code: Code, index: Index, extent: Index) -> Index:
    """A count of blocks or slices that is known to be within `extent`, in a form that says so."""
    if index.constant is not None:
        return index
    axis, held = Axis.fresh(extent), code.array("position", "int32", 1)[0]
    code.assign([(held, FromIndex(index, "int32"))])
    code.known[axis] = code.evaluate(held)
    return axis.index


def _may_fault(values: Sequence[Value]) -> bool:
    """At a query or a key that does not exist."""
    in_memory = (load for load in loads_in(values) if load.tensor.scope != "local")
    return any(in_memory) or any(map(divides_integers, walk(values)))
