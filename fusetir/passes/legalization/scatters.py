"""Legalizes scatters as a copy and then one loop over the updates, in their order.

The reader takes that loop for a scatter on a GPU, and a CPU runs it as it is. TVM's own forms bind
threads, or hide which axes are independent in a flat index. A negative index counts from the end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, tirx

from fusetir.compat.tir import arith
from fusetir.errors import FusionError
from fusetir.ir.tir import INDEX_TYPES, cast, dtype_of
from fusetir.passes.legalization.loops import in_loops, written_by

_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "update": lambda _, new: new,
    "add": tirx.Add,
    "mul": tirx.Mul,
    "min": tirx.Min,
    "max": tirx.Max,
    "mean": lambda old, new: (old + new) / tirx.const(2, dtype_of(new)),
}


def _scatter_nd(builder: Any, call: Any) -> Any:
    def scatter_nd(data: Any, indices: Any, updates: Any) -> Any:
        counting, depth = len(indices.shape) - 1, int(indices.shape[-1])

        def place(point: list[Any], indices: Any) -> list[Any]:
            chosen = (indices[(*point[:counting], axis)] for axis in range(depth))
            return [*chosen, *point[counting:]]

        return _scatter(data, updates, [indices], place, call.attrs.reduction)

    return builder.call_te(scatter_nd, *call.args)


def _scatter_elements(builder: Any, call: Any) -> Any:
    def scatter_elements(data: Any, indices: Any, updates: Any) -> Any:
        axis = int(call.attrs.axis) % len(data.shape)

        def place(point: list[Any], indices: Any) -> list[Any]:
            return [*point[:axis], indices[tuple(point)], *point[axis + 1 :]]

        return _scatter(data, updates, [indices], place, call.attrs.reduction, independent=axis)

    return builder.call_te(scatter_elements, *call.args)


def _index_put(builder: Any, call: Any) -> Any:
    def index_put(data: Any, indices: Sequence[Any], values: Any) -> Any:
        def place(point: list[Any], *indices: Any) -> list[Any]:
            return [_broadcast_element(each, point) for each in indices]

        reduction = "add" if call.attrs.accumulate else "update"
        return _scatter(data, values, indices, place, reduction, shape=_broadcast_shape(indices))

    data, indices, values = call.args
    if isinstance(indices.ty, relax.TensorType):
        fields = [indices]
    else:
        numbers = range(len(indices.ty.fields))
        fields = getattr(indices, "fields", None) or [builder.emit(indices[n]) for n in numbers]
    return builder.call_te(index_put, data, list(fields), values)


def _take_backward(builder: Any, call: Any) -> Any:
    def take_backward(gradient: Any, taken_from: Any, indices: Any) -> Any:
        shape, is_flat = taken_from.shape[:], call.attrs.axis is None
        axis = 0 if is_flat else int(call.attrs.axis) % len(shape)
        after = axis + len(indices.shape)

        def place(point: list[Any], indices: Any) -> list[Any]:
            index = indices[tuple(point[axis:after])]
            return _unravelled(index, shape) if is_flat else [*point[:axis], index, *point[after:]]

        return _scatter(taken_from, gradient, [indices], place, "add", axis, starts_empty=True)

    return builder.call_te(take_backward, *call.args)


def _scatter(
    data: Any,
    updates: Any,
    indices: Sequence[Any],
    place: Callable[..., list[Any]],
    reduction: str,
    independent: int = 0,
    *,
    shape: Sequence[Any] | None = None,
    starts_empty: bool = False,
) -> Any:
    """`data` with the update at each point of `shape` taken in at `place(point, *indices)`."""
    if (reduce := _REDUCTIONS.get(str(reduction))) is None:
        known = ", ".join(map(repr, _REDUCTIONS))
        raise FusionError(f"A scatter has the reduction '{reduction}'. Use one of {known}.")
    points = updates.shape[:] if shape is None else shape

    def loops(result: Any, data: Any, updates: Any, *indices: Any) -> Any:
        def start(point: list[Any]) -> Any:
            old = tirx.const(0, str(result.dtype)) if starts_empty else data[tuple(point)]
            return tirx.BufferStore(result, old, point)

        def update(point: list[Any]) -> Any:
            target = list(map(_wrapped, place(point, *indices), result.shape[:]))
            new = cast(_update_at(updates, point, points), str(result.dtype))
            return tirx.BufferStore(result, reduce(result[tuple(target)], new), target)

        copy = in_loops(result.shape[:], start, independent=len(result.shape))
        return tirx.stmt_seq(copy, in_loops(points, update, independent))

    return written_by(loops, [data, updates, *indices], data, "scatter")


def _wrapped(index: Any, extent: Any) -> Any:
    if isinstance(index, tirx.Var) or dtype_of(index).startswith("uint"):
        return index
    index = index if dtype_of(index) in INDEX_TYPES else cast(index, "int32")
    return tirx.Select(index < 0, index + cast(extent, dtype_of(index)), index)


def _unravelled(position: Any, shape: Sequence[Any]) -> list[Any]:
    """The first coordinate keeps the sign, so a negative position counts from the end."""
    inner: list[Any] = []
    for extent in reversed(shape[1:]):
        extent = cast(extent, dtype_of(position))
        position, inner = position // extent, [position % extent, *inner]
    return [position, *inner]


def _is_one(extent: Any) -> bool:
    return getattr(extent, "value", None) == 1


def _broadcast_shape(tensors: Sequence[Any]) -> list[Any]:
    rank = max(len(each.shape) for each in tensors)
    padded = ([tirx.const(1, "int64")] * (rank - len(t.shape)) + t.shape[:] for t in tensors)
    columns = zip(*padded, strict=True)
    return [next((n for n in column if not _is_one(n)), column[0]) for column in columns]


def _broadcast_element(buffer: Any, point: list[Any]) -> Any:
    pairs = zip(point[len(point) - len(buffer.shape) :], buffer.shape[:], strict=True)
    return buffer[tuple(0 if _is_one(extent) else index for index, extent in pairs)]


def _update_at(updates: Any, point: list[Any], shape: Sequence[Any]) -> Any:
    """`index_put` also takes its values in any other shape of the same size, such as flat."""
    pairs = zip(reversed(updates.shape[:]), reversed(shape), strict=False)
    equal = arith.Analyzer().can_prove_equal
    if len(updates.shape) <= len(shape) and all(_is_one(a) or equal(a, b) for a, b in pairs):
        return _broadcast_element(updates, point)
    position = functools.reduce(
        lambda outer, pair: outer * pair[1] + pair[0],
        zip(point, shape, strict=True),
        tirx.const(0, "int64"),
    )
    return updates[tuple(_unravelled(position, updates.shape[:]))]


LEGALIZERS = {
    "relax.scatter_nd": _scatter_nd,
    "relax.scatter_elements": _scatter_elements,
    "relax.index_put": _index_put,
    "relax.grad.take_backward": _take_backward,
}
