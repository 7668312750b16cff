"""Counts the work of evaluating a kernel's own expressions, for any template to price."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from fusetir.analysis.accesses import dealt_into_vectors, points, step, vector_width
from fusetir.backends.gpu.machine import FIRST_LEVEL_BYTES, LINE_BYTES, SECTOR_BYTES, Work
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.ir.dtypes import bytes_of, is_float
from fusetir.ir.index import Axis, Index, Quotient
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.node import Node, Substitution, derived, walk
from fusetir.ir.reductions import Reduction, outside_reductions
from fusetir.ir.values import (
    APPROXIMATED,
    DIVISIONS,
    Accuracy,
    Choose,
    Load,
    NonNegative,
    Op,
    Tensor,
)

# Instructions, roughly, from reading what ptxas makes of each.
PROLOGUE = 30
"""For a thread to find its place and its tensors."""
ADDRESS = 2
"""Beside each access to global memory."""
HARDWARE_FUNCTION = 4
"""Those that the special function unit has, with the scaling round them."""
LIBRARY_FUNCTION = 12
"""A polynomial, as for erf and tanh."""
REFINEMENT = 5
"""More for either, or for a division, whose result must be accurate to float32."""
CONSTANT_DIVISION = 3
"""Of integers: a multiplication and shifts, and the remainder that goes with it."""
INTEGER_DIVISION = 25
DOUBLE_PRECISION = 2
"""Times as long as float32 arithmetic."""

LOADS_IN_FLIGHT = 8
"""That ptxas moves ahead in an unrolled loop."""

_IN_HARDWARE = frozenset({"tirx.exp", "tirx.exp2", "tirx.log", "tirx.sqrt", "tirx.rsqrt"})


class VectorWork:
    """The work of one vector of `lanes` neighbouring points of `axes`, for some values.

    It is counted once for a kernel, and then put together for each candidate.
    """

    def __init__(
        self,
        values: Iterable[Node],
        axes: Sequence[Axis],
        lanes: int,
        targets: Iterable[Load] = (),
        loops: Collection[Axis] = (),
        shift: Index | int = 0,
    ) -> None:
        """A thread also runs along `loops`, so what depends on them is not computed just once.
        The first vector starts `shift` points early."""
        self._axes, self._lanes, self._shift, targets = axes, lanes, shift, list(targets)
        self._accesses: list[tuple[Load, int, int, bool]] = []
        self.arithmetic = 0.0
        self.on_loaded_values = 0.0
        """The part of the arithmetic that is not about positions."""
        self.once = 0.0
        """Instructions for what all of a thread's vectors have in common."""
        self.gathers = False
        """Whether an address depends on a load."""
        self._quotients: set[Node] = set()
        varying = {*axes, *loops}
        # Unless vectors end where the last axis does, every axis may change within one.
        is_whole = lanes == 1 or not axes or axes[-1].extent.exact_div(lanes) is not None
        in_lanes = frozenset(axes[-1:] if is_whole else axes)
        for node in walk([*targets, *values], _evaluated):
            if varying.isdisjoint(node.free) and node not in targets:
                self.once += instructions(node)
            elif isinstance(node, Load):
                self._count_access(node, is_store=node in targets)
            else:
                count = instructions(node) * (lanes if in_lanes & node.free else 1)
                self.arithmetic += count
                self.on_loaded_values += count * (node.reads_memory and isinstance(node, Op))

    def work(self, neighbours: int = CUDA_WARP, held: Collection[Tensor] = ()) -> Work:
        """If runs of `neighbours` threads take consecutive vectors, and `held` need no loading."""
        neighbours = min(neighbours, CUDA_WARP)
        count, lines = self.arithmetic, 0.0
        # Further accesses to a tensor mostly find what the first one brought.
        cached: dict[Tensor, float] = {}
        for access, times, stride, is_store in self._accesses:
            tensor = access.tensor
            if tensor in held and not is_store:
                continue
            apart = min(stride * self._lanes * tensor.itemsize, LINE_BYTES)
            count += times * (1 + ADDRESS)
            lines += times * (CUDA_WARP // neighbours) * max(apart * neighbours / LINE_BYTES, 1)
            if is_store or tensor.size.typical * tensor.itemsize > FIRST_LEVEL_BYTES:
                moved = self._lanes * min(stride * tensor.itemsize, SECTOR_BYTES)
                cached[tensor] = max(moved, SECTOR_BYTES / neighbours, cached.get(tensor, 0))
        return Work(count, lines, sum(cached.values()))

    @property
    def loaded(self) -> list[Tensor]:
        return [access.tensor for access, _, _, is_store in self._accesses if not is_store]

    @derived
    def _in_vectors(self) -> tuple[Substitution, Axis]:
        return dealt_into_vectors(self._axes, self._lanes, self._shift)

    def _count_access(self, access: Load, *, is_store: bool) -> None:
        place, lane = self._in_vectors
        placed = place(access)
        offset = placed.offset
        for quotient in walk([offset], lambda node: () if node.reads_memory else node.children):
            if isinstance(quotient, Quotient) and (key := quotient.divisor) not in self._quotients:
                self._quotients.add(key)
                times = self._lanes if lane in quotient.free else 1
                self.arithmetic += instructions(quotient) * times
        times = self._lanes // vector_width(placed, lane) if lane in offset.free else 1
        last = self._axes[-1] if self._axes else None
        # An axis under a division or behind a gather has no stride, yet the access moves with it.
        stride = max(step(access, last), 1) if last is not None and last in access.free else 0
        self._accesses.append((access, times, stride, is_store))
        self.gathers |= offset.reads_memory


def work_of_stores(
    stores: Sequence[Store],
    axes: Sequence[Axis],
    lanes: int,
    loops: Collection[Axis] = (),
    shift: Index | int = 0,
) -> VectorWork:
    values = [root for store in stores for root in (store.value, store.condition)]
    return VectorWork(values, axes, lanes, [store.target for store in stores], loops, shift)


def work_of_terms(
    reductions: Sequence[Reduction],
    axes: Sequence[Axis],
    lanes: int,
    loops: Collection[Axis] = (),
    shift: Index | int = 0,
) -> VectorWork:
    terms = [term for each in reductions for term in each.terms]
    counted = VectorWork(terms, axes, lanes, loops=loops, shift=shift)
    counted.arithmetic += lanes * sum(map(combining_instructions, reductions))
    return counted


def work_of_own_reductions(kernel: Kernel, axes: Sequence[Axis], lanes: int) -> Work:
    """For a thread that runs every reduction by itself, for one vector of results."""
    total = Work()
    for reduction in kernel.reductions:
        loops = {*reduction.axes, *reduction.free}.difference(kernel.axes)
        counted = work_of_terms([reduction], axes, lanes, [a for a in loops if isinstance(a, Axis)])
        waits = len(counted.loaded) / LOADS_IN_FLIGHT
        # Neighbouring terms mostly lie in lines that the thread's warp has just read.
        total = total.plus(counted.work()._replace(cached_bytes=0, waits=waits), points(loops))
    return total


def combining_instructions(reduction: Reduction) -> int:
    """For taking in one term. A tuple of results needs comparisons or rescaling between them."""
    return len(reduction.terms) ** 2


def instructions(node: Node) -> float:
    if isinstance(node, Quotient):
        return INTEGER_DIVISION if node.divisor.constant is None else CONSTANT_DIVISION
    if not isinstance(node, Op):
        return int(isinstance(node, Choose | NonNegative | Load))
    if node.name in DIVISIONS:
        count = HARDWARE_FUNCTION if is_float(node.dtype) else INTEGER_DIVISION
    elif node.name.startswith("tirx."):
        count = HARDWARE_FUNCTION if node.name in _IN_HARDWARE else LIBRARY_FUNCTION
    else:
        count = 1
    if node.name in APPROXIMATED and is_float(node.dtype) and node.accuracy > Accuracy.QUICK:
        count += REFINEMENT
    return count * (DOUBLE_PRECISION if bytes_of(node.dtype) == 8 else 1)


def _evaluated(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Load):
        return (node.offset,) if node.offset.reads_memory else ()
    return outside_reductions(node)
