"""Checks each kernel alone, then the whole module, and then both on awkward inputs.

A kernel alone gets the unfused module's values, so no error builds up before it and none fades
after it. The whole run adds what lies between kernels. A large module has no whole run unless there
is a GPU, and its large kernels run a sample of their blocks.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import tvm
from tvm import ir, relax, tirx

from fusetir.backends.functions import TEMPLATES_ATTRIBUTE
from fusetir.ir.node import deep_recursion
from fusetir.passes.pipelines import has_backend
from fusetir.passes.stages import Stages
from fusetir.queries import functions_by_name, globals_behind, subexpressions
from fusetir.tools.verification.budget import Budget
from fusetir.tools.verification.comparison import ENOUGH_NUMBERS, share_of_numbers
from fusetir.tools.verification.errors import BadArguments, CannotRun, InvalidIndex, OutOfTime
from fusetir.tools.verification.excerpts import kernel_alone, needed_by
from fusetir.tools.verification.execution import (
    Optimized,
    is_emulated,
    is_on_a_gpu,
    place,
    require_runner,
)
from fusetir.tools.verification.inputs import checked_inputs, choose_sizes, leaves_of, sizes_of
from fusetir.tools.verification.ledger import Ledger
from fusetir.tools.verification.pairs import SAMPLE_WORK, Mismatch, Pair
from fusetir.tools.verification.parts import Part, Recording
from fusetir.tools.verification.reference import Reference
from fusetir.tools.verification.reproducer import write_reproducer
from fusetir.tools.verification.stubs import AN_OBJECT, Stubs, handed_to_the_runtime, is_data
from fusetir.tools.verification.tested import Tested, culprit_in
from fusetir.tools.verification.unfused import Conditions, Unfused
from fusetir.tools.verification.verdict import Verification
from fusetir.tools.verification.work import work_of

_log = logging.getLogger(__name__)

MOST_WORK_OF_A_SMALL_MODULE = 2**27
"""The CPU runner takes about ten seconds over this much."""


@dataclass(frozen=True)
class Request:
    entry: str
    inputs: Sequence[Any] | None
    sizes: Mapping[str, int]
    seed: int
    optimized: tvm.IRModule | None
    reproducer_dir: str | PathLike[str] | None
    budget: Budget


class _Differs(Exception):
    """Ends the checks at the first mismatch."""

    def __init__(self, pair: Pair, mismatch: Mismatch) -> None:
        self.pair, self.mismatch = pair, mismatch


@deep_recursion()
def check(stages: Stages, request: Request) -> Verification:
    function = _entry_function(stages.source, request.entry)
    if request.inputs is not None and request.sizes:
        raise BadArguments("Give inputs or sizes, not both: the inputs' shapes set the sizes.")
    sizes = choose_sizes(function, request.sizes) if request.inputs is None else {}
    inputs = None if request.inputs is None else checked_inputs(function, request.inputs)
    _log.info("Optimizing")
    tested = Tested(stages, stages.optimized if request.optimized is None else request.optimized)
    try:
        require_runner(stages.target)
    except CannotRun as obstacle:
        return Verification("incomplete", "nothing was compared", 0, (str(obstacle),), sizes=sizes)
    return _Checker(stages, tested, request, sizes, inputs).verdict()


def _entry_function(mod: tvm.IRModule, entry: str) -> Any:
    functions = functions_by_name(mod, relax.Function)
    public = [name for name, function in functions.items() if "global_symbol" in function.attrs]
    if entry not in public:
        choice = f"Choose one of {', '.join(public)}." if public else "It has none."
        raise BadArguments(f"The module has no public Relax function named {entry!r}. {choice}")
    return functions[entry]


class _Checker:
    def __init__(
        self,
        stages: Stages,
        tested: Tested,
        request: Request,
        sizes: dict[str, int],
        inputs: Sequence[Any] | None,
    ) -> None:
        self._stages, self._tested, self._request = stages, tested, request
        self._target, self._entry = stages.target, request.entry
        self._sizes, self._inputs = sizes, inputs
        self._conditions = Conditions(request.budget, widens_sums=has_backend(stages.target))
        self._ledger = Ledger(place(stages.target), sizes)
        self._agreed: list[tuple[Pair, Sequence[Any]]] = []
        """Each with the inputs that it agreed on."""
        # Each part's inputs come from the CPU, which needs loops in place of TVM's own kernels.
        if any(name not in stages.source for name in tested.from_tvm):
            stages = Stages(_dispatched_for_the_cpu(stages.source), stages.target)
        self._stubs = Stubs(_lacks_objects(stages.source, self._entry, inputs))
        self._grouped = self._runnable(stages.grouping.mod)
        known = sizes if inputs is None else sizes_of(stages.source[self._entry], inputs)
        self._work = work_of(self._grouped, self._entry, known)
        self._is_large = self._work > MOST_WORK_OF_A_SMALL_MODULE

    def verdict(self) -> Verification:
        try:
            self._check_everything()
        except _Differs as found:
            agreed = [pair for pair, _ in self._agreed if pair is not found.pair]
            script = self._reproducer(found.pair, found.mismatch)
            return self._ledger.mismatch(agreed, found.pair, found.mismatch.how, script)
        return self._ledger.agreement([pair for pair, _ in self._agreed])

    def _runnable(self, mod: tvm.IRModule, target: tvm.target.Target | None = None) -> tvm.IRModule:
        """What the entry needs of `mod`, with stubs. One that is scheduled needs its `target`."""
        return needed_by(self._stubs.put_into(needed_by(mod, self._entry), target), self._entry)

    def _check_everything(self) -> None:
        stubbed = self._stubs.reasons(needed_by(self._stages.lowered, self._entry))
        for name, need in stubbed.items():
            self._ledger.not_checked(f"{name}: it needs {need}, so a stub took its place")
        runs_whole = not self._is_large or is_on_a_gpu(self._target)
        whole = self._run_unfused() if runs_whole else None
        recording = Recording(self._grouped, self._entry, skips_repeats=self._is_large)
        values = self._record(recording) if whole or not runs_whole else None
        self._check_parts([part for part in recording.parts if not part.is_repeat], values)
        if whole:
            try:
                self._check_whole(whole)
            except _Differs:
                self._check_parts([part for part in recording.parts if part.is_repeat], values)
                raise
        elif not runs_whole:
            self._note_what_only_the_whole_would_run()
        if AN_OBJECT in stubbed.values():
            self._check_kernels_of_the_runtime()
        if self._request.inputs is None:
            self._check_variants()
            self._request.budget.turn_to_extras()
            self._check_on_awkward_inputs()

    def _run_unfused(self) -> Reference | None:
        _log.info("Running the unfused module")
        try:
            reference = self._reference(self._runnable(self._stages.for_the_cpu))
        except CannotRun as obstacle:
            self._ledger.not_executed(str(obstacle))
            return None
        self._inputs = reference.inputs
        self._ledger.has_numbers = share_of_numbers(reference.results) >= ENOUGH_NUMBERS
        return reference

    def _reference(self, mod: tvm.IRModule, **options: Any) -> Reference:
        unfused = Unfused(mod, self._entry, self._conditions)
        if self._inputs is None:
            return Reference.generate(unfused, self._sizes, self._request.seed, **options)
        return Reference.run(unfused, self._inputs)

    def _record(self, recording: Recording) -> dict[Any, Any] | None:
        _log.info("Recording the inputs of each kernel")
        try:
            run = self._reference(
                recording.mod, score=lambda results: share_of_numbers(recording.read(results)[1])
            )
        except CannotRun as obstacle:
            self._ledger.not_executed(f"each kernel on the module's own values: {obstacle}")
            return None
        values, results = recording.read(run.results)
        self._ledger.has_numbers &= share_of_numbers(results) >= ENOUGH_NUMBERS
        return values

    def _check_parts(self, parts: Sequence[Part], values: dict[Any, Any] | None) -> None:
        """Without recorded values, each part gets generated ones."""
        for number, part in enumerate(parts, 1):
            if (mod := self._tested.exactly_like(part.mod)) is None:
                continue
            name = " or ".join(functions_by_name(mod, tirx.PrimFunc))
            _log.info("Checking kernel %d of %d: %s", number, len(parts), name)
            with self._noting_obstacles(name):
                self._request.budget.left()
                pair = self._pair(name, Unfused(part.mod, "main", self._conditions), mod)
                if values is None:
                    sizes = choose_sizes(pair.unfused.function, {}) | self._sizes
                    reference = Reference.generate(pair.unfused, sizes, self._request.seed)
                else:
                    reference = Reference.run(pair.unfused, part.inputs(values))
                self._compare(pair, reference, may_sample=self._is_large)

    def _check_whole(self, reference: Reference) -> None:
        _log.info("Running the whole optimized module")
        with self._noting_obstacles("the whole module"):
            mod = self._runnable(self._tested.optimized, self._target)
            self._compare(self._pair(None, reference.unfused, mod), reference, may_sample=False)

    def _check_kernels_of_the_runtime(self) -> None:
        """Those that the module hands to an object, which launches them where the stubs are."""
        source, optimized = self._stages.source, self._tested.optimized
        handed = [name for name in handed_to_the_runtime(source) if name in optimized]
        ours = [name for name in handed if TEMPLATES_ATTRIBUTE in optimized[name].attrs]
        if others := [name for name in handed if name not in ours]:
            self._ledger.not_checked(f"{', '.join(others)}: not scheduled by fusetir")
        for name in ours:
            _log.info("Checking a kernel of the runtime's: %s", name)
            with self._noting_obstacles(name):
                unfused = Unfused(kernel_alone(source, name), "main", self._conditions)
                pair = self._pair(name, unfused, kernel_alone(optimized, name))
                sizes = choose_sizes(unfused.function, {})
                reference = Reference.generate(unfused, sizes, self._request.seed)
                self._judge(pair, pair.compare(reference, "ordinary values", may_sample=False))
                self._agreed.append((pair, reference.inputs))

    def _note_what_only_the_whole_would_run(self) -> None:
        self._ledger.not_checked(
            "the whole module, and so what lies between its kernels: it is too large to run "
            + place(self._target)
        )
        optimized = self._runnable(self._tested.optimized)
        kernels = functions_by_name(self._tested.optimized, tirx.PrimFunc)
        for name in globals_behind(optimized, optimized[self._entry]):
            if name in kernels and not self._ledger.mentions(name, (p for p, _ in self._agreed)):
                whose = "TVM's own kernel" if name in self._tested.from_tvm else "it"
                self._ledger.not_executed(f"{name}: {whose} can run only with the whole module")

    def _check_variants(self) -> None:
        for pair, ordinary in self._agreed:
            if pair.check.kernel is not None:
                with self._noting_obstacles(f"the variants of {pair.check.kernel}"):
                    self._judge(pair, pair.compare_each_variant(ordinary, self._request.sizes))
            for sizes in pair.sizes_set_aside:
                subject = f"{pair.check.kernel} at {sizes}"
                self._ledger.not_checked(f"{subject}: its unfused form has no defined result")

    def _check_on_awkward_inputs(self) -> None:
        for number, (pair, ordinary) in enumerate(self._agreed, 1):
            name = pair.check.kernel or "the whole module"
            if pair.check.kernel is None and self._is_one_kernel():
                continue
            if pair.check.kernel is None and self._work > SAMPLE_WORK:
                self._ledger.not_checked("awkward inputs for the whole module: it is too large")
                continue
            _log.info("Trying awkward inputs, %d of %d: %s", number, len(self._agreed), name)
            try:
                self._judge(pair, pair.compare_on_awkward_inputs(ordinary, self._request.sizes))
            except OutOfTime as spent:
                self._ledger.not_checked(f"awkward inputs, from {name} on: {spent}")
                return
            except CannotRun as obstacle:
                self._ledger.not_checked(f"some awkward inputs for {name}: {obstacle}")

    def _is_one_kernel(self) -> bool:
        """Whether the whole module is one call, which has been checked alone."""
        parts = subexpressions(self._tested.optimized[self._entry])
        return len(self._agreed) > 1 and sum(isinstance(part, ir.Call) for part in parts) == 1

    def _pair(self, name: str | None, unfused: Unfused, mod: tvm.IRModule) -> Pair:
        optimized = Optimized(mod, self._target, unfused.entry, self._request.budget)
        return Pair(name, unfused, optimized, self._request.seed)

    def _compare(self, pair: Pair, reference: Reference, *, may_sample: bool) -> None:
        are_generated = self._request.inputs is None
        kind = "ordinary values" if are_generated else "the given values"
        mismatch = pair.compare(reference, kind, may_sample=may_sample)
        if mismatch and not mismatch.is_fault and are_generated and reference.is_undefined():
            sizes = sizes_of(pair.unfused.function, reference.inputs)
            reference = Reference.generate(pair.unfused, sizes, self._request.seed, "strict")
            mismatch = pair.compare(reference, kind, may_sample=may_sample)
        self._judge(pair, mismatch)
        self._agreed.append((pair, reference.inputs))

    def _judge(self, pair: Pair, mismatch: Mismatch | None) -> None:
        if mismatch is None:
            return
        is_of_tvm = mismatch.is_fault and culprit_in(mismatch.how) in self._tested.from_tvm
        if is_of_tvm and is_emulated(self._target):
            raise CannotRun(f"the runner refuses one of TVM's own kernels: {mismatch.how}")
        raise _Differs(pair, mismatch)

    @contextmanager
    def _noting_obstacles(self, subject: str) -> Iterator[None]:
        try:
            yield
        except (CannotRun, InvalidIndex) as obstacle:
            self._ledger.not_executed(f"{subject}: {obstacle}")

    def _reproducer(self, pair: Pair, mismatch: Mismatch) -> Path | None:
        if self._request.reproducer_dir is None:
            return None
        _log.info("Writing a reproducer")
        sizes = _sizes_that_show(pair, self._request.seed)
        return write_reproducer(
            self._request.reproducer_dir,
            pair.check.kernel or pair.unfused.entry,
            pair.unfused.lowered,
            pair.optimized.mod,
            self._target,
            pair.unfused.entry,
            self._request.seed,
            mismatch.reference.inputs if sizes is None else sizes,
        )


def _lacks_objects(mod: tvm.IRModule, entry: str, inputs: Sequence[Any] | None) -> bool:
    """Whether the entry takes an object that it is not given, or makes one that runs kernels."""
    if handed_to_the_runtime(needed_by(mod, entry)):
        return True
    if inputs is None:
        return not all(is_data(param.ty) for param in mod[entry].params)
    return any(leaf is None for _, leaf in leaves_of(list(inputs)))


def _sizes_that_show(pair: Pair, seed: int) -> dict[str, int] | None:
    """Sizes at which generated inputs fail too, so that a reproducer need hold no data."""
    sizes = choose_sizes(pair.unfused.function, {})
    with suppress(CannotRun):
        reference = Reference.generate(pair.unfused, sizes, seed)
        if pair.compare(reference, "ordinary values", may_sample=True):
            return sizes
    return None


def _dispatched_for_the_cpu(mod: tvm.IRModule) -> tvm.IRModule:
    with tvm.target.Target("llvm"):
        return relax.backend.DispatchSortScan()(relax.backend.DispatchSampling()(mod))
