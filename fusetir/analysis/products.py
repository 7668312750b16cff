"""Recognises matrix products from what a kernel computes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusetir.analysis.accesses import bytes_touched, contiguous_run, in_memory_order, points
from fusetir.analysis.casts import without_casts
from fusetir.ir.index import Axis, Quotient, unflatten, volume
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import Substitution, walk
from fusetir.ir.reductions import Operator, Reduction
from fusetir.ir.values import Value, apply, arguments_of, loads_in

THINNEST_PRODUCT = 4
"""Rows, columns or terms below which a tile would be mostly padding."""
LONGEST_PERIOD = 9
"""Terms of a window over which a loop is unrolled: 3x3, whose code fits the instruction cache."""
HALF_TYPES = ("float16", "bfloat16")
FLOAT8_TYPES = ("float8_e4m3fn", "float8_e5m2")
BYTE_TYPES = ("int8", "uint8")


@dataclass(frozen=True)
class Product:
    """A sum of `left * right`, seen as a batch of matrix products."""

    reduction: Reduction
    left: Value
    right: Value
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    """The axes of `left` alone."""
    columns: tuple[Axis, ...]
    """The axes of `right` alone. The output's contiguous axis is here if it is in either."""


def depth_axes(reduction: Reduction) -> tuple[Axis, ...]:
    """The summed axes, in the order of the operand that is contiguous along most of them."""
    loads = sorted(loads_in(reduction.terms), key=bytes_touched, reverse=True)
    best = max(loads, key=lambda load: points(contiguous_run(load, reduction.axes)), default=None)
    return in_memory_order(reduction.axes, best)


def factors_of(reduction: Reduction) -> tuple[Value, ...]:
    """The two factors, if it is a sum of products."""
    is_sum = reduction.combiner == Operator("add") and reduction.can_be_shared
    return arguments_of(without_casts(reduction.terms[0]), "mul") if is_sum else ()


def half_operands(*operands: Value) -> tuple[Value, ...] | None:
    """The operands as they were before being widened, if all were of one half-precision type."""
    halves = tuple(filter(None, map(as_half, operands)))
    return halves if len(halves) == len(operands) and len({h.dtype for h in halves}) == 1 else None


def tf32_operands(*operands: Value) -> tuple[Value, ...] | None:
    """The float32 operands as they were before being rounded to TF32, if all fit that."""
    fitting = tuple(filter(None, map(as_tf32, operands)))
    return fitting if len(fitting) == len(operands) else None


def core_operands(left: Value, right: Value, *, has_float8: bool) -> tuple[Value, ...] | None:
    """A product's operands in the types that tensor cores take them in, if they take them.

    Both are of one size. Float32 stands for TF32. A device that has no conversions for 8-bit floats
    is given them as float16.
    """
    operands = left, right
    if left.dtype == "int32":
        return _narrowed(operands, BYTE_TYPES)
    if left.dtype == "float64":
        return half_operands(*operands)
    if (floats := _narrowed(operands, FLOAT8_TYPES)) is not None:
        return floats if has_float8 else tuple(apply("cast", x, dtype="float16") for x in floats)
    is_rounded = any(arguments_of(each, "tf32") for each in operands)
    return tf32_operands(*operands) if is_rounded else half_operands(*operands)


def window_of(value: Value, depth: Sequence[Axis]) -> int:
    """After how many terms a sliding window's pattern of loads repeats: 9 for 3x3, or else 1."""
    return math.lcm(*(each.divisor.constant or 1 for each in _quotients_of_terms(value, depth)))


def shifts_window(axes: Sequence[Axis], value: Value, depth: Sequence[Axis]) -> bool:
    """Whether the place in the window where the sum starts depends on `axes`, as a part's may."""
    return any(not each.free.isdisjoint(axes) for each in _quotients_of_terms(value, depth))


def _quotients_of_terms(value: Value, depth: Sequence[Axis]) -> list[Quotient]:
    term = Axis.fresh(volume(depth))
    loads = loads_in([Substitution(unflatten(term.index, depth))(value)])
    offsets = walk(load.offset for load in loads)
    return [node for node in offsets if isinstance(node, Quotient) and term in node.free]


def as_half(value: Value) -> Value | None:
    return _as_one_of(value, HALF_TYPES)


def as_tf32(value: Value) -> Value | None:
    """What it is the rounding of. A narrow float that was widened needs none."""
    if value.dtype == "float32" and _as_one_of(value, HALF_TYPES + FLOAT8_TYPES):
        return value
    return next(iter(arguments_of(value, "tf32")), None)


def find_products(kernel: Kernel, fewest_rows: int) -> tuple[Product, ...]:
    """For a kernel whose stores all run over the rows of its reductions.

    Two are found if they are one left operand times two right ones, as in a gated layer. Their
    operands are then in terms of the same summed axes.
    """
    first, *others = kernel.reductions
    if others[1:] or (product := _product(kernel, first, fewest_rows)) is None:
        return ()
    if not others:
        return (product,)
    (second,) = others
    if (second.limits, second.inits) != (first.limits, first.inits) or second.is_ragged:
        return ()
    rename = Substitution(dict(zip(second.axes, first.axes, strict=True)))
    rights = [factor for factor in map(rename, factors_of(second)) if factor is not product.left]
    if len(rights) != 1 or rights[0].free != product.right.free:
        return ()
    return product, replace(product, reduction=second, right=rights[0])


def _as_one_of(value: Value, dtypes: Sequence[str]) -> Value | None:
    return next((v for v in (value, *arguments_of(value, "cast")) if v.dtype in dtypes), None)


def _narrowed(operands: Sequence[Value], dtypes: Sequence[str]) -> tuple[Value, ...] | None:
    narrow = tuple(filter(None, (_as_one_of(each, dtypes) for each in operands)))
    return narrow if len(narrow) == len(operands) else None


def _product(kernel: Kernel, reduction: Reduction, fewest_rows: int) -> Product | None:
    if not (factors := factors_of(reduction)):
        return None
    left, right = factors
    axes = in_memory_order(kernel.axes, kernel.stores[0].target)
    apart = [axis for axis in axes if (axis in left.free) != (axis in right.free)]
    if apart and apart[-1] in left.free:
        left, right = right, left
    rows = tuple(axis for axis in apart if axis in left.free)
    columns = tuple(axis for axis in apart if axis in right.free)
    is_thin = min(points(columns), reduction.length.typical) < THINNEST_PRODUCT
    if is_thin or points(rows) < fewest_rows or reduction.limit.free.intersection(apart):
        return None
    return Product(reduction, left, right, tuple(a for a in axes if a not in apart), rows, columns)
