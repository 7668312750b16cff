"""Recognises a running sum or product, so that threads can share it.

for j < n:                                         for j < n:
    y[j] = y[j - 1] + x[j] if j > 0 else x[0]  ->      y[j] = running_sum(x[k] for k < j + 1)
"""

from __future__ import annotations

from dataclasses import replace

from fusetir.ir.index import Axis, Index
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.node import Substitution
from fusetir.ir.reductions import Reduction, Running
from fusetir.ir.safety import may_fault
from fusetir.ir.values import TRUE, Const, Value, apply, below, choose, loads_in
from fusetir.reading.folds import IDENTITIES, as_operator


def as_a_scan(kernel: Kernel) -> Kernel | None:
    """The kernel, if each element takes in a term from the one before it along some axis."""
    store, *others = kernel.stores
    if others or kernel.reductions or store.condition is not TRUE or store.is_trusted:
        return None
    value = next(filter(None, (_along(axis, store) for axis in store.axes)), None)
    return None if value is None else Kernel((replace(store, value=value),))


def _along(axis: Axis, store: Store) -> Value | None:
    step = Axis.fresh(axis.extent)
    first = _at(axis, Index.of(0), store.value)
    found = as_operator(_at(axis, step.index + 1, store.value), _at(axis, step.index, store.target))
    if found is None or found[0] not in IDENTITIES:
        return None
    name, term = found
    if any(
        load.tensor is store.target.tensor
        for load in loads_in([first, term, *store.target.indices])
    ):
        return None
    identity = Const(IDENTITIES[name], store.target.dtype)

    def total(of: Value, count: Index) -> Value:
        return Reduction(Running(name), (step,), (count,), (identity,), (of,)).results[0]

    own = _at(step, step.index - 1, term)
    if _at(step, Index.of(0), own) is first:
        return total(own, axis.index + 1)
    if may_fault([term]):
        # The loop never reaches the last term, but a thread that holds the last element does.
        term = choose(below(step.index + 1, axis.extent), term, identity)
    rest = total(term, axis.index)
    return rest if first is identity else apply(name, first, rest)


def _at(axis: Axis, position: Index, value: Value) -> Value:
    return Substitution({axis: position})(value)
