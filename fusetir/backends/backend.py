"""What every back end does: it gathers its templates' candidates for a kernel, and ranks them."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, Protocol

from tvm import tirx

from fusetir.analysis.anatomy import Anatomy
from fusetir.backends.functions import Body
from fusetir.backends.measurements import Measurements
from fusetir.backends.template import AnyDevice, BaseTemplate, KernelLaunch, TemplateLaunch
from fusetir.ir.index import TYPICAL_SIZE
from fusetir.ir.kernel import Kernel, Opaque, Step
from fusetir.ir.structure import structure_of
from fusetir.ir.values import Tensor
from fusetir.partition.backend import Candidate, Offer
from fusetir.report import Reason
from fusetir.rewrites.packing import Packing

NO_TILE_FITS = Reason("over-limit", "none of its tiles fits the target")
TILES_PER_SPLIT = 3
"""Of the candidates for computing the parts, how many are kept for each number of parts."""


class SplitChoices(Protocol):
    """The ways to cut one kernel's long reduction into parts."""

    @property
    def counts(self) -> Sequence[int]:
        """The numbers of parts to price."""

    @property
    def are_needed(self) -> bool:
        """Whether to split whatever the prices say."""

    def halves(self, count: int) -> tuple[Kernel, Kernel]:
        """The kernel that computes `count` parts, and the one that combines them."""


class TemplateBackend(Generic[AnyDevice]):
    """It remembers its answers by the kernels' structure, so make one for each run of a pass."""

    is_gpu: ClassVar[bool]
    call_seconds: ClassVar[float]
    """The price of calling a function, whatever it does."""
    row_counts: ClassVar[tuple[int, ...]] = (1, 8, TYPICAL_SIZE)
    """At which a product with a symbolic number of rows is priced, for its variants."""
    runs_attention: bool

    def __init__(
        self, device: AnyDevice, templates: Sequence[type[BaseTemplate[AnyDevice]]]
    ) -> None:
        self.device, self.templates = device, templates
        self.measurements = Measurements(device.name)
        self._offers: dict[Hashable, Offer] = {}
        self._unsplit_offers: dict[Hashable, Offer] = {}

    def objection(self, kernel: Kernel) -> Reason | None:
        raise NotImplementedError

    def splits(self, anatomy: Anatomy) -> SplitChoices:
        raise NotImplementedError

    def padded(self, anatomy: Anatomy) -> tuple[Kernel, Kernel] | None:
        """A copy of the kernel's operands and the kernel that reads it, if that may be faster."""
        return None

    def can_launch(self, kernel: Kernel) -> bool:
        """Whether the device's API can take the kernel as one launch."""
        return True

    def launchable(self, step: Step) -> Sequence[Step]:
        """Steps that do what `step` does, each of which the device's API can take."""
        return [step]

    def as_written(self, step: Opaque) -> KernelLaunch:
        raise NotImplementedError

    def write(self, launch: KernelLaunch, body: Body) -> Any:
        """The statement that carries out a launch."""
        raise NotImplementedError

    def guarded(self, statement: Any, condition: Any) -> Any:
        """A launch that the host makes only if `condition` holds."""
        return tirx.IfThenElse(condition, statement, None)

    def enclosed(self, statement: Any, params: Sequence[Any]) -> Any:
        """A function's body, given all that it does."""
        return statement

    def check_foreign(self, name: str, function: Any) -> None:
        """Raise `FusionError` if the device cannot run the kernels that others have put in it."""

    def packing(self, kernel: Kernel, constants: Collection[Tensor]) -> Packing | None:
        """Another layout for one of `constants`, if the kernel would be faster for it."""
        return None

    def offer(self, kernel: Kernel) -> Offer:
        key = structure_of(kernel)
        if key not in self._offers:
            self._offers[key] = self._offer(Anatomy(kernel.flattened()))
        return self._offers[key]

    def launches(self, kernel: Kernel, candidate: Candidate) -> list[KernelLaunch]:
        """What carries out a candidate that was offered for `kernel`, in one to three launches."""
        anatomy = Anatomy(kernel.flattened())
        if candidate.padding and (both := self.padded(anatomy)):
            rest = self.launches(both[1], replace(candidate, padding=None))
            return [self._launch(Anatomy(both[0]), candidate.padding), *rest]
        if candidate.combining is None:
            return [self._launch(anatomy, candidate)]
        parts, whole = map(Anatomy, self.splits(anatomy).halves(candidate.split))
        return [self._launch(parts, candidate), self._launch(whole, candidate.combining)]

    def _launch(self, anatomy: Anatomy, candidate: Candidate) -> KernelLaunch:
        return self._template_launch(anatomy, candidate)

    def _template_launch(self, anatomy: Anatomy, candidate: Candidate) -> TemplateLaunch:
        kind = next(each for each in self.templates if each.name == candidate.template)
        return TemplateLaunch(kind(anatomy, self.device), candidate)

    def _offer(self, anatomy: Anatomy) -> Offer:
        unsplit, splits = self._unsplit(anatomy), self.splits(anatomy)
        split = list(self._split_candidates(splits))
        candidates = split if split and splits.are_needed else [*unsplit.candidates, *split]
        called = [replace(each, seconds=each.seconds + self.call_seconds) for each in candidates]
        return Offer(_ranked([*called, *self._padded_candidates(anatomy)]), unsplit.declined)

    def _padded_candidates(self, anatomy: Anatomy) -> Iterator[Candidate]:
        if (both := self.padded(anatomy)) is not None:
            copy = self._remembered(both[0]).best
            for each in self.offer(both[1]).candidates[:TILES_PER_SPLIT]:
                yield replace(each, seconds=each.seconds + copy.seconds, padding=copy)

    def _unsplit(self, anatomy: Anatomy) -> Offer:
        candidates: list[Candidate] = []
        declined = {}
        for kind in self.templates:
            template = kind(anatomy, self.device)
            reason = template.why_not() or (template.why_outclassed() if candidates else None)
            if reason is None:
                judged = [(each, template.excess(each)) for each in template.candidates()]
                candidates += [each for each, excess in judged if excess is None]
                if all(excess for _, excess in judged):
                    reason = judged[-1][1] if judged else NO_TILE_FITS
            if reason is not None:
                declined[kind.name] = reason
        return Offer(_ranked(candidates), declined)

    def _split_candidates(self, splits: SplitChoices) -> Iterator[Candidate]:
        for count in splits.counts:
            if not all(map(self.can_launch, halves := splits.halves(count))):
                continue
            parts, whole = map(self._remembered, halves)
            for each in parts.candidates[:TILES_PER_SPLIT]:
                seconds = each.seconds + whole.best.seconds
                yield replace(each, seconds=seconds, split=count, combining=whole.best)

    def _remembered(self, half: Kernel) -> Offer:
        """The parts of a product are the same whatever is fused after it."""
        key = structure_of(half)
        if key not in self._unsplit_offers:
            self._unsplit_offers[key] = self._unsplit(Anatomy(half))
        return self._unsplit_offers[key]


def _ranked(candidates: list[Candidate]) -> tuple[Candidate, ...]:
    return tuple(sorted(candidates, key=lambda candidate: candidate.seconds))
