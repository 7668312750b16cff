"""Arrays of the types that WGSL lacks, as arrays of words.

A tensor keeps the bytes that the host gave it: four bools to a word, or two words to an int64. A
kernel's own arrays give a narrow element a whole word, so that threads can write them apart.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from fusetir.codegen.wgsl.integers import Pair
from fusetir.codegen.wgsl.statements import Statements, bitcast, builtin, u32
from fusetir.ir.dtypes import bytes_of
from fusetir.ir.tir import cast, dtype_of
from fusetir.rewrites.words import WORD_BYTES


def is_packed(dtype: str) -> bool:
    """Whether WGSL reaches an element only through a word that it shares with its neighbours."""
    return dtype != "float16" and bytes_of(dtype) < WORD_BYTES


def word_type(dtype: str) -> str:
    """What a narrow integer, or the bits of a narrow float, are computed in."""
    return "int32" if dtype.startswith("int") else "uint32"


@dataclass(frozen=True)
class Words:
    """The buffer that stands in for one of another type."""

    buffer: Any
    dtype: str
    """Of the original's elements."""
    per_word: int

    @staticmethod
    def for_buffer(original: Any) -> Words:
        dtype, scope = str(original.dtype), original.scope()
        size = functools.reduce(operator.mul, original.shape[:], tirx.const(1))
        per_word = max(WORD_BYTES // bytes_of(dtype), 1) if scope == "global" else 1
        length = tirx.ceildiv(size, per_word) if is_packed(dtype) else size * 2
        held = word_type(dtype) if is_packed(dtype) else "uint32"
        buffer = tirx.decl_buffer((length,), held, original.name, scope=scope, layout=None)
        return Words(buffer, dtype, per_word)

    def load(self, offset: Any, statements: Statements) -> Any:
        if not is_packed(self.dtype):
            low, high = (statements.hold(self.buffer[offset * 2 + half]) for half in (0, 1))
            return Pair(low, high, self.dtype == "int64")
        value = self.buffer[offset // self.per_word]
        if self.per_word > 1:
            value = builtin("extractBits", dtype_of(value), value, *self._field(offset))
        return tirx.NE(value, u32(0)) if self.dtype == "bool" else value

    def store(self, offset: Any, value: Any, statements: Statements) -> None:
        """In a tensor, no other thread of the launch may write the same word."""
        if isinstance(value, Pair):
            statements.emit(tirx.BufferStore(self.buffer, value.low, [offset * 2]))
            statements.emit(tirx.BufferStore(self.buffer, value.high, [offset * 2 + 1]))
            return
        position, value = offset // self.per_word, cast(value, word_type(self.dtype))
        if self.per_word > 1:
            word = self.buffer[position]
            value = builtin("insertBits", dtype_of(value), word, value, *self._field(offset))
        statements.emit(tirx.BufferStore(self.buffer, value, [position]))

    def _field(self, offset: Any) -> tuple[Any, Any]:
        """Where an element's bits begin in its word, and how many they are."""
        bits = 32 // self.per_word
        return cast(offset % self.per_word * bits, "uint32"), u32(bits)


def wrapped(word: Any, dtype: str) -> Any:
    """The low bits of a word, extended to a word again as `dtype` is."""
    held, bits = word_type(dtype), 8 * bytes_of(dtype)
    word = bitcast(word, held)
    return word if bits == 32 else builtin("extractBits", held, word, u32(0), u32(bits))
