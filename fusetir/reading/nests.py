"""Reads the innermost statements of a loop nest as stages, proving that they are parallel.

An axis is spatial if the stores move with it and never meet, and reducing if they stay put. What a
block declares about its axes need not be there, and counts only where the indices come from data.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusetir.ir.index import Axis, Index
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.node import free_in
from fusetir.ir.safety import in_turn, is_in_bounds, may_fault
from fusetir.ir.values import TRUE, Load, Value, apply, choose, loads_in
from fusetir.reading.distinctness import determined_by, never_meet
from fusetir.reading.expressions import ExpressionReader, Unreadable, Write
from fusetir.reading.folds import fold
from fusetir.reading.loops import Nest
from fusetir.reading.overwrites import by_last_writer
from fusetir.reading.positions import element_of
from fusetir.reading.scans import as_a_scan
from fusetir.reading.scatters import as_scatters
from fusetir.reading.statements import execute
from fusetir.reading.windows import with_whole_axes

Writes = Mapping[Load, Write]


def read_innermost(statement: Any, nest: Nest, reader: ExpressionReader) -> list[Kernel]:
    """The stages that `statement` computes when `nest` encloses it."""
    nest, writes = with_whole_axes(*_with_common_condition(nest, execute(statement, reader)))
    moving = free_in(writes)
    spatial = tuple(axis for axis in nest.loops if axis in moving)
    if not writes or any(axis.extent.constant == 0 for axis in spatial):
        return []
    _check_regular(nest, writes, spatial)
    unproved = {target: _unproved_axes(target, spatial) for target in writes}
    for target, write in writes.items():
        through_data = free_in(index for index in target.indices if index.reads_memory)
        if not unproved[target] <= through_data & write.declared_spatial:
            return _scatter(nest, writes, target, reader)
    is_trusted = any(unproved.values())

    still = [axis for axis, stop in nest.loops.items() if axis not in moving and stop.constant != 1]
    overwriting = _overwriting_axes(nest, writes, still)
    reducing = {axis: nest.loops[axis] for axis in still if axis not in overwriting}
    stores = [
        Store(spatial, target, value, condition, is_trusted)
        for target, value, condition in _results(nest, writes, reducing, is_final=not overwriting)
    ]
    if overwriting:
        return [stage for store in stores for stage in by_last_writer(store, overwriting)]
    kernel = Kernel(tuple(stores))
    if kernel.is_free_of_races:
        return _stages(kernel)
    scan = as_a_scan(kernel) if reader.for_a_gpu else None
    return _reading_first(kernel, nest, writes) if scan is None else [scan]


def _with_common_condition(nest: Nest, writes: Writes) -> tuple[Nest, Writes]:
    """With a condition that all the writes share as the nest's innermost."""
    conditions = {write.condition for write in writes.values()}
    if len(conditions) != 1 or TRUE in conditions:
        return nest, writes
    unconditional = {target: replace(write, condition=TRUE) for target, write in writes.items()}
    return replace(nest, conditions=[*nest.conditions, *conditions]), unconditional


def _check_regular(nest: Nest, writes: Writes, spatial: Sequence[Axis]) -> None:
    if any(map(nest.is_ragged, spatial)):
        raise Unreadable("has a loop whose length depends on another")
    for one, other in itertools.combinations(writes, 2):
        if one.tensor is other.tensor and not never_meet(one, other):
            raise Unreadable("writes several elements of one buffer in an iteration")
    if nest.inits and (nest.inits.keys() != writes.keys() or set(spatial) - {*nest.restarts_with}):
        raise Unreadable("does not run its init once for each element")


def _unproved_axes(target: Load, spatial: Sequence[Axis]) -> set[Axis]:
    return set(spatial) - determined_by([*target.indices, target.offset])


def _scatter(nest: Nest, writes: Writes, target: Load, reader: ExpressionReader) -> list[Kernel]:
    stages = as_scatters(nest, writes) if reader.for_a_gpu else None
    if stages is None:
        raise Unreadable(f"may write one element of '{target.tensor.name}' twice")
    return stages


def _overwriting_axes(nest: Nest, writes: Writes, still: Sequence[Axis]) -> list[Axis]:
    """Those along which a condition picks the steps that write, each over what was there."""
    restarting = [axis for axis in still if axis in nest.restarts_with]
    axes = restarting if nest.inits else list(still)
    conditions = [*nest.conditions, *(write.condition for write in writes.values())]
    picking = free_in(conditions[: nest.conditions_of_init]).intersection(axes)
    if picking and not any(map(nest.is_ragged, axes)):
        values = [write.value for write in writes.values()]
        loads = [*loads_in([*conditions, *nest.inits.values(), *_indices_of(writes)])]
        loads += (load for load in loads_in(values) if load not in nest.inits)
        if not _reads_any(loads, writes):
            return axes
    if restarting:
        raise Unreadable("does not run its init once for each element")
    return []


