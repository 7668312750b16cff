"""Hands the unfused module's matrix products and convolutions to NumPy.

    for i, j, k: C[i, j] += A[i, k] * B[k, j]    ->    C[...] = numpy.einsum("ik,kj->ij", A, B)

TVM's plain loops would take minutes over a real model. The loops are recognised here, and not by
fusetir's reader, so that a fault in the reader cannot reach both sides of a comparison.
"""

import ctypes
import functools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy the name "bfloat16"
import numpy as np
import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from fusetir.ir import tf32
from fusetir.ir.dtypes import bytes_of, is_float, working_type
from fusetir.ir.tir import cast, dtype_of, find
from fusetir.queries import functions_by_name
from fusetir.runners.vm import Array

# TVM finds a packed function only by a name in its own registry.
_MULTIPLY = "fusetir.verification.multiply"
_TF32_BITS = 11


def with_fast_products(lowered: tvm.IRModule, *, widens_sums: bool) -> tvm.IRModule:
    """NumPy sums in float32 or more. Unless `widens_sums`, a narrower sum is left as loops."""
    _register()

    def replaced(stmt: Any) -> Any:
        if isinstance(stmt, tirx.SeqStmt):
            return tirx.SeqStmt([replaced(inner) for inner in stmt.seq])
        return _as_a_call(stmt, widens_sums) or stmt

    fast = lowered.clone()
    for name, function in functions_by_name(lowered, tirx.PrimFunc).items():
        if isinstance(root := function.body, s_tir.SBlockRealize) and not root.iter_values:
            block = root.block
            body = replaced(block.body)
            parts = block.init, block.alloc_buffers, block.match_buffers, block.annotations
            block = s_tir.SBlock([], block.reads, block.writes, block.name_hint, body, *parts)
            fast[name] = function.with_body(s_tir.SBlockRealize([], root.predicate, block))
    return fast


def has_other_reductions(lowered: tvm.IRModule) -> bool:
    """Whether it reduces anything but products, as a softmax or a norm does."""
    functions = functions_by_name(lowered, tirx.PrimFunc).values()
    blocks = (block for function in functions for block in find(function.body, s_tir.SBlock))
    return any(block.init is not None and not _factors(block) for block in blocks)


def _factors(block: Any) -> list[Any]:
    """The two loads, if the block starts at zero and adds their product."""
    store, init = block.body, block.init
    if not (isinstance(store, tirx.BufferStore) and isinstance(init, tirx.BufferStore)):
        return []
    total = tirx.BufferLoad(store.buffer, store.indices)
    is_sum = (
        isinstance(init.value, tirx.FloatImm)
        and init.value.value == 0
        and tvm_ffi.structural_equal(tirx.BufferLoad(init.buffer, init.indices), total)
        and isinstance(store.value, tirx.Add)
        and tvm_ffi.structural_equal(store.value.a, total)
    )
    if not is_sum or not isinstance(product := _unwidened(store.value.b), tirx.Mul):
        return []
    loads = [_unwidened(tf32.unrounded(factor)) for factor in (product.a, product.b)]
    are_loads = all(isinstance(load, ir.TensorLoad) for load in loads)
    return loads if are_loads and not any(x.source.same_as(store.buffer) for x in loads) else []


def _unwidened(value: Any) -> Any:
    if not isinstance(value, tirx.Cast) or not is_float(inner := dtype_of(value.value)):
        return value
    is_wider = inner == dtype_of(value) or bytes_of(inner) < bytes_of(dtype_of(value))
    return _unwidened(value.value) if is_wider else value


def _as_a_call(nest: Any, widens_sums: bool) -> Any | None:
    block = _only_block(nest)
    if block is None or not (loads := _factors(block)):
        return None
    store, axes = block.body, block.iter_vars[:]
    dtype = str(store.buffer.dtype)
    accesses = [(store.buffer, store.indices), *((x.source, x.indices) for x in loads)]
    maps = [_affine_map(indices, axes) for _, indices in accesses]
    is_plain = all(not buffer.strides for buffer, _ in accesses) and None not in maps
    if not is_plain or not (widens_sums or working_type(dtype) == dtype):
        return None
    if not _names_each_spatial_axis(store.indices, axes):
        return None
    buffers = [buffer for buffer, _ in accesses]
    description = json.dumps([[str(b.dtype), rows] for b, rows in zip(buffers, maps, strict=True)])
    arguments = [cast(axis.dom.extent, "int64") for axis in axes]
    for buffer in buffers:
        arguments += [buffer.data, *(cast(extent, "int64") for extent in buffer.shape)]
    is_tf32 = int(any(map(tf32.is_rounded, find(store.value, tirx.Select))))
    call = tirx.Evaluate(tirx.call_packed(_MULTIPLY, description, is_tf32, len(axes), *arguments))
    written, *read = (tirx.BufferRegion(b, [ir.Range(n) for n in b.shape]) for b in buffers)
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], read, [written], block.name_hint, call))


