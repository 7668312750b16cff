"""Index arithmetic: polynomials over loop axes, sizes and floor quotients.

There is no remainder node: `x % d` is `x - d * (x // d)`. In that form a position that is taken
apart into coordinates and put together again cancels term by term, so reshapes vanish from an
offset, and axes that are contiguous in an access merge, with no rule for either.

    x // 12 * 12 + x % 12 // 4 * 4 + x % 4    is    x

A divisor is taken to be positive. That holds whenever the expression is evaluated, since divisors
are constants or extents of a domain that is being iterated over.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fusetir.ir.node import Node, Variable, derived

Monomial = tuple[Node, ...]
"""A product of atoms, in order of creation. An atom is any integer node but an `Index`."""

TYPICAL_SIZE = 512
"""What a symbolic size counts as where a choice affects speed alone."""


@dataclass(frozen=True, eq=False)
class Size(Node):
    """A scalar integer of the function, the same for all threads."""

    var: Any
    is_extent: bool
    """Whether it is a tensor's extent, and so never negative."""
    typical: int = TYPICAL_SIZE
    """Less than usual if the module declares a lower upper bound. Nothing but speed rests on it."""
    declared_bound: float = math.inf
    """Nor does anything else rest on this."""

    @staticmethod
    def identity(fields: tuple[Any, ...]) -> Hashable:
        return (*fields, *(TYPICAL_SIZE, math.inf)[len(fields) - 2 :])

    @property
    def bounds(self) -> tuple[float, float]:
        return (0 if self.is_extent else -math.inf), math.inf


@dataclass(frozen=True, eq=False)
class Axis(Variable):
    """A variable that runs from 0 to `extent - 1`. The extent depends on sizes alone."""

    extent: Index
    token: Hashable

    @staticmethod
    def fresh(extent: Index | int) -> Axis:
        return Axis(Index.of(extent), object())

    @property
    def index(self) -> Index:
        return Index.of(self)

    @property
    def bounds(self) -> tuple[float, float]:
        return 0, max(self.extent.bounds[1] - 1, 0)


@dataclass(frozen=True, eq=False)
class Quotient(Node):
    """`dividend // divisor`, where that is no polynomial. Built by `Index.__floordiv__`."""

    dividend: Index
    divisor: Index

    @property
    def children(self) -> tuple[Node, ...]:
        return self.dividend, self.divisor

    def rebuilt(self, children: tuple[Any, ...]) -> Node:
        return children[0] // children[1]

    @derived
    def bounds(self) -> tuple[float, float]:
        low, high = self.dividend.bounds
        divisor = self.divisor.constant
        if divisor is None:
            return min(low, 0), max(high, 0)
        return _floor_divide(low, divisor), _floor_divide(high, divisor)


