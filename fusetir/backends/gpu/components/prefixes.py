"""Gives each member of a team the total of the members before it, and the total of them all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusetir.backends.gpu.components.teams import WIDEST_ROUND, Team
from fusetir.codegen.code import Code
from fusetir.codegen.dialect import Dialect
from fusetir.ir.index import Axis, Index
from fusetir.ir.reductions import Combiner
from fusetir.ir.values import Const, Load, Value, apply, at_least, below


@dataclass(frozen=True)
class Prefix:
    """A scan in one thread's registers. Both depend on the team's `lane`."""

    combiner: Combiner
    identity: Value
    before: Load
    total: Load
    """The thread's own at first, and the team's in the end."""

    def joined(self, one: Value, other: Value) -> Value:
        return self.combiner.combine([one], [other])[0]

    def taking_in(self, theirs: Value, are_earlier: Value) -> list[tuple[Load, Value]]:
        before = apply("select", are_earlier, self.joined(self.before, theirs), self.before)
        return [(self.before, before), (self.total, self.joined(self.total, theirs))]


def rounds_of(members: int, spacing: int, device: Dialect) -> tuple[int, list[int]]:
    """How many members shuffle together, and how many totals each later round joins."""
    together, groups = Team.divide(members, spacing, device)
    widths = []
    while groups > 1:
        widths.append(min(groups, WIDEST_ROUND))
        groups //= widths[-1]
    return together, widths


def scan_across(team: Team, code: Code, prefixes: Sequence[Prefix]) -> None:
    """A barrier must come between two runs of this code."""
    spacing = team.slot.extent.typical if team.interleaved else 1
    span, widths = rounds_of(team.member.extent.typical, spacing, code.device)
    with code.unrolled(team.lane):
        code.assign((each.before, each.identity) for each in prefixes)
        for bit in range(span.bit_length() - 1):
            distance, is_later = Const(spacing << bit, "int32"), team.member.index // (1 << bit) % 2
            for each in prefixes:
                theirs = apply("shuffle", each.total, distance, dtype=each.total.dtype)
                code.assign(each.taking_in(theirs, at_least(is_later, 1)))
    for width in widths:
        _through_shared_memory(team, code, prefixes, span, width)
        span *= width


def _through_shared_memory(
    team: Team, code: Code, prefixes: Sequence[Prefix], span: int, width: int
) -> None:
    """Join each `width` neighbouring groups, whose `span` members already agree on a total."""
    groups, group = team.member.extent.typical // span, team.member.index // span
    size = team.lane.extent.typical * groups * team.slot.extent.typical
    arrays = [code.array("totals", each.total.dtype, size, scope="shared") for each in prefixes]

    def totals_of(whose: Index) -> list[Load]:
        at = (team.lane.index * groups + whose) * team.slot.extent + team.slot
        return [array[at] for array in arrays]

    with code.when(below(team.member.index % span, 1)), code.unrolled(team.lane):
        code.assign(zip(totals_of(group), (each.total for each in prefixes), strict=True))
    code.barrier()
    other = Axis.fresh(width)
    with code.unrolled(team.lane):
        code.assign((each.total, each.identity) for each in prefixes)
        with code.unrolled(other):
            for each, theirs in zip(
                prefixes, totals_of(group - group % width + other), strict=True
            ):
                code.assign(each.taking_in(theirs, below(other.index, group % width)))
