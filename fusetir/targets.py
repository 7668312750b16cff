"""Makes a `Target` of what a user gives, with this machine filling in what is left out."""

import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

import tvm
from tvm.target import Target

from fusetir.errors import UsageError
from fusetir.machine import has_gpu, why_no_gpu

OLDEST_ARCHITECTURE = "sm_75"
"""That CUDA 13 compiles for."""
_TVMS_GUESS = "sm_50"
"""The architecture that TVM gives a bare "cuda" when it sees no GPU."""
_PROCESSORS_KEY = "processors-"
"""A `Target` has no attribute for the number of multiprocessors, so one of its keys holds it."""
_HOW_TO_NAME_A_GPU = (
    """pass a tag such as "nvidia/nvidia-h100", or {"kind": "cuda", "arch": "sm_90"}"""
)

STATIC_SHARED_BYTES = 48 << 10


def resolve_target(target: Any, *, may_guess: bool = False) -> Target:
    """None is this machine's GPU, or else its CPU. A bare "cuda" is this machine's GPU.

    Without a GPU that is an error or, if `may_guess`, the oldest GPU and a warning.
    """
    if target is None:
        return Target(_this_gpu()) if has_gpu("The model is compiled for the CPU") else this_cpu()
    options = _options_of_bare_cuda(target)
    if options is None:
        return Target(target)
    if (reason := why_no_gpu()) is None:
        return Target(_this_gpu() | options)
    guess = Target(options | {"arch": OLDEST_ARCHITECTURE})
    problem = f'the target "cuda" names no architecture, and {reason}'
    if not may_guess:
        raise UsageError(f"{problem}; to compile for another machine, {_HOW_TO_NAME_A_GPU}")
    warnings.warn(
        f"{problem}, so {OLDEST_ARCHITECTURE} is assumed; for a newer GPU, {_HOW_TO_NAME_A_GPU}",
        RuntimeWarning,
        stacklevel=1,
    )
    return guess


def this_cpu() -> Target:
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    return Target({"kind": "llvm", "mcpu": cpu, "num-cores": tvm.runtime.num_threads()})


def dynamic_shared_bytes_of(target: tvm.target.Target) -> int:
    """The most that a CUDA block may ask for. Tags and GPUs state only what can be static."""
    if target.kind.name != "cuda":
        return 0
    stated = int(target.attrs.get("max_shared_memory_per_block", STATIC_SHARED_BYTES))
    architecture = re.match(r"sm_(\d+)", str(target.attrs.get("arch", "")))
    major = int(architecture[1]) // 10 if architecture else 0
    if stated != STATIC_SHARED_BYTES or major < 8:
        return stated
    # An A100 has 163 KiB, but its code also runs on the rest of its family.
    return (227 if major in (9, 10) else 99) << 10


def processors_of(target: Target) -> int | None:
    """The multiprocessors of a target that was read from a GPU."""
    keys = (str(key) for key in target.keys if key.startswith(_PROCESSORS_KEY))
    return next((int(key.removeprefix(_PROCESSORS_KEY)) for key in keys), None)


def name_of_target(target: Target) -> str:
    """Such as "cuda sm_90"."""
    model = target.attrs.get("arch") or target.attrs.get("mcpu") or ""
    return f"{target.kind.name} {model}".strip()


def _options_of_bare_cuda(target: Any) -> dict[str, Any] | None:
    """What a CUDA target says besides its architecture, if it names none."""
    if isinstance(target, str):
        target = json.loads(target) if target.lstrip().startswith("{") else {"kind": target}
    elif isinstance(target, Target):
        stated = dict(target.export()).items()
        target = {key: value for key, value in stated if (key, value) != ("arch", _TVMS_GUESS)}
    is_bare = isinstance(target, Mapping) and target.get("kind") == "cuda" and "arch" not in target
    return dict(target) if is_bare else None


def _this_gpu() -> dict[str, Any]:
    gpu = tvm.cuda()
    return {
        "kind": "cuda",
        "keys": ["cuda", "gpu", f"{_PROCESSORS_KEY}{gpu.multi_processor_count}"],
        "arch": "sm_" + gpu.compute_version.replace(".", ""),
        "max_num_threads": gpu.max_threads_per_block,
        "max_threads_per_block": gpu.max_threads_per_block,
        "max_shared_memory_per_block": gpu.max_shared_memory_per_block,
        "thread_warp_size": gpu.warp_size,
        "l2_cache_size_bytes": gpu.l2_cache_size_bytes,
    }
