"""What kernels must keep within, and may count on, for one GPU target."""

from __future__ import annotations

import re
from dataclasses import dataclass

import tvm

from fusetir.codegen.dialect import CUDA_WARP
from fusetir.codegen.wgsl.memory import is_packed
from fusetir.errors import FusionError
from fusetir.ir.dtypes import bytes_of
from fusetir.queries import is_gpu
from fusetir.rewrites.words import WORD_BYTES
from fusetir.targets import STATIC_SHARED_BYTES, dynamic_shared_bytes_of, processors_of

# Only a Target read from a GPU says how many multiprocessors it has. These are the counts of each
# architecture's largest common part (V100, T4, A100, A40, RTX 4090, H100, B200, RTX 5090).
_PROCESSORS = {70: 80, 75: 40, 80: 108, 86: 84, 89: 128, 90: 132, 100: 148, 120: 170}
_OTHER_PROCESSORS = 40

# What each API guarantees, for a Target that leaves its limit out.
_SHARED_BYTES = {"cuda": STATIC_SHARED_BYTES}
_OTHER_SHARED_BYTES = 16 << 10
_WEBGPU_THREADS = 256
_WEBGPU_STORAGE_BUFFERS = 8
_OTHER_ARGUMENTS = 480
"""The pointers that fit the 4 KB of parameters that every CUDA device has, beside some sizes."""


@dataclass(frozen=True)
class Device:
    """A GPU target's limits and abilities."""

    kind: str
    threads: int
    """In one block."""
    blocks: int
    """In one launch. Kernels use the grid's first dimension alone."""
    shared_bytes: int
    arguments: int
    """Tensors that one kernel may take."""
    processors: int
    capability: int = 0
    """Of a CUDA target: 90 for both sm_90 and sm_90a."""
    dynamic_shared_bytes: int = 0
    """What a block may have instead of `shared_bytes`, if it asks for that at its launch."""

    @staticmethod
    def of(target: tvm.target.Target | None) -> Device:
        if target is None or not is_gpu(target):
            found = "there is none" if target is None else f"'{target.kind.name}' is not one"
            raise FusionError(
                f"GPU kernels need a current GPU target, and {found}. Run the pass inside "
                '`with tvm.target.Target("nvidia/nvidia-h100"):`, or use fusetir.optimize(target).'
            )
        kind, attrs = target.kind.name, target.attrs
        limits = [attrs.get(name) for name in ("max_num_threads", "max_threads_per_block")]
        architecture = re.match(r"sm_(\d+)", str(attrs.get("arch", "")))
        capability = int(architecture[1]) if architecture else 0
        guaranteed = _SHARED_BYTES.get(kind, _OTHER_SHARED_BYTES)
        stated = int(attrs.get("max_shared_memory_per_block", guaranteed))
        # One argument is kept for the sizes, which some APIs pass in a buffer.
        arguments = int(attrs.get("max_function_args", _OTHER_ARGUMENTS)) - 1
        if kind == "webgpu":
            # The default limits, which every browser grants. TVM's Target states higher ones.
            limits.append(_WEBGPU_THREADS)
            arguments = _WEBGPU_STORAGE_BUFFERS
        return Device(
            kind=kind,
            threads=min((int(limit) for limit in limits if limit), default=256),
            blocks=65535 if 0 < capability < 30 else 2**31 - 1,
            # Whatever a CUDA device has beyond that is for dynamic allocations alone.
            shared_bytes=min(stated, guaranteed) if kind in ("cuda", "webgpu") else stated,
            arguments=arguments,
            processors=processors_of(target) or _PROCESSORS.get(capability, _OTHER_PROCESSORS),
            capability=capability,
            dynamic_shared_bytes=dynamic_shared_bytes_of(target),
        )

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.capability}-{self.processors}"

    @property
    def most_shared_bytes(self) -> int:
        return max(self.shared_bytes, self.dynamic_shared_bytes)

    @property
    def shuffle_width(self) -> int:
        """How many threads can exchange registers; 1 where the target promises no warps."""
        return CUDA_WARP if self.kind == "cuda" and self.threads >= CUDA_WARP else 1

    @property
    def lanes(self) -> int:
        """The most elements in one vector."""
        return 8 if self.kind == "cuda" else 4

    @property
    def has_int64(self) -> bool:
        return self.kind != "webgpu"

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= 80

    @property
    def has_float8(self) -> bool:
        # The translation to WGSL has its own stand-in.
        return self.capability >= 89 or self.kind == "webgpu"

    @property
    def rounds_to_tf32(self) -> bool:
        """Whether one instruction does that, with ties to even."""
        return self.capability >= 90

    @property
    def has_nan_extrema(self) -> bool:
        return self.capability >= 80

    @property
    def runs_attention(self) -> bool:
        """Whether it has the warps, the threads and the memory that those kernels need."""
        return self.shuffle_width > 1 and self.threads >= 128 and self.shared_bytes >= 48 << 10

    @property
    def has_tensor_cores(self) -> bool:
        """Of the kind that sm_80 brought, with the means to feed them."""
        return self.capability >= 80 and self.runs_attention

    def shares_words(self, dtype: str) -> bool:
        """Whether it can write an element of a tensor only along with that element's neighbours."""
        return self.kind == "webgpu" and is_packed(dtype)

    def bytes_in_a_block(self, dtype: str) -> int:
        """Of an element in shared memory."""
        return WORD_BYTES if self.shares_words(dtype) else bytes_of(dtype)

    def block_of(self, wanted: int) -> int:
        """The largest power of two of threads that is allowed and is at most `wanted`."""
        return 1 << (min(wanted, self.threads).bit_length() - 1)
