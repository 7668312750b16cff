"""Describes the kernels that one PrimFunc becomes."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from fusetir.analysis.accesses import memory_bytes
from fusetir.backends.choice import backend_for
from fusetir.backends.schedule import Schedule
from fusetir.backends.template import KernelLaunch, TemplateLaunch
from fusetir.backends.variants import RowRange
from fusetir.codegen.dialect import Dialect
from fusetir.codegen.expressions import Expressions
from fusetir.ir.dtypes import bytes_of
from fusetir.ir.kernel import Kernel, Opaque
from fusetir.ir.tir import cast, dtype_of, find
from fusetir.partition.backend import Offer
from fusetir.passes.pipelines import has_backend
from fusetir.passes.scheduling.module import plan_module
from fusetir.passes.scheduling.selection import needs_schedule, read_for_cpu
from fusetir.queries import evaluate
from fusetir.reading.bounds import typical_size
from fusetir.reading.calls import KernelCall, uses_of_globals
from fusetir.reading.opaque import allocations, binds_threads
from fusetir.report import Reason
from fusetir.tools.explanation.grids import Grid, grids_in
from fusetir.tools.explanation.records import KernelSummary, Note

RUNNERS_UP = 2
_SPLIT = Reason("split", "a long reduction with few results is split in two, to fill the device")


@dataclass(frozen=True)
class Description:
    launches: tuple[KernelSummary, ...]
    variants: tuple[KernelSummary, ...] = ()
    notes: tuple[Note, ...] = ()
    boundaries: tuple[Reason, ...] = ()
    """Why there is more than one launch."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The symbolic sizes that its bytes depend on, and what they count as."""


def describe_all(
    mod: tvm.IRModule, counts: Mapping[str, int], target: tvm.target.Target
) -> dict[str, Description]:
    """`counts` has the calls of each function. With none, nothing says how many bytes it moves."""
    calls, _ = uses_of_globals(mod)
    backend = backend_for(target) if has_backend(target) else None
    schedules = plan_module(mod, backend) if backend else {}

    def describe(name: str) -> Description:
        var = mod.get_global_var(name)
        if backend and var in schedules:
            description = _planned(name, schedules[var], backend.device)
        else:
            notes = (_why_left(name, mod[var], calls[var], backend.is_gpu),) if backend else ()
            description = Description(_unplanned(name, mod[var], calls[var]), notes=notes)
        if not counts[name]:
            return _without_bytes(description)
        return replace(description, sizes=_assumed_sizes(mod[var], calls[var]))

    return {name: describe(name) for name in counts}


def _without_bytes(description: Description) -> Description:
    launches, variants = (
        tuple(replace(each, bytes_moved=0) for each in summaries)
        for summaries in (description.launches, description.variants)
    )
    return replace(description, launches=launches, variants=variants)


def _why_left(name: str, function: Any, calls: Sequence[KernelCall], on_gpu: bool) -> Note:
    if needs_schedule(function, calls, on_gpu=on_gpu):
        message = f"it runs as written, because it {read_for_cpu(function, calls)}"
        return Note("fallback", name, message, "runs-as-written")
    message = "it is already scheduled"
    if not binds_threads(function.body):
        message += " or is for the host; it counts as one"
    return Note("left", name, message, "not-scheduled-here")


def _planned(name: str, schedule: Schedule, device: Dialect) -> Description:
    names = _kernel_names(name)
    launches: list[KernelSummary] = []
    variants: list[KernelSummary] = []
    notes: list[Note] = []
    for launch, offer, when in zip(
        schedule.launches, schedule.offers, schedule.ranges, strict=True
    ):
        if isinstance(step := launch.step, Opaque) and step.is_launch:
            bound = _as_bound(step.statement, names, schedule.program.function, {})
            summaries = [replace(each, template=launch.family) for each in bound]
        else:
            summaries = [_summary(next(names), launch, offer, device)]
        condition = _condition(when, device) if when else None
        listed = launches if when is None or when.most is None else variants
        listed += [replace(each, condition=condition) for each in summaries]
        notes += [note for each in summaries for note in _fallbacks(each.name, launch, offer)]
        notes += [note for each in summaries for note in _trust(each.name, launch)]
    splits = [_SPLIT for launch in schedule.general_launches if launch.family == "split"]
    boundaries = (*splits, *schedule.partition.boundaries.values())
    return Description(tuple(launches), tuple(variants), tuple(notes), boundaries)


def _condition(when: RowRange, device: Dialect) -> str:
    rows = _formula(Expressions(device).evaluate(when.rows))
    if when.most is None:
        return f"{rows} >= {when.fewest}"
    if when.fewest == when.most:
        return f"{rows} == {when.most}"
    return f"{when.fewest} <= {rows} <= {when.most}"


def _kernel_names(function: str) -> Iterator[str]:
    yield f"{function}_kernel"
    yield from (f"{function}_kernel_{position}" for position in itertools.count(1))


