"""Copies a product's operands so that their lines start on 16 bytes, as asynchronous copies need.

    sum(k < 769: x[i, k] * w[j, k])    becomes    padded[i, k < 832] = x[i, k] if k < 769 else 0
                                                  sum(k < 769: padded[i, k] * w[j, k])

The copy moves each element once, where the product would fetch it for every tile.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusetir.analysis.accesses import (
    VECTOR_BYTES,
    bytes_touched,
    contiguous_run,
    in_memory_order,
    in_vectors,
    vector_width,
)
from fusetir.analysis.anatomy import Anatomy
from fusetir.analysis.products import Product, core_operands, depth_axes
from fusetir.ir.dtypes import bytes_of
from fusetir.ir.index import Axis, flatten, unflatten, volume
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.node import Node, Substitution
from fusetir.ir.reductions import Reduction
from fusetir.ir.safety import as_padded_load
from fusetir.ir.values import FALSE, Const, Load, PaddedTensor, Value, apply, below, least

LINE_BYTES = 128
"""Of the caches. A slice that straddled two of their lines would take nearly twice as long."""
ONE_TILE = 128
"""Rows or columns. Against so few, an operand is fetched only once anyway."""
CACHED_BYTES = 16 << 20
"""Of an operand whose copy stays in the second-level cache, and so is worth making even then."""

_Padding = tuple[list[Store], dict[Node, Node]]
"""The stores of the copy, and what to replace in the product."""


def with_padded_operands(anatomy: Anatomy) -> tuple[Kernel, Kernel] | None:
    """The copy and the product, if it is for tensor cores and has an operand that needs it."""
    kernel, product = anatomy.kernel, anatomy.product
    if product is None or product.reduction.is_ragged:
        return None
    if (operands := core_operands(product.left, product.right, has_float8=True)) is None:
        return None
    pad = _padded_channels if product.reduction.axes[1:] else _padded_matrices
    stores, replacements = pad(product, operands)
    if not stores:
        return None
    return Kernel(tuple(stores)).flattened(), kernel.mapped(Substitution(replacements)).flattened()


def _padded_matrices(product: Product, operands: Sequence[Value]) -> _Padding:
    stores, replacements = [], dict[Node, Node]()
    sides = product.rows, product.columns
    for operand, width, other in zip(operands, sides, sides[::-1], strict=True):
        if not isinstance(operand, Load):
            continue
        if volume(other).bounds[1] <= ONE_TILE and bytes_touched(operand) > CACHED_BYTES:
            continue
        for line in product.reduction.axes, width:
            if _is_a_ragged_line(operand, line):
                store, replacements[operand] = _padded(
                    operand, line, LINE_BYTES // operand.tensor.itemsize
                )
                stores.append(store)
                break
    return stores, replacements


def _padded_channels(product: Product, operands: Sequence[Value]) -> _Padding:
    """A convolution sums over the zeros too, so that no vector has channels of two pixels."""
    reduction = product.reduction
    channel, lanes = depth_axes(reduction)[-1], VECTOR_BYTES // bytes_of(operands[0].dtype)
    count = channel.extent.constant
    if count is None or count % lanes == 0:
        return [], {}
    longer = Axis.fresh(-(-count // lanes) * lanes)
    stores, padded = [], dict[Node, Node]()
    for operand in operands:
        load, exists = as_padded_load(operand) or (None, FALSE)
        pixel = None if load is None else (load.offset - channel).exact_div(count)
        if load is None or pixel is None or channel in pixel.free | exists.free:
            return [], {}
        if (pixels := load.tensor.size.exact_div(count)) is None:
            return [], {}
        own = Axis.fresh(pixels)
        store, _ = _padded(load.tensor[own.index * count + channel], [channel], lanes)
        stores.append(store)
        padded[load] = Load(store.target.tensor, (pixel, longer.index))
    axes = tuple(longer if axis is channel else axis for axis in reduction.axes)
    terms = tuple(map(Substitution(padded), reduction.terms))
    limits = tuple(axis.extent for axis in axes)
    return stores, {reduction: Reduction(reduction.combiner, axes, limits, reduction.inits, terms)}


def _is_a_ragged_line(load: Load, axes: Sequence[Axis]) -> bool:
    """Whether the load is contiguous along the axes, but not in whole, aligned vectors."""
    if isinstance(load.tensor, PaddedTensor) or contiguous_run(load, axes) != tuple(axes):
        return False
    lanes = VECTOR_BYTES // load.tensor.itemsize
    return (
        volume(axes).exact_div(lanes) is None
        or vector_width(*in_vectors(load, axes, lanes)) < lanes
    )


def _padded(load: Load, line: Sequence[Axis], lanes: int) -> tuple[Store, Load]:
    """The store of a copy with lines of whole `lanes`, and the load that replaces `load`."""
    others = sorted(
        (a for a in load.free if isinstance(a, Axis) and a not in line), key=lambda a: a.serial
    )
    lines = in_memory_order(others, load)
    own = [Axis.fresh(axis.extent) for axis in lines]
    within = Axis.fresh(volume(line).ceil_div(lanes) * lanes)
    tensor = PaddedTensor("padded", (volume(lines), within.extent), load.dtype)
    # With no condition on them, all of a thread's loads are on their way together.
    nearest = unflatten(least(within.index, volume(line) - 1), line)
    source = Substitution(dict(zip(lines, own, strict=True)) | nearest)(load)
    value = apply("select", below(within.index, volume(line)), source, Const(0, load.dtype))
    store = Store((*own, within), Load(tensor, (flatten(own), within.index)), value)
    return store, Load(tensor, (flatten(lines), flatten(line)))
