"""The ways in which kernels are joined: inlining a producer, and merging or adjoining siblings."""

from __future__ import annotations

from collections.abc import Iterator

from fusetir.analysis.accesses import points
from fusetir.ir.index import Axis, Index, Quotient, flatten, unflatten, volume
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.node import Node, Rewrite, Substitution, walk
from fusetir.ir.safety import branch, may_fault
from fusetir.ir.values import TRUE, Load, Op, Tensor


def defines_whole_tensor(store: Store) -> bool:
    """Whether the store is `T[i, j, ...] = value`, an index being one axis or several."""
    dimensions = _axes_of_dimensions(store)
    return (
        store.condition is TRUE
        and sum(map(len, dimensions)) == len(store.axes)
        and tuple(map(flatten, dimensions)) == store.target.indices
        and tuple(map(volume, dimensions)) == store.target.tensor.shape
    )


def _axes_of_dimensions(store: Store) -> list[list[Axis]]:
    return [[axis for axis in store.axes if axis in index.free] for index in store.target.indices]


def inline(producer: Store, consumer: Kernel) -> Kernel:
    """`consumer`, computing the elements of a whole-tensor `producer` where it loaded them."""

    is_risky, dimensions = may_fault([producer.value]), _axes_of_dimensions(producer)

    def expand(node: Node) -> Node:
        if is_risky and isinstance(node, Op) and node.name == "select":
            return branch(*node.args)
        if not isinstance(node, Load) or node.tensor is not producer.target.tensor:
            return node
        at: dict[Axis, Index] = {}
        for index, axes in zip(node.indices, dimensions, strict=True):
            at |= unflatten(index, axes)
        return Substitution(at)(producer.value)

    return refined(consumer.mapped(Rewrite(expand)))


def refined(kernel: Kernel) -> Kernel:
    """The kernel with axes split so that it no longer divides them.

    A group norm reads `mean[c // 10]`. With `c` split into `(g, r)` it reads `mean[g]`, and
    `g` is an ordinary row.
    """
    for quotient in _quotients(kernel):
        for axis in kernel.axes:
            stride = quotient.dividend.stride(axis)
            inner = quotient.divisor.exact_div(stride) if stride.terms else None
            if (parts := _split(axis, inner)) is not None:
                return refined(kernel.with_axes({axis: parts}))
    return kernel


def can_merge(first: Kernel, second: Kernel) -> bool:
    """Whether they read a tensor in common, and neither writes what either reads."""
    is_independent = {*first.reads, *second.reads}.isdisjoint(first.writes + second.writes)
    return is_independent and not set(first.reads).isdisjoint(second.reads)


def merge(first: Kernel, second: Kernel) -> Kernel:
    """One kernel for both, with axes that walk their largest common input alike made the same."""
    common = (tensor for tensor in first.reads if tensor in second.reads)
    shared = max(common, key=lambda tensor: tensor.size.typical)
    if (split := _split_to_match(first, second, shared)) is not None:
        return merge(split, second)
    if (split := _split_to_match(second, first, shared)) is not None:
        return merge(first, split)
    ours, theirs = _walk_of(first, shared), _walk_of(second, shared)
    available: dict[tuple[Index, Index], Axis | None] = {
        (ours.stride(axis), axis.extent): axis for axis in first.axes if axis in ours.free
    }
    renamed = {
        axis: (available.pop((theirs.stride(axis), axis.extent), None) or Axis.fresh(axis.extent),)
        for axis in second.axes
    }
    return Kernel(first.stores + second.with_axes(renamed).stores)


def adjoin(first: Kernel, second: Kernel) -> Kernel:
    """One kernel for both, in which no thread works on more than one."""
    renamed = {axis: (Axis.fresh(axis.extent),) for axis in second.axes}
    return Kernel(first.stores + second.with_axes(renamed).stores)


def _quotients(kernel: Kernel) -> Iterator[Quotient]:
    """Those that survive when indices are combined into offsets."""
    roots = [store.target for store in kernel.stores] + [store.value for store in kernel.stores]
    nodes = walk(roots, lambda node: (node.offset,) if isinstance(node, Load) else node.children)
    return (node for node in nodes if isinstance(node, Quotient))


def _split(axis: Axis, inner: Index | None) -> tuple[Axis, Axis] | None:
    """The outer and inner part of `axis`, if `inner` is a proper factor of its extent."""
    if inner is None or inner.free or inner.constant in (0, 1) or not inner.is_nonnegative:
        return None
    outer = axis.extent.exact_div(inner)
    if outer is None or outer.constant == 1 or not outer.is_nonnegative:
        return None
    return Axis.fresh(outer), Axis.fresh(inner)


def _walk_of(kernel: Kernel, tensor: Tensor) -> Index:
    """The offset of the load of `tensor` that follows most of the kernel's own axes."""
    loads = (load for load in kernel.loads if load.tensor is tensor)
    return max(loads, key=lambda load: points(load.free.intersection(kernel.axes))).offset


def _split_to_match(kernel: Kernel, other: Kernel, shared: Tensor) -> Kernel | None:
    """`kernel` with an axis split where an axis of `other` begins, if there is such a place."""
    ours, theirs = _walk_of(kernel, shared), _walk_of(other, shared)
    for axis in kernel.axes:
        stride = ours.stride(axis)
        for rival in other.axes if stride.terms else ():
            if (parts := _split(axis, theirs.stride(rival).exact_div(stride))) is not None:
                return kernel.with_axes({axis: parts})
    return None