def _summary(
    name: str, launch: KernelLaunch, offer: Offer | None, device: Dialect
) -> KernelSummary:
    step, blocks = launch.step, launch.blocks.constant
    if isinstance(step, Opaque):
        moved = sum(tensor.size.typical * tensor.itemsize for tensor in step.reads + step.writes)
    else:
        moved = memory_bytes(step)
    return KernelSummary(
        name,
        moved,
        launch.family,
        _formula(Expressions(device).evaluate(launch.blocks)) if blocks is None else blocks,
        launch.config.threads,
        launch.config.shared_bytes,
        launch.uses_tensor_cores,
        offer.candidates[: 1 + RUNNERS_UP] if offer else (),
    )


def _formula(expr: Any) -> str:
    def uncast(widened: Any) -> Any:
        is_of_a_size = isinstance(widened.value, ir.Var)
        return tirx.Var(widened.value.name, dtype_of(widened)) if is_of_a_size else widened

    plain = tvm_ffi.structural_map(
        expr, [(tirx.Cast, uncast), (tirx.Div, lambda div: tirx.FloorDiv(div.a, div.b))]
    )
    return re.sub(r"T\.int64\((-?\d+)\)", r"\1", str(plain).splitlines()[-1]).replace("T.", "")


def _fallbacks(name: str, launch: KernelLaunch, offer: Offer | None) -> Iterator[Note]:
    if isinstance(step := launch.step, Opaque):
        where = "" if step.parallel or step.is_launch else ", on one thread"
        message = f"it runs as written{where}, because it {step.reason}"
        yield Note("fallback", name, message, "one-thread" if where else "runs-as-written")
    elif offer and isinstance(launch, TemplateLaunch) and launch.template.is_last_resort:
        reasons = "; ".join(f"{each}: {why.message}" for each, why in offer.declined.items())
        yield Note("fallback", name, f"no tuned template takes it ({reasons})", "no-template")


def _trust(name: str, launch: KernelLaunch) -> Iterator[Note]:
    for tensor in launch.step.trusted if isinstance(launch.step, Kernel) else ():
        message = (
            f"it writes '{tensor.name}' at indices that come from data; its block declares its "
            "axes spatial, and is trusted not to write an element twice"
        )
        yield Note("trusted", name, message, "declared-spatial")


def _unplanned(name: str, function: Any, calls: Sequence[KernelCall]) -> tuple[KernelSummary, ...]:
    """At the sizes of the first call. With no threads bound, it is one launch."""
    given = calls[0].sizes(function) if calls else {}
    caller = calls[0].caller if calls else None
    bound = _as_bound(function.body, _kernel_names(name), caller, given)
    return bound or (KernelSummary(name, _bytes(_buffers(function), caller, given)),)


def _as_bound(
    statement: Any, names: Iterator[str], caller: Any, given: Mapping[Any, Any]
) -> tuple[KernelSummary, ...]:
    """Each launch moves all the tensors that it names. `caller` has the bounds of the sizes."""

    def summary(grid: Grid) -> KernelSummary:
        blocks, x, y = (_in_callers_terms(each, given) for each in (grid.blocks, *grid.threads))
        named = set(filter(tirx.is_buffer_var, find(grid.statement, ir.Var)))
        tensors = named.difference(allocations(grid.statement))
        is_fixed = isinstance(x, tirx.IntImm) and isinstance(y, tirx.IntImm)
        return KernelSummary(
            next(names),
            _bytes(tensors, caller, given),
            blocks=blocks.value if isinstance(blocks, tirx.IntImm) else _formula(blocks),
            threads=(x.value, y.value) if is_fixed else None,
        )

    return tuple(map(summary, grids_in(statement)))


def _in_callers_terms(extent: Any, given: Mapping[Any, Any]) -> Any:
    rule = (ir.Var, lambda var: cast(given.get(var, var), dtype_of(var)))
    return tvm.sym.Analyzer().simplify(tvm_ffi.structural_map(extent, [rule]))


def _bytes(buffers: Iterable[Any], caller: Any, given: Mapping[Any, Any]) -> int:
    def size(extent: Any) -> int:
        return evaluate(_in_callers_terms(extent, given), lambda var: typical_size(var, caller))

    in_memory = (buffer for buffer in buffers if buffer.scope() == "global")
    return sum(math.prod(map(size, each.shape)) * bytes_of(str(each.dtype)) for each in in_memory)


def _buffers(function: Any) -> list[Any]:
    return list(filter(tirx.is_buffer_var, function.params[:]))


def _assumed_sizes(function: Any, calls: Sequence[KernelCall]) -> dict[str, int]:
    """By the names that the callers give them."""
    own = find([buffer.shape for buffer in _buffers(function)], ir.Var)
    if not calls or not own:
        return {var.name: typical_size(var, None) for var in own}
    return {
        var.name: typical_size(var, call.caller)
        for call in calls
        for var in find([call.sizes(function).get(size, size) for size in own], ir.Var)
    }
