"""The axis that runs across a vector, and how an access moves along it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusetir.ir.index import Axis, Index, unflatten
from fusetir.ir.node import Node, Rewrite, Substitution, walk
from fusetir.ir.reductions import unconditional
from fusetir.ir.values import Load, NonNegative, Value, at_least

Placement = Callable[[Any], Any]
"""Gives a node at some point of a kernel's axes."""

WIDEST = 4
"""Vectors that are loaded to pick one from. Lanes that are further apart are gathered."""


@dataclass(frozen=True, eq=False)
class Lane(Axis):
    """An axis whose points are all evaluated at once. No value depends on two of them."""

    token: int

    @staticmethod
    def of(width: int, active: int | None = None) -> Lane:
        """With `active`, for use under a mask that leaves only so many of the first lanes."""
        return Lane(Index.of(active or width), width)

    @property
    def width(self) -> int:
        return self.token


def lane_of(node: Node) -> Lane | None:
    """None for a value that is the same in every lane."""
    return next((variable for variable in node.free if isinstance(variable, Lane)), None)


def width_of(node: Node) -> int:
    return lane.width if (lane := lane_of(node)) else 1


def lane_stride(access: Load) -> int | None:
    """How many elements apart neighbouring lanes are; None if that varies, or is not known yet."""
    if (lane := lane_of(access.offset)) is None:
        return 0
    stride = access.offset.stride(lane)
    return None if lane in (access.offset - stride * lane).free else stride.constant


def lane_picks(access: Load) -> tuple[int, ...] | None:
    """Where each lane reads, from where the first does, if those places are fixed and close."""
    lane = lane_of(access.offset)
    if lane is None or access.offset.reads_memory:
        return None
    first = Substitution({lane: Index.of(0)})(access.offset)
    if (distance := access.offset - first).free != {lane}:
        return None
    active = (min(n, lane.extent.typical - 1) for n in range(lane.width))
    found = [Substitution({lane: Index.of(n)})(distance).constant for n in active]
    picks = tuple(pick for pick in found if pick is not None)
    return (
        picks if picks == tuple(found) and max(picks) - min(picks) < WIDEST * len(picks) else None
    )


def placed(*points: tuple[Sequence[Axis], Index], given: Mapping[Any, Node] = {}) -> Placement:
    """At a row-major position within each run of axes, and with `given` nodes replaced."""
    coordinates = {a: i for axes, position in points for a, i in unflatten(position, axes).items()}
    substitute, coarsen = Substitution({**given, **coordinates}), Rewrite(_for_whole_vectors)
    return lambda node: coarsen(substitute(node))


def invariants(roots: Iterable[Node], inner: Iterable[Node]) -> list[Value]:
    """The largest values that are always evaluated, and that do not vary with `inner`."""
    varying = frozenset(inner)
    nodes = walk(roots, lambda node: unconditional(node) if node.free & varying else ())
    return [node for node in nodes if isinstance(node, Value) and node.free.isdisjoint(varying)]


def _for_whole_vectors(node: Node) -> Node:
    """`16 * i + lane >= 64` is `i >= 4`, and then a whole vector takes one branch."""
    if isinstance(node, NonNegative) and (lane := lane_of(node)):
        coarse = node.index // lane.width
        return node if lane in coarse.free else at_least(coarse, 0)
    return node
