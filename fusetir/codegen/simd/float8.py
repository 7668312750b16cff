"""Reads 8-bit floats by way of float16, which a CPU converts from. TVM sees only their bytes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tvm import tirx

from fusetir.ir.node import Node
from fusetir.ir.tir import as_wide_as, cast
from fusetir.ir.values import Load, Op, Value

E4M3, E5M2 = READABLE = "float8_e4m3fn", "float8_e5m2"


def are_only_read(nodes: Iterable[Node]) -> bool:
    """Whether such floats are only copied and widened, so that nothing is rounded to one."""

    def is_supported(node: Node) -> bool:
        if isinstance(node, Value) and node.dtype in READABLE:
            return isinstance(node, Load)
        operands = (each for each in node.children if isinstance(each, Value))
        is_cast = isinstance(node, Op) and node.name == "cast"
        return is_cast or all(each.dtype not in READABLE for each in operands)

    return all(map(is_supported, nodes))


def from_bits(byte: Any, dtype: str) -> Any:
    """The float32 that an int8 stands for."""
    bits = cast(byte, "int16")
    if dtype == E5M2:
        return _as_half(bits << _i16(8))
    # That leaves a copy of the sign in the exponent's top bit, which must be 0, or 1 for NaN.
    # Only NaN has ones in all the bits below, and so carries into it.
    moved = bits << _i16(7)
    return _as_half(moved ^ ((moved + _i16(0x80)) & _i16(0x4000))) * tirx.const(256, "float32")


def to_bits(value: Any, dtype: str) -> Any:
    """The inverse, for a float32 that came from `from_bits`."""
    half = cast(value if dtype == E5M2 else value / tirx.const(256, "float32"), "float16")
    bits = tirx.reinterpret(as_wide_as(half, "int16"), half)
    top = bits >> _i16(8)
    return cast(top if dtype == E5M2 else top & _i16(0x80) | bits >> _i16(7) & _i16(0x7F), "int8")


def _as_half(bits: Any) -> Any:
    return cast(tirx.reinterpret(as_wide_as(bits, "float16"), bits), "float32")


def _i16(value: int) -> Any:
    return tirx.const(value, "int16")
