"""Two 16-bit floats as one register, the first in its low half."""

from __future__ import annotations

from typing import Any

from tvm import tirx

from fusetir.ir.values import Value, apply

_AS_BITS = {"float16": "__half_as_ushort", "bfloat16": "__bfloat16_as_ushort"}


def joined(low: Value, high: Value) -> Value:
    """Each is rounded to its type, unless it comes straight from memory."""
    return apply("join", low, high, dtype="uint32")


def join(dtype: str, low: Any, high: Any) -> Any:
    """The TIR for that. The device's compiler sees through it where both came in one register."""
    bits = [tirx.call_pure_extern("uint16", _AS_BITS[dtype], half) for half in (low, high)]
    return bits[0].astype("uint32") | bits[1].astype("uint32") << tirx.const(16, "uint32")