def _only_block(nest: Any) -> Any | None:
    """The block of a perfect nest, if the loops are its axes and it runs at every point."""
    loops = []
    while isinstance(nest, tirx.For):
        loops.append(nest)
        nest = nest.body
    if not isinstance(nest, s_tir.SBlockRealize) or nest.block.match_buffers:
        return None
    equal = tvm_ffi.structural_equal
    ranges = [ir.Range.from_min_extent(loop.min, loop.extent) for loop in loops]
    is_whole = (
        getattr(nest.predicate, "value", None) == 1
        and equal(nest.iter_values, [loop.loop_var for loop in loops])
        and equal([axis.dom for axis in nest.block.iter_vars], ranges)
        and all(getattr(loop.min, "value", None) == 0 for loop in loops)
    )
    return nest.block if is_whole else None


def _names_each_spatial_axis(indices: Sequence[Any], axes: Sequence[Any]) -> bool:
    spatial = [axis.var for axis in axes if axis.iter_type == tirx.IterVar.DataPar]
    return len(indices) == len(spatial) and set(indices) == set(spatial)


def _affine_map(indices: Sequence[Any], axes: Sequence[Any]) -> list[list[int]] | None:
    """For each index, its multiple of each axis and then its offset."""
    analyzer = tvm.sym.Analyzer()
    for axis in axes:
        analyzer.bind(axis.var, axis.dom)
    variables = [axis.var for axis in axes]
    rows = []
    for index in indices:
        plain = index if isinstance(index, ir.Var) else analyzer.simplify(index)
        terms = tvm.sym.detect_linear_equation(plain, variables)
        if not terms or not all(isinstance(term, tirx.IntImm) for term in terms):
            return None
        rows.append([int(term) for term in terms])
    return rows


@functools.cache
def _register() -> None:
    tvm.register_global_func(_MULTIPLY, _multiply, override=True)


@np.errstate(all="ignore")
def _multiply(description: str, is_tf32: int, rank: int, *arguments: Any) -> None:
    extents, rest = np.array(arguments[:rank]), iter(arguments[rank:])
    if not extents.all():
        return
    layouts = json.loads(str(description))
    total, *factors = (_array(dtype, len(rows), rest) for dtype, rows in layouts)
    maps = [np.array(rows, "int64").reshape(-1, rank + 1) for _, rows in layouts]
    kept, left, right = (np.flatnonzero(each[:, :-1].any(axis=0)) for each in maps)
    # An axis that neither factor has is repeated in the first.
    left = np.union1d(left, np.setdiff1d(np.arange(rank), right))
    wide = working_type(str(total.dtype))
    if is_tf32:
        factors = [_nearest_tf32(factor.astype(wide)) for factor in factors]
    a, b = (
        _view(factor.astype(wide, copy=False), its_map, extents, axes)
        for factor, its_map, axes in zip(factors, maps[1:], (left, right), strict=True)
    )
    product = np.einsum(a, left.tolist(), b, right.tolist(), kept.tolist(), optimize=True)
    _view(total, maps[0], extents, kept)[...] = product


def _nearest_tf32(values: Array) -> Array:
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(np.ldexp(fractions, _TF32_BITS)), exponents - _TF32_BITS))


def _array(dtype: str, rank: int, arguments: Iterator[Any]) -> Array:
    address, shape = next(arguments), [next(arguments) for _ in range(rank)]
    memory = (ctypes.c_char * (math.prod(shape) * bytes_of(dtype))).from_address(address.value)
    return np.frombuffer(memoryview(memory), "uint8").view(dtype).reshape(shape)


def _view(array: Array, affine: Array, extents: Array, axes: Array) -> Array:
    """`array` with one dimension for each of `axes`."""
    steps, offsets = affine[:, :-1], affine[:, -1]
    reach = steps * (extents - 1)
    lowest, highest = (offsets + end(reach, 0).sum(axis=1) for end in (np.minimum, np.maximum))
    if (lowest < 0).any() or (highest >= array.shape).any():
        raise ValueError("a product reads outside one of its operands")
    strides = np.array(array.strides, "int64")
    start = int(offsets @ strides)
    return np.ndarray(
        extents[axes], array.dtype, array.view("uint8"), start, (strides @ steps)[axes]
    )
