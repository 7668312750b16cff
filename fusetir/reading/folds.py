"""Recognises what kind of reduction a loop's updates are.

B[i] = B[i] + A[i, k]    is a sum of A[i, k], which threads may share
B[i] = B[i] * 2 + A[i, k]    is a recurrence, which one thread runs in order
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import product

from fusetir.ir.index import Axis, Index
from fusetir.ir.node import Substitution, walk
from fusetir.ir.reductions import Combiner, Operator, Position, Recurrence, Reduction, State
from fusetir.ir.values import TRUE, Choose, Const, Load, Op, Value, apply, arguments_of, choose

IDENTITIES = {"add": 0, "mul": 1, "bit_xor": 0}
_IDEMPOTENT = frozenset({"max", "min", "and", "or", "bit_and", "bit_or"})


def fold(
    updates: Mapping[Load, Value],
    inits: Mapping[Load, Value],
    loops: Mapping[Axis, Index],
    condition: Value,
) -> dict[Load, Value]:
    """What each target holds after `updates` have run at each point of `loops` that qualifies."""
    states = tuple(State(object(), target.dtype) for target in updates)
    with_states = Substitution(dict(zip(updates, states, strict=True)))
    steps, condition = tuple(map(with_states, updates.values())), with_states(condition)
    starts = tuple(inits.get(target, target) for target in updates)
    results = _Fold(loops, condition, states).results(starts, steps)
    return dict(zip(updates, results, strict=True))


def as_operator(step: Value, so_far: Value) -> tuple[str, Value] | None:
    """The operator's name and the term, if `step` takes one into `so_far` in any order."""
    if not isinstance(step, Op) or step.name not in {*IDENTITIES, *_IDEMPOTENT}:
        return None
    term = step.args[step.args[0] is so_far]
    return (step.name, term) if so_far in step.args and so_far not in walk([term]) else None


class _Fold:
    def __init__(
        self, loops: Mapping[Axis, Index], condition: Value, states: tuple[State, ...]
    ) -> None:
        self.loops, self.condition, self.states = loops, condition, states

    def results(self, starts: Sequence[Value], steps: Sequence[Value]) -> Sequence[Value]:
        apart = [self._operator(*each) for each in zip(self.states, starts, steps, strict=True)]
        if all(apart):
            return [result for result in apart if result]
        return self._position(starts, steps) or self._reduce(
            Recurrence(self.states),
            starts,
            [choose(self.condition, *pair) for pair in zip(steps, self.states, strict=True)],
        )

    def _operator(self, state: State, start: Value, step: Value) -> Value | None:
        found = as_operator(step, state)
        if found is None or not self._is_stateless(found[1], self.condition):
            return None
        name, term = found
        if name in IDENTITIES:
            identity = Const(IDENTITIES[name], state.dtype)
            term = choose(self.condition, term, identity)
            (result,) = self._reduce(Operator(name), [identity], [term])
            return result if start is identity else apply(name, start, result)
        if isinstance(start, Const):
            term = choose(self.condition, term, start)
            return self._reduce(Operator(name), [start], [term])[0]
        return None

    def _position(self, starts: Sequence[Value], steps: Sequence[Value]) -> Sequence[Value] | None:
        """The results, if the updates are those that TVM writes for argmax or argmin."""
        choices = [_as_choice(step) for step in steps]
        if len(steps) != 2 or not all(choices) or self.condition is not TRUE:
            return None
        (position, value), (_, _, new_position), (_, _, new_value) = self.states, *choices
        starts_are_constant = all(isinstance(start, Const) for start in starts)
        if not starts_are_constant or not self._is_stateless(new_position, new_value):
            return None
        for better, tie in product(("gt", "lt"), repeat=2):
            wins = apply(better, value, new_value)
            ties = apply("and", apply("eq", value, new_value), apply(tie, position, new_position))
            keeps_position = apply("or", wins, ties), position, new_position
            if choices == [keeps_position, (wins, value, new_value)]:
                return self._reduce(Position(better, tie), starts, [new_position, new_value])
        return None

    def _is_stateless(self, *values: Value) -> bool:
        return all(value.free.isdisjoint(self.states) for value in values)

    def _reduce(
        self, combiner: Combiner, inits: Sequence[Value], terms: Sequence[Value]
    ) -> Sequence[Value]:
        if any(limit.constant == 0 for limit in self.loops.values()):
            return inits
        if not self.loops:
            return combiner.combine(inits, terms)
        axes, limits = tuple(self.loops), tuple(self.loops.values())
        return Reduction(combiner, axes, limits, tuple(inits), tuple(terms)).results


def _as_choice(value: Value) -> tuple[Value, ...]:
    if isinstance(value, Choose):
        return value.condition, value.then, value.otherwise
    return arguments_of(value, "select")
