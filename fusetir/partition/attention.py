"""Joins the stages of each attention into one, before the partition looks at them.

Taken a stage at a time, no step towards that kernel would pay: only the whole of it does.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence

from fusetir.analysis.anatomy import Anatomy
from fusetir.analysis.bands import find_band
from fusetir.analysis.casts import without_casts
from fusetir.analysis.products import HALF_TYPES, factors_of
from fusetir.ir.index import Axis
from fusetir.ir.kernel import Kernel, Step
from fusetir.ir.node import derived, walk
from fusetir.ir.values import APPROXIMATED, Const, Load, Op, Tensor, Value, arguments_of
from fusetir.partition.backend import Backend
from fusetir.partition.epilogues import readers_of
from fusetir.rewrites.attention import as_attention
from fusetir.rewrites.fusing import defines_whole_tensor, inline

MOST_STAGES = 64
"""From the first product to the last stage of an attention."""
LONGEST_PRELUDE = 16
"""Stages between a half-precision operand and its product."""


def with_attention_joined(
    steps: Sequence[Step],
    outputs: Collection[Tensor],
    updated: Collection[Tensor],
    backend: Backend,
) -> dict[int, Step]:
    """The steps by their positions. An attention is at that of its last stage."""
    stages = _Stages(steps, outputs, updated)
    result: dict[int, Step] = dict(enumerate(steps))
    for first, step in enumerate(steps):
        path = stages.path_from(first) if _is_product(step) else []
        is_free = path and all(result.get(position) is steps[position] for position in path)
        if is_free and (kernel := stages.joined(path)) and not backend.objection(kernel):
            for position in path[:-1]:
                del result[position]
            result[path[-1]] = kernel
    return result


class _Stages:
    def __init__(
        self, steps: Sequence[Step], outputs: Collection[Tensor], updated: Collection[Tensor]
    ) -> None:
        self.outputs, self.readers = outputs, readers_of(steps)
        self.kernels = {
            position: step
            for position, step in enumerate(steps)
            if isinstance(step, Kernel) and len(step.stores) == 1
            if not any(tensor in updated for tensor in step.reads + step.writes)
        }
        self.producers = {kernel.writes[0]: kernel for kernel in self.kernels.values()}

    def path_from(self, first: int) -> list[int]:
        """All that depends on a product, up to where it has all passed through one more and met."""
        path: list[int] = []
        waiting, products, reductions = [first], 0, 0
        while waiting and len(path) < MOST_STAGES and products <= 2:
            position = heapq.heappop(waiting)
            if position in path:
                continue
            if (stage := self.kernels.get(position)) is None:
                break
            path.append(position)
            products += _is_product(stage)
            reductions += bool(stage.reductions)
            if products == 2 and set(waiting) <= {position}:
                return path if reductions > products else []
            if stage.writes[0] in self.outputs:
                break
            for reader in self.readers[stage.writes[0]]:
                heapq.heappush(waiting, reader)
        return []

    def joined(self, path: Sequence[int]) -> Kernel | None:
        """The stages as one kernel, if they are attention."""
        *inner, kernel = stages = [self.kernels[position] for position in path]
        names = {node.name for stage in stages for node in stage.nodes if isinstance(node, Op)}
        if not any(name.startswith(("tirx.exp", "tirx.pow")) for name in names):
            return None
        operands = (t for stage in filter(_is_product, stages) for t in stage.reads)
        preludes = [stage for tensor in operands for stage in self._widening(tensor)]
        reads = {tensor: None for stage in stages for tensor in stage.reads}
        constants = [stage for tensor in reads for stage in self._filling(tensor)]
        taken = [*reversed(inner), *preludes, *constants]
        if (plain := self._normal(kernel, taken)) is None or not (masks := self._masks(stages)):
            return plain
        masked = self._normal(kernel, [*reversed(inner), *masks, *preludes, *constants])
        found = Anatomy(masked).attention if masked else None
        return masked if found and find_band(found) else plain

    def _normal(self, kernel: Kernel, stages: Sequence[Kernel]) -> Kernel | None:
        """`kernel` with the stages inlined in this order, if it is attention."""
        for stage in stages:
            if not defines_whole_tensor(stage.stores[0]):
                return None
            kernel = inline(stage.stores[0], kernel)
        normal = as_attention(kernel, is_rounded_later=self._is_rounded(kernel.writes[0]))
        return normal if normal and Anatomy(normal).attention else None

    def _masks(self, stages: Sequence[Kernel]) -> list[Kernel]:
        """The stages, last first, that lead from positions to what `stages` add to the scores.

        In a tensor, a mask cannot be seen to hide whole tiles. Stage by stage it would never pay
        to compute it in place, since that is found out only at the last.
        """
        reads = {t for stage in stages if not _is_product(stage) for t in stage.reads}
        reads.difference_update(stage.writes[0] for stage in stages)
        found: list[Kernel] = []
        for stage in reversed(self.positional):
            if stage.writes[0] in reads:
                found.append(stage)
                reads.update(stage.reads)
        return found if len(found) <= MOST_STAGES else []

    @derived
    def positional(self) -> list[Kernel]:
        """The cheap stages that compute with positions, or with what another such stage made."""
        found: dict[Tensor, Kernel] = {}
        for tensor, stage in self.producers.items():
            (store,) = stage.stores
            nodes = list(walk([store.value], lambda n: () if isinstance(n, Load) else n.children))
            is_cheap = not any(isinstance(n, Op) and n.name in APPROXIMATED for n in nodes)
            has_positions = any(isinstance(node, Axis) for node in nodes)
            follows = has_positions or not stage.reads or not found.keys().isdisjoint(stage.reads)
            if is_cheap and follows and not stage.reductions and defines_whole_tensor(store):
                found[tensor] = stage
        return list(found.values())

    def _widening(self, tensor: Tensor) -> list[Kernel]:
        """The stages, last first, that make `tensor` by widening, moving and scaling halves."""
        stages: list[Kernel] = []
        while tensor.dtype not in HALF_TYPES and len(stages) < LONGEST_PRELUDE:
            stage = self.producers.get(tensor)
            if stage is None or not defines_whole_tensor(stage.stores[0]):
                return []
            if (source := _scaled_load(stage.stores[0].value)) is None:
                return []
            stages.append(stage)
            tensor = source.tensor
        return stages

    def _filling(self, tensor: Tensor) -> list[Kernel]:
        """The stages, last first, that fill `tensor` with one constant."""
        stages: list[Kernel] = []
        while (stage := self.producers.get(tensor)) and defines_whole_tensor(stage.stores[0]):
            stages.append(stage)
            value = stage.stores[0].value
            if not isinstance(value, Load):
                return stages if isinstance(value, Const) else []
            tensor = value.tensor
        return []

    def _is_rounded(self, tensor: Tensor, depth: int = 0) -> bool:
        """Whether it is only ever seen in half precision, once it has been moved or scaled."""
        if tensor.dtype in HALF_TYPES:
            return True
        stages = [self.kernels.get(position) for position in self.readers[tensor]]
        if tensor in self.outputs or len(stages) != 1 or depth > LONGEST_PRELUDE:
            return False
        (stage,) = stages
        if stage is None or _scaled_load(stage.stores[0].value) is None:
            return False
        return self._is_rounded(stage.writes[0], depth + 1)


def _is_product(step: Step) -> bool:
    if not isinstance(step, Kernel) or len(step.reductions) != 1:
        return False
    return bool(factors_of(step.reductions[0]))


def _scaled_load(value: Value) -> Load | None:
    """The element that `value` is, but for its type and for factors that are the same for all."""
    value = without_casts(value)
    factors = arguments_of(value, "mul") or arguments_of(value, "div")
    varying = [factor for factor in factors if factor.free]
    if len(varying) == 1:
        return _scaled_load(varying[0])
    return value if isinstance(value, Load) else None
