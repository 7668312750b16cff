"""Compares an optimized module with its unfused form, on one set of inputs after another."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from fusetir.runners.errors import KernelFault
from fusetir.runners.sampling import Sample
from fusetir.tools.verification.awkward import awkward_trials, long_sizes
from fusetir.tools.verification.comparison import ENOUGH_NUMBERS, share_of_numbers
from fusetir.tools.verification.errors import CannotRun, InvalidIndex, OutOfTime
from fusetir.tools.verification.execution import Optimized
from fusetir.tools.verification.inputs import arrays_by_path, sizes_of
from fusetir.tools.verification.products import has_other_reductions
from fusetir.tools.verification.reference import Reference
from fusetir.tools.verification.roles import is_index
from fusetir.tools.verification.unfused import Unfused
from fusetir.tools.verification.variants import sizes_of_variants
from fusetir.tools.verification.verdict import Check
from fusetir.tools.verification.work import elements_of_inputs, work_of

_log = logging.getLogger(__name__)

SAMPLE_WORK = 2**22
"""The CPU runner takes a few tenths of a second over this much."""
MOST_GROWTH = 32
"""Long sizes may multiply the work by this, or raise it to that of a sample.

They may add no more elements than that to the inputs.
"""


@dataclass(frozen=True)
class Mismatch:
    how: str
    reference: Reference
    is_fault: bool = False
    """Whether a runner refused a kernel, and no values were compared."""


class Pair:
    """Its methods raise `CannotRun`. `check` says what has agreed so far."""

    def __init__(self, name: str | None, unfused: Unfused, optimized: Optimized, seed: int) -> None:
        self.unfused, self.optimized, self._seed = unfused, optimized, seed
        self.check = Check(name)
        self.sizes_set_aside: list[str] = []
        """Those of variants, at which the unfused module has no result to compare with."""
        self._samples: dict[tuple[int, ...], Sample | None] = {}

    def compare(self, reference: Reference, kind: str, *, may_sample: bool) -> Mismatch | None:
        """`kind` names the inputs."""
        try:
            sample = self._sample_for(reference) if may_sample else None
            actual = self.optimized.run(reference.inputs, sample)
        except KernelFault as fault:
            return Mismatch(str(fault), reference, is_fault=True)
        if how := reference.difference_from(actual):
            return Mismatch(how, reference)
        if sample and not self.check.inputs and sample.blocks_run < sample.blocks:
            self.check = replace(self.check, blocks_run=sample.blocks_run, blocks=sample.blocks)
        self.check = replace(self.check, inputs=(*dict.fromkeys((*self.check.inputs, kind)),))
        return None

    def compare_on_awkward_inputs(
        self, ordinary: Sequence[Any], fixed_sizes: Collection[str]
    ) -> Mismatch | None:
        return self._compare_on(self._awkward_references(ordinary, fixed_sizes))

    def compare_each_variant(
        self, ordinary: Sequence[Any], fixed_sizes: Collection[str]
    ) -> Mismatch | None:
        """At sizes for which the host chooses each of a kernel's variants."""
        function = self.unfused.function
        sizes = sizes_of(function, ordinary)
        is_small = work_of(self.unfused.lowered, self.unfused.entry, sizes) <= SAMPLE_WORK
        others = sizes_of_variants(
            self.optimized.mod, function, sizes, fixed_sizes, at_both_ends=is_small
        )
        for other in others:
            references = list(_defined(self._resizing(ordinary), [other]))
            if not references:
                self.sizes_set_aside.append(_spelled(other))
            if mismatch := self._compare_on((_spelled(other), each) for each in references):
                return mismatch
        return None

    def _compare_on(self, references: Iterable[tuple[str, Reference]]) -> Mismatch | None:
        for kind, reference in references:
            _log.debug("Comparing on %s", kind)
            if mismatch := self.compare(reference, kind, may_sample=True):
                return replace(mismatch, how=f"{mismatch.how} (on inputs with {kind})")
        return None

    def _resizing(self, inputs: Sequence[Any]) -> Callable[[Any], Reference]:
        """Runs at other sizes. Weights keep their values, which suit one another."""
        roles, arrays = self.unfused.roles, arrays_by_path(inputs)
        kept = {path: array for path, array in arrays.items() if not is_index(roles, path)}
        return partial(Reference.generate, self.unfused, seed=self._seed, form="strict", kept=kept)

    def _sample_for(self, reference: Reference) -> Sample | None:
        key = tuple(sizes_of(self.unfused.function, reference.inputs).values())
        if key not in self._samples:
            share = SAMPLE_WORK / max(reference.work, 1)
            self._samples[key] = self.optimized.sample(reference.inputs, share, self._seed)
        return self._samples[key]

    def _awkward_references(
        self, ordinary: Sequence[Any], fixed_sizes: Collection[str]
    ) -> Iterator[tuple[str, Reference]]:
        unfused, function = self.unfused, self.unfused.function
        sizes = sizes_of(function, ordinary)
        work = work_of(unfused.lowered, unfused.entry, sizes)

        def is_affordable(longer: Mapping[str, int]) -> bool:
            most = max(SAMPLE_WORK, MOST_GROWTH * work)
            added = elements_of_inputs(function, longer) - elements_of_inputs(function, sizes)
            return max(work_of(unfused.lowered, unfused.entry, longer), added) <= most

        # A large product costs the most to run, and treats all numbers alike.
        with_floats = work <= SAMPLE_WORK or has_other_reductions(unfused.lowered)
        run = partial(Reference.run, unfused, form="strict")
        for trial in awkward_trials(ordinary, unfused.roles, self._seed, with_floats=with_floats):
            for reference in islice(_defined(run, trial.candidates), trial.wanted):
                yield trial.name, reference
        generate = self._resizing(ordinary)
        for candidates in long_sizes(function, sizes, fixed_sizes, is_affordable):
            for reference in islice(_defined(generate, candidates), 1):
                yield _spelled(sizes_of(function, reference.inputs)), reference


def _spelled(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())


def _defined(run: Callable[[Any], Reference], candidates: Iterable[Any]) -> Iterator[Reference]:
    """The runs that have results worth comparing."""
    for candidate in candidates:
        try:
            reference = run(candidate)
        except OutOfTime:
            raise
        except (CannotRun, InvalidIndex) as obstacle:
            _log.debug("Inputs were set aside: %s", obstacle)
            continue
        if share_of_numbers(reference.results) >= ENOUGH_NUMBERS:
            yield reference
