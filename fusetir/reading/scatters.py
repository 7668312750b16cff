"""Makes a loop parallel that updates elements at indices from data, which may repeat.

    for u < U, w < W:
        y[index[u], w] += x[u, w]

The updates are sorted by their *key*, the place that they go to. One thread then takes all those of
one key and one `w`, in the loop's order. So the work is about U log U + U W, whatever the size of
`y`, and every run gives the same bits. An update whose index is out of range is dropped.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from fusetir.ir.index import Axis, Index, flatten, unflatten, volume
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.node import Substitution, free_in
from fusetir.ir.reductions import Operator, Recurrence, Reduction, State
from fusetir.ir.safety import branch, in_turn
from fusetir.ir.values import (
    FALSE,
    FromIndex,
    Load,
    Value,
    all_of,
    apply,
    at_least,
    below,
    choose,
    loads_in,
)
from fusetir.reading.distinctness import determined_by, is_one_to_one
from fusetir.reading.expressions import Write
from fusetir.reading.folds import as_operator
from fusetir.reading.loops import Nest
from fusetir.reading.positions import POSITION, at, clamped, element_of, position_of
from fusetir.reading.sorting import Sorted, count_leading, sort

MOST_UNSORTED = 16
"""Updates that each thread can look through in less time than a launch takes."""
MOST_UNCHUNKED = 256
"""Updates that one thread may have to take in, if all have one key."""
OPEN_CHUNK = 256
"""The length of a chunk, where the number of updates is symbolic."""


def as_scatters(nest: Nest, writes: Mapping[Load, Write]) -> list[Kernel] | None:
    """The stages, if each step updates each target from its old value and from other tensors."""
    if nest.inits or any(map(nest.is_ragged, nest.loops)):
        return None
    written = {target.tensor for target in writes}
    for target, write in writes.items():
        loads = [*loads_in([*nest.conditions, write.condition, *target.indices])]
        loads += (load for load in loads_in([write.value]) if load is not target)
        is_scattered = any(index.reads_memory and index.free for index in target.indices)
        if not is_scattered or any(load.tensor in written for load in loads):
            return None
    return [stage for each in writes.items() for stage in _Scatter(nest, *each).stages()]


class _Scatter:
    def __init__(self, nest: Nest, target: Load, write: Write) -> None:
        self.target, self.value = target, write.value
        # Points of these axes never meet. The other loops count the updates.
        self.apart = determined_by(target.indices)
        self.steps = [axis for axis in nest.loops if axis not in self.apart]
        self.update = Axis.fresh(volume(self.steps))
        self.keyed = {
            dimension: Axis.fresh(extent)
            for dimension, extent in enumerate(target.tensor.shape)
            if not is_one_to_one(target.indices[dimension])
        }
        self.places = volume(self.keyed.values())
        conditions = [*nest.conditions, write.condition]
        self.key = self._at_update(self.update.index, self._key(conditions))
        self.rows = [a for a in nest.loops if a in self.apart and a in self.key.free]
        self.outer = free_in(target.indices[: max(self.keyed)])
        self.loops = [axis for axis in nest.loops if axis in self.apart]

    def stages(self) -> list[Kernel]:
        count = self.update.extent.constant
        if count is not None and count <= MOST_UNSORTED:
            return [self._unsorted()] if count else []
        key = element_of("key", [*self.rows, self.update], self.key.dtype)
        keys = Kernel((Store((*self.rows, self.update), key, self.key),))
        ordered = sort(key, self.rows, self.update)
        applying = self._accumulate(ordered) if self._reads_target else [self._overwrite(ordered)]
        stages = [keys, *ordered.stages, *applying]
        return [s.with_axes({axis: (Axis.fresh(axis.extent),) for axis in s.axes}) for s in stages]

    @property
    def _reads_target(self) -> bool:
        return self.target in loads_in([self.value])

    def _key(self, conditions: Sequence[Value]) -> Value:
        """The position among the places, or their number for an update that is not made."""
        indices = {axis: self.target.indices[d] for d, axis in self.keyed.items()}
        has_wide = any(load.dtype.endswith("int64") for load in loads_in(indices.values()))
        most = self.places.bounds[1]
        dtype = POSITION if most < 2**31 or (most == math.inf and not has_wide) else "int64"
        in_range = all_of(
            test for axis, i in indices.items() for test in (at_least(i, 0), below(i, axis.extent))
        )
        place = FromIndex(Substitution(indices)(flatten(list(indices))), dtype)
        return branch(in_turn([*conditions, in_range]), place, FromIndex(self.places, dtype))

    def _unsorted(self) -> Kernel:
        """Of those with one key, the last overwrites, or the first takes in the others."""
        own, rival, other = self.update.index, *(Axis.fresh(self.update.extent) for _ in range(2))
        key = self.key

        def shares_key(update: Axis) -> Value:
            return apply("eq", Substitution({self.update: update.index})(key), key)

        def step(total: Value) -> Value:
            return choose(shares_key(other), self._updated(total, other.index), total)

        if self._reads_target:
            wins = below(rival.index, own)
            value = _in_order(self._place(key), other, other.extent, step)
        else:
            wins, value = below(own, rival.index), self._at_update(own, self.value)
        beats = apply("and", wins, shares_key(rival))
        search = Reduction(Operator("or"), (rival,), (rival.extent,), (FALSE,), (beats,))
        return self._stage(key, value, apply("not", search.results[0]))

    def _overwrite(self, ordered: Sorted) -> Kernel:
        value = self._at_update(self._origin(ordered, self.update.index), self.value)
        return self._stage(ordered.key, value, self._differs(ordered, self.update.index + 1))

    def _accumulate(self, ordered: Sorted) -> list[Kernel]:
        """The first update with each key takes in the others, and whole chunks of them at once."""
        start, count = self.update.index, self.update.extent
        is_first = self._differs(ordered, start - 1)
        ends = self._ends(ordered, is_first)
        stores, stop = [ends], clamped(ends.target, count + 1)
        total: Value = self._place(ordered.key)
        step = Axis.fresh(count)
        position, singles = start + step, stop - start
        operator = as_operator(self.value, self.target)
        if operator is not None and count.bounds[1] > MOST_UNCHUNKED:
            length = OPEN_CHUNK if count.constant is None else _near_root(count.constant)
            chunk, each = (Axis.fresh(count // length) for _ in range(2))
            stores.append(self._chunks(ordered, chunk, length, *operator))
            first = start.ceil_div(length)
            whole = Index.of(apply("max", position_of(stop // length - first), position_of(0)))
            partial = Substitution({chunk: first + each})(stores[-1].target)
            total = _in_order(total, each, whole, lambda t: _combined(operator[0], t, partial))
            is_past = at_least(position, first * length)
            position += apply("select", is_past, position_of(whole * length), position_of(0))
            singles -= whole * length
        origin = self._origin(ordered, position)
        total = _in_order(total, step, singles, lambda t: self._updated(t, origin))
        return [*(Kernel((store,)) for store in stores), self._stage(ordered.key, total, is_first)]

    def _ends(self, ordered: Sorted, is_first: Value) -> Store:
        """For the first of the sorted updates with each key, where the next key starts."""
        axes, count = (*self.rows, self.update), self.update.extent

        def is_not_later(other: Index) -> Value:
            return apply("le", at(ordered.key, other), ordered.key)

        found = count_leading(is_not_later, Index.of(0), count.constant, count)
        return Store(axes, element_of("end", axes, POSITION), found, is_first)

    def _chunks(self, ordered: Sorted, chunk: Axis, length: int, name: str, term: Value) -> Store:
        """The total of each chunk of sorted updates that all have one key."""
        axes, start, step = self._axes(chunk), chunk.index * length, Axis.fresh(length - 1)
        first, last = (at(ordered.key, start + n) for n in (0, length - 1))
        head, rest = (
            self._at_update(self._origin(ordered, position), term)
            for position in (start, start + step + 1)
        )
        total = _in_order(head, step, step.extent, lambda t: _combined(name, t, rest))
        is_uniform = apply("and", apply("eq", first, last), self._is_made(first))
        return Store(
            axes, element_of("partial", axes, total.dtype, widened=True), total, is_uniform
        )

    def _stage(self, key: Value, value: Value, is_responsible: Value) -> Kernel:
        condition = in_turn([self._is_made(key), is_responsible])
        return Kernel((Store(self._axes(self.update), self._place(key), value, condition),))

    def _axes(self, along: Axis) -> tuple[Axis, ...]:
        """In the order of the target's dimensions, so that neighbouring threads write together."""
        outer = [axis for axis in self.loops if axis in self.outer]
        return (*outer, along, *(axis for axis in self.loops if axis not in self.outer))

    def _place(self, key: Value) -> Load:
        point = unflatten(Index.of(key), list(self.keyed.values()))
        indices = enumerate(self.target.indices)
        return Load(
            self.target.tensor,
            tuple(point[self.keyed[d]] if d in self.keyed else index for d, index in indices),
        )

    def _is_made(self, key: Value) -> Value:
        return apply("lt", key, FromIndex(self.places, key.dtype))

    def _differs(self, ordered: Sorted, neighbour: Index) -> Value:
        """Whether the sorted key at `neighbour`, if there is one, is another."""
        exists = apply("and", at_least(neighbour, 0), below(neighbour, self.update.extent))
        same = in_turn([exists, apply("eq", at(ordered.key, neighbour), ordered.key)])
        return apply("not", same)

    def _origin(self, ordered: Sorted, position: Index) -> Index:
        return clamped(at(ordered.origin, position), self.update.extent)

    def _updated(self, total: Value, update: Index) -> Value:
        if (operator := as_operator(self.value, self.target)) is not None:
            return _combined(operator[0], total, self._at_update(update, operator[1]))
        return self._at_update(update, Substitution({self.target: total})(self.value))

    def _at_update(self, update: Index, value: Value) -> Value:
        return Substitution(unflatten(update, self.steps))(value)


def _in_order(start: Value, axis: Axis, limit: Index, step: Callable[[Value], Value]) -> Value:
    total = State(object(), start.dtype)
    return Reduction(Recurrence((total,)), (axis,), (limit,), (start,), (step(total),)).results[0]


def _combined(name: str, total: Value, term: Value) -> Value:
    return Operator(name).combine([total], [term])[0]


def _near_root(count: int) -> int:
    """With chunks of this length, a thread takes in about as many of them as single updates."""
    return 1 << (count.bit_length() - 1) // 2
