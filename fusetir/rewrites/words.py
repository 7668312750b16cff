"""Gives each word of a narrow tensor to one thread, for a device that can only write whole words.

    mask[i] = f(i)    becomes    mask[4 * w + j] = f(4 * w + j), for all four j in the thread of w

A kernel that does more than map its inputs writes a word for each element, and another packs those.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from fusetir.ir.dtypes import is_float
from fusetir.ir.index import Axis, unflatten
from fusetir.ir.kernel import Kernel, Store
from fusetir.ir.node import Node, Rewrite, Substitution
from fusetir.ir.values import Load, Tensor, apply, below
from fusetir.rewrites.fusing import defines_whole_tensor

WORD_BYTES = 4


def in_whole_words(kernel: Kernel, narrow: Collection[Tensor]) -> list[Kernel]:
    """Kernels that do the same, in none of which two threads write one word of `narrow`."""
    if not narrow:
        return [kernel]
    kept = [tensor for tensor in narrow if not _is_overwritten(tensor, kernel)]
    if not kept and len(kernel.stores) == 1 and not kernel.reductions:
        return [_packing(kernel.stores[0])]
    wide = {t: Tensor(t.name, t.flat.shape, _wide_type(t.dtype)) for t in narrow}

    def widen(node: Node) -> Node:
        if isinstance(node, Load) and node.tensor.base in wide:
            return apply("cast", wide[node.tensor.base][node.offset], dtype=node.dtype)
        return node

    def redirect(store: Store) -> Store:
        read, tensor = Rewrite(widen), wide.get(store.target.tensor.base)
        target, value = store.target.map_children(read), read(store.value)
        if tensor is not None:
            target, value = tensor[target.offset], apply("cast", value, dtype=tensor.dtype)
        return replace(store, target=target, value=value, condition=read(store.condition))

    return [
        *(Kernel((_conversion(tensor, wide[tensor]),)) for tensor in kept),
        Kernel(tuple(map(redirect, kernel.stores))),
        *(_packing(_conversion(wide[tensor], tensor)) for tensor in narrow),
    ]


def _is_overwritten(tensor: Tensor, kernel: Kernel) -> bool:
    """Whether nothing is left of what its memory held, nor depends on that."""
    stores = (store for store in kernel.stores if store.target.tensor.base is tensor)
    is_compact = not tensor.strides and tensor.flat.size is tensor.size
    return is_compact and tensor not in kernel.reads and any(map(defines_whole_tensor, stores))


def _wide_type(dtype: str) -> str:
    return "float32" if is_float(dtype) else "int32"


def _conversion(source: Tensor, target: Tensor) -> Store:
    element = Axis.fresh(source.flat.size)
    return Store((element,), target[element], apply("cast", source[element], dtype=target.dtype))


def _packing(store: Store) -> Kernel:
    """For a store that defines a whole compact tensor. Stores that share an axis share a thread."""
    tensor, size = store.target.tensor, store.target.tensor.size
    per_word = WORD_BYTES // tensor.itemsize
    word, stores = Axis.fresh(size.ceil_div(per_word)), []
    in_order = [a for index in store.target.indices for a in store.axes if a in index.free]
    for position in (word.index * per_word + within for within in range(per_word)):
        value = Substitution(unflatten(position, in_order))(store.value)
        stores.append(Store((word,), tensor[position], value, below(position, size)))
    return Kernel(tuple(stores))
