"""Makes a loop parallel in which several steps may write one element, and the last one counts.

for j < n:                         becomes        last = max(j if crosses(j) else -1 for j < n)
    if crosses(j): y = f(j)                       y = f(last) if last >= 0 else y
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from fusetir.ir.index import Axis, Index, unflatten, volume
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.node import Substitution
from fusetir.ir.reductions import Operator, Reduction
from fusetir.ir.safety import branch, is_in_bounds
from fusetir.ir.values import TRUE, Const, Value, apply, at_least
from fusetir.reading.positions import POSITION, at, clamped, element_of, position_of

_NOWHERE = Const(-1, POSITION)

LONGEST_SEARCH = 1024
"""Steps that are searched in one stage."""
PART = 32
"""Steps in each part of a longer search. The loads of a condition wait for each other, so a thread
should test only one vector of steps."""


def by_last_writer(store: Store, steps: Sequence[Axis]) -> list[Kernel]:
    """The stages for a store that is made at each point of `steps` in turn."""
    rows, count = tuple(axis for axis in store.axes if axis in store.condition.free), volume(steps)

    def if_it_writes(step: Index) -> Value:
        writes = Substitution(unflatten(step, steps))(store.condition)
        return apply("select", writes, position_of(step), _NOWHERE)

    stores = []
    if count.bounds[1] <= LONGEST_SEARCH:
        found = _latest(count, count, if_it_writes)
    else:
        part = Axis.fresh(count.ceil_div(PART))
        start, partial = part.index * PART, element_of("last_of_part", (*rows, part), POSITION)
        length = Index.of(PART) if count.exact_div(PART) else count - start
        within = _latest(Index.of(PART), length, lambda step: if_it_writes(start + step))
        stores.append(Store((*rows, part), partial, within))
        found = _latest(part.extent, part.extent, lambda each: at(partial, each))

    last = element_of("last", rows, POSITION)
    value = Substitution(unflatten(clamped(last, count), steps))(store.value)
    stores += Store(rows, last, found), _conditionally(store, value, at_least(Index.of(last), 0))
    return [Kernel((each,)) for each in stores]


def _latest(extent: Index, limit: Index, position: Callable[[Index], Value]) -> Value:
    step = Axis.fresh(extent)
    terms = (position(step.index),)
    return Reduction(Operator("max"), (step,), (limit,), (_NOWHERE,), terms).results[0]


def _conditionally(store: Store, value: Value, condition: Value) -> Store:
    """With the old element stored again if it can be, as threads share only such a store's sums."""
    if is_in_bounds(store.target):
        return replace(store, value=branch(condition, value, store.target), condition=TRUE)
    return replace(store, value=value, condition=condition)
