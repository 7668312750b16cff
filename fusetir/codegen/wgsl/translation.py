"""Rewrites a kernel's body so that TVM's generator makes valid WGSL of it.

WGSL computes with bool, int32, uint32, float16 and float32, and its buffers hold no bool.

    mask[i] and ids[i] > 0      becomes      extractBits(mask[i // 4], i % 4 * 8, 8) != 0 and
                                             <ids[2 * i] and ids[2 * i + 1] are above 0>

A narrow integer is a word that is wrapped after each operation, and one of 64 bits is a `Pair`.
An int64 that is made only of sizes and loop positions stays, for TVM to narrow.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

from tvm import ir, tirx

from fusetir.codegen.wgsl import floats
from fusetir.codegen.wgsl.integers import Pair, Pairs
from fusetir.codegen.wgsl.memory import Words, is_packed, word_type, wrapped
from fusetir.codegen.wgsl.returns import without_returns
from fusetir.codegen.wgsl.statements import Statements, bitcast, builtin, u32
from fusetir.errors import FusionError
from fusetir.fusion.outline import sequence_of
from fusetir.ir.dtypes import is_float
from fusetir.ir.tir import BINARY, cast, dtype_of, find
from fusetir.ir.values import COMPARISONS

_NATIVE_ELEMENTS = frozenset({"float16", "float32", "int32", "uint32"})
_NARROW_INTEGERS = frozenset({"int8", "int16", "uint8", "uint16"})
_WIDE_INTEGERS = frozenset({"int64", "uint64"})
_EMULATED = frozenset({"bool", *_NARROW_INTEGERS, *_WIDE_INTEGERS, *floats.FORMATS})
_BINARY_NAMES = {node: name for name, node in BINARY.items()}
_BIT_COUNTS = {"tirx.popcount": "countOneBits", "prim.clz": "countLeadingZeros"}


def lacking_types(body: Any) -> Iterator[str]:
    """Those for which TVM's generator would write invalid WGSL, given `body` as it is."""
    for node in find(body, (ir.TensorLoad, tirx.BufferStore, tirx.Cast)):
        if isinstance(node, tirx.Cast):
            yield from _NARROW_INTEGERS.intersection([dtype_of(node)])
            continue
        buffer = node.buffer if isinstance(node, tirx.BufferStore) else node.source
        if buffer.scope() == "global" and not _is_native(str(buffer.dtype)):
            yield str(buffer.dtype)


def refuse(dtype: str, use: str) -> NoReturn:
    """`use` completes "WebGPU has no <dtype>, and a kernel ..."."""
    remedy = "float32" if is_float(dtype) else "int32"
    raise FusionError(
        f"WebGPU has no {dtype}, and a kernel {use}. Use {remedy} there, or compute that part of "
        "the model on the CPU."
    )


def in_wgsl(body: Any, *, owns_words: bool) -> tuple[list[Any], Any]:
    """Views of tensors, to be declared before the launch, and the new body.

    `owns_words` promises that no two threads write elements that share a word of a tensor.
    """
    translation = _Translation(owns_words)
    translation.statement(without_returns(body))
    return translation.views, translation.out.finish()


