"""Sees through conversions between floats."""

from __future__ import annotations

from fusetir.ir.dtypes import bytes_of, is_float
from fusetir.ir.values import Op, Value, apply


def without_casts(value: Value) -> Value:
    """Leaving out all of them, which can only keep more precision."""
    while (source := _converted(value)) is not None:
        value = source
    return value


def narrowest(value: Value) -> Value:
    """Leaving out those that round nothing."""
    source = _converted(value)
    is_exact = source is not None and bytes_of(source.dtype) < bytes_of(value.dtype)
    return narrowest(source) if source and is_exact else value


def widened(value: Value) -> Value:
    return apply("cast", value, dtype="float32")


def _converted(value: Value) -> Value | None:
    match value:
        case Op("cast" | "round" | "tf32" | "declare", (source,)):
            return source if is_float(value.dtype) and is_float(source.dtype) else None
    return None
