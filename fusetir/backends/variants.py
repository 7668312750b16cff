"""Several kernels for one matrix product with a symbolic number of rows. The host picks one.

One row wants a kernel that streams the weights, and a thousand want large tiles. So the product is
priced again with its rows cut off at each of a few counts:

    if rows == 1: ...        if 2 <= rows <= 16: ...        if 17 <= rows: ...
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from fusetir.analysis.anatomy import Anatomy
from fusetir.ir.index import TYPICAL_SIZE, Axis, Index, Size, unflatten, volume
from fusetir.ir.kernel import Kernel, Step, Store
from fusetir.ir.node import Substitution, walk
from fusetir.ir.values import TRUE, Value, all_of, at_least, below, least
from fusetir.partition.backend import Candidate, Offer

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
    """For the fewest rows first. The last takes any number, and is priced at the last count."""
    if not isinstance(step, Kernel):
        return [Variant(step)]
    anatomy = Anatomy(step)
    members = [each.kernel for each in anatomy.siblings or [anatomy]]
    axes = [_open_rows(each) or _open_queries(each) for each in members]
    rows = volume(axes[0])
    if not all(each and volume(each) is rows for each in axes):
        return [Variant(step)]

    def with_rows(count: Index) -> Kernel:
        pairs = zip(members, axes, strict=True)
        return Kernel(tuple(store for pair in pairs for store in _with_rows(*pair, count)))

    if anatomy.attention:
        row_counts = [*(count for count in row_counts if count <= MOST_DECODED), TYPICAL_SIZE]
    *counts, many = row_counts
    general = _expecting(rows, many)
    largest = with_rows(general) if rows.typical < min(general.typical, many) else step
    chosen: dict[int | None, Kernel] = {None: largest}
    larger = offer(largest).best
    for count in reversed([count for count in counts if count < general.typical]):
        thin = with_rows(least(general, Index.of(count)) if count > 1 else Index.of(1))
        prices = {_tiles_of(each): each.seconds for each in reversed(offer(thin).candidates)}
        if prices.get(_tiles_of(larger), larger.seconds) > LEAST_GAIN * offer(thin).best.seconds:
            chosen[count], larger = thin, offer(thin).best
    if len(chosen) == 1:
        return [Variant(largest)]
    variants, fewest = [], 1
    for most, kernel in reversed(chosen.items()):
        variants.append(Variant(kernel, RowRange(rows, fewest, most)))
        fewest = (most or 0) + 1
    return variants


def _expecting(rows: Index, count: int) -> Index:
    """The same number, with its sizes priced at `count` or at their bounds."""
    sizes = (node for node in walk([rows]) if isinstance(node, Size))
    larger = {n: Size(n.var, n.is_extent, int(min(n.declared_bound, count))) for n in sizes}
    return Substitution(larger)(rows)


def _tiles_of(candidate: Candidate) -> Hashable:
    """What matters of a candidate at another number of rows."""
    siblings = tuple(map(_tiles_of, candidate.siblings))
    return candidate.template, tuple(candidate.tile.items()), candidate.split, siblings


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


def _with_rows(kernel: Kernel, axes: tuple[Axis, ...], count: Index) -> list[Store]:
    """Stores that do what the kernel does, wherever `axes` span `count` points."""
    row = () if count.constant == 1 else (Axis.fresh(count),)
    point = unflatten(row[0].index, axes) if row else dict.fromkeys(axes, Index.of(0))
    moved = kernel.mapped(Substitution(point)).stores
    return [replace(s, axes=(*row, *(a for a in s.axes if a not in axes))) for s in moved]