class _Translation:
    def __init__(self, owns_words: bool) -> None:
        self._owns_words = owns_words
        self.out = Statements()
        self.views: list[Any] = []
        self._pairs = Pairs(self.out)
        self._words: dict[Any, Words] = {}
        self._bound: dict[Any, Any] = {}
        """What stands for each variable whose type has changed."""

    def statement(self, node: Any) -> None:
        match node:
            case tirx.SeqStmt():
                for each in node.seq[:]:
                    self.statement(each)
            case tirx.Bind() if isinstance(node.var.ty, ir.PrimType):
                self._bind(node.var, self._value(node.value))
            case tirx.BufferStore():
                self._store(node.buffer, node.indices[:], self._value(node.value))
            case tirx.AllocBuffer():
                self._allocate(node)
            case tirx.For():
                self._loop(node)
            case tirx.While():
                self._while(node)
            case tirx.IfThenElse():
                test = self._value(node.condition)
                otherwise = None if node.else_case is None else self._block(node.else_case)
                self.out.emit(tirx.IfThenElse(test, self._block(node.then_case), otherwise))
            case tirx.AttrStmt():
                body = self._block(node.body)
                self.out.emit(tirx.AttrStmt(node.node, node.attr_key, node.value, body))
            case tirx.Evaluate() if isinstance(node.value.ty, ir.PointerType):
                pass  # It does nothing, and is no statement in WGSL.
            case _:
                self.out.emit(self._unchanged(node))

    def _allocate(self, allocation: Any) -> None:
        if str(allocation.buffer.dtype) in _EMULATED:
            self._words[allocation.buffer] = words = Words.for_buffer(allocation.buffer)
            allocation = tirx.AllocBuffer(words.buffer)
        self.out.emit(allocation)

    def _block(self, node: Any) -> Any:
        with self.out.scope() as body:
            self.statement(node)
        return sequence_of(body) if body else tirx.Evaluate(0)

    def _loop(self, loop: Any) -> None:
        var, kind, limits = loop.loop_var, loop.kind, [loop.min, loop.extent, loop.step]
        start, extent, step = (
            None if limit is None else cast(self._index(limit), dtype_of(var)) for limit in limits
        )
        body = self._block(loop.body)
        if kind == tirx.ForKind.VECTORIZED and self._emulated_in(loop.body):
            kind = tirx.ForKind.UNROLLED
        self.out.emit(tirx.For(var, start, extent, kind, body, None, loop.annotations, step))

    def _while(self, loop: Any) -> None:
        with self.out.scope() as testing:
            test = self._value(loop.condition)
        body = self._block(loop.body)
        if testing:
            leave = tirx.IfThenElse(tirx.Not(test), tirx.Break(), None)
            test, body = tirx.const(True), tirx.stmt_seq(*testing, leave, body)
        self.out.emit(tirx.While(test, body))

    def _bind(self, var: Any, value: Any) -> None:
        if isinstance(value, Pair):
            is_short = value.short is not None
            self._bound[var] = Pair.extending(self._named(value.short), True) if is_short else value
        elif dtype_of(value) != dtype_of(var):
            self._bound[var] = self._named(value)
        else:
            self.out.emit(tirx.Bind(var, value))

    def _named(self, value: Any) -> Any:
        var = ir.Var("t", dtype_of(value))
        self.out.emit(tirx.Bind(var, value))
        return var

    def _store(self, buffer: Any, indices: list[Any], value: Any) -> None:
        if (words := self._words_for(buffer)) is None:
            self.out.emit(tirx.BufferStore(buffer, value, list(map(self._index, indices))))
        elif words.per_word > 1 and not self._owns_words:
            refuse(words.dtype, f"that runs as written stores it in '{buffer.name}'")
        else:
            value = self._as_pair(value) if words.dtype in _WIDE_INTEGERS else value
            words.store(self._offset(buffer, indices), value, self.out)

    def _load(self, buffer: Any, indices: list[Any]) -> Any:
        if (words := self._words_for(buffer)) is None:
            return tirx.BufferLoad(buffer, list(map(self._index, indices)))
        return words.load(self._offset(buffer, indices), self.out)

    def _words_for(self, buffer: Any) -> Words | None:
        dtype = str(buffer.dtype)
        if _is_native(dtype):
            return None
        if buffer not in self._words:
            if dtype not in _EMULATED or buffer.scope() != "global":
                refuse(dtype, f"holds '{buffer.name}' in it")
            self._words[buffer] = words = Words.for_buffer(buffer)
            self.views.append(tirx.DeclBuffer(words.buffer, data=buffer.data))
        return self._words[buffer]

    def _offset(self, buffer: Any, indices: list[Any]) -> Any:
        (offset,) = buffer.offset_of(indices) if indices else [tirx.const(0)]
        return cast(self._index(offset), "int32")

    def _index(self, expr: Any) -> Any:
        value = self._value(expr)
        return value.as_int32 if isinstance(value, Pair) else value

    def _value(self, expr: Any) -> Any:
        kind, dtype = type(expr), dtype_of(expr)
        if kind is ir.TensorLoad:
            return self._load(expr.source, expr.indices[:])
        if dtype != "handle" and dtype not in _EMULATED and not _is_native(dtype):
            refuse(dtype, "computes with it")
        if kind in _BINARY_NAMES:
            operands = self._value(expr.a), self._value(expr.b)
            return self._binary(_BINARY_NAMES[kind], *operands, dtype_of(expr.a))
        match expr:
            case ir.Var() if expr in self._bound:
                return self._bound[expr]
            case ir.Var() if dtype in _NARROW_INTEGERS:
                refuse(dtype, f"takes '{expr.name}' as one")
            case tirx.IntImm():
                return self._integer(expr.value, dtype)
            case tirx.FloatImm() if dtype in floats.FORMATS:
                return u32(0) if expr.value == 0 else refuse(dtype, "rounds a number to it")
            case tirx.FloatImm():
                return floats.literal(expr.value, dtype, self.out)
            case tirx.Cast():
                return self._convert(self._value(expr.value), dtype_of(expr.value), dtype)
            case tirx.Not():
                return tirx.Not(self._value(expr.a))
            case tirx.BitwiseNot():
                return self._invert(self._value(expr.a), dtype)
            case tirx.Select():
                cases = expr.condition, expr.true_value, expr.false_value
                return self._choose(tirx.Select, *map(self._value, cases))
            case tirx.Let():
                self._bound[expr.var] = self._value(expr.value)
                return self._value(expr.body)
            case ir.Call() if isinstance(expr.op, ir.Op):
                return self._call(expr)
        return self._unchanged(expr)

    def _integer(self, value: int, dtype: str) -> Any:
        if dtype == "uint64" or (dtype == "int64" and abs(value) >= 2**31):
            return self._pairs.constant(value, dtype == "int64")
        if value == -(2**31):
            # WGSL reads it as the negation of a number that does not fit.
            return bitcast(self.out.hold(u32(2**31)), "int32")
        return tirx.const(value, word_type(dtype) if dtype in _NARROW_INTEGERS else dtype)

    def _binary(self, name: str, a: Any, b: Any, dtype: str) -> Any:
        if isinstance(a, Pair) or isinstance(b, Pair) or (name, dtype) == ("shift_left", "int64"):
            return self._pairs.operate(name, self._as_pair(a), self._as_pair(b))
        if dtype in floats.FORMATS:
            refuse(dtype, "computes with it")
        if is_float(dtype) and name == "mod":
            return floats.function("tirx.fmod", [a, b], self.out)
        if dtype == "bool" and name not in ("and", "or", "eq", "ne"):
            result = BINARY[name](cast(a, "uint32"), cast(b, "uint32"))
            return result if name in COMPARISONS else tirx.NE(result, u32(0))
        if isinstance(a, tirx.FloatImm) and isinstance(b, tirx.FloatImm):
            # TVM would fold them to a literal, which it might not print well.
            a = self.out.hold(a)
        result = BINARY[name](a, b)
        is_narrow = dtype in _NARROW_INTEGERS and name not in COMPARISONS
        return wrapped(result, dtype) if is_narrow else result

    def _invert(self, value: Any, dtype: str) -> Any:
        if isinstance(value, Pair):
            return self._pairs.invert(value)
        if dtype == "bool":
            return tirx.Not(value)
        return wrapped(~value, dtype) if dtype in _NARROW_INTEGERS else ~value

    def _choose(self, make: Any, condition: Any, a: Any, b: Any) -> Any:
        # Both sides' statements have run already. That is safe, as nothing in WGSL can fault.
        if isinstance(a, Pair) or dtype_of(a) == "int64":
            return self._pairs.select(condition, self._as_pair(a), self._as_pair(b))
        return make(condition, a, b)

    def _convert(self, value: Any, source: str, dtype: str) -> Any:
        if dtype in floats.FORMATS:
            refuse(dtype, "rounds a number to it")
        if source in floats.FORMATS:
            value, source = floats.widened(value, floats.FORMATS[source], self.out), "float32"
        if isinstance(value, tirx.FloatImm | tirx.IntImm) and dtype not in _WIDE_INTEGERS:
            # A constant that its new type cannot hold is an error, both to TVM and to WGSL.
            value = self.out.hold(cast(value, "int32") if source in ("bool", "int64") else value)
        if isinstance(value, Pair):
            return self._from_pair(value, dtype)
        if dtype in _WIDE_INTEGERS and is_float(source):
            return self._pairs.from_float32(cast(value, "float32"), dtype == "int64")
        if dtype in _WIDE_INTEGERS:
            return Pair.extending(_as_word(value), dtype == "int64")
        return wrapped(_as_word(value), dtype) if dtype in _NARROW_INTEGERS else cast(value, dtype)

    def _from_pair(self, pair: Pair, dtype: str) -> Any:
        if is_float(dtype):
            return cast(self._pairs.to_float32(pair), dtype)
        if dtype in _WIDE_INTEGERS:
            return Pair(pair.low, pair.high, dtype == "int64")
        return pair.is_nonzero if dtype == "bool" else wrapped(pair.as_int32, dtype)

    def _as_pair(self, value: Any) -> Pair:
        return value if isinstance(value, Pair) else Pair.extending(_as_word(value), True)

    def _call(self, call: Any) -> Any:
        name, dtype = call.op.name, dtype_of(call)
        if dtype == "handle":
            return self._unchanged(call)
        args, types = list(map(self._value, call.args[:])), list(map(dtype_of, call.args[:]))
        if name == "prim.if_then_else":
            return self._choose(tirx.if_then_else, *args)
        if name == "tirx.reinterpret":
            return self._reinterpret(args[0], types[0], dtype)
        for each in {dtype, *types} - {"bool", "handle"}:
            if not _is_native(each):
                refuse(each, f"calls {name} on it")
        if name in _BIT_COUNTS:
            return cast(builtin(_BIT_COUNTS[name], types[0], *args), dtype)
        replaced = floats.function(name, args, self.out)
        return ir.Call(call.op, args, call.attrs, ret_ty=call.ty) if replaced is None else replaced

    def _reinterpret(self, value: Any, source: str, dtype: str) -> Any:
        if dtype in _WIDE_INTEGERS:
            return self._from_pair(self._as_pair(value), dtype)
        if dtype == "float16":
            return floats.half_from_bits(value)
        if is_packed(dtype) and dtype != "bool":
            return wrapped(
                floats.bits_of_half(value) if source == "float16" else _as_word(value), dtype
            )
        return cast(value, dtype) if dtype == "bool" else bitcast(value, dtype)

    def _emulated_in(self, node: Any) -> list[Any]:
        variables = find(node, ir.Var)
        buffers = (var for var in variables if tirx.is_buffer_var(var))
        lacking = [buffer for buffer in buffers if not _is_native(str(buffer.dtype))]
        return lacking + [var for var in variables if var in self._bound]

    def _unchanged(self, node: Any) -> Any:
        for var in self._emulated_in(node):
            dtype = str(var.dtype) if tirx.is_buffer_var(var) else dtype_of(var)
            refuse(dtype, f"uses '{var.name}' in a {type(node).__name__}")
        return node


def _is_native(dtype: str) -> bool:
    return dtype.partition("x")[0] in _NATIVE_ELEMENTS


def _as_word(value: Any) -> Any:
    """A number as an int32, unless it is a uint32."""
    return value if dtype_of(value) == "uint32" else cast(value, "int32")
