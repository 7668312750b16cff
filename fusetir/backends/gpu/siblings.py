"""One launch for several products, such as those that make a layer's queries, keys and values.

    if block < 48: q = x @ wq        if 48 <= block < 64: k = x @ wk        if 64 <= block: ...

Each product is written from a candidate of its own. It is priced on a device that has only its
share of the processors, so the tiles that win are those that make whole waves together.
The copies that pad a product's two operands share a launch in the same way.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusetir.analysis.accesses import points
from fusetir.analysis.anatomy import Anatomy
from fusetir.backends.gpu.device import Device
from fusetir.backends.gpu.template import Grid, Template
from fusetir.backends.template import TemplateLaunch
from fusetir.codegen.code import Code
from fusetir.ir.index import Axis, Index
from fusetir.ir.kernel import Kernel
from fusetir.ir.values import all_of, at_least, below
from fusetir.partition.backend import Candidate, LaunchConfig, Offer

NAME = "siblings"
MANY_WAVES = 8
"""Of blocks, over which the processors that finish one product early take over the others."""


@dataclass(frozen=True)
class SiblingLaunch:
    step: Kernel
    config: LaunchConfig
    members: tuple[TemplateLaunch, ...]
    family = NAME

    @property
    def blocks(self) -> Index:
        return sum((member.blocks for member in self.members), Index.of(0))

    @property
    def uses_tensor_cores(self) -> bool:
        return any(member.uses_tensor_cores for member in self.members)

    def write(self, code: Code, grid: Grid) -> None:
        position = grid.block.index
        for member in self.members:
            assert isinstance(member.template, Template)
            with code.alternative(all_of([at_least(position, 0), below(position, member.blocks)])):
                block = Axis.fresh(member.blocks)
                code.define(block, position)
                member.template.write(code, replace(grid, block=block), member.candidate)
            position -= member.blocks


def shares_of(device: Device, members: Sequence[Anatomy]) -> list[Device]:
    """The part of the device that falls to each product, by its number of terms."""
    terms = [max(points(each.kernel.axes) * each.length, 1) for each in members]
    return [replace(device, processors=max(device.processors * n // sum(terms), 1)) for n in terms]


def joint_candidates(offers: Sequence[Offer], shares: Sequence[Device]) -> tuple[Candidate, ...]:
    """For each block that the largest product can use, every product's cheapest that fits it."""
    largest = max(offers, key=lambda offer: offer.best.launch.blocks)
    joint: dict[str, Candidate] = {}
    for lead in largest.candidates:
        fitting = (_cheapest_within(lead.launch, offer) for offer in offers)
        parts = tuple(filter(None, fitting))
        if len(parts) == len(offers):
            launch = replace(lead.launch, blocks=sum(part.launch.blocks for part in parts))
            seconds = _seconds(parts, [share.processors for share in shares])
            joint.setdefault(str(parts), Candidate(NAME, {}, launch, seconds, siblings=parts))
    return tuple(joint.values())


def _seconds(parts: Sequence[Candidate], processors: Sequence[int]) -> float:
    prices = [part.seconds for part in parts]
    if sum(part.launch.blocks for part in parts) < MANY_WAVES * sum(processors):
        return max(prices)
    return sum(map(operator.mul, prices, processors)) / sum(processors)


def _cheapest_within(block: LaunchConfig, offer: Offer) -> Candidate | None:
    fitting = (
        each
        for each in offer.candidates
        if each.launch.threads == block.threads
        and each.launch.registers <= block.registers
        and each.launch.shared_bytes <= block.shared_bytes
    )
    return next(fitting, None)
