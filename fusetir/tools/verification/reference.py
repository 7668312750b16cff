"""A run of the unfused module: the right results, and inputs on which it has some."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusetir.runners.vm import Array
from fusetir.tools.verification.comparison import Doubts, difference, picked, share_of_numbers
from fusetir.tools.verification.dataflow import Path
from fusetir.tools.verification.errors import CannotRun, InvalidIndex, OutOfTime, Undefined
from fusetir.tools.verification.inputs import RECIPES, float_arrays, generate, sizes_of
from fusetir.tools.verification.precision import nudged_inputs
from fusetir.tools.verification.roles import Roles
from fusetir.tools.verification.unfused import Form, Unfused
from fusetir.tools.verification.work import work_of

MOST_WORK_IN_LOOPS = 2**25
"""TVM's plain loops take about a tenth of a second over this much."""


@dataclass(frozen=True)
class Reference:
    unfused: Unfused
    inputs: Sequence[Any]
    results: Sequence[Array]
    work: int

    @staticmethod
    def run(unfused: Unfused, inputs: Sequence[Any], form: Form = "plain") -> "Reference":
        work = work_of(unfused.lowered, unfused.entry, sizes_of(unfused.function, inputs))
        return Reference(unfused, inputs, unfused.run(inputs, form, _is_large(work)), work)

    @staticmethod
    def generate(
        unfused: Unfused,
        sizes: Mapping[str, int],
        seed: int,
        form: Form = "plain",
        score: Callable[[Sequence[Array]], float] = share_of_numbers,
        kept: Mapping[Path, Array] | None = None,
    ) -> "Reference":
        """With the first inputs whose indices are valid and whose results are all numbers.

        The arrays that are `kept` are not drawn again.
        """
        roles, best, refusal = unfused.roles, None, None
        for recipe in RECIPES:
            while True:
                try:
                    inputs = generate(unfused.function, sizes, roles, recipe, seed, kept or {})
                    run = Reference.run(unfused, inputs, form)
                    best = best if best and score(best.results) >= score(run.results) else run
                except InvalidIndex as invalid:
                    roles = _tighter(roles, invalid)
                    continue
                except Undefined as undefined:
                    refusal = undefined
                break
            if best and score(best.results) == 1:
                break
        if best is None:
            raise CannotRun(str(refusal))
        return best

    def is_undefined(self) -> bool:
        """Whether right kernels may differ on these inputs. It takes another run."""
        with _unless_it_cannot_run():
            try:
                Reference.run(self.unfused, self.inputs, "strict")
            except Undefined:
                return True
        return False

    def difference_from(self, actual: Sequence[Array]) -> str | None:
        """A masked element of `actual` is not compared."""

        def in_float64(inputs: Sequence[Any]) -> Iterator[Sequence[Array]]:
            """Nothing if the module cannot be widened, as when it takes a float's bits."""
            with _unless_it_cannot_run():
                is_large = _is_large(self.work)
                yield self.unfused.run(inputs, "float64", is_large, lambda r: picked(r, actual))

        doubts = Doubts(
            lambda: next(in_float64(self.inputs), None),
            lambda: [run for inputs in nudged_inputs(self.inputs) for run in in_float64(inputs)],
            lambda: not all(np.isfinite(array).all() for array in float_arrays(self.inputs)),
        )
        return difference(actual, self.results, doubts)


def _is_large(work: int) -> bool:
    return work > MOST_WORK_IN_LOOPS


@contextmanager
def _unless_it_cannot_run() -> Iterator[None]:
    try:
        yield
    except OutOfTime:
        raise
    except (CannotRun, InvalidIndex):
        pass


def _tighter(roles: Roles, invalid: InvalidIndex) -> Roles:
    indices = {path: role for path, role in roles.items() if role.is_index}
    if all(role.limit <= 1 for role in indices.values()):
        raise CannotRun(f"no valid indices were found, so give the inputs. {invalid}")
    return {**roles, **{p: replace(r, limit=max(r.limit // 4, 1)) for p, r in indices.items()}}
