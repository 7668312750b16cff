"""For templates that number a kernel's outputs, and give each thread some of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from fusetir.analysis.accesses import in_memory_order
from fusetir.backends.gpu.counting import work_of_own_reductions, work_of_stores
from fusetir.backends.gpu.machine import Work
from fusetir.ir.index import Index
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.values import FromIndex, apply

STRADDLING = 4
"""Instructions for a lane that may be in another line, and so shares no part of an address."""


def stores_by_size(kernel: Kernel) -> list[list[Store]]:
    return _grouped(kernel, lambda store: (store.size, store.condition))


def largest_size(kernel: Kernel) -> Index:
    largest, *others = (store.size for store in kernel.stores)
    for size in others:
        if (size - largest).is_nonnegative:
            largest = size
        elif not (largest - size).is_nonnegative:
            sides = (FromIndex(side, "int64") for side in (largest, size))
            largest = Index.of(apply("max", *sides))
    return largest


def straddles_lines(store: Store, lanes: int) -> bool:
    """Whether a vector of its elements may have some of two lines."""
    axes = in_memory_order(store.axes, store.target)
    return len(axes) > 1 and axes[-1].extent.exact_div(lanes) is None


def work_of_outputs(kernel: Kernel, lanes: int) -> tuple[Work, Work]:
    """What a thread does for each vector of the largest output, and what it does once."""
    vector, once = Work(), Work()
    most = max(*(store.size.typical for store in kernel.stores), 1)
    for stores in _grouped(kernel, lambda store: frozenset(store.axes)):
        axes = in_memory_order(stores[0].axes, stores[0].target)
        counted, share = work_of_stores(stores, axes, lanes), stores[0].size.typical / most
        reducing = work_of_own_reductions(Kernel(tuple(stores)), axes, lanes)
        finding = Work(lanes * STRADDLING * straddles_lines(stores[0], lanes))
        vector = vector.plus(counted.work().plus(reducing).plus(finding), share)
        once = once.plus(Work(counted.once, waits=1 + counted.gathers), share)
    return vector, once


def _grouped(kernel: Kernel, key: Callable[[Store], Hashable]) -> list[list[Store]]:
    groups: dict[Hashable, list[Store]] = {}
    for store in kernel.stores:
        groups.setdefault(key(store), []).append(store)
    return list(groups.values())
