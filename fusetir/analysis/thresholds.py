"""Reads a comparison of integers as a threshold on one axis.

j - offset <= i        is    j < i + offset + 1
j // 8 >= i // 8       is    j >= i // 8 * 8
"""

from __future__ import annotations

from typing import NamedTuple

from fusetir.ir.dtypes import bytes_of
from fusetir.ir.index import Axis, Index, Quotient
from fusetir.ir.node import Node
from fusetir.ir.safety import may_fault
from fusetir.ir.tir import INDEX_TYPES
from fusetir.ir.values import Const, FromIndex, NonNegative, Op, Value, apply

FAR = 2**62
"""Beyond every position."""


class Threshold(NamedTuple):
    """`axis < edge` if it is an upper one, and otherwise `axis >= edge`."""

    edge: Index
    is_upper: bool


def as_threshold(condition: Node, axis: Axis) -> Threshold | None:
    """None unless it is such a comparison, and one that is safe to evaluate anywhere."""
    if axis not in condition.free:
        return None
    match condition:
        case NonNegative(excess):
            pass
        case Op("lt" | "le" | "gt" | "ge" as name, (left, right)) if left.dtype in INDEX_TYPES:
            excess = (_as_index(left) - _as_index(right)) * (1 if name[0] == "g" else -1)
            excess -= int(name[1] == "t")
        case _:
            return None
    # A position may be added to one number from memory. Anything more could wrap round.
    loaded = sum(abs(n) for atoms, n in excess.terms for atom in atoms if atom.reads_memory)
    return None if loaded > 1 or may_fault([condition]) else _solved(excess, axis)


def as_two_comparisons(node: Node) -> Node:
    """For `Rewrite`: an equality of integers, which has two thresholds."""
    match node:
        case Op("eq" | "ne" as name, (left, right)) if left.dtype in INDEX_TYPES and node.free:
            equal = apply("and", apply("le", left, right), apply("ge", left, right))
            return equal if name == "eq" else apply("not", equal)
    return node


def extreme(index: Index, axis: Axis, least: Index, most: Index, *, highest: bool) -> Index | None:
    """A bound on `index` while `axis` runs from `least` to `most`, if one can be found."""

    def of_atom(atom: Node, highest: bool) -> Index | None:
        match atom:
            case Axis():
                return most if highest else least
            case Quotient(dividend, divisor):
                bound = extreme(dividend, axis, least, most, highest=highest)
                return None if bound is None else bound // divisor
            case Op("min" | "max" as name, (FromIndex(one), FromIndex(other))):
                ends = (extreme(side, axis, least, most, highest=highest) for side in (one, other))
                sides = [FromIndex(end, "int64") for end in ends if end is not None]
                return Index.of(apply(name, *sides)) if len(sides) == 2 else None
        return None

    total = Index.of(0)
    for atoms, coefficient in index.terms:
        term = Index(((tuple(atom for atom in atoms if axis not in atom.free), coefficient),))
        varying = [atom for atom in atoms if axis in atom.free]
        if varying:
            has_sign = not varying[1:] and (term.is_nonnegative or (-term).is_nonnegative)
            bound = of_atom(varying[0], highest == term.is_nonnegative) if has_sign else None
            if bound is None:
                return None
            term *= bound
        total += term
    return total


def _as_index(value: Value) -> Index:
    match value:
        case Op("add", (left, right)):
            return _as_index(left) + _as_index(right)
        case Op("sub", (left, right)):
            return _as_index(left) - _as_index(right)
        case Op("mul", (left, right)) if not value.reads_memory:
            return _as_index(left) * _as_index(right)
        case Op("floordiv", (left, Const(divisor))) if divisor > 0 and not value.reads_memory:
            return _as_index(left) // divisor
        case Op("cast", (source,), dtype) if source.dtype in INDEX_TYPES:
            if bytes_of(source.dtype) <= bytes_of(dtype) or not source.reads_memory:
                return _as_index(source)
    if value.reads_memory and value.dtype == "int64":
        # The largest int64 often stands for no limit, and an edge just beyond it would wrap round.
        value = apply("min", value, Const(FAR, value.dtype))
        value = apply("max", value, Const(-FAR, value.dtype))
    return Index.of(value)


def _solved(excess: Index, axis: Axis) -> Threshold | None:
    """`excess >= 0`."""
    match [term for term in excess.terms if any(axis in atom.free for atom in term[0])]:
        case [((atom,), scale)]:
            rest = excess - Index.of(atom) * scale
            edge = rest // -scale + 1 if scale < 0 else (-rest).ceil_div(scale)
        case _:
            return None
    if isinstance(atom, Quotient) and not excess.reads_memory:
        above = atom.dividend - edge * atom.divisor
        return _solved(-above - 1 if scale < 0 else above, axis)
    return Threshold(edge, scale < 0) if atom is axis else None
