"""Brings attention, however it is spelled, into the one form that `find_attention` knows.

Every sum along the keys is taken apart into factors. Those that are the same for all keys leave the
sum, and the exponentials are measured from a maximum of our own, the peak:

    sum(f * exp(score + r) * value)    is    f * exp(peak + r) * numerator
    sum(g * exp(score + r))            is    g * exp(peak + r) * total

Then the user's own maximum, logarithms and reciprocals cancel, and `numerator / total` is the
template's output. What does not cancel, such as an epsilon or a test for a row with every key
masked, is put in terms of the peak and the total, and so gives what the user's spelling gives.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fusetir.analysis.casts import widened
from fusetir.analysis.products import HALF_TYPES, as_half, factors_of
from fusetir.ir.dtypes import is_float, working_type
from fusetir.ir.index import Axis
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import Node, Rewrite, Substitution, free_in, walk
from fusetir.ir.reductions import (
    Operator,
    Reduced,
    Reduction,
    State,
    outside_reductions,
    reductions_in,
)
from fusetir.ir.values import Const, Op, Value, all_of, apply, arguments_of, declared_as
from fusetir.rewrites.algebra import (
    ONE,
    ZERO,
    Factors,
    Sum,
    as_factors,
    built_sum,
    proportion,
)

_LOWEST = Const(float(np.finfo("float32").min), "float32")
_MINUS_INFINITY = Const(-math.inf, "float32")
_ANY, _ALL = ("max", "or", "bit_or"), ("min", "and", "bit_and")


class _NotAttention(Exception):
    pass


def as_attention(kernel: Kernel, *, is_rounded_later: bool) -> Kernel | None:
    """The kernel in that form, if it has one. `is_rounded_later` is to half precision."""
    kernel = kernel.mapped(Rewrite(_with_scales_outside))
    values = [store.value for store in kernel.stores]
    outer = (node for node in walk(values, outside_reductions) if isinstance(node, Reduction))
    outputs = [each for each in outer if each.free == frozenset(kernel.axes) and factors_of(each)]
    floats = (n for n in kernel.nodes if isinstance(n, Value) and is_float(n.dtype))
    computed = {value.dtype for value in floats if any(reductions_in([value]))}
    if len(outputs) != 1 or not _waits(outputs[0].results[0]):
        return None
    if set(map(working_type, computed)) != {"float32"}:
        return None
    # Rounding the weights, as tensor cores need, is then no more than the graph does itself.
    may_round = is_rounded_later or not computed.isdisjoint(HALF_TYPES)
    try:
        return _Normaliser(outputs[0]).normalised(kernel, may_round)
    except _NotAttention:
        return None


def _with_scales_outside(node: Node) -> Node:
    """`sum(a * q * b * k)` as `a * b * sum(q * k)`, if that leaves two half-precision operands."""
    if not isinstance(node, Reduced) or node.dtype != "float32" or _waits(node):
        return node
    if not (factors := factors_of(dot := node.reduction)):
        return node
    # Halves that are scaled afterwards need no rounding to TF32.
    unrounded = (next(iter(arguments_of(each, "tf32")), each) for each in factors)
    whole = as_factors(apply("mul", *unrounded), _waits)
    operands = whole.along(dot.axes)
    halves = Factors({value: 1 for value in operands.powers if value.dtype in HALF_TYPES})
    if operands != halves or len(halves.powers) != 2 or whole == operands:
        return node
    (plain,) = dot.over_same_points(dot.combiner, dot.inits, (halves.built(),)).results
    return apply("mul", plain, whole.times(operands, -1).built())


def _waits(value: Value) -> bool:
    """Whether it needs a reduction of dot products, and so the whole row of scores."""
    return any(any(reductions_in(each.children)) for each in reductions_in([value]))


def _symbol() -> Value:
    return State(object(), "float32")


class _Normaliser:
    """Stands symbols in for a row's reductions, and at the end defines those that are left."""

    def __init__(self, output: Reduction) -> None:
        self.output, self.keys = output, output.axes
        self.peak, self.numerator, self.mean = _symbol(), _symbol(), _symbol()
        self.all_masked = State(object(), "bool")
        self.totals: dict[Value, Factors] = {}
        """What each sum has in its terms beside `exp(score - peak)`."""
        self.weighted = Factors()
        """The same for the numerator."""
        self.exponent: Sum = {}
        """The score, which all sums must agree on."""
        self.divisors: set[Node] = set()
        """The totals by which the numerator is divided."""
        self.needs_plain_peak = False
        """Whether the user's maximum or test is left, so that no mask may be added to the score."""
        self._results: dict[Node, Any] = {}

    def normalised(self, kernel: Kernel, may_round: bool) -> Kernel:
        self._summed(self.output.results[0])
        kernel = kernel.mapped(self._resolved)
        left = self.divisors | free_in(store.value for store in kernel.stores)
        symbol, *others = [each for each in self.totals if each in left] or [_symbol()]
        if others:
            raise _NotAttention
        peak, total, mean = self._reductions(self.totals.get(symbol, Factors()), may_round)
        is_empty = apply("eq", total, ZERO)
        definitions = {
            self.peak: peak,
            symbol: total,
            self.mean: mean,
            self.numerator: apply("select", is_empty, ZERO, apply("mul", mean, total)),
            self.all_masked: apply("and", is_empty, apply("le", peak, _LOWEST)),
        }
        return kernel.mapped(Substitution(definitions))

    def _resolved(self, node: Node) -> Any:
        """A value outside the loop over the keys, with symbols in place of its reductions."""
        if node not in self._results:
            match node:
                case Reduced(reduction) if reduction.combiner != Operator("add"):
                    self._results[node] = self._extreme(node)
                case Reduced() | Op("mul" | "div") if _waits(node):
                    self._results[node] = self._cancelled(node)
                case _:
                    self._results[node] = node.map_children(self._resolved)
        return self._results[node]

    def _cancelled(self, value: Value) -> Value:
        if not is_float(value.dtype):
            raise _NotAttention
        whole = self._factors(value)
        total = next((each for each in self.totals if whole.powers.get(each, 0) < 0), None)
        if total is not None and whole.powers.get(self.numerator) == 1:
            self.divisors.add(total)
            whole = whole.times(Factors({self.mean: 1, self.numerator: -1, total: 1}))
        return declared_as(value.dtype, whole.mapped(self._resolved).built())

    def _factors(self, value: Value) -> Factors:
        return as_factors(value, _waits, self._summed)

    def _summed(self, value: Value) -> Factors | None:
        """The factors of a sum along the keys."""
        if not isinstance(value, Reduced) or value.reduction.combiner != Operator("add"):
            return None
        if not _waits(value):
            return None
        whole = self._factors(self._term(value.reduction))
        whole = replace(whole, conditions=tuple(map(self._for_the_row, whole.conditions)))
        varying = whole.along(self.keys)
        self._note_score(varying)
        beside = replace(varying, exponent={})
        if value.reduction is self.output:
            symbol, self.weighted = self.numerator, beside
        else:
            symbol = next((s for s, each in self.totals.items() if each == beside), _symbol())
            self.totals[symbol] = beside
        return Factors({symbol: 1}, {self.peak: 1}).times(whole.times(varying, -1))

    def _term(self, reduction: Reduction) -> Value:
        if reduction.limits != self.output.limits or len(reduction.terms) != 1:
            raise _NotAttention
        return Substitution(dict(zip(reduction.axes, self.keys, strict=True)))(reduction.terms[0])

    def _note_score(self, varying: Factors) -> None:
        if not varying.exponent or _waits(varying.built()):
            raise _NotAttention
        self.exponent = self.exponent or varying.exponent
        if self._scale_of(built_sum(varying.exponent)) != 1:
            raise _NotAttention

    def _for_the_row(self, condition: Value) -> Value:
        """A softmax is NaN for every key or for none, as its total is."""
        match condition:
            case Op("tirx.isnan", (weight,)) | Op("ne", (weight, _)) if _waits(weight) and set(
                condition.children
            ) == {weight}:
                whole = self._factors(weight)
                for total, beside in self.totals.items():
                    if beside == Factors() and whole.powers == {total: -1}:
                        self._note_score(whole.along(self.keys))
                        return apply("not", apply("gt", total, ZERO))
            case Op(_, _, dtype) if not is_float(dtype):
                return condition.map_children(self._for_the_row)
        return condition

    def _extreme(self, value: Reduced) -> Value:
        """The user's own maximum, or whether any key is not masked, from the peak and the total."""
        self.needs_plain_peak = True
        reduction, term = value.reduction, self._term(value.reduction)
        name = getattr(reduction.combiner, "name", None)
        if name == "max" and (scale := self._scale_of(term)):
            own = built_sum({self.peak: 1 / scale})
            floor = widened(reduction.inits[0])
            own = apply("select", self.all_masked, floor, apply("max", own, floor))
            return declared_as(value.dtype, own)
        test, is_for_masked = self._test_in(term)
        if name not in (_ALL if is_for_masked else _ANY):
            raise _NotAttention
        is_equality = test.name == "eq"
        row = self.all_masked if is_equality else apply("not", self.all_masked)
        return Substitution({test: row})(term)

    def _test_in(self, term: Value) -> tuple[Op, bool]:
        """Its comparison of the score with -inf, and whether `term` holds for a masked key."""
        match term:
            case Op("cast", (inner,)) if not is_float(inner.dtype):
                return self._test_in(inner)
            case Op("not", (inner,)):
                test, is_for_masked = self._test_in(inner)
                return test, not is_for_masked
            case Op("eq" | "ne" | "gt" as name, (score, Const(limit))):
                if limit == -math.inf and self._scale_of(score):
                    return term, name == "eq"
        raise _NotAttention

    def _scale_of(self, value: Value) -> float | None:
        """The positive constant by which `value` is multiplied to give the score."""
        scale = proportion(built_sum(self.exponent), value) if is_float(value.dtype) else None
        return scale if scale and scale > 0 else None

    def _reductions(self, counted: Factors, may_round: bool) -> tuple[Value, Value, Value]:
        """The peak, the total, and the mean of the values under the weights."""
        score = _kept_finite(self.exponent)
        values = self.weighted.along(self.output.free - score.free)
        applied = self.weighted.times(values, -1)
        if not applied.has(counted):
            raise _NotAttention
        if not self.needs_plain_peak:
            # A masked key must not set the peak, or the other weights could underflow.
            nonzero = (apply("ne", widened(v), ZERO) for v, n in counted.powers.items() if n > 0)
            score = apply("select", all_of([*counted.conditions, *nonzero]), score, _MINUS_INFINITY)
            masks = Factors(conditions=counted.conditions)
            counted, applied = counted.times(masks, -1), applied.times(masks, -1)
        peak = self._over_keys("max", _LOWEST, score)
        power = apply("tirx.exp", apply("sub", score, peak))
        total = self._over_keys("add", ZERO, _times(power, counted))
        weight, value = apply("div", _times(power, applied), total), values.built()
        if may_round and (half := as_half(value)) is not None:
            weight = widened(apply("cast", weight, dtype=half.dtype))
        elif any(arguments_of(each, "tf32") for each in factors_of(self.output)):
            weight = apply("tf32", weight)
        return peak, total, self._over_keys("add", ZERO, apply("mul", weight, value))

    def _over_keys(self, operator: str, init: Value, term: Value) -> Value:
        axes = tuple(Axis.fresh(key.extent) for key in self.keys)
        rename = Substitution(dict(zip(self.keys, axes, strict=True)))
        limits = tuple(map(rename, self.output.limits))
        return Reduction(Operator(operator), axes, limits, (init,), (rename(term),)).results[0]


def _kept_finite(exponent: Sum) -> Value:
    """The score. The user scaled a difference, which was finite even under the lowest float."""
    score = built_sum(exponent)
    if all(abs(scale) <= 1 for scale in exponent.values()):
        return score
    unscaled = built_sum({term: math.copysign(1, scale) for term, scale in exponent.items()})
    is_finite = apply("gt", unscaled, _MINUS_INFINITY)
    return apply("select", is_finite, apply("max", score, _LOWEST), score)


def _times(value: Value, factors: Factors) -> Value:
    other = factors.built()
    return value if other is ONE else apply("mul", value, other)
