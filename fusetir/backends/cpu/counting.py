"""Counts the cycles that one vector's worth of a kernel's values takes, with two vector units."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fusetir.analysis.accesses import points, step
from fusetir.backends.cpu.device import Cpu
from fusetir.codegen.simd.elementary import has_expansion
from fusetir.codegen.simd.lanes import lane_picks, lane_stride, width_of
from fusetir.codegen.simd.operations import has_vector_form
from fusetir.ir.dtypes import is_narrow
from fusetir.ir.index import Quotient
from fusetir.ir.node import Node, walk
from fusetir.ir.reductions import Reduction, outside_reductions
from fusetir.ir.safety import divides_integers
from fusetir.ir.values import Choose, FromIndex, Load, NonNegative, Op

SIMPLE = 0.5
LOOP = 1.0
DIVISION = 5.0
EXPANSIONS = {"tirx.exp": 8.0, "tirx.sigmoid": 13.0}
OTHER_EXPANSION = 15.0
QUOTIENT = 2.0
SHUFFLED = 1.0
"""For each vector that is loaded, to pick lanes from it."""
GATHERED_LANE = 2.0
"""Each is a load and an insertion, and often a cache line of its own."""
CALLED_LANE = 30.0
LATENCY = 4.0
"""Of one step of a reduction."""
MISSED = 24.0
"""For a load that the prefetcher did not foresee, with a few in flight at once."""
MOST_STREAMS = 16
"""Runs of memory that the prefetcher can follow at once."""
FAR_BYTES = 2048


def cycles_of(roots: Iterable[Node], varying: Iterable[Node], device: Cpu) -> float:
    """For all that depends on one of the `varying` axes. The rest is evaluated before the loop."""
    axes, total = frozenset(varying), 0.0
    for node in walk(roots, lambda node: _operands(node) if node.free & axes else ()):
        if not node.free & axes:
            continue
        if isinstance(node, Reduction):
            total += _reducing_cycles(node, axes, device)
        else:
            total += _cycles(node, device)
    return total


def cycles_of_reductions(roots: Iterable[Node], device: Cpu) -> float:
    """For those among the roots' operands, wherever they vary or do not."""
    found = (node for node in walk(roots, _operands) if isinstance(node, Reduction))
    return sum(_reducing_cycles(each, frozenset(), device) for each in found)


def combining_cycles(reduction: Reduction) -> float:
    """To take one more register of terms into the totals."""
    steps = reduction.combiner.combine(reduction.results, reduction.terms)
    given = {*reduction.results, *reduction.terms}
    nodes = walk(steps, lambda node: () if node in given else node.children)
    return SIMPLE * sum(isinstance(node, Op) and node not in given for node in nodes)


def missing_cycles(reduction: Reduction, device: Cpu) -> float:
    """For one term, whose loads may leap to more places than the prefetcher can follow."""

    def misses(load: Load) -> bool:
        leaps = (a for a in reduction.axes if step(load, a) * load.tensor.itemsize > FAR_BYTES)
        size = load.tensor.size.typical * load.tensor.itemsize
        return points(leaps) > MOST_STREAMS and size > device.cache_bytes

    loads = (node for node in walk(reduction.terms, outside_reductions) if isinstance(node, Load))
    return MISSED * sum(map(misses, loads))


def _reducing_cycles(reduction: Reduction, varying: frozenset[Node], device: Cpu) -> float:
    each = cycles_of(reduction.terms, varying.union(reduction.axes), device) + LOOP
    each += _registers(reduction, device) * combining_cycles(reduction)
    return max(reduction.length.typical, 1) * max(each + missing_cycles(reduction, device), LATENCY)


def _operands(node: Node) -> Sequence[Node]:
    if isinstance(node, Load):
        return (node.offset,)
    return () if isinstance(node, Reduction) else node.children


def _spread(picks: Sequence[int]) -> int:
    return (max(picks) - min(picks)) // len(picks) + 1


def _registers(node: Node, device: Cpu) -> int:
    return -(-width_of(node) // device.lanes_of("float32"))


def _cycles(node: Node, device: Cpu) -> float:
    lanes, registers = width_of(node), _registers(node, device)
    match node:
        case Load() if lane_stride(node) not in (0, 1):
            picks = lane_picks(node)
            return lanes * GATHERED_LANE if picks is None else registers * SHUFFLED * _spread(picks)
        case Op(name) if has_expansion(node):
            return registers * EXPANSIONS.get(name, OTHER_EXPANSION)
        case Op() if not has_vector_form(node):
            return lanes * CALLED_LANE
        case Op() if divides_integers(node):
            return lanes * DIVISION
        case Op("div" | "reciprocal" | "tirx.sqrt" | "tirx.rsqrt"):
            return registers * DIVISION
        case Op("declare"):
            return 0
        case Op("cast", (source,), "float32") if is_narrow(source.dtype):
            return 0
        case Quotient(_, divisor):
            return registers * QUOTIENT if divisor.constant else lanes * DIVISION
        case Load() | Op() | Choose() | NonNegative() | FromIndex():
            return registers * SIMPLE
    return 0
