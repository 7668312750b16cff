"""Decides which tensors are stored, and which stores share a kernel.

Stages are taken last to first, so that all the consumers of a stage are already kernels when its
turn comes. Then the cheapest of three things happens to it, at the back end's prices: it is
computed inside each consumer and never stored; it is stored by a kernel that also does the work of
some consumers; or it becomes a kernel of its own. Last, kernels that read one tensor are merged,
and products that do are adjoined in one launch.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusetir.analysis.anatomy import Anatomy
from fusetir.analysis.intricacy import is_too_intricate
from fusetir.analysis.sensitivity import depends_on_order
from fusetir.ir.kernel import Kernel, Step
from fusetir.ir.values import Tensor, Value, loads_in
from fusetir.partition import reasons
from fusetir.partition.attention import with_attention_joined
from fusetir.partition.backend import Backend
from fusetir.partition.epilogues import ends_of_epilogues, work_after_reductions
from fusetir.partition.plans import ADJOIN, INLINE, JOINS, MERGE, START, Move, Plan, Recipe, follow
from fusetir.partition.unpacking import is_linear_layer, unpacked_tensors
from fusetir.report import Reason
from fusetir.rewrites.fusing import can_merge, defines_whole_tensor, inline, refined

MOST_VALUES = 160
"""In a fused kernel. This bounds its code, and the time that each decision takes."""
MOST_TENSORS = 24
MOST_MERGES = 8
"""Tried for one tensor, so that a mask that every layer reads does not cost quadratic time."""


@dataclass(frozen=True)
class Partition:
    steps: tuple[Step, ...]
    recipes: tuple[Recipe, ...]
    """How each step is made of the steps that were given."""
    boundaries: Mapping[Tensor, Reason]
    """For each tensor that one step stores and another loads, why."""


@dataclass(frozen=True)
class _Priced:
    kernel: Kernel
    recipe: Recipe
    seconds: float
    refusal: Reason | None = None
    """Why the kernel must not be made by fusing; its time is then infinite."""


@dataclass(frozen=True)
class _Change:
    """Kernels to put at some positions, in place of what is at those and at `vacated`."""

    placed: Mapping[int, _Priced]
    vacated: Collection[int] = field(default=())


def partition(
    steps: Sequence[Step], outputs: Collection[Tensor], backend: Backend, plan: Plan | None = None
) -> Partition:
    """Fuse `steps`. Of the tensors that they write, only `outputs` are seen afterwards.

    If there is a `plan` and it fits them, nothing is decided again.
    """
    steps = [refined(step) if isinstance(step, Kernel) else step for step in steps]
    updated, stages = _updated_tensors(steps), dict(enumerate(steps))
    if backend.runs_attention:
        stages = with_attention_joined(steps, outputs, updated, backend)
    kernels = follow(plan, stages, outputs) if plan and plan.stages == len(steps) else None
    if plan and kernels is not None and _are_acceptable(kernels, plan, backend):
        boundaries = {steps[position].writes[0]: why for position, why in plan.boundaries}
        return Partition(tuple(kernels), plan.recipes, boundaries)
    partitioner = _Partitioner(list(stages.values()), outputs, updated, backend)
    for position, stage in reversed(stages.items()):
        partitioner.take(position, stage)
    partitioner.merge_siblings()
    partitioner.adjoin_products()
    return partitioner.result()


def _are_acceptable(kernels: Sequence[Kernel], plan: Plan, backend: Backend) -> bool:
    """The plan may have been made for another target."""
    pairs = zip(kernels, plan.recipes, strict=True)
    return not any(len(recipe) > 1 and backend.objection(kernel) for kernel, recipe in pairs)


class _Partitioner:
    """The steps placed so far, each at the position of one of the stages that it holds."""

    def __init__(
        self,
        steps: Sequence[Step],
        outputs: Collection[Tensor],
        updated: set[Tensor],
        backend: Backend,
    ) -> None:
        self.outputs, self.backend = outputs, backend
        self.epilogue_ends = ends_of_epilogues(steps, outputs)
        self.after_reductions = work_after_reductions(steps)
        unpacked = unpacked_tensors(steps).keys() - {*outputs, *updated}
        stores = (s.stores[0] for s in steps if isinstance(s, Kernel) and s.writes[0] in unpacked)
        self.unpacking = {s.target.tensor: s for s in stores if defines_whole_tensor(s)}
        """What computes each quantised weight."""
        self.updated = updated
        self.steps: dict[int, Step] = {}
        self.kernels: dict[int, _Priced] = {}
        """Those of the steps that are kernels."""
        self.readers: defaultdict[Tensor, set[int]] = defaultdict(set)
        self.writers: defaultdict[Tensor, set[int]] = defaultdict(set)
        self.boundaries: dict[Tensor, Reason] = {}

    def take(self, position: int, step: Step) -> None:
        if not isinstance(step, Kernel):
            self._place(position, step)
            return
        tensor = step.writes[0]
        if not any(each in self.outputs or self.readers[each] for each in step.writes):
            return
        alone = _Priced(step, (Move(START, position),), self._seconds(step))
        best = _Change({position: alone})
        reason = self._why_stored(step)
        consumers = self._kernels_among(sorted(self.readers[tensor]))
        if reason is None and consumers:
            inlined = {p: self._inlined(step, position, p, each) for p, each in consumers.items()}
            must_exist = tensor in self.outputs or len(consumers) < len(self.readers[tensor])
            options = [] if must_exist else [self._merged(inlined)]
            if depends_on_order(step):
                # Two kernels would add it up in two orders, and one value would have two roundings.
                options = [option for option in options if len(option.placed) == 1]
            if must_exist or len(consumers) > 1:
                options.append(self._hosted(position, alone, inlined))
            may_store = must_exist or not self._unpacks_weights(tensor, inlined.values())
            best = min([*options, best] if may_store else options, key=self._added_seconds)
            refusals = (each.refusal for each in inlined.values() if each.refusal)
            reason = next(refusals, reasons.SLOWER)
        self._apply(best)
        if reason is not None:
            self.boundaries[tensor] = reason

    def merge_siblings(self) -> None:
        for tensor in list(self.readers):
            kernels = self._kernels_among(sorted(self.readers[tensor])[:MOST_MERGES])
            if len(kernels) > 1:
                self._apply(self._merged(kernels))

    def adjoin_products(self) -> None:
        for tensor in list(self.readers):
            kernels = self._kernels_among(sorted(self.readers[tensor])[:MOST_MERGES])
            if len(kernels) > 1:
                products = {p: each for p, each in kernels.items() if _is_product(each.kernel)}
                if len(products) > 1:
                    self._apply(self._merged(products, ADJOIN))

    def result(self) -> Partition:
        boundaries = {
            tensor: reason
            for tensor, reason in self.boundaries.items()
            if self.writers[tensor] and self.readers[tensor]
        }
        order = sorted(self.steps)
        recipes = (
            self.kernels[p].recipe if p in self.kernels else (Move(START, p),) for p in order
        )
        return Partition(tuple(self.steps[p] for p in order), tuple(recipes), boundaries)

    def _kernels_among(self, positions: Sequence[int]) -> dict[int, _Priced]:
        return {p: self.kernels[p] for p in positions if p in self.kernels}

    def _why_stored(self, stage: Kernel) -> Reason | None:
        """Why the stage cannot be inlined into its consumers, whatever that would cost."""
        tensor = stage.writes[0]
        if len(stage.stores) > 1 or tensor in self.updated:
            return reasons.UPDATED
        if not defines_whole_tensor(stage.stores[0]):
            return reasons.SCATTERED
        if tensor in self.epilogue_ends:
            return reasons.EPILOGUE_END
        return None

    def _unpacks_weights(self, tensor: Tensor, consumers: Collection[_Priced]) -> bool:
        """Whether it is a quantised weight, and `consumers` are products that can unpack it."""
        return tensor in self.unpacking and all(
            each.refusal is None and is_linear_layer(each.kernel) for each in consumers
        )

    def _inlined(self, stage: Kernel, position: int, reader: int, consumer: _Priced) -> _Priced:
        writers = (writer for tensor in stage.reads for writer in self.writers[tensor])
        if any(position < writer < reader for writer in writers):
            return replace(consumer, seconds=math.inf, refusal=reasons.INPUTS_CHANGE)
        result = stage.writes[0]
        if result in self.after_reductions and _multiplies(consumer.kernel, result):
            return replace(consumer, seconds=math.inf, refusal=reasons.OPERAND)
        recipe = (*consumer.recipe, Move(INLINE, position))
        return self._priced(inline(stage.stores[0], consumer.kernel), recipe)

    def _hosted(self, position: int, host: _Priced, inlined: Mapping[int, _Priced]) -> _Change:
        """The stage stored, by a kernel that takes over each consumer that gains from it."""
        members, place = {position}, position
        for reader in list(inlined)[:MOST_MERGES]:
            joined = self._joined(host, inlined[reader], members | {reader})
            apart = host.seconds + self.kernels[reader].seconds
            if joined is not None and joined[1].seconds < apart:
                place, host = joined
                members.add(reader)
        return _Change({place: host}, members)

    def _merged(self, kernels: Mapping[int, _Priced], action: str = MERGE) -> _Change:
        """The kernels, with the first taking over each of the others that gains from it."""
        (place, host), *others = kernels.items()
        members = {place}
        for position, other in others[:MOST_MERGES]:
            joined = self._joined(host, other, members | {position}, action)
            if joined is not None and joined[1].seconds < host.seconds + other.seconds:
                place, host = joined
                members.add(position)
        apart = {position: other for position, other in others if position not in members}
        return _Change({place: host, **apart}, members)

    def _joined(
        self, one: _Priced, other: _Priced, members: set[int], action: str = MERGE
    ) -> tuple[int, _Priced] | None:
        """One kernel for both, and the position among `members` at which it may run."""
        if one.refusal or other.refusal:
            return None
        first, second = one.kernel, other.kernel
        reads, writes = first.reads + second.reads, first.writes + second.writes
        if not can_merge(first, second) or not self.updated.isdisjoint(reads + writes):
            return None
        after = max((p for t in reads for p in self.writers[t] - members), default=-1)
        before = min((p for t in writes for p in self.readers[t] - members), default=math.inf)
        place = min((position for position in members if after < position < before), default=None)
        if place is None:
            return None
        joined = JOINS[action](first, second)
        if action == MERGE and Anatomy(joined).siblings:
            # Adjoining comes last, when each product has its weights' unpacking.
            return None
        return place, self._priced(joined, (*one.recipe, *other.recipe, Move(action)))

    def _priced(self, kernel: Kernel, recipe: Recipe) -> _Priced:
        values = sum(isinstance(node, Value) for node in kernel.nodes)
        tensors = len(kernel.reads) + len(kernel.writes)
        if values > MOST_VALUES or tensors > MOST_TENSORS or is_too_intricate(kernel):
            return _Priced(kernel, recipe, math.inf, reasons.TOO_LARGE)
        if not kernel.is_free_of_races:
            return _Priced(kernel, recipe, math.inf, reasons.OVERWRITTEN)
        if (objection := self.backend.objection(kernel)) is not None:
            return _Priced(kernel, recipe, math.inf, objection)
        return _Priced(kernel, recipe, self._seconds(kernel))

    def _seconds(self, kernel: Kernel) -> float:
        """A product is priced with the unpacking that it will do, once that stage's turn comes."""
        if not self.unpacking.keys().isdisjoint(kernel.reads) and is_linear_layer(kernel):
            while weight := next((t for t in kernel.reads if t in self.unpacking), None):
                kernel = inline(self.unpacking[weight], kernel)
        return self.backend.offer(kernel).best.seconds

    def _added_seconds(self, change: _Change) -> float:
        replaced = sum(
            each.seconds for each in self._kernels_among([*change.placed, *change.vacated]).values()
        )
        return sum(priced.seconds for priced in change.placed.values()) - replaced

    def _apply(self, change: _Change) -> None:
        for position in {*change.placed, *change.vacated} & self.steps.keys():
            step = self.steps.pop(position)
            del self.kernels[position]
            for tensor in step.reads:
                self.readers[tensor].remove(position)
            for tensor in step.writes:
                self.writers[tensor].remove(position)
        for position, priced in change.placed.items():
            self._place(position, priced.kernel)
            self.kernels[position] = priced

    def _place(self, position: int, step: Step) -> None:
        self.steps[position] = step
        for tensor in step.reads:
            self.readers[tensor].add(position)
        for tensor in step.writes:
            self.writers[tensor].add(position)


def _is_product(kernel: Kernel) -> bool:
    return bool(Anatomy(kernel).products_of(fewest_rows=1))


def _multiplies(kernel: Kernel, tensor: Tensor) -> bool:
    """Whether `tensor` goes into an operand of a tiled product."""
    if not any(load.tensor is tensor for load in loads_in(kernel.reductions)):
        return False
    return Anatomy(kernel).is_tiled


def _updated_tensors(steps: Sequence[Step]) -> set[Tensor]:
    """Those that hold different contents at different times."""
    read: set[Tensor] = set()
    writes: Counter[Tensor] = Counter()
    updated: set[Tensor] = set()
    for step in steps:
        read.update(step.reads)
        writes.update(step.writes)
        updated.update(tensor for tensor in step.writes if tensor in read or writes[tensor] > 1)
    return updated
