"""Several kernels for one matrix product with a symbolic number of rows. The host picks one.

One row wants a kernel that streams the weights, and a thousand want large tiles. So the product is
priced again with its rows cut off at each of a few counts:

    if rows == 1: ...        if 2 <= rows <= 16: ...        if 17 <= rows: ...
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fusetir.analysis.anatomy import Anatomy
from fusetir.ir.index import Axis, Index, unflatten, volume
from fusetir.ir.kernel import Kernel, Step, Store
from fusetir.ir.node import Substitution
from fusetir.ir.values import TRUE, Value, all_of, at_least, below, least
from fusetir.partition.backend import Offer

LEAST_GAIN = 1.1
"""By which a variant must beat the next larger one, for the time that it takes to compile."""
MOST_DECODED = 8
"""Positions up to which attention gets a variant, which shares out the keys."""


@dataclass(frozen=True)
class RowRange:
    """When a variant runs."""

    rows: Index
    fewest: int
    most: int | None

    @property
    def condition(self) -> Value:
        is_within = TRUE if self.most is None else below(self.rows, self.most + 1)
        return all_of([at_least(self.rows, self.fewest), is_within])


@dataclass(frozen=True)
class Variant:
    step: Step
    when: RowRange | None = None
    """None for a step that has no other variant."""


def variants_of(
    step: Step, row_counts: Sequence[int], offer: Callable[[Kernel], Offer]
) -> list[Variant]:
    """For the fewest rows first. The last is `step` itself, and takes any number of them."""
    if not isinstance(step, Kernel):
        return [Variant(step)]
    anatomy = Anatomy(step)
    members = [each.kernel for each in anatomy.siblings or [anatomy]]
    axes = [_open_rows(each) or _open_queries(each) for each in members]
    rows = volume(axes[0])
    if not all(each and volume(each) is rows for each in axes):
        return [Variant(step)]
    if anatomy.attention:
        row_counts = [count for count in row_counts if count <= MOST_DECODED]
    kernels: dict[int | None, Kernel] = {None: step}
    larger = offer(step).best
    for count in sorted((n for n in row_counts if n < rows.typical), reverse=True):
        pairs = zip(members, axes, strict=True)
        thin = Kernel(tuple(store for pair in pairs for store in _with_rows_cut_off(*pair, count)))
        prices = {str(each): each.seconds for each in offer(thin).candidates}
        if prices.get(str(larger), larger.seconds) > LEAST_GAIN * offer(thin).best.seconds:
            kernels[count], larger = thin, offer(thin).best
    if len(kernels) == 1:
        return [Variant(step)]
    variants, fewest = [], 1
    for most, kernel in reversed(kernels.items()):
        variants.append(Variant(kernel, RowRange(rows, fewest, most)))
        fewest = (most or 0) + 1
    return variants


def _open_rows(kernel: Kernel) -> tuple[Axis, ...]:
    """The axes of one side of a product, if they alone have symbolic sizes."""
    products = Anatomy(kernel).products_of(fewest_rows=1)
    sides = (products[0].rows, products[0].columns) if products else ()
    open_sides = [side for side in sides if volume(side).constant is None]
    return open_sides[0] if len(open_sides) == 1 else ()


def _open_queries(kernel: Kernel) -> tuple[Axis, ...]:
    """The symbolic axes of an attention's queries, if the keys may be many more."""
    found = Anatomy(kernel).attention
    axes = tuple(axis for axis in found.queries if axis.extent.constant is None) if found else ()
    return axes if found and volume(axes) is not found.output.length else ()


def _with_rows_cut_off(kernel: Kernel, axes: tuple[Axis, ...], count: int) -> list[Store]:
    """Stores that do what the kernel does, wherever `axes` span from 1 to `count` points."""
    row = () if count == 1 else (Axis.fresh(least(volume(axes), Index.of(count))),)
    point = unflatten(row[0].index, axes) if row else dict.fromkeys(axes, Index.of(0))
    moved = kernel.mapped(Substitution(point)).stores
    return [replace(s, axes=(*row, *(a for a in s.axes if a not in axes))) for s in moved]
