"""A kernel's launch, and the limits to which the device holds it."""

import math
from dataclasses import dataclass

import tvm

from fusetir.runners.errors import KernelFault
from fusetir.runners.vm import Array
from fusetir.targets import STATIC_SHARED_BYTES, dynamic_shared_bytes_of

# CUDA's limits that a Target does not record. They have been the same since sm_30.
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
# The only scalars that TVM's runtime can pass to a kernel.
SCALAR_TYPES = ("int32", "uint32", "int64", "float32", "float64")

# Seconds after which a launch counts as hung.
TIMEOUT = 120


@dataclass(frozen=True)
class Argument:
    name: str
    dtype: str
    """The type of a scalar, or of a buffer's elements."""
    memory: Array
    """The bytes of a scalar, or a writable view of those of a buffer."""
    is_buffer: bool


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    static_shared_bytes: int
    dynamic_shared_bytes: int
    arguments: tuple[Argument, ...]
    sample: tuple[int, ...] = ()
    """The blocks that the CPU runner is to run, counted along x first. If empty, all of them."""


def max_threads(target: tvm.target.Target) -> int:
    keys = ("max_num_threads", "max_threads_per_block")
    return min(int(target.attrs[key]) for key in keys if key in target.attrs)


def max_shared_bytes(target: tvm.target.Target) -> int:
    return int(target.attrs.get("max_shared_memory_per_block", STATIC_SHARED_BYTES))


def check_limits(launch: Launch, target: tvm.target.Target) -> None:
    """Raise KernelFault if the device would refuse the launch."""
    shared_bytes = launch.static_shared_bytes + launch.dynamic_shared_bytes
    most_shared_bytes = max(max_shared_bytes(target), dynamic_shared_bytes_of(target))
    demands = [
        *zip((f"blocks along {axis}" for axis in "xyz"), launch.grid, MAX_GRID, strict=True),
        ("threads in a block", math.prod(launch.block), max_threads(target)),
        *zip((f"threads along {axis}" for axis in "xyz"), launch.block, MAX_BLOCK, strict=True),
        ("bytes of shared memory", shared_bytes, most_shared_bytes),
        ("bytes of static shared memory", launch.static_shared_bytes, STATIC_SHARED_BYTES),
    ]
    for what, amount, limit in demands:
        if not 0 <= amount <= limit:
            raise KernelFault(f"{launch.kernel} asks for {amount} {what}; the limit is {limit}")
    for argument in launch.arguments:
        if not argument.is_buffer and argument.dtype not in SCALAR_TYPES:
            raise KernelFault(
                f"{launch.kernel} takes {argument.name} as {argument.dtype}, but TVM can pass a "
                f"kernel only {', '.join(SCALAR_TYPES)}"
            )
