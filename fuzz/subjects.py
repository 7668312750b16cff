"""The passes under test, as calls and as the source that a reproducer holds."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import relax

import fusetir
from fusetir.testing.oracles.structure import Transform
from fusetir.testing.programs.program import Program

CUDA_TARGETS: tuple[str | dict[str, object], ...] = (
    "nvidia/nvidia-h100",
    "nvidia/nvidia-t4",
    "nvidia/geforce-rtx-4090",
    {"kind": "cuda", "arch": "sm_80", "max_shared_memory_per_block": 166_912},
    {"kind": "cuda", "arch": "sm_75", "max_shared_memory_per_block": 65_536},
)
"""The T4 has few processors, so the plans for a full GPU start at sizes that are cheap to run.
A tag states only the shared memory that can be static; the last two state all that they have."""
SMALL_GPU: dict[str, object] = {
    "kind": "cuda",
    "arch": "sm_90",
    "keys": ["cuda", "gpu", "processors-3"],
}
CPU_TARGETS: tuple[dict[str, object], ...] = (
    {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512", "num-cores": 2},
    {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell", "num-cores": 7},
    {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "num-cores": 1},
)
"""Each has another width of vector. A module is scheduled for one, and built for this CPU."""
DLIGHT_RULES = ("Matmul", "GEMV", "Reduction", "GeneralReduction", "Fallback")


@dataclass(frozen=True)
class Subject:
    """It is pickled for the workers."""

    name: str
    fuse: Callable[..., Transform]
    """From the options of `FuseTIRPlus` to the fusion pass."""
    schedule: Callable[[], Transform]
    imports: str
    fuse_source: str
    schedule_source: str
    needless_passes: tuple[str, ...] = ()
    """TVM's passes that would hide a fault in its kernels. The `kernels` oracle turns them off."""

    @property
    def is_ours(self) -> bool:
        return self.name != STOCK.name


def _dlight() -> Transform:
    from tvm.s_tir import dlight  # A second's work, which most campaigns do not need.

    return dlight.ApplyDefaultSchedule(*(getattr(dlight.gpu, rule)() for rule in DLIGHT_RULES))


def cuda_target(program: Program) -> str | dict[str, object]:
    """The GPU that a module is scheduled for."""
    if "few_processors" in program.traits:
        return SMALL_GPU
    return CUDA_TARGETS[program.seed % len(CUDA_TARGETS)]


def cpu_target(program: Program) -> dict[str, object]:
    return CPU_TARGETS[program.seed % len(CPU_TARGETS)]


FUSETIR = Subject(
    "fusetir",
    fusetir.FuseTIRPlus,
    fusetir.ScheduleGPU,
    imports="import fusetir",
    fuse_source="fusetir.FuseTIRPlus({options})",
    schedule_source="fusetir.ScheduleGPU()",
    # The first puts back missing barriers. The second merges shared arrays, and counts on that.
    needless_passes=("s_tir.ThreadSync", "tirx.StorageRewrite"),
)
STOCK = Subject(
    "stock",
    relax.transform.FuseTIR,
    _dlight,
    imports="from tvm.s_tir import dlight",
    fuse_source="relax.transform.FuseTIR()",
    schedule_source="dlight.ApplyDefaultSchedule("
    + ", ".join(f"dlight.gpu.{rule}()" for rule in DLIGHT_RULES)
    + ")",
)
SUBJECTS = {subject.name: subject for subject in (FUSETIR, STOCK)}
