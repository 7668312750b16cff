"""Cuts a kernel that takes more tensors than a device allows into several that take fewer.

out = a + b + c + d                 becomes    part = a + b + c;  out = part + d
out = (a, b) if i < 4 else (c, d)   becomes    out = (a, b) where i < 4;  out = (c, d) elsewhere
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusetir.errors import FusionError
from fusetir.ir.index import Axis
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.node import Node, Rewrite, free_in
from fusetir.ir.reductions import Reduction
from fusetir.ir.values import Choose, Load, Tensor, Value, all_of, apply, below, loads_in


def tensors_of(kernel: Kernel) -> set[Tensor]:
    return {*kernel.reads, *kernel.writes}


def within(kernel: Kernel, most: int) -> list[Kernel]:
    """Kernels of at most `most` tensors each that, run in order, do what `kernel` does."""
    if len(tensors_of(kernel)) <= most:
        return [kernel]
    if len(kernel.stores) > 1:
        parts = _with_stores_apart(kernel)
    else:
        stores = _by_cases(kernel.stores[0]) or _by_way_of_memory(kernel.stores[0], most)
        parts = [Kernel((store,)) for store in stores]
    return [piece for part in parts for piece in within(part, most)]


def _with_stores_apart(kernel: Kernel) -> list[Kernel]:
    """The second half must not see what the first writes, so it reads copies made beforehand."""
    middle = len(kernel.stores) // 2
    first, second = Kernel(kernel.stores[:middle]), Kernel(kernel.stores[middle:])
    copies = {
        tensor: Tensor(tensor.name, tensor.flat.shape, tensor.dtype, widened=tensor.widened)
        for tensor in first.writes
        if tensor in second.reads
    }

    def from_copy(node: Node) -> Node:
        if isinstance(node, Load) and node.tensor.base in copies:
            return copies[node.tensor.base][node.offset]
        return node

    copying = []
    for tensor, copy in copies.items():
        element = Axis.fresh(copy.size)
        copying.append(Kernel((Store((element,), copy[element], tensor[element]),)))
    read = Rewrite(from_copy)
    stores = (replace(s, value=read(s.value), condition=read(s.condition)) for s in second.stores)
    stores = (replace(s, target=s.target.map_children(read)) for s in stores)
    return [*copying, first, Kernel(tuple(stores))]


def _by_cases(store: Store) -> list[Store]:
    """A store for each side of a choice by position, such as a concatenation makes."""
    choice = store.value
    if not isinstance(choice, Choose) or choice.condition.reads_memory:
        return []
    if min(len(_read_by(choice.then)), len(_read_by(choice.otherwise))) < 2:
        return []
    cases = (choice.condition, choice.then), (apply("not", choice.condition), choice.otherwise)
    return [
        replace(store, value=value, condition=all_of([store.condition, condition]))
        for condition, value in cases
    ]


def _by_way_of_memory(store: Store, most: int) -> list[Store]:
    """A store of the largest part of the value that fits, and one that loads that part."""
    for part, value in _extractions(store.value, store.axes, store.condition, most):
        assert isinstance(value, Value)
        return [part, replace(store, value=value)]
    raise FusionError(
        f"Each element of '{store.target.tensor.name}' needs more than the {most} tensors that the "
        "target allows a kernel, all at once. Stack some of them into one tensor."
    )


def _extractions(
    node: Node, axes: tuple[Axis, ...], condition: Value, most: int
) -> Iterator[tuple[Store, Node]]:
    """Parts of `node`, which is evaluated over `axes` where `condition` holds, and what is left."""
    if len(_read_by(node)) < 2:
        return
    free = free_in([node, condition])
    if isinstance(node, Value) and free.issubset(axes) and len(_read_by(node, condition)) < most:
        own = tuple(axis for axis in axes if axis in free)
        tensor = Tensor("part", tuple(axis.extent for axis in own), node.dtype, widened=True)
        place = Load(tensor, tuple(axis.index for axis in own))
        yield Store(own, place, node, condition), place
    children = node.children
    for position in sorted(range(len(children)), key=lambda p: -len(_read_by(children[p]))):
        inner_axes, conditions = _context_of_child(node, position)
        inner = all_of([condition, *conditions])
        for part, rest in _extractions(children[position], axes + inner_axes, inner, most):
            yield part, node.rebuilt((*children[:position], rest, *children[position + 1 :]))


def _context_of_child(node: Node, position: int) -> tuple[tuple[Axis, ...], list[Value]]:
    """The further axes over which a child is evaluated, and the further conditions for that."""
    if isinstance(node, Choose) and position > 0:
        return (), [node.condition if position == 1 else apply("not", node.condition)]
    if isinstance(node, Reduction) and position >= len(node.limits + node.inits):
        limited = zip(node.axes, node.limits, strict=True)
        return node.axes, [below(axis.index, limit) for axis, limit in limited]
    return (), []


def _read_by(*nodes: Node) -> set[Tensor]:
    return {load.tensor.base for load in loads_in(nodes)}
