"""Rounds the operands of each float32 product to TF32, in the statement that multiplies them.

    C[i, j] += A[i, k] * B[k, j]    becomes    C[i, j] += tf32(A[i, k]) * tf32(B[k, j])

No tensor changes, and no fusion can part a rounding from its product.
"""

from __future__ import annotations

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from fusetir.ir import tf32
from fusetir.ir.dtypes import bytes_of, is_narrow
from fusetir.ir.tir import dtype_of, find
from fusetir.passes.precision.narrowing import FEWEST_TERMS
from fusetir.queries import functions_by_name
from fusetir.reading.functions import is_scheduled


def round_products(mod: tvm.IRModule) -> tvm.IRModule:
    result = mod.clone()
    for name, function in functions_by_name(mod, tirx.PrimFunc).items():
        blocks = [] if is_scheduled(function.body) else find(function.body, s_tir.SBlock)
        if products := {block.body.value.b for block in blocks if _is_a_matrix_product(block)}:
            result[name] = _with_factors_rounded(function, products)
    return result


def _is_a_matrix_product(block: Any) -> bool:
    """Whether it sums float32 products, and each factor is shared between some of the results."""
    total = block.body.value if isinstance(block.body, tirx.BufferStore) else None
    if not isinstance(total, tirx.Add) or not isinstance(total.b, tirx.Mul):
        return False
    factors = total.b.a, total.b.b
    summed = [axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]
    kept = {axis.var for axis in block.iter_vars} - {axis.var for axis in summed}
    left, right = (kept.intersection(find(factor, ir.Var)) for factor in factors)
    terms = math.prod(getattr(axis.dom.extent, "value", math.inf) for axis in summed)
    gains = terms >= FEWEST_TERMS and not (left <= right or right <= left)
    return gains and dtype_of(total) == "float32" and not all(map(_fits, factors))


def _fits(factor: Any) -> bool:
    """Whether it has no digits to lose."""
    if isinstance(factor, tirx.Cast):
        source = dtype_of(factor.value)
        return is_narrow(source) or bytes_of(source) == 1
    return tf32.is_rounded(factor)


def _with_factors_rounded(function: Any, products: set[Any]) -> Any:
    def rounded(product: Any) -> Any:
        if product not in products:
            return product
        return tirx.Mul(tf32.rounded(product.a), tf32.rounded(product.b))

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.Mul, rounded)))
