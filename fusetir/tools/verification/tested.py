"""Puts the very kernels of the module under test into other modules, such as its parts."""

import re
import warnings
from contextlib import suppress
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from fusetir.errors import FusionError
from fusetir.passes.pipelines import Phase, run_phases
from fusetir.passes.stages import Stages
from fusetir.queries import functions_by_name
from fusetir.reading.functions import is_scheduled
from fusetir.tools.verification.errors import CannotRun


def culprit_in(fault: str) -> str:
    """The PrimFunc of the kernel with whose name a runner's message starts."""
    return re.sub(r"_kernel(_\d+)?$", "", fault.partition(" ")[0])


class Tested:
    def __init__(self, stages: Stages, optimized: tvm.IRModule) -> None:
        self.optimized, self._target = optimized, stages.target
        # For a GPU, sorts are lowered to finished kernels of TVM's.
        lowered = functions_by_name(stages.lowered, tirx.PrimFunc)
        self.from_tvm = {name for name, f in lowered.items() if is_scheduled(f.body)}
        functions = functions_by_name(optimized, tirx.PrimFunc)
        self._ours = {name: f for name, f in functions.items() if name not in self.from_tvm}

    def like(self, grouped: tvm.IRModule) -> tvm.IRModule:
        """`grouped`, fused and scheduled, with each function that is under test put in."""
        try:
            # What the passes have to say, they have said of the whole.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                mod = run_phases(grouped, self._target, first=Phase.FUSION)
        except FusionError as refusal:
            raise CannotRun(str(refusal)) from refusal
        for name, function in functions_by_name(mod, tirx.PrimFunc).items():
            if self._has_stand_in(name, function):
                mod[name] = self._ours[name]
        return mod

    def exactly_like(self, grouped: tvm.IRModule) -> tvm.IRModule | None:
        """The same, if all of its kernels are under test."""
        with suppress(CannotRun):
            mod = self.like(grouped)
            functions = functions_by_name(mod, tirx.PrimFunc)
            if functions and all(self._has_stand_in(*item) for item in functions.items()):
                return mod
        return None

    def _has_stand_in(self, name: str, function: Any) -> bool:
        return name in self._ours and tvm_ffi.structural_equal(
            function.params, self._ours[name].params, map_free_vars=True
        )
