"""Reads a product's weights straight into the registers of the threads that multiply them.

With few rows each weight is used once, so passing it through shared memory would gain nothing. A
thread takes a few neighbouring *columns* and a *run* of neighbouring terms. It fetches once, in
vectors, each element that those need: for 32 terms of 4 bits, four words and one scale.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fusetir.analysis.accesses import VECTOR_BYTES, largest, points, vector_width
from fusetir.analysis.periods import period_of
from fusetir.analysis.quantised import MOST_CODES_IN_A_WORD
from fusetir.backends.gpu.counting import ADDRESS
from fusetir.backends.gpu.machine import LINE_BYTES, Work
from fusetir.codegen.code import Code
from fusetir.codegen.pairs import Placement
from fusetir.codegen.tiles import REGISTER_BYTES, Tile, write_fetch
from fusetir.ir.index import Axis, Index, flatten, unflatten, volume
from fusetir.ir.node import Substitution, derived
from fusetir.ir.values import Load, Value, least, loads_in


def terms_in_a_word(weight: Value, depth: Axis) -> int:
    """How many neighbouring terms come from one element of the weight's largest tensor."""
    word = _word_of(weight, depth)
    terms = 1 if word is None else period_of(word, [depth])
    return terms if 1 <= terms <= MOST_CODES_IN_A_WORD else 1


def longest_run(weight: Value, depth: Axis) -> int:
    """The terms in one vector of that tensor."""
    word = _word_of(weight, depth)
    return terms_in_a_word(weight, depth) * VECTOR_BYTES // (word.tensor.itemsize if word else 2)


def _word_of(weight: Value, depth: Axis) -> Load | None:
    return largest(load for load in loads_in([weight]) if depth in load.free)


def _is_constant_over(count: int, load: Load, axis: Axis) -> bool:
    """Whether each aligned `count` points of `axis` load the same element."""
    outer, inner = Axis.fresh(axis.extent.ceil_div(count)), Axis.fresh(count)
    return inner not in Substitution({axis: outer.index * count + inner})(load).free


@dataclass(frozen=True)
class _Fetch:
    """The distinct elements that one load of the weight takes, for a run of a group of columns."""

    load: Load
    """As the weight has it."""
    source: Load
    """In terms of `column` and `term`."""
    column: Axis
    term: Axis

    @derived
    def tile(self) -> Tile:
        step, lane = sorted((self.column, self.term), key=lambda a: vector_width(self.source, a))
        return Tile((step,), lane)

    @property
    def bytes(self) -> int:
        return points(self.tile.axes) * self.load.tensor.itemsize

    @property
    def instructions(self) -> int:
        return points(self.tile.axes) // vector_width(self.source, self.tile.lane)


