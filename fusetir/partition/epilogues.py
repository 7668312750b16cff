"""Finds where the elementwise work that follows a reduction should be stored.

Such work is free in the reduction's own kernel. Left to the partition, which runs from the outputs
backwards, it would drift into the next kernel and be done there, perhaps many times over.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Sequence

from fusetir.analysis.anatomy import Anatomy
from fusetir.ir.kernel import Kernel, Step
from fusetir.ir.safety import as_padded_load
from fusetir.ir.values import Tensor

LONGEST_EPILOGUE = 64
"""Stages followed from one product, so that the search stays linear in the size of the graph."""


def readers_of(steps: Sequence[Step]) -> dict[Tensor, list[int]]:
    """The positions of the steps that read each tensor, in order."""
    readers = defaultdict(list)
    for position, step in enumerate(steps):
        for tensor in step.reads:
            readers[tensor].append(position)
    return readers


def ends_of_epilogues(steps: Sequence[Step], outputs: Collection[Tensor]) -> set[Tensor]:
    """For each product, the last elementwise result through which all its uses pass."""
    readers, ends = readers_of(steps), set()
    # Where two epilogues meet, the later product takes what follows.
    taken: set[int] = set()
    for position, step in reversed(list(enumerate(steps))):
        if not isinstance(step, Kernel) or not step.reductions:
            continue
        anatomy = Anatomy(step)
        if anatomy.is_tiled or anatomy.products_of(fewest_rows=1):
            end, followed = _epilogue(position, steps, readers, outputs, taken)
            # With a row or two, work is as cheap in the norm that follows. A gate has none.
            if anatomy.is_tiled or end.size is not step.writes[0].size:
                ends.add(end)
                taken.update(followed)
    return ends


def work_after_reductions(steps: Sequence[Step]) -> set[Tensor]:
    """The results of arithmetic that the kernel of an earlier norm or softmax could do."""
    reach: dict[Tensor, int] = {}
    found = set()
    for step in steps:
        if not isinstance(step, Kernel) or (step.reductions and Anatomy(step).is_tiled):
            continue
        store = step.stores[0]
        size = store.size.typical
        largest = max((reach.get(tensor, 0) for tensor in step.reads), default=0)
        if step.reductions:
            reach[step.writes[0]] = size * step.reductions[0].length.typical
        elif size <= largest:
            reach[step.writes[0]] = largest
            if as_padded_load(store.value) is None:
                found.add(step.writes[0])
    return found


def _epilogue(
    start: int,
    steps: Sequence[Step],
    readers: dict[Tensor, list[int]],
    outputs: Collection[Tensor],
    taken: Collection[int],
) -> tuple[Tensor, list[int]]:
    """Its end, and the positions of the stages up to that."""
    end, followed, length = steps[start].writes[0], [], 0
    size = end.size
    waiting = [position for position in readers[end] if position > start]
    for _ in range(LONGEST_EPILOGUE):
        if not waiting or end in outputs:
            break
        position = heapq.heappop(waiting)
        while waiting and waiting[0] == position:
            heapq.heappop(waiting)
        step = steps[position]
        if not isinstance(step, Kernel) or step.reductions or position in taken:
            break
        is_half = step.stores[0].size * 2 is size
        if step.stores[0].size is not size and not is_half:
            break
        followed.append(position)
        if not waiting and (not is_half or len(step.reads) > 1):
            end, length = step.writes[0], len(followed)
        for reader in readers[step.writes[0]]:
            if reader > position:
                heapq.heappush(waiting, reader)
    return end, followed[:length]
