"""The rounding to TF32, a float32 with 10 bits of fraction, in TIR that every target can compile.

The reader makes the operation "tf32" of this very expression, and kernels write it out again.
"""

from typing import Any

import tvm_ffi
from tvm import tirx

from fusetir.ir.tir import as_wide_as, broadcast, dtype_of, lanes_of

_DROPPED_BITS = 13


def rounded(value: Any) -> Any:
    """The nearest to a float32, and of two the even one."""

    def each(number: int) -> Any:
        return broadcast(tirx.const(number, "uint32"), lanes_of(value))

    bits, last_place = tirx.reinterpret(as_wide_as(value, "uint32"), value), 1 << _DROPPED_BITS
    is_odd = tirx.BitwiseAnd(tirx.RShift(bits, each(_DROPPED_BITS)), each(1))
    raised = tirx.Add(tirx.Add(bits, is_odd), each(last_place // 2 - 1))
    nearest = tirx.reinterpret(dtype_of(value), tirx.BitwiseAnd(raised, each(2**32 - last_place)))
    # A NaN's bits could carry into its sign.
    return tirx.Select(tirx.isnan(value), value, nearest)


def is_rounded(expr: Any) -> bool:
    is_a_choice = isinstance(expr, tirx.Select) and dtype_of(expr) == "float32"
    return is_a_choice and tvm_ffi.structural_equal(expr, rounded(expr.true_value))


def unrounded(expr: Any) -> Any:
    """What `expr` is the rounding of, or else itself."""
    return expr.true_value if is_rounded(expr) else expr
