"""What NVIDIA's compiler makes of each of a module's kernels."""

import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Literal

import tvm

from fusetir.machine import from_nvidia_wheel
from fusetir.runners.compilers import Nvcc, Nvrtc
from fusetir.runners.errors import KernelFault
from fusetir.runners.host import check_host_code
from fusetir.runners.launch import max_shared_bytes
from fusetir.runners.lowering import lower
from fusetir.targets import STATIC_SHARED_BYTES


@dataclass(frozen=True)
class CompiledKernel:
    """What NVIDIA's compiler made of a kernel. Registers and local memory are for each thread."""

    name: str
    registers: int
    spill_bytes: int
    """Bytes stored to local memory for want of registers."""
    stack_bytes: int
    """All its local memory: spills, and arrays that could not be kept in registers."""
    shared_bytes: int
    """Static shared memory."""
    sass: str | None
    """The machine code, or None without nvdisasm."""


def compile_kernels(
    scheduled: tvm.IRModule,
    target: tvm.target.Target | str,
    *,
    compiler: Literal["nvcc", "nvrtc"] | None = None,
) -> list[CompiledKernel]:
    """Compile a module that is scheduled for CUDA, and raise KernelFault if a kernel is rejected.

    By default the compiler is nvcc if that is on PATH, and otherwise NVRTC.
    """
    compilers = {"nvcc": Nvcc, "nvrtc": Nvrtc}
    compiler = compiler or ("nvcc" if shutil.which("nvcc") else "nvrtc")
    if compiler not in compilers:
        raise ValueError(f"compiler must be 'nvcc' or 'nvrtc', not {compiler!r}")
    lowered = lower(scheduled, target, ("cuda",))
    check_host_code(lowered)
    if not lowered.kernels:
        return []
    cubin = compilers[compiler]().cubin(lowered.source, str(lowered.target.attrs["arch"]))
    sass = _disassemble(cubin.code)
    kernels = [_read_report(name, cubin.log, sass.get(name)) for name in sorted(lowered.kernels)]
    # The compiler lets sm_90a past the limit, to which it holds sm_90 and the driver holds both.
    limit = min(max_shared_bytes(lowered.target), STATIC_SHARED_BYTES)
    for kernel in kernels:
        if kernel.shared_bytes > limit:
            raise KernelFault(
                f"{kernel.name} asks for {kernel.shared_bytes} bytes of static shared memory; "
                f"the limit is {limit}"
            )
    return kernels


def _read_report(name: str, log: str, sass: str | None) -> CompiledKernel:
    report = log.split(f"Compiling entry function '{name}'")[1].split("Compiling entry")[0]

    def count(unit: str) -> int:
        found = re.search(rf"(\d+) {unit}", report)
        return int(found[1]) if found else 0

    return CompiledKernel(
        name,
        registers=count("registers"),
        spill_bytes=count("bytes spill stores"),
        stack_bytes=count("bytes stack frame"),
        shared_bytes=count("bytes smem"),
        sass=sass,
    )


def _disassemble(cubin: bytes) -> dict[str, str]:
    nvdisasm = shutil.which("nvdisasm") or from_nvidia_wheel("bin/nvdisasm")
    if nvdisasm is None:
        return {}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([nvdisasm, "--print-code", file.name], text=True)
    return dict(re.findall(r"^\.text\.(\w+):\n(.*?)(?=^//-----|\Z)", listing, re.M | re.S))
