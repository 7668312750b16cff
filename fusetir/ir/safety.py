"""Which values can be evaluated where their result is not needed, without risk of a fault."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fusetir.ir.dtypes import is_float
from fusetir.ir.index import Index
from fusetir.ir.node import Node, walk
from fusetir.ir.reductions import unconditional
from fusetir.ir.values import DIVISIONS, FALSE, TRUE, Choose, Const, Load, Op, Value, apply, choose


def branch(condition: Value, then: Value, otherwise: Value) -> Value:
    """A choice, with both sides evaluated where that is safe, since it keeps loads in vectors."""
    if may_fault([then, otherwise], given=condition):
        return choose(condition, then, otherwise)
    return apply("select", condition, then, otherwise)


def in_turn(conditions: Sequence[Value]) -> Value:
    """Whether all hold, with each evaluated only if those before it do."""
    result: Value = TRUE
    for condition in reversed(conditions):
        result = condition if result is TRUE else choose(condition, result, FALSE)
    return result


def may_fault(values: Iterable[Node], given: Value | None = None) -> bool:
    """Whether evaluating `values` might fault even if evaluating `given` did not."""
    evaluated = set(walk([given] if given else [], unconditional))
    return any(
        divides_integers(node) or (isinstance(node, Load) and not is_in_bounds(node))
        for node in walk(values)
        if node not in evaluated
    )


def as_padded_load(value: Value) -> tuple[Load, Value] | None:
    """The load and its condition, if `value` is an element of memory, or zero by its position."""
    exists: Value = TRUE
    while isinstance(value, Choose) and value.otherwise is Const(0, value.dtype):
        exists, value = apply("and", exists, value.condition), value.then
    if not isinstance(value, Load) or exists.reads_memory or may_fault([exists]):
        return None
    return value, exists


def is_in_bounds(load: Load) -> bool:
    return all(map(Index.is_within, load.indices, load.tensor.shape))


def divides_integers(node: Node) -> bool:
    return isinstance(node, Op) and node.name in DIVISIONS and not is_float(node.dtype)