class Polynomial(Node):
    """A node that stands for an `Index`, and dissolves into any index that it is part of."""

    def as_index(self) -> Index | None:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Index(Node):
    """A sum of monomials with integer coefficients. It never overflows."""

    terms: tuple[tuple[Monomial, int], ...]

    @staticmethod
    def of(value: Node | int) -> Index:
        if isinstance(value, Index):
            return value
        if isinstance(value, int):
            return _constant(value)
        if isinstance(value, Axis) and value.extent.constant == 1:
            return Index(())
        if isinstance(value, Polynomial) and (index := value.as_index()) is not None:
            return index
        return Index((((value,), 1),))

    @staticmethod
    def sum(terms: Iterable[tuple[Monomial, int]]) -> Index:
        collected: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            collected[monomial] = collected.get(monomial, 0) + coefficient
        kept = [term for term in collected.items() if term[1]]
        if len(kept) > 1:
            kept.sort(key=lambda term: [atom.serial for atom in term[0]])
        return Index(tuple(kept))

    @derived
    def constant(self) -> int | None:
        """The value, if it is known now."""
        if not self.terms:
            return 0
        monomial, coefficient = self.terms[-1]
        return None if monomial else coefficient

    @derived
    def children(self) -> tuple[Node, ...]:
        return tuple({atom: None for monomial, _ in self.terms for atom in monomial})

    def rebuilt(self, children: tuple[Any, ...]) -> Node:
        replaced = dict(zip(self.children, map(Index.of, children), strict=True))
        terms: list[tuple[Monomial, int]] = []
        for monomial, coefficient in self.terms:
            expanded: Sequence[tuple[Monomial, int]] = [((), coefficient)]
            for atom in monomial:
                expanded = _multiply(expanded, replaced[atom].terms)
            terms += expanded
        return Index.sum(terms)

    def __add__(self, other: Node | int) -> Index:
        other = Index.of(other)
        if not self.terms or not other.terms:
            return self if self.terms else other
        return Index.sum(self.terms + other.terms)

    def __neg__(self) -> Index:
        return Index(tuple((monomial, -coefficient) for monomial, coefficient in self.terms))

    def __sub__(self, other: Node | int) -> Index:
        return Index.sum([*self.terms, *[(m, -c) for m, c in Index.of(other).terms]])

    def __mul__(self, other: Node | int) -> Index:
        other = Index.of(other)
        if (factor := other.constant) is None:
            return Index.sum(_multiply(self.terms, other.terms))
        return Index(tuple([(m, c * factor) for m, c in self.terms]) if factor else ())

    def __floordiv__(self, other: Index | int) -> Index:
        return _divide(self, Index.of(other))

    def __mod__(self, other: Index | int) -> Index:
        return self - self // other * other

    def ceil_div(self, divisor: int) -> Index:
        if self.constant is not None and divisor > 0:
            return _constant(-(-self.constant // divisor))
        return (self + (divisor - 1)) // divisor

    def exact_div(self, divisor: Index | int) -> Index | None:
        """The quotient, if `divisor` is a factor of every term."""
        if self is divisor:
            return Index.of(1)
        quotient, rest = _take_multiples(self, Index.of(divisor))
        return None if rest.terms else quotient

    def stride(self, axis: Node) -> Index:
        """How far one step along `axis` moves the index, away from the steps of any quotient."""
        if axis not in self.free:
            return Index.of(0)
        return Index.sum(
            (tuple(atom for atom in monomial if atom is not axis), coefficient)
            for monomial, coefficient in self.terms
            if axis in monomial
        )

    @derived
    def bounds(self) -> tuple[float, float]:
        low, high = _interval(self.terms)
        if len(self.terms) > 1 and any(map(_has_constant_divisor, self.children)):
            relaxed_low, relaxed_high = _relaxed_interval(self)
            return max(low, relaxed_low), min(high, relaxed_high)
        return low, high

    @derived
    def is_nonnegative(self) -> bool:
        """Whether it can be proved never to be below zero."""
        if self.bounds[0] > -math.inf or not self.free:
            return self.bounds[0] >= 0
        lowest = self.extreme(highest=False)
        return lowest is not None and lowest.bounds[0] >= 0

    def is_within(self, extent: Index) -> bool:
        if extent.constant is not None and self.bounds[1] < math.inf:
            return self.bounds[1] < extent.constant and self.is_nonnegative
        return self.is_nonnegative and (extent - self - 1).is_nonnegative

    def extreme(self, *, highest: bool) -> Index | None:
        """A bound over all values of the axes, in terms of sizes."""
        total = Index.of(0)
        for monomial, coefficient in self.terms:
            term, varies = Index.of(coefficient), any(atom.free for atom in monomial)
            for atom in monomial:
                factor = _atom_extreme(atom, highest=highest == (coefficient > 0))
                if factor is None or (varies and len(monomial) > 1 and atom.bounds[0] < 0):
                    return None
                term *= factor
            total += term
        return total

    @derived
    def depth(self) -> int:
        """How many quotients lie within each other in it."""
        inner = (atom.dividend.depth for atom in self.children if isinstance(atom, Quotient))
        return max(inner, default=-1) + 1

    @derived
    def typical(self) -> int:
        """A likely value of an extent or a stride. Never to be relied on for correctness."""
        return sum(
            coefficient * math.prod(map(_typical, monomial)) for monomial, coefficient in self.terms
        )


@lru_cache(maxsize=1024)
def _constant(value: int) -> Index:
    return Index((((), value),) if value else ())


def product(factors: Iterable[Index]) -> Index:
    factors = list(factors)
    known = math.prod(factor.constant for factor in factors if factor.constant is not None)
    return math.prod((f for f in factors if f.constant is None), start=Index.of(known))


def volume(axes: Iterable[Axis]) -> Index:
    """How many points the axes span."""
    return product(axis.extent for axis in axes)


def flatten(axes: Sequence[Axis]) -> Index:
    """The row-major position of the point at `axes`."""
    position = Index.of(0)
    for axis in axes:
        position = position * axis.extent + axis
    return position


def unflatten(position: Index, axes: Sequence[Axis]) -> dict[Axis, Index]:
    """The coordinates of the point at a row-major `position`, which must be in range."""
    coordinates = {}
    outer = Index.of(0)
    for depth, axis in enumerate(axes):
        through = position // volume(axes[depth + 1 :])
        coordinates[axis] = through - outer * axis.extent
        outer = through
    return coordinates


def _multiply(
    left: Iterable[tuple[Monomial, int]], right: Sequence[tuple[Monomial, int]]
) -> list[tuple[Monomial, int]]:
    return [
        (tuple(sorted(a + b, key=lambda atom: atom.serial)) if a and b else a or b, m * n)
        for a, m in left
        for b, n in right
    ]


def _divide(dividend: Index, divisor: Index) -> Index:
    if divisor.constant is not None and divisor.constant <= 1:
        # An extent of 0 belongs to a domain with no points, where any answer is right.
        return dividend
    if dividend.is_within(divisor):
        return Index.of(0)
    whole, rest = _take_multiples(dividend, divisor)
    return whole + _divide_rest(rest, divisor) if rest.terms else whole


def _divide_rest(rest: Index, divisor: Index) -> Index:
    if rest.is_within(divisor):
        return Index.of(0)
    for factor in _common_factors(rest, divisor):
        # (8 * i + lane) // 24 is i // 3 when lane < 8: the small part cannot carry.
        large, small = _take_multiples(rest, factor)
        if small.is_within(factor):
            return large // _take_multiples(divisor, factor)[0]
    for monomial, coefficient in rest.terms:
        if coefficient == 1 and len(monomial) == 1 and isinstance(inner := monomial[0], Quotient):
            return (inner.dividend + (rest - inner) * inner.divisor) // (inner.divisor * divisor)
    quotient = Quotient(rest, divisor)
    low, high = quotient.bounds
    return Index.of(int(low) if low == high else quotient)


def _take_multiples(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """`whole` and `rest`, such that `dividend = whole * divisor + rest`."""
    if len(divisor.terms) != 1:
        return Index.of(0), dividend
    ((atoms, scale),) = divisor.terms
    whole: list[tuple[Monomial, int]] = []
    rest: list[tuple[Monomial, int]] = []
    for monomial, coefficient in dividend.terms:
        others = _without(monomial, atoms)
        if not monomial and not atoms:
            whole.append(((), coefficient // scale))
            rest.append(((), coefficient % scale))
        elif others is not None and coefficient % scale == 0:
            whole.append((others, coefficient // scale))
        else:
            rest.append((monomial, coefficient))
    return Index.sum(whole), Index.sum(rest)


def _without(monomial: Monomial, atoms: Monomial) -> Monomial | None:
    remaining = list(monomial)
    for atom in atoms:
        if atom not in remaining:
            return None
        remaining.remove(atom)
    return tuple(remaining)


def _common_factors(dividend: Index, divisor: Index) -> Iterable[Index]:
    """Proper factors that the divisor shares with the dividend's largest terms, greatest first."""
    if len(divisor.terms) != 1:
        return
    ((atoms, scale),) = divisor.terms
    varying = [term for term in dividend.terms if term[0]]
    varying.sort(key=lambda term: (-len(term[0]), -abs(term[1])))
    previous = divisor
    for monomial, coefficient in varying:
        atoms = tuple(atom for atom in atoms if atom in monomial)
        scale = math.gcd(scale, coefficient)
        factor = Index(((atoms, scale),))
        if factor.constant == 1:
            return
        if factor is not previous:
            yield factor
        previous = factor


def _floor_divide(bound: float, divisor: int) -> float:
    return bound if math.isinf(bound) else bound // divisor


def _interval(terms: Iterable[tuple[Monomial, Any]]) -> tuple[Any, Any]:
    total_low = total_high = 0
    for monomial, coefficient in terms:
        low = high = coefficient
        for atom in monomial:
            ends = (low,) if low == high else (low, high)
            corners = [a * b if a and b else 0 for a in ends for b in atom.bounds]
            low, high = min(corners), max(corners)
        total_low += low
        total_high += high
    return total_low, total_high


def _has_constant_divisor(atom: Node) -> bool:
    return isinstance(atom, Quotient) and atom.divisor.constant is not None


def _relaxed_interval(index: Index) -> tuple[float, float]:
    """Bounds that see remainders, from reading `x // d` as `(x - r) / d` with `0 <= r < d`."""
    divisors = {
        a: a.divisor.typical
        for a in index.children
        if isinstance(a, Quotient) and _has_constant_divisor(a)
    }
    scale = math.lcm(*divisors.values())
    terms: dict[Monomial, int] = {}
    least = most = 0
    for monomial, coefficient in index.terms:
        parts: Sequence[tuple[Monomial, int]] = [(monomial, 1)]
        weight = coefficient * scale
        if len(monomial) == 1 and isinstance(atom := monomial[0], Quotient) and atom in divisors:
            parts, weight = atom.dividend.terms, weight // divisors[atom]
            least += min(-weight * (divisors[atom] - 1), 0)
            most += max(-weight * (divisors[atom] - 1), 0)
        for part, factor in parts:
            terms[part] = terms.get(part, 0) + weight * factor
    low, high = _interval(terms.items())
    return -_floor_divide(-low - least, scale), _floor_divide(high + most, scale)


def _atom_extreme(atom: Node, *, highest: bool) -> Index | None:
    if not atom.free:
        return Index.of(atom)
    if isinstance(atom, Axis):
        return atom.extent - 1 if highest else Index.of(0)
    if isinstance(atom, Quotient):
        bound = atom.dividend.extreme(highest=highest)
        return None if bound is None else bound // atom.divisor
    return None


def _typical(atom: Node) -> int:
    if isinstance(atom, Size):
        return atom.typical
    if isinstance(atom, Quotient):
        return atom.dividend.typical // max(atom.divisor.typical, 1)
    return getattr(atom, "typical", None) or int(min(atom.bounds[1], TYPICAL_SIZE))