def _indices_of(accesses: Iterable[Load]) -> list[Index]:
    return [index for access in accesses for index in access.indices]


def _results(
    nest: Nest, writes: Writes, reducing: Mapping[Axis, Index], *, is_final: bool
) -> list[tuple[Load, Value, Value]]:
    """Each target, with what it holds after the reducing loops and where it is written at all."""
    each_step, whole = _divide_conditions(nest, writes, reducing)
    if not reducing and not nest.inits:
        return [(target, w.value, in_turn([whole, w.condition])) for target, w in writes.items()]
    in_bounds = all(map(is_in_bounds, writes))
    is_guarded = each_step is not TRUE or any(w.condition is not TRUE for w in writes.values())
    if is_guarded and not in_bounds:
        raise Unreadable("guards its store by a condition on a reduced axis")
    updates = {target: choose(w.condition, w.value, target) for target, w in writes.items()}
    may_run_anywhere = in_bounds and not may_fault([*nest.inits.values(), *reducing.values()])
    if is_final and whole.reads_memory and may_run_anywhere:
        # Threads share a reduction only if its result is always stored.
        results = fold(updates, nest.inits, reducing, in_turn([whole, each_step]))
        return [(t, apply("select", whole, value, t), TRUE) for t, value in results.items()]
    return [(*result, whole) for result in fold(updates, nest.inits, reducing, each_step).items()]


def _divide_conditions(
    nest: Nest, writes: Writes, reducing: Collection[Axis]
) -> tuple[Value, Value]:
    """The condition of each step of the reduction, and that of the store as a whole."""
    each_step, whole = list[Value](), list[Value]()
    for depth, condition in enumerate(nest.conditions):
        after_init = nest.conditions_of_init is not None and depth >= nest.conditions_of_init
        may_change = bool(reducing) and _reads_any(loads_in([condition]), writes)
        if may_change and nest.inits and not after_init:
            raise Unreadable("guards its init by what it writes")
        repeats = may_change or not condition.free.isdisjoint(reducing)
        # It may be safe to evaluate only after one that repeats.
        is_guarded = bool(each_step) and not nest.inits and may_fault([condition])
        (each_step if after_init or repeats or is_guarded else whole).append(condition)
    return in_turn(each_step), in_turn(whole)


def _reads_any(loads: Iterable[Load], targets: Iterable[Load]) -> bool:
    return not {load.tensor for load in loads}.isdisjoint(target.tensor for target in targets)


def _reading_first(kernel: Kernel, nest: Nest, writes: Writes) -> list[Kernel]:
    """For a copy within one tensor, between places that data names: all reads, then all writes."""
    targets = [store.target for store in kernel.stores]
    guards = [*(store.condition for store in kernel.stores), *_indices_of(targets)]
    # Scalar arguments are the same for all iterations, so only an axis can lead one to another.
    rivalries = [
        pair
        for load, target in itertools.product(kernel.loads, targets)
        if load.tensor is target.tensor
        for pair in zip(load.indices, target.indices, strict=True)
        if pair[0] is not pair[1] and free_in(pair)
    ]
    is_declared = all(write.declared_spatial.issuperset(kernel.axes) for write in writes.values())
    is_apart = all(is_declared and any(i.reads_memory for i in pair) for pair in rivalries)
    if not is_apart or nest.inits or kernel.reductions or _reads_any(loads_in(guards), targets):
        raise Unreadable("reads elements that other iterations write")
    reading, writing = [], []
    for store in kernel.stores:
        held = element_of("held", store.axes, store.target.dtype)
        reading.append(replace(store, target=held, is_trusted=False))
        writing.append(replace(store, value=held, is_trusted=store.is_trusted or bool(rivalries)))
    return [Kernel(tuple(reading)), Kernel(tuple(writing))]


def _stages(kernel: Kernel) -> list[Kernel]:
    """One stage for each store, unless they must read before any writes, or none can be inlined."""
    is_irregular = all(store.is_trusted or store.condition is not TRUE for store in kernel.stores)
    if is_irregular or set(kernel.reads) & set(kernel.writes):
        return [kernel]
    return [Kernel((store,)) for store in kernel.stores]