class Stream:
    """What a thread fetches for `columns` columns and `run` terms of some weights."""

    def __init__(
        self, weights: Sequence[Value], axes: Sequence[Axis], depth: Axis, columns: int, run: int
    ) -> None:
        # A group of columns exists as a whole, and so can be read as a vector.
        together = columns if volume(axes).exact_div(columns) is not None else 1
        self.group, self.column = Axis.fresh(volume(axes) // together), Axis.fresh(together)
        self.own_group = Axis.fresh(columns // together)
        self.run, self.term = Axis.fresh(depth.extent.ceil_div(run)), Axis.fresh(run)
        point = unflatten(flatten((self.group, self.column)), axes)
        self.place = Substitution(point | {depth: flatten((self.run, self.term))})
        found = {load: self._fetch(self.place(load)) for load in _leaves(weights, {*axes, depth})}
        self.fetches = list(found.values())
        self.moving = [fetch for load, fetch in found.items() if depth in load.free]
        """Those that change along the sum. A scale for each channel does not."""

    @property
    def registers(self) -> int:
        """That one run takes."""
        sizes = (-(-each.bytes // REGISTER_BYTES) for each in self.moving)
        return points([self.own_group]) * sum(sizes)

    @property
    def is_turned(self) -> bool:
        """Whether neighbouring columns, and not terms, are neighbours in memory."""
        words = max(self.moving, key=lambda each: each.bytes, default=None)
        return words is not None and self._is_turned(words)

    def work(self, runs: int, groups: int) -> Work:
        """To fetch one run, in a warp whose threads have so many neighbouring runs and groups."""
        total = Work()
        for each in self.moving:
            beside, apart = (groups, runs) if self._is_turned(each) else (runs, groups)
            line = points([each.tile.lane]) * each.load.tensor.itemsize * beside
            lines = apart * -(-line // LINE_BYTES)
            count = each.instructions
            total = total.plus(Work(count * (1 + ADDRESS), count * lines, each.bytes))
        return Work().plus(total, points([self.own_group]))

    def _is_turned(self, fetch: _Fetch) -> bool:
        strides = [abs(fetch.source.offset.stride(a).typical) for a in (self.group, self.run)]
        return strides[0] < (strides[1] or math.inf)

    def _fetch(self, load: Load) -> _Fetch:
        distinct, at = [], {}
        for axis in self.column, self.term:
            size = points([axis])
            factors = (n for n in range(size, 0, -1) if size % n == 0)
            repeats = next(n for n in factors if _is_constant_over(n, load, axis))
            distinct.append(Axis.fresh(size // repeats))
            at[axis] = distinct[-1].index * repeats
        return _Fetch(load, Substitution(at)(load), *distinct)


def _leaves(weights: Sequence[Value], varying: set[Axis]) -> Iterator[Load]:
    """The loads that can be made ahead. One from a table must wait for its code."""
    for load in loads_in(weights):
        inner = loads_in(load.indices)
        if load.free & varying and not any(each.free & varying for each in inner):
            yield load


class StreamWriter:
    """A thread's registers for `steps` runs, and for as many that are on their way.

    A deeper queue would gain nothing. A warp counts its loads together, and so cannot wait for the
    oldest without waiting for them all.
    """

    def __init__(
        self, code: Code, stream: Stream, steps: int, first_column: Index, place: Substitution
    ) -> None:
        """`place` fixes the batch. A column past the last repeats the last, and is never stored."""
        self._code, self._stream, self._place, self._step = code, stream, place, Axis.fresh(steps)
        first = first_column // stream.column.extent
        self._group = least(first + stream.own_group, stream.group.extent - 1)
        self._current = {each: self._allocate(each) for each in stream.fetches}
        self._next = {each: self._allocate(each) for each in stream.moving}
        self._fetch({k: v for k, v in self._current.items() if k not in self._next}, {})

    def request(self, step: Index, run: Index) -> None:
        """Start to fetch a run, all of which must exist."""
        self._fetch(self._next, {self._step: step, self._stream.run: run})

    def receive(self, step: Index) -> None:
        """Make the run that was last requested the current one."""
        at = Substitution({self._step: step})
        for each, registers in self._next.items():
            with self._code.unrolled(self._stream.own_group, *each.tile.axes):
                self._code.assign([(at(self._current[each]), at(registers))])

    def at(self, step: Index, run: Index, column: Index, term: Index) -> Placement:
        """At a thread's column, and a term of its current run."""
        stream, held = self._stream, {}
        for each, registers in self._current.items():
            pairs = (each.column, stream.column), (each.term, stream.term)
            within = {own: axis.index // (axis.extent // own.extent) for own, axis in pairs}
            held[each.load] = Substitution(within)(registers)
        together = stream.column.extent
        point = {self._step: step, stream.run: run, stream.term: term}
        point |= {stream.own_group: column // together, stream.column: column % together}
        in_group, at_point = Substitution({stream.group: self._group}), Substitution(point)
        from_registers = Substitution(held)
        return lambda node: self._place(at_point(in_group(from_registers(stream.place(node)))))

    def _allocate(self, fetch: _Fetch) -> Load:
        step = (self._step,) if fetch in self._stream.moving else ()
        axes, tensor = (*step, self._stream.own_group, *fetch.tile.axes), fetch.load.tensor
        held = self._code.array("fetched", tensor.dtype, points(axes), widened=tensor.widened)
        return held[flatten(axes)]

    def _fetch(self, registers: Mapping[_Fetch, Load], point: dict[Axis, Index]) -> None:
        at = Substitution(point | {self._stream.group: self._group})
        with self._code.unrolled(self._stream.own_group):
            for each, target in registers.items():
                write_fetch(self._code, each.tile, at(target), self._place(at(each.source)))
