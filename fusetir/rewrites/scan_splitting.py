"""Splits a long scan with few rows in two kernels, so that every processor has work.

    y[j] = running_sum(x[k] for k < j + 1)

becomes

    part[c] = sum(x[c * length + k] for k < length)
    y[c * length + j] = running_sum(x[c * length + k] for k < j + 1, from sum(part[d] for d < c))

No block waits for another, so every run gives the same bits, on any kind of GPU.
"""

from __future__ import annotations

from dataclasses import replace

from fusetir.analysis.scans import Scan
from fusetir.ir.index import Axis, Index, flatten, unflatten, volume
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.node import Substitution
from fusetir.ir.reductions import Reduction, Running
from fusetir.ir.values import Tensor, below


def split_scan(kernel: Kernel, scan: Scan, length: Index) -> tuple[Kernel, Kernel]:
    """The kernel that totals each whole part of `length` terms, and the one that scans them."""
    whole = Axis.fresh(scan.length // length)
    part, within = Axis.fresh((scan.length + length - 1) // length), Axis.fresh(length)
    axes, stores, seeded = (whole, *scan.rows), [], {}
    for total in scan.totals:
        assert isinstance(total.combiner, Running)
        operator, (identity,) = total.combiner.operator, total.inits
        step, earlier = Axis.fresh(length), Axis.fresh(whole.extent)
        term = Substitution({total.axes[0]: whole.index * length + step})(total.terms[0])
        partial = Tensor("partial", (volume(axes),), identity.dtype, widened=True)[flatten(axes)]
        summed = Reduction(operator, (step,), (length,), (identity,), (term,))
        stores.append(Store(axes, partial, summed.results[0]))

        before = Substitution({whole: earlier.index})(partial)
        start = Reduction(operator, (earlier,), (part.index,), (identity,), (before,))
        limit = within.index + int(not scan.is_exclusive)
        term = Substitution({total.axes[0]: part.index * length + step})(total.terms[0])
        seeded[total] = Reduction(total.combiner, (step,), (limit,), start.results, (term,))

    position = part.index * length + within
    moved = kernel.mapped(Substitution(seeded)).mapped(
        Substitution(unflatten(position, scan.along))
    )
    exists = below(position, scan.length)
    scans = (replace(s, axes=(part, *scan.rows, within), condition=exists) for s in moved.stores)
    return Kernel(tuple(stores)), Kernel(tuple(scans))
