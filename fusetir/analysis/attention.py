"""Recognises attention in its one form, which `rewrites/attention.py` makes of all others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusetir.analysis.accesses import in_memory_order
from fusetir.analysis.casts import without_casts
from fusetir.analysis.products import (
    THINNEST_PRODUCT,
    as_half,
    factors_of,
    half_operands,
    tf32_operands,
)
from fusetir.ir.index import Axis, volume
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import Substitution, free_in
from fusetir.ir.reductions import Operator, Reduced, Reduction, reductions_in
from fusetir.ir.values import Const, Op, Value, arguments_of

LARGEST_HEAD = 256
"""Features of a query or a value that a warp can hold in its registers, in half precision."""
ONE = Const(1, "float32")


@dataclass(frozen=True)
class Attention:
    """`output = sum(keys: exp(score - peak) / total * value)`, where `score` follows from `dot`.

    A mask may multiply the exponentials, in the total and in the output: see `counted`.
    """

    output: Reduction
    peak: Reduction
    total: Reduction
    dot: Reduction
    score: Value
    query: Value
    key: Value
    value: Value
    batch: tuple[Axis, ...]
    queries: tuple[Axis, ...]
    """The axes that neither the key nor the value has: positions, and heads that share them."""
    features: tuple[Axis, ...]
    for_cores: tuple[Value, ...] | None
    """The query, the key and the value as the tensor cores take them, if they may have them."""
    counted: Value
    """What each exponential is multiplied by in the total. Most often that is `ONE`."""
    applied: Value
    """The same in the output, where it differs if a mask comes after the division."""


def find_attention(kernel: Kernel) -> Attention | None:
    """Its stores run over all its axes, but for any that keep a row's peak or total as it is."""
    for output in kernel.reductions:
        factors = factors_of(output) if output.free == frozenset(kernel.axes) else ()
        for weight, value in (factors, factors[::-1]) if factors else ():
            if (found := _attention(kernel, output, weight, value)) is not None:
                return found
    return None


def _attention(kernel: Kernel, output: Reduction, weight: Value, value: Value) -> Attention | None:
    if (softmax := _softmax(weight, output)) is None:
        return None
    score, peak, total, masks = softmax
    dots = list(reductions_in([score, *masks]))
    if len(dots) != 1 or dots[0].is_ragged or not (factors := factors_of(dots[0])):
        return None
    (dot,) = dots
    query, key = sorted(factors, key=lambda factor: not factor.free.isdisjoint(output.axes))
    axes = in_memory_order(kernel.axes, kernel.stores[0].target)
    features = tuple(axis for axis in axes if axis not in score.free)
    queries = tuple(a for a in axes if a in score.free and a not in key.free | value.free)
    sizes = dot.length.constant, volume(features).constant
    if query.free.intersection(output.axes) or output.limit.free.intersection(queries + features):
        return None
    if free_in(masks).intersection(features):
        return None
    if not all(size and THINNEST_PRODUCT <= size <= LARGEST_HEAD for size in sizes):
        return None
    own = {output, peak, total, dot, *reductions_in(peak.terms + total.terms)}
    stores_need_others = any(reductions_in(_stored(kernel, (output, peak, total))))
    if stores_need_others or not own.issuperset(kernel.reductions):
        return None
    batch = tuple(axis for axis in axes if axis not in queries + features)
    for store in kernel.stores:
        is_statistic = store.value in peak.results + total.results
        if set(store.axes) not in ({*axes}, {*batch, *queries} if is_statistic else None):
            return None
    cores, operands = _for_cores(weight, query, key, value), (score, query, key, value)
    return Attention(output, peak, total, dot, *operands, batch, queries, features, cores, *masks)


def _for_cores(weight: Value, *operands: Value) -> tuple[Value, ...] | None:
    """The cores take only weights that are rounded."""
    if arguments_of(weight, "tf32"):
        return tf32_operands(*operands)
    return half_operands(*operands) if as_half(weight) else None


def _stored(kernel: Kernel, known: Sequence[Reduction]) -> list[Value]:
    """The stores' values, with the results of `known` taken as given."""
    given = Substitution({r: Const(0, r.dtype) for each in known for r in each.results})
    return [given(store.value) for store in kernel.stores]


def _softmax(
    weight: Value, output: Reduction
) -> tuple[Value, Reduction, Reduction, tuple[Value, Value]] | None:
    """The score, the reductions and the masks, if `weight` is a softmax along `output`'s axes."""
    ratio = arguments_of(without_casts(weight), "div")
    if not ratio or not isinstance(ratio[1], Reduced):
        return None
    total = ratio[1].reduction
    if (term := _term_of(total, "add", output)) is None:
        return None
    (power, applied), (summed, counted) = (
        arguments_of(v, "mul") or (v, ONE) for v in (ratio[0], term)
    )
    match power:
        case Op("tirx.exp", (Op("sub", (score, Reduced(peak))),)) if summed is power:
            (floor,) = peak.inits
            # From -inf, a first block of masked keys would subtract infinity from itself.
            is_finite = isinstance(floor, Const) and math.isfinite(floor.value)
            if is_finite and floor.dtype == "float32" and _term_of(peak, "max", output) is score:
                return score, peak, total, (counted, applied)
    return None


def _term_of(reduction: Reduction, operator: str, output: Reduction) -> Value | None:
    """Its term at the key of `output`, if it is that operator over the same keys."""
    if reduction.combiner != Operator(operator) or reduction.limits != output.limits:
        return None
    return Substitution(dict(zip(reduction.axes, output.axes, strict=True)))(reduction.terms[0])
