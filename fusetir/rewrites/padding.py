"""Copies a product's operands so that their lines start on 16 bytes, as asynchronous copies need.

    sum(k < 769: x[i, k] * w[j, k])    becomes    padded[i, k < 832] = x[i, k] if k < 769 else 0
                                                  sum(k < 769: padded[i, k] * w[j, k])

The copy moves each element once, where the product would fetch it for every tile.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusetir.analysis.accesses import (
    VECTOR_BYTES,
    contiguous_run,
    in_memory_order,
    in_vectors,
    vector_width,
)
from fusetir.analysis.anatomy import Anatomy
from fusetir.analysis.products import core_operands
from fusetir.ir.index import Axis, flatten, unflatten, volume
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.node import Substitution
from fusetir.ir.values import Const, Load, PaddedTensor, below, choose

LINE_BYTES = 128
"""Of the caches. A slice that straddled two of their lines would take nearly twice as long."""


def with_padded_operands(anatomy: Anatomy) -> tuple[Kernel, Kernel] | None:
    """The copy and the product, if it is for tensor cores and has an operand that needs it."""
    kernel, product = anatomy.kernel, anatomy.product
    if product is None or product.reduction.axes[1:] or product.reduction.is_ragged:
        return None
    operands = core_operands(product.left, product.right, has_float8=True) or ()
    stores, replacements = [], {}
    for operand, width in zip(operands, (product.rows, product.columns), strict=False):
        for line in product.reduction.axes, width:
            if isinstance(operand, Load) and _is_a_ragged_line(operand, line):
                store, replacements[operand] = _padded(operand, line)
                stores.append(store)
                break
    if not stores:
        return None
    return Kernel(tuple(stores)).flattened(), kernel.mapped(Substitution(replacements)).flattened()


def _is_a_ragged_line(load: Load, axes: Sequence[Axis]) -> bool:
    """Whether the load is contiguous along the axes, but not in whole, aligned vectors."""
    if isinstance(load.tensor, PaddedTensor) or contiguous_run(load, axes) != tuple(axes):
        return False
    lanes = VECTOR_BYTES // load.tensor.itemsize
    return (
        volume(axes).exact_div(lanes) is None
        or vector_width(*in_vectors(load, axes, lanes)) < lanes
    )


def _padded(load: Load, line: Sequence[Axis]) -> tuple[Store, Load]:
    """The copy's store, and the load that takes the place of `load`."""
    others = sorted(
        (a for a in load.free if isinstance(a, Axis) and a not in line), key=lambda a: a.serial
    )
    lines, lanes = in_memory_order(others, load), LINE_BYTES // load.tensor.itemsize
    own = [Axis.fresh(axis.extent) for axis in lines]
    within = Axis.fresh(volume(line).ceil_div(lanes) * lanes)
    tensor = PaddedTensor("padded", (volume(lines), within.extent), load.dtype)
    source = Substitution(dict(zip(lines, own, strict=True)) | unflatten(within.index, line))(load)
    value = choose(below(within.index, volume(line)), source, Const(0, load.dtype))
    store = Store((*own, within), Load(tensor, (flatten(own), within.index)), value)
    return store, Load(tensor, (flatten(lines), flatten(line)))
