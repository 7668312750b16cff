"""A partition as data, so that it can be decided in one pass and carried out in a later one.

A kernel's *recipe* says how it was made from the stages, which go by their positions. It is a small
program for a stack of kernels:

    start 4, inline 3, start 2, merge        stage 4 with 3 computed inside it, and stage 2

Following a recipe weighs nothing, and gives the very kernel that was priced.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fusetir.ir.kernel import Kernel, Step
from fusetir.ir.values import Tensor
from fusetir.report import Reason
from fusetir.rewrites.fusing import adjoin, can_merge, defines_whole_tensor, inline, merge

START, INLINE, MERGE, ADJOIN = "start", "inline", "merge", "adjoin"
JOINS = {MERGE: merge, ADJOIN: adjoin}


class Move(NamedTuple):
    action: str
    stage: int | None = None

    def __str__(self) -> str:
        return self.action if self.stage is None else f"{self.action} {self.stage}"


Recipe = tuple[Move, ...]


@dataclass(frozen=True)
class Plan:
    stages: int
    """How many the function must have for the plan to be about it."""
    recipes: tuple[Recipe, ...]
    """Of its kernels, in the order in which they run."""
    boundaries: tuple[tuple[int, Reason], ...] = ()
    """The stages whose results one of these kernels stores for another, and why."""

    def to_json(self) -> str:
        recipes = [", ".join(map(str, recipe)) for recipe in self.recipes]
        boundaries = [[stage, why.code, why.message] for stage, why in self.boundaries]
        return json.dumps({"stages": self.stages, "kernels": recipes, "boundaries": boundaries})

    @staticmethod
    def from_json(text: str) -> Plan:
        data = json.loads(text)
        moves = (map(str.split, recipe.split(",")) for recipe in data["kernels"])
        return Plan(
            data["stages"],
            tuple(tuple(Move(word, *map(int, rest)) for word, *rest in each) for each in moves),
            tuple((stage, Reason(*why)) for stage, *why in data["boundaries"]),
        )


_Version = tuple[Tensor, int | None]
"""A tensor as some stage left it, or as it was before any."""


def follow(
    plan: Plan, stages: Mapping[int, Step], outputs: Collection[Tensor]
) -> list[Kernel] | None:
    """The plan's kernels, or None if they would not compute what `stages` do.

    Other passes may have changed a function since it was planned, so nothing is taken on trust.
    """
    needs, final = _versions_needed(stages)
    current: dict[Tensor, int] = {}
    kernels = []
    for recipe in plan.recipes:
        if (made := _cook(recipe, stages, needs)) is None:
            return None
        kernel, needed = made
        if any(current.get(tensor) != version for tensor, version in needed):
            return None
        for stage in (move.stage for move in recipe if move.action == START):
            assert stage is not None
            current |= dict.fromkeys(stages[stage].writes, stage)
        kernels.append(kernel)
    return kernels if all(current.get(each) == final.get(each) for each in outputs) else None


def _versions_needed(
    stages: Mapping[int, Step],
) -> tuple[dict[int, set[_Version]], dict[Tensor, int]]:
    """What each stage reads or writes over, and the last stage to write each tensor."""
    needs, last = {}, dict[Tensor, int]()
    for position, stage in stages.items():
        needs[position] = {(tensor, last.get(tensor)) for tensor in stage.reads + stage.writes}
        last |= dict.fromkeys(stage.writes, position)
    return needs, last


def _cook(
    recipe: Recipe, stages: Mapping[int, Step], needs: Mapping[int, set[_Version]]
) -> tuple[Kernel, set[_Version]] | None:
    """The recipe's kernel, and what memory must hold before it runs."""
    stack: list[tuple[Kernel, set[_Version]]] = []
    for action, position in recipe:
        if position is None:
            (first, ours), (second, theirs) = stack[-2:]
            if not can_merge(first, second):
                return None
            stack[-2:] = [(JOINS[action](first, second), ours | theirs)]
        elif not isinstance(stage := stages.get(position), Kernel):
            return None
        elif action == START:
            stack.append((stage, needs[position]))
        else:
            (consumer, needed), (store, *others) = stack.pop(), stage.stores
            result = store.target.tensor
            if others or not defines_whole_tensor(store) or (result, position) not in needed:
                return None
            inputs = {version for version in needs[position] if version[0] in stage.reads}
            stack.append((inline(store, consumer), needed - {(result, position)} | inputs))
    return stack[0] if stack[0][0].is_free_of_races else None


def renumbered(recipe: Recipe, positions: Mapping[int, int]) -> Recipe:
    return tuple(m if m.stage is None else Move(m.action, positions[m.stage]) for m in recipe)
