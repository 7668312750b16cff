"""Gathers the facts of an explanation from the stages of `optimize`."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap
from string import digits

from tvm import relax, s_tir, tirx

from fusetir.ir.node import deep_recursion
from fusetir.passes.pipelines import has_backend
from fusetir.passes.stages import Stages
from fusetir.queries import functions_by_name
from fusetir.report import Reason
from fusetir.targets import name_of_target
from fusetir.tools.explanation.flow import Site, call_sites, left_to_the_runtime, unfused_callees
from fusetir.tools.explanation.launches import Description, describe_all
from fusetir.tools.explanation.records import Boundary, Call, Facts, Function, Note, Totals

_log = logging.getLogger(__name__)

_GROUPED_BY_TVM = Reason(
    "grouped-by-tvm", "TVM's FuseOps, which groups for this target, gives no reasons"
)
_NOT_CONSIDERED = Reason(
    "not-considered", "one side came grouped or scheduled, or is not in the same dataflow block"
)


@deep_recursion()
def collect(stages: Stages) -> Facts:
    _log.info("Grouping and fusing")
    fused, report = stages.fusion
    sites = call_sites(fused)
    counts = Counter(site.callee for site in sites)
    _log.info("Planning kernels")
    counts.update(dict.fromkeys(left_to_the_runtime(fused, counts), 0))
    described = describe_all(fused, counts, stages.target)
    graph = _graph(sites, stages)
    notes = [
        Note(str(g.outcome), g.name, str(why), str(why.code)) for g in report for why in g.reasons
    ]
    return Facts(
        target=name_of_target(stages.target),
        before=_unfused_totals(stages),
        after=_totals(described, counts),
        assumed_sizes=_assumed_sizes(described),
        functions=tuple(
            Function(name, counts[name], _operators(name, stages), each.launches, each.variants)
            for name, each in described.items()
        ),
        boundaries=(*_between_functions(graph), *_inside_functions(described, counts)),
        notes=(*notes, *(note for each in described.values() for note in each.notes)),
        graph=graph,
    )


def _assumed_sizes(described: Mapping[str, Description]) -> dict[str, int]:
    """Where entries bound sizes of one name differently, the least, which keeps to them all."""
    sizes = [size for each in described.values() for size in each.sizes.items()]
    return {name: min(value for other, value in sizes if other == name) for name, _ in sizes}


def _totals(described: Mapping[str, Description], counts: Mapping[str, int]) -> Totals:
    launches = [(launch, n) for name, n in counts.items() for launch in described[name].launches]
    return Totals(sum(n for _, n in launches), sum(n * each.bytes_moved for each, n in launches))


def _unfused_totals(stages: Stages) -> Totals:
    """With each operator scheduled alone, and each reshape a view, as TVM would make it."""
    mod = stages.unfused
    calls = Counter(
        callee
        for name, function in functions_by_name(mod, relax.Function).items()
        if not function.attrs.get("Primitive") or "global_symbol" in function.attrs
        for callee in unfused_callees(mod, name)
    )
    counts = {n: calls[n] for n in calls if not _is_reshape(mod[n])}
    return _totals(describe_all(mod, counts, stages.target), counts)


def _is_reshape(function: tirx.PrimFunc) -> bool:
    has_blocks = isinstance(function.body, s_tir.SBlockRealize)
    return has_blocks and relax.analysis.has_reshape_pattern(function)


def _operators(name: str, stages: Stages) -> tuple[str, ...]:
    """The parts of a group that was split each list the operators of all."""
    grouped, (_, report) = stages.grouping.mod, stages.fusion
    origin = next((group.name for group in report if name in group.kernels), name)
    if origin not in grouped:
        return (name,)

    def unnumbered(callee: str) -> str:
        # LegalizeOps names the functions of one operator add, add1, add2.
        stem = callee.rstrip(digits)
        return stem if stem in stages.lowered else callee

    return tuple(map(unnumbered, unfused_callees(grouped, origin)))


def _graph(sites: Sequence[Site], stages: Stages) -> tuple[Call, ...]:
    reasons = defaultdict(list)
    for boundary in stages.grouping.boundaries:
        reasons[boundary.function, boundary.tensor].append(boundary.reason)
    otherwise = _NOT_CONSIDERED if has_backend(stages.target) else _GROUPED_BY_TVM
    consumed = {position for site in sites for position in site.inputs}

    def call(position: int, site: Site) -> Call:
        if position not in consumed:
            return Call(site.caller, site.callee, site.inputs, None)
        # The fields of a tuple `x` are bound as x_0, x_1.
        names = [n for name in site.result_names for n in (name, name.rpartition("_")[0])]
        found = [reason for name in names for reason in reasons[site.caller, name]]
        why = dict.fromkeys(found or [otherwise])
        message = "; ".join(reason.message for reason in why)
        return Call(site.caller, site.callee, site.inputs, message, tuple(r.code for r in why))

    return tuple(starmap(call, enumerate(sites)))


def _between_functions(graph: Sequence[Call]) -> Iterator[Boundary]:
    consumers: defaultdict[int, dict[str, None]] = defaultdict(dict)
    for call in graph:
        for position in call.inputs:
            consumers[position][call.function] = None
    alike = Counter(
        (call.function, tuple(consumers[position]), call.boundary, call.boundary_codes)
        for position, call in enumerate(graph)
        if call.boundary is not None
    )
    return (Boundary(one, others, why, n, codes) for (one, others, why, codes), n in alike.items())


def _inside_functions(
    described: Mapping[str, Description], counts: Mapping[str, int]
) -> Iterator[Boundary]:
    for name, description in described.items():
        for reason, count in Counter(description.boundaries).items():
            times = count * max(counts[name], 1)
            yield Boundary(name, (name,), reason.message, times, (reason.code,))
