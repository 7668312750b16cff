"""Decides everything about one PrimFunc (kernels, templates, scratch memory), and writes it out."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import s_tir, tirx

from fusetir.backends.backend import TemplateBackend
from fusetir.backends.functions import TEMPLATES_ATTRIBUTE, Body
from fusetir.backends.template import KernelLaunch
from fusetir.backends.variants import RowRange, Variant, variants_of
from fusetir.ir.kernel import Kernel, Opaque, Step
from fusetir.ir.values import Tensor
from fusetir.partition.backend import Offer
from fusetir.partition.plans import Plan
from fusetir.partition.search import Partition, partition
from fusetir.reading.functions import Program
from fusetir.rewrites.packing import Packing
from fusetir.rewrites.rounding import rounded_as_stored


@dataclass(frozen=True)
class Schedule:
    program: Program
    partition: Partition
    launches: tuple[KernelLaunch, ...]
    offers: tuple[Offer | None, ...]
    """For each launch, what it was chosen from. The second launch of a split has none."""
    packings: tuple[Packing, ...] = ()
    """The parameters that callers must pass in another layout."""
    variants: tuple[Variant, ...] = ()
    """Of each step. Most have one, which is the step itself."""
    ranges: tuple[RowRange | None, ...] = ()
    """For each launch, when it is made, if it is not always."""

    @property
    def general_launches(self) -> list[KernelLaunch]:
        """Those of one run, in which each product has many rows."""
        pairs = itertools.zip_longest(self.launches, self.ranges)
        return [launch for launch, when in pairs if when is None or when.most is None]

    @property
    def scratch(self) -> tuple[Tensor, ...]:
        """The tensors that pass from one launch to another."""
        given = self.program.parameters.union(each.packed for each in self.packings)
        used = {t: None for each in self.launches for t in each.step.writes + each.step.reads}
        return tuple(tensor for tensor in used if tensor not in given)


def plan_schedule(
    program: Program,
    backend: TemplateBackend[Any],
    plan: Plan | None = None,
    constants: Collection[Tensor] = (),
) -> Schedule:
    """`plan` is what GroupOps decided. A function that comes without one is partitioned here.

    `constants` are the parameters for which every caller passes a constant.
    """
    parts = partition(program.steps, program.parameters, backend, plan)
    steps, packings = _packed(rounded_as_stored(parts.steps), backend, constants)

    def offer(kernel: Kernel) -> Offer:
        return backend.measurements.ranked(kernel, backend.offer(kernel))

    pieces = [piece for step in steps for piece in backend.launchable(step)]
    variants = [v for step in pieces for v in variants_of(step, backend.row_counts, backend.offer)]
    offers = [offer(each.step) if isinstance(each.step, Kernel) else None for each in variants]
    unlaunched = Schedule(program, replace(parts, steps=steps), (), (), packings, tuple(variants))
    return with_offers(unlaunched, offers, backend)


def with_offers(
    schedule: Schedule, offers: Sequence[Offer | None], backend: TemplateBackend[Any]
) -> Schedule:
    """The schedule with the first candidate of each variant's offer."""
    launches: list[KernelLaunch] = []
    chosen_from: list[Offer | None] = []
    ranges: list[RowRange | None] = []
    for variant, offer in zip(schedule.variants, offers, strict=True):
        if isinstance(step := variant.step, Opaque):
            launches.append(backend.as_written(step))
        elif offer is not None:
            launches += backend.launches(step, offer.best)
        chosen_from.append(offer)
        chosen_from += [None] * (len(launches) - len(chosen_from))
        ranges += [variant.when] * (len(launches) - len(ranges))
    return replace(
        schedule, launches=tuple(launches), offers=tuple(chosen_from), ranges=tuple(ranges)
    )


def write_function(
    schedule: Schedule, backend: TemplateBackend[Any], *, takes_scratch: bool
) -> Any:
    """The scheduled function. Scratch memory is its last parameters, or else it allocates that."""
    original, body = schedule.program.function, Body(schedule.program.buffers, backend.device)
    scratch = [body.declare(tensor, tensor) for tensor in schedule.scratch]
    for packing in schedule.packings:
        body.declare(packing.packed, packing.source)
    launches = [backend.write(launch, body) for launch in schedule.launches]
    for position, when in enumerate(schedule.ranges):
        if when is not None:
            launches[position] = backend.guarded(
                launches[position], body.host.evaluate(when.condition)
            )
    allocations = [] if takes_scratch else list(map(tirx.AllocBuffer, scratch))
    statements = [*schedule.program.checks, *allocations, *launches] or [tirx.Evaluate(0)]
    whole = backend.enclosed(tirx.stmt_seq(*statements), original.params[:])
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", whole))
    params = [body.replaced.get(param, param) for param in original.params[:]]
    function = tirx.PrimFunc(
        params + (scratch if takes_scratch else []), root, attrs=original.attrs
    )
    templates = [launch.family for launch in schedule.general_launches]
    return function.with_attr(
        {"s_tir": True, "tirx.is_scheduled": True, TEMPLATES_ATTRIBUTE: templates}
    )


def _packed(
    steps: Sequence[Step], backend: TemplateBackend[Any], constants: Collection[Tensor]
) -> tuple[tuple[Step, ...], tuple[Packing, ...]]:
    """Only what one kernel alone reads can take the layout that suits that kernel."""
    result, packings = list(steps), []
    for position, step in enumerate(steps):
        shared = {t for other in steps if other is not step for t in other.reads}
        own = [t for t in step.reads if t in constants and t not in shared]
        while own and isinstance(step, Kernel) and (packing := backend.packing(step, own)):
            result[position] = step = packing.kernel
            own.remove(packing.source)
            packings.append(packing)
    return tuple(result), tuple(packings)
