"""Makes a loop parallel in which several steps may write one element, and the last one counts.

for j < n:                         becomes        last = max(j if crosses(j) else -1 for j < n)
    if crosses(j): y = f(j)                       y = f(last) if last >= 0 else y
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusetir.ir.index import Axis, Index, flatten, unflatten, volume
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.node import Substitution
from fusetir.ir.reductions import Operator, Reduction
from fusetir.ir.safety import branch, is_in_bounds
from fusetir.ir.values import TRUE, Const, Value, apply, at_least
from fusetir.reading.positions import POSITION, clamped, element_of, position_of


def by_last_writer(store: Store, steps: Sequence[Axis]) -> list[Kernel]:
    """The stages for a store that is made at each point of `steps` in turn."""
    rows = tuple(axis for axis in store.axes if axis in store.condition.free)
    own = tuple(Axis.fresh(axis.extent) for axis in steps)
    writes = Substitution(dict(zip(steps, own, strict=True)))(store.condition)
    nowhere = Const(-1, POSITION)
    term = apply("select", writes, position_of(flatten(own)), nowhere)
    limits = tuple(axis.extent for axis in own)
    (found,) = Reduction(Operator("max"), own, limits, (nowhere,), (term,)).results

    last = element_of("last", rows, POSITION)
    at_last = Substitution(unflatten(clamped(last, volume(steps)), steps))
    value, is_written = at_last(store.value), at_least(Index.of(last), 0)
    stores = Store(rows, last, found), _conditionally(store, value, is_written)
    return [Kernel((each,)) for each in stores]


def _conditionally(store: Store, value: Value, condition: Value) -> Store:
    """With the old element stored again if it can be, as threads share only such a store's sums."""
    if is_in_bounds(store.target):
        return replace(store, value=branch(condition, value, store.target), condition=TRUE)
    return replace(store, value=value, condition=condition)
