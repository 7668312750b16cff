"""Recognises a kernel whose reductions are running totals along one range of its axes.

y[i, j] = f(running_sum(x[i, k] for k < j + 1))        rows: i    along: j
"""

from __future__ import annotations

from dataclasses import dataclass

from fusetir.analysis.accesses import in_memory_order, largest, step
from fusetir.ir.index import Axis, Index, flatten, volume
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import Substitution, free_in, walk
from fusetir.ir.reductions import Reduced, Reduction, Running, reductions_in, unconditional
from fusetir.ir.values import TRUE, Load, NonNegative, Value, loads_in
from fusetir.report import Reason

NOT_A_SCAN = Reason("not-a-scan", "a running total would be added up afresh for each element")


@dataclass(frozen=True)
class Scan:
    totals: tuple[Reduction, ...]
    """Each starts from its identity, or from a reduction over the earlier parts of a split."""
    rows: tuple[Axis, ...]
    along: tuple[Axis, ...]
    is_exclusive: bool
    """Whether an element's own term is left out of its total."""
    stop: Index | None
    """Where a row ends, if before `along` does."""
    main_access: Load
    """The largest, as it moves with `rows` and `along`."""

    @property
    def length(self) -> Index:
        return volume(self.along)

    @property
    def is_strided(self) -> bool:
        """Whether neighbouring rows, rather than neighbouring terms, are neighbours in memory."""
        across = step(self.main_access, self.rows[-1]) if self.rows else 0
        return 0 < across < step(self.main_access, self.along[-1])

    def term_of(self, total: Reduction) -> Value:
        """The one that belongs to the element at `along`."""
        return _own_term(total, self.along)


def has_running_totals(kernel: Kernel) -> bool:
    return any(isinstance(each.combiner, Running) for each in kernel.reductions)


def find_scan(kernel: Kernel) -> Scan | None:
    totals = tuple(each for each in kernel.reductions if isinstance(each.combiner, Running))
    limits = {each.limit for each in totals}
    conditions = {store.condition for store in kernel.stores}
    if len(limits) != 1 or len(conditions) != 1:
        return None
    (limit,), (condition,) = limits, conditions
    axes = (axis for axis in kernel.axes if axis in limit.free)
    along = tuple(sorted(axes, key=lambda axis: -limit.stride(axis).typical))
    own_terms = (limit - flatten(along)).constant
    stop = condition.index + flatten(along) + 1 if isinstance(condition, NonNegative) else None
    ends_once = condition is TRUE or (stop is not None and stop.free.isdisjoint(along))
    if not along or own_terms not in (0, 1) or not ends_once:
        return None
    if not _needs_only(totals, kernel, along):
        return None
    terms = [_own_term(total, along) for total in totals]
    access = largest([*loads_in(terms), *(store.target for store in kernel.stores)])
    assert access is not None
    rows = in_memory_order([axis for axis in kernel.axes if axis not in along], access)
    return Scan(totals, rows, along, not own_terms, stop, access)


def _needs_only(totals: tuple[Reduction, ...], kernel: Kernel, along: tuple[Axis, ...]) -> bool:
    """Whether every element needs all the totals, and one pass along its row would give them."""
    values = [store.value for store in kernel.stores]
    terms = [total.terms[0] for total in totals]
    inits = [total.inits[0] for total in totals]
    earlier_parts = [init.reduction for init in inits if isinstance(init, Reduced)]
    return (
        all(len(store.axes) == len(kernel.axes) for store in kernel.stores)
        and {*kernel.reductions} == {*totals, *earlier_parts}
        and {*totals} <= {*walk(values, unconditional)}
        and not any(reductions_in(terms))
        and free_in([*terms, *inits]).isdisjoint(along)
        and all((total.length - volume(along)).is_nonnegative for total in totals)
    )


def _own_term(total: Reduction, along: tuple[Axis, ...]) -> Value:
    return Substitution({total.axes[0]: flatten(along)})(total.terms[0])
