"""How accesses move through memory: which one matters most, and along which axes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from fusetir.ir.index import Axis, Index, unflatten, volume
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import AnyNode, Node, Substitution
from fusetir.ir.values import Load, Tensor

VECTOR_BYTES = 16


def points(axes: Iterable[Node]) -> int:
    """How many points the axes typically span."""
    return math.prod(max(axis.extent.typical, 1) for axis in axes if isinstance(axis, Axis))


def bytes_touched(access: Load) -> int:
    return min(points(access.free), access.tensor.size.typical) * access.tensor.itemsize


def memory_bytes(kernel: Kernel) -> int:
    """What the kernel must read and write, if the caches serve every repeated read."""
    read: dict[Tensor, int] = {}
    for load in kernel.loads:
        read[load.tensor] = read.get(load.tensor, 0) + bytes_touched(load)
    written = sum(bytes_touched(store.target) for store in kernel.stores)
    return written + sum(min(n, t.size.typical * t.itemsize) for t, n in read.items())


def largest(accesses: Iterable[Load]) -> Load | None:
    """The access that touches most memory; the first among equals."""
    return max(accesses, key=bytes_touched, default=None)


def step(access: Load, axis: Axis) -> int:
    """How many elements apart the access typically is at neighbouring points of `axis`."""
    return abs(access.offset.stride(axis).typical)


def in_memory_order(axes: Sequence[Axis], access: Load | None) -> tuple[Axis, ...]:
    """The axes with the one along which `access` is contiguous last."""
    if access is None:
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: -(step(access, axis) or math.inf)))


def contiguous_run(access: Load, axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """Those of `axes` that together walk consecutive elements of `access`, outermost first."""
    run: list[Axis] = []
    expected = Index.of(1)
    for axis in reversed(in_memory_order(axes, access)):
        if access.offset.stride(axis) is not expected:
            break
        run.insert(0, axis)
        expected *= axis.extent
    return tuple(run)


def in_vectors(
    node: AnyNode, axes: Sequence[Axis], lanes: int, shift: Index | int = 0
) -> tuple[AnyNode, Axis]:
    """`node` with the points of `axes` dealt into vectors, `shift` early; and the lanes' axis."""
    place, lane = dealt_into_vectors(axes, lanes, shift)
    return place(node), lane


def dealt_into_vectors(
    axes: Sequence[Axis], lanes: int, shift: Index | int = 0
) -> tuple[Substitution, Axis]:
    """What `in_vectors` does, for doing it to several nodes."""
    vector = Axis.fresh((volume(axes) + (lanes - 1 if shift else 0)).ceil_div(lanes))
    lane = Axis.fresh(lanes)
    return Substitution(unflatten(vector.index * lanes + lane - shift, axes)), lane


def vector_width(access: Load, lane: Axis) -> int:
    """How many neighbouring lanes one aligned vector instruction can serve; 1 if none can."""
    tensor, start = access.tensor, access.offset - lane
    # TVM's CUDA generator moves a vector of bool as twice its bytes.
    if lane in start.free or lane not in access.free or tensor.dtype == "bool":
        return 1
    most = min(VECTOR_BYTES, tensor.alignment) // tensor.itemsize
    return math.gcd(max(most, 1), lane.extent.typical, *(factor for _, factor in start.terms))


def aligned_lanes(access: Load, axes: Sequence[Axis], most: int) -> int:
    """The most neighbouring points of `axes` that one instruction can always serve.

    A thread that took more would access them one at a time, and its warp's accesses would each be
    spread thinly over many cache lines.
    """
    while vector_width(*in_vectors(access, axes, most)) < most:
        most //= 2
    return most


def widest_lanes(accesses: Iterable[Load], most: int) -> int:
    """The lanes that fill a vector of the narrowest of the accesses that move much memory."""
    accesses = list(accesses)
    floor = max((points(access.free) for access in accesses), default=0)
    sizes = (access.tensor.itemsize for access in accesses if points(access.free) == floor)
    return max(min(VECTOR_BYTES // min(sizes, default=VECTOR_BYTES), most), 1)
