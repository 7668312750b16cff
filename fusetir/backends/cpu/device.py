"""What kernels may count on, for one CPU target."""

from __future__ import annotations

import os
from dataclasses import dataclass

import tvm

from fusetir.errors import FusionError
from fusetir.ir.dtypes import bytes_of, working_type
from fusetir.queries import is_cpu

# A Target does not state its caches. These are the second levels of one core, by LLVM's names.
_CACHE_KIB = {
    **dict.fromkeys(("haswell", "broadwell", "skylake", "core-avx2"), 256),
    **dict.fromkeys(("skylake-avx512", "cascadelake", "cooperlake", "znver4", "znver5"), 1024),
    **dict.fromkeys(("neoverse-n1", "neoverse-n2", "neoverse-v1", "neoverse-v2"), 1024),
    **dict.fromkeys(("icelake-server", "tigerlake", "alderlake", "raptorlake"), 1280),
    **dict.fromkeys(("sapphirerapids", "emeraldrapids", "graniterapids"), 2048),
}
_OTHER_CACHE_KIB = 512


@dataclass(frozen=True)
class Cpu:
    model: str
    vector_bytes: int
    registers: int
    """Vector registers."""
    cache_bytes: int
    """Of one core's second level."""
    cores: int
    """What work is divided for. No value depends on it."""

    kind = "llvm"
    has_int64 = True
    has_bfloat16 = False
    has_float8 = False
    has_nan_extrema = False

    @staticmethod
    def of(target: tvm.target.Target | None) -> Cpu:
        if target is None or not is_cpu(target):
            found = "there is none" if target is None else f"'{target.kind.name}' is not one"
            raise FusionError(
                f"CPU kernels need a current LLVM target, and {found}. Run the pass inside "
                '`with tvm.target.Target({"kind": "llvm", "mcpu": "haswell"}):`, or use '
                "fusetir.pipeline(target)."
            )
        features = tvm.target.codegen.llvm_get_cpu_features(target)
        model = str(target.attrs.get("mcpu") or "generic")
        return Cpu(
            model=model,
            vector_bytes=64 if "avx512f" in features else 32 if "avx" in features else 16,
            registers=32 if features & {"avx512f", "neon"} else 16,
            cache_bytes=_CACHE_KIB.get(model, _OTHER_CACHE_KIB) << 10,
            cores=int(target.attrs.get("num-cores") or os.cpu_count() or 1),
        )

    @property
    def name(self) -> str:
        return f"{self.model}-{8 * self.vector_bytes}"

    @property
    def shuffle_width(self) -> int:
        return self.lanes_of("float32")

    def lanes_of(self, dtype: str) -> int:
        """In one register. Narrow types get as many as float32, which they are computed beside."""
        return self.vector_bytes // max(bytes_of(working_type(dtype)), 4)
