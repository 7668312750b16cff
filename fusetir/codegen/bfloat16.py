"""bfloat16 as the upper half of a float32, for a device that does not have the type.

TVM's own stand-in fails on bindings and local arrays, and leaves out roundings that we ask for. So
such a device's kernels hold 16-bit integers, and TVM sees no bfloat16 in them.
"""

from __future__ import annotations

from typing import Any

from tvm import tirx

from fusetir.codegen.dialect import Dialect
from fusetir.ir.tir import as_wide_as, broadcast, cast, lanes_of

_QUIET_NAN = 0x7FFF


def is_emulated(dtype: str, device: Dialect) -> bool:
    return dtype == "bfloat16" and not device.has_bfloat16


def from_bits(bits: Any) -> Any:
    return tirx.reinterpret(as_wide_as(bits, "float32"), cast(bits, "uint32") << _u32(16))


def to_bits(value: Any, device: Dialect) -> Any:
    """Of the bfloat16 that is nearest to a float32, and of two the even one."""
    # For CUDA, TVM reinterprets a value through its address, which a constant does not have.
    is_cuda = device.kind == "cuda"
    bits = (
        tirx.call_pure_extern("uint32", "__float_as_uint", value)
        if is_cuda
        else tirx.reinterpret(as_wide_as(value, "uint32"), value)
    )
    rounded = (bits + _u32(0x7FFF) + ((bits >> _u32(16)) & _u32(1))) >> _u32(16)
    quiet_nan = broadcast(_u32(_QUIET_NAN), lanes_of(value))
    return cast(tirx.Select(tirx.isnan(value), quiet_nan, rounded), "uint16")


def _u32(value: int) -> Any:
    return tirx.const(value, "uint32")
