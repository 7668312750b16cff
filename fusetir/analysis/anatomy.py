"""The structure of a kernel, as the partitioner and the templates see it.

All the reductions of a kernel depend on the same axes, its *rows*. What a store has beyond the rows
are its *own* axes, over which the results of a row are broadcast:

    softmax[i, j] = exp(x[i, j] - max(i)) / sum(i)        rows: i    own: j

Which axes of a tensor are reduced does not matter, only whether its contiguous one is.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusetir.analysis.accesses import (
    contiguous_run,
    in_memory_order,
    largest,
    memory_bytes,
    points,
    step,
)
from fusetir.analysis.attention import Attention, find_attention
from fusetir.analysis.products import THINNEST_PRODUCT, Product, find_products
from fusetir.ir.index import Axis
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.node import derived, free_in, walk
from fusetir.ir.reductions import reductions_in, unconditional
from fusetir.ir.values import TRUE, Choose, Load, loads_in
from fusetir.report import Reason

LARGEST_WINDOW = 64
"""Terms up to which a reduction over scattered elements is left to one thread: an 8x8 window."""
SHORTEST_RUN = 8
"""Consecutive float32 elements in a 32-byte sector, the least that memory serves."""

CONDITIONAL_STORE = Reason("conditional-store", "it writes only some elements")


@dataclass(frozen=True)
class Anatomy:
    kernel: Kernel

    @derived
    def main_load(self) -> Load | None:
        """The largest of the loads that are reduced."""
        return largest(loads_in(self.kernel.reductions))

    @derived
    def rows(self) -> tuple[Axis, ...]:
        free = free_in(self.kernel.reductions)
        return in_memory_order([axis for axis in self.kernel.axes if axis in free], self.main_load)

    def own_axes(self, store: Store) -> tuple[Axis, ...]:
        return tuple(axis for axis in store.axes if axis not in self.rows)

    @derived
    def memory_bytes(self) -> int:
        return memory_bytes(self.kernel)

    @derived
    def broadcasts(self) -> bool:
        return any(map(self.own_axes, self.kernel.stores))

    @derived
    def length(self) -> int:
        """The typical length of the longest reduction."""
        return max((each.length.typical for each in self.kernel.reductions), default=1)

    @derived
    def is_chained(self) -> bool:
        """Whether a reduction needs the result of another."""
        return any(any(reductions_in(each.children)) for each in self.kernel.reductions)

    @derived
    def has_conditions(self) -> bool:
        return any(store.condition is not TRUE for store in self.kernel.stores)

    @derived
    def disorder(self) -> Reason | None:
        """Why the kernel has no rows in the sense above, or None if it has."""
        reductions, rows = self.kernel.reductions, frozenset(self.rows)
        if any(reduction.free != rows for reduction in reductions):
            return Reason("different-rows", "its reductions keep different axes")
        if not all(rows.issubset(store.axes) for store in self.kernel.stores):
            return Reason("different-rows", "its outputs do not share the rows of its reductions")
        if self._reduces_lazily:
            return Reason("lazy-reduction", "a reduction is needed only where a condition holds")
        return None

    @property
    def _reduces_lazily(self) -> bool:
        choices = (node for node in self.kernel.nodes if isinstance(node, Choose))
        branches = (branch for choice in choices for branch in (choice.then, choice.otherwise))
        roots = (root for store in self.kernel.stores for root in (store.value, store.condition))
        lazy = set(reductions_in(branches)) if self.kernel.reductions else set()
        return bool(lazy) and not lazy.issubset(walk(roots, unconditional))

    @derived
    def why_not_shared(self) -> Reason | None:
        """Why threads cannot work on a row together, or None if they can."""
        if not self.kernel.reductions:
            return Reason("no-reduction", "it has no reduction")
        if self.has_conditions:
            return CONDITIONAL_STORE
        for reduction in self.kernel.reductions:
            if not reduction.can_be_shared or any(loads_in(reduction.limits)):
                return Reason("ordered-reduction", "a reduction runs in order, or its bounds vary")
        return self.disorder

    @derived
    def keeps_contiguous_axis(self) -> bool:
        """Whether neighbouring rows, rather than neighbouring terms, are neighbours in memory."""
        load = self.main_load
        if load is None or not self.rows or not step(load, self.rows[-1]):
            return False
        reduced = (axis for axis in load.free if isinstance(axis, Axis) and axis not in self.rows)
        return all(step(load, self.rows[-1]) <= (step(load, axis) or 1e18) for axis in reduced)

    @derived
    def is_windowed(self) -> bool:
        """Whether each output reduces a few scattered elements, as in pooling."""
        load = self.main_load
        if self.broadcasts or self.is_chained or self.length > LARGEST_WINDOW or load is None:
            return False
        reduced = [axis for each in self.kernel.reductions for axis in each.axes]
        run = points(contiguous_run(load, [axis for axis in reduced if axis in load.free]))
        overlaps = self.keeps_contiguous_axis and run > 1
        return overlaps or (not self.keeps_contiguous_axis and run < min(SHORTEST_RUN, self.length))

    @derived
    def product(self) -> Product | None:
        return self.product_of(THINNEST_PRODUCT)

    def product_of(self, fewest_rows: int) -> Product | None:
        found = self.products_of(fewest_rows) if len(self.kernel.reductions) == 1 else ()
        return found[0] if found else None

    def products_of(self, fewest_rows: int) -> tuple[Product, ...]:
        """One product, or the two of a gated layer."""
        if self.why_not_shared or self.broadcasts or self.is_chained:
            return ()
        return find_products(self.kernel, fewest_rows)

    @derived
    def parts(self) -> tuple[Anatomy, ...]:
        """The kernel as several that have no axis in common, if it is such."""
        groups: dict[frozenset[Axis], list[Store]] = {}
        for store in self.kernel.stores:
            groups.setdefault(frozenset(store.axes), []).append(store)
        if len(groups) < 2 or sum(map(len, groups)) > len(self.kernel.axes):
            return ()
        return tuple(Anatomy(Kernel(tuple(stores))) for stores in groups.values())

    @derived
    def siblings(self) -> tuple[Anatomy, ...]:
        """Its parts, if all are products."""
        return self.parts if all(each.products_of(fewest_rows=1) for each in self.parts) else ()

    @derived
    def attention(self) -> Attention | None:
        if len(self.kernel.reductions) < 4 or self.has_conditions or self._reduces_lazily:
            return None
        return find_attention(self.kernel)

    @property
    def is_tiled(self) -> bool:
        return bool(self.product or self.attention)
