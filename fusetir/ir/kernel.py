"""The steps of a function: kernels, which are parallel stores, and statements kept as written."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fusetir.ir.index import Axis, Index, flatten, volume
from fusetir.ir.node import Node, Rewrite, Substitution, derived, walk
from fusetir.ir.reductions import Reduction
from fusetir.ir.values import TRUE, Load, Tensor, Value, loads_in


@dataclass(frozen=True)
class Store:
    """`target = value` at each point of `axes` where `condition` holds, no element twice."""

    axes: tuple[Axis, ...]
    target: Load
    value: Value
    condition: Value = TRUE
    is_trusted: bool = False
    """Whether the indices come from data, and only a block's word says that no two points meet."""

    @derived
    def size(self) -> Index:
        return volume(self.axes)

    def mapped(self, change: Callable[[Any], Any]) -> Store:
        target, value, condition = map(change, (self.target, self.value, self.condition))
        return Store(self.axes, target, value, condition, self.is_trusted)


@dataclass(frozen=True)
class Kernel:
    """Stores that all read what memory held before any of them.

    A function is read into one kernel for each loop nest (a stage); fusion then merges them.
    Stores may share axes, and those that do are computed by the same threads.
    """

    stores: tuple[Store, ...]

    @derived
    def nodes(self) -> tuple[Node, ...]:
        """All that is evaluated."""
        roots = (
            root
            for store in self.stores
            for root in (store.value, store.condition, *store.target.indices)
        )
        return tuple(walk(roots))

    @derived
    def loads(self) -> tuple[Load, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Load))

    @derived
    def reductions(self) -> tuple[Reduction, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Reduction))

    @derived
    def axes(self) -> tuple[Axis, ...]:
        return tuple({axis: None for store in self.stores for axis in store.axes})

    @derived
    def reads(self) -> tuple[Tensor, ...]:
        return tuple({load.tensor.base: None for load in self.loads})

    @derived
    def writes(self) -> tuple[Tensor, ...]:
        return tuple({store.target.tensor.base: None for store in self.stores})

    @property
    def trusted(self) -> tuple[Tensor, ...]:
        """The tensors that it writes in parallel without a proof."""
        return tuple({store.target.tensor.base: None for store in self.stores if store.is_trusted})

    @property
    def is_free_of_races(self) -> bool:
        """Whether an element that is both read and written is read only by its writer."""
        updated = set(self.reads).intersection(self.writes)
        if not updated:
            return True
        shared = (each for each in self.reductions if each.combiner.in_any_order)
        targets = {store.target.tensor.base: store.target.offset for store in self.stores}
        return (
            len({store.axes for store in self.stores}) == 1
            and len(targets) == len(self.stores)
            and not any(load.tensor.base in updated for load in loads_in(shared))
            and all(
                load.offset is targets[load.tensor.base]
                for load in self.loads
                if load.tensor.base in updated
            )
        )

    def mapped(self, change: Callable[[Any], Any]) -> Kernel:
        return Kernel(tuple(store.mapped(change) for store in self.stores))

    def with_axes(self, parts: Mapping[Axis, tuple[Axis, ...]]) -> Kernel:
        """With each given axis replaced by others that span it, outermost first."""
        moved = self.mapped(Substitution({axis: flatten(new) for axis, new in parts.items()}))
        return Kernel(
            tuple(
                replace(store, axes=tuple(p for a in store.axes for p in parts.get(a, (a,))))
                for store in moved.stores
            )
        )

    def flattened(self) -> Kernel:
        """With every access as one offset, in which contiguous axes have merged."""
        return self.mapped(Rewrite(lambda n: n.tensor[n.offset] if isinstance(n, Load) else n))


@dataclass(frozen=True, eq=False)
class Opaque:
    """TIR that is not known to be parallel. It runs as written."""

    statement: Any
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]
    reason: str
    """Completes "it ..."."""
    parallel: Mapping[Any, Axis] = field(default_factory=dict)
    """Variables of the statement whose values, from 0, can be taken in any order."""
    is_launch: bool = False
    """Whether it binds threads itself, and so is for the host to run."""


Step = Kernel | Opaque
