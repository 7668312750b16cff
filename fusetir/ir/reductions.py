"""Reductions as expressions, so that inlining one is the same as inlining anything else."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from fusetir.ir.index import Axis, Index, volume
from fusetir.ir.node import Node, Substitution, Variable, derived, free_in, walk
from fusetir.ir.values import Choose, Value, apply, least


class Combiner:
    """How a reduction takes in one more tuple of terms."""

    in_any_order: ClassVar[bool] = True
    """Whether it is associative and commutative, so that threads can share a reduction."""

    def combine(self, ours: Sequence[Value], theirs: Sequence[Value]) -> tuple[Value, ...]:
        raise NotImplementedError


@dataclass(frozen=True)
class Operator(Combiner):
    """A sum, a product, a maximum and the like. A maximum or minimum of NaN is NaN."""

    name: str

    def combine(self, ours: Sequence[Value], theirs: Sequence[Value]) -> tuple[Value, ...]:
        if self.name in ("max", "min"):
            # The first operand is tested for NaN, and a term's test need not wait for the total.
            return (apply(f"{self.name}_or_nan", theirs[0], ours[0]),)
        return (apply(self.name, ours[0], theirs[0]),)


@dataclass(frozen=True)
class Running(Combiner):
    """A sum or a product that stops at the element's own position, as in `cumsum`.

    Neighbouring elements have nearly all their terms in common, so threads share the elements of
    a row and not the terms of one element. Only a template for scans knows how.
    """

    name: str
    in_any_order = False

    @property
    def operator(self) -> Operator:
        return Operator(self.name)

    def combine(self, ours: Sequence[Value], theirs: Sequence[Value]) -> tuple[Value, ...]:
        return self.operator.combine(ours, theirs)


@dataclass(frozen=True)
class Position(Combiner):
    """Argmax or argmin, over pairs of a position and a value. NaN beats every number."""

    better: str
    """The comparison of values that the winner passes."""
    tie: str
    """The comparison of positions that the winner among equal values passes."""

    def combine(self, ours: Sequence[Value], theirs: Sequence[Value]) -> tuple[Value, ...]:
        we_are_nan, they_are_nan = (
            apply("is_nan", side[1], dtype="bool") for side in (ours, theirs)
        )
        equal = apply("or", apply("eq", ours[1], theirs[1]), apply("and", we_are_nan, they_are_nan))
        better = apply("or", apply(self.better, ours[1], theirs[1]), we_are_nan)
        we_win = apply("select", equal, apply(self.tie, ours[0], theirs[0]), better)
        return tuple(apply("select", we_win, *pair) for pair in zip(ours, theirs, strict=True))


@dataclass(frozen=True, eq=False)
class State(Value, Variable):
    """What a recurrence holds before its current step."""

    token: Hashable
    dtype: str


@dataclass(frozen=True)
class Recurrence(Combiner):
    """Any other update, kept in its order. The terms are the next states."""

    states: tuple[State, ...]
    in_any_order = False

    def combine(self, ours: Sequence[Value], theirs: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(map(Substitution(dict(zip(self.states, ours, strict=True))), theirs))


@dataclass(frozen=True, eq=False)
class Reduction(Node):
    """`terms` combined over all points of `axes`, starting from `inits`.

    If threads may share it, starting from `inits` many times changes nothing.
    """

    combiner: Combiner
    axes: tuple[Axis, ...]
    limits: tuple[Index, ...]
    """Where each axis stops, if before its extent. A limit may depend on outer axes."""
    inits: tuple[Value, ...]
    terms: tuple[Value, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.limits + self.inits + self.terms

    def rebuilt(self, children: tuple[Any, ...]) -> Node:
        limits, width = len(self.limits), len(self.terms)
        return Reduction(
            self.combiner, self.axes, children[:limits], children[limits:-width], children[-width:]
        )

    @derived
    def free(self) -> frozenset[Node]:
        states = self.combiner.states if isinstance(self.combiner, Recurrence) else ()
        return free_in(self.children).difference(self.axes, states)

    def over_same_points(
        self, combiner: Combiner, inits: tuple[Value, ...], terms: tuple[Value, ...]
    ) -> Reduction:
        return Reduction(combiner, self.axes, self.limits, inits, terms)

    @derived
    def length(self) -> Index:
        """How many terms there are at most."""
        return volume(self.axes)

    @property
    def is_ragged(self) -> bool:
        return self.limits != tuple(axis.extent for axis in self.axes)

    @property
    def can_be_shared(self) -> bool:
        """Whether its terms can be numbered along one range, and dealt out to threads."""
        return self.combiner.in_any_order and (len(self.axes) == 1 or not self.is_ragged)

    @property
    def limit(self) -> Index:
        """Where that one range stops."""
        return self.limits[0] if len(self.axes) == 1 else self.length

    @property
    def stop(self) -> Index:
        """As `limit`, which may lie beyond the length, but never beyond it."""
        return least(self.length, self.limit)

    @property
    def results(self) -> tuple[Reduced, ...]:
        return tuple(Reduced(self, component) for component in range(len(self.terms)))


@dataclass(frozen=True, eq=False)
class Reduced(Value):
    """One component of a reduction's result."""

    reduction: Reduction
    component: int

    def __post_init__(self) -> None:
        vars(self)["dtype"] = self.reduction.inits[self.component].dtype

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.reduction,)

    def rebuilt(self, children: tuple[Any, ...]) -> Node:
        return Reduced(children[0], self.component)


def reductions_in(roots: Iterable[Node]) -> Iterator[Reduction]:
    return (node for node in walk(roots) if isinstance(node, Reduction))


def outside_reductions(node: Node) -> tuple[Node, ...]:
    """For `walk`: the children that are evaluated in the same loop as `node`."""
    return () if isinstance(node, Reduction) else node.children


def unconditional(node: Node) -> tuple[Node, ...]:
    """For `walk`: the children that are evaluated whenever `node` is."""
    return (node.condition,) if isinstance(node, Choose) else outside_reductions(node)
