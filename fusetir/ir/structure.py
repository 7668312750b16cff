"""A key for what a kernel computes, with the identities of its tensors, axes and sizes left out.

The layers of a model have equal keys, so what was worked out for one serves them all.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from fusetir.ir.index import TYPICAL_SIZE, Axis, Index, Size
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import Node
from fusetir.ir.reductions import Combiner, State
from fusetir.ir.values import Const, Parameter, Tensor


def structure_of(kernel: Kernel) -> Hashable:
    """Nested tuples of numbers and strings. Kernels with equal keys differ only in names."""
    numbering = _Numbering()
    stores = [(s.axes, s.target, s.value, s.condition) for s in kernel.stores]
    return numbering.refer(tuple(stores)), tuple(numbering.definitions)


class _Numbering:
    """Lists each node and tensor once, after all that it is made of."""

    def __init__(self) -> None:
        self.definitions: list[Hashable] = []
        self._numbers: dict[Node | Tensor, int] = {}

    def refer(self, part: Any) -> Hashable:
        if isinstance(part, tuple):
            return tuple(map(self.refer, part))
        if isinstance(part, Combiner):
            return type(part).__name__, self.refer(tuple(vars(part).values()))
        if not isinstance(part, Node | Tensor):
            return part
        if (number := self._numbers.get(part)) is None:
            self.definitions.append((type(part).__name__, self._definition(part)))
            number = self._numbers[part] = len(self.definitions)
        return number

    def _definition(self, part: Any) -> Hashable:
        match part:
            case Index(terms):
                return tuple([(tuple(map(self.refer, atoms)), factor) for atoms, factor in terms])
            case Axis(extent):
                return self.refer(extent)
            case Const():
                return Const.identity((part.value, part.dtype))
            case Size():
                return part.is_extent if part.typical == TYPICAL_SIZE else (True, part.typical)
            case Parameter() | State():
                return part.dtype
        has_name = isinstance(part, Tensor)
        return self.refer(tuple([getattr(part, name) for name in part.__match_args__[has_name:]]))
