"""Translates TIR expressions into values and indices."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from fusetir.ir import tf32
from fusetir.ir.dtypes import is_float, is_narrow
from fusetir.ir.index import Index
from fusetir.ir.node import Node, Rewrite
from fusetir.ir.safety import branch, may_fault
from fusetir.ir.tir import BINARY, INDEX_TYPES, UNARY, dtype_of
from fusetir.ir.values import (
    FALSE,
    TRUE,
    Const,
    FromIndex,
    Load,
    NonNegative,
    Op,
    Tensor,
    Value,
    all_of,
    apply,
    at_least,
    below,
    choose,
    declared_as,
)
from fusetir.reading.distinctness import never_meet

_BINARY_NAMES = {node: name for name, node in BINARY.items()}
_IF_THEN_ELSE = "prim.if_then_else"
_UNARY_NAMES = {node: name for name, node in UNARY.items()}


class Unreadable(Exception):
    """TIR that no stage can express. The message completes "it ..."."""


@dataclass(frozen=True)
class Write:
    """What straight-line code leaves in one element, where `condition` holds."""

    value: Value
    condition: Value
    declared_spatial: frozenset[Node]
    """The axes that the blocks round it say are spatial."""


class ExpressionReader:
    """Reads expressions, given what their buffers and variables stand for."""

    def __init__(
        self, tensors: dict[Any, Tensor], variables: Mapping[Any, Value], *, for_a_gpu: bool = False
    ) -> None:
        self.tensors = tensors
        self.for_a_gpu = for_a_gpu
        """Whether to make scans and scatters parallel. A CPU is better off with their loops."""
        self.variables = dict(variables)
        self.private: dict[Any, tuple[Tensor, tuple[Index, ...]]] = {}
        """For a buffer that is allocated inside loops, a tensor and this iteration's part of it."""
        self.declared_spatial: frozenset[Node] = frozenset()
        self.stored: dict[Load, Write] = {}
        """What the statements before this one, in the same iteration, have written."""

    def copy(self) -> ExpressionReader:
        """For an inner scope."""
        inner = copy.copy(self)
        inner.variables, inner.private, inner.stored = dict(self.variables), dict(self.private), {}
        return inner

    def declare_temporary(self, buffer: Any) -> None:
        """As a compact tensor: whatever layout the buffer asks for, nothing outside sees it."""
        shape = tuple(map(self.index, buffer.shape[:]))
        self.tensors[buffer] = Tensor(buffer.name, shape, str(buffer.dtype))

    def declare_registers(self, buffer: Any) -> None:
        """For a buffer of one iteration's own, which every load must find among what is stored."""
        shape = tuple(map(self.index, buffer.shape[:]))
        self.private[buffer] = Tensor(buffer.name, shape, str(buffer.dtype), "local"), ()

    def index(self, expr: Any) -> Index:
        if isinstance(expr, tirx.IntImm):
            return Index.of(expr.value)
        value = self.value(expr)
        return Index.of(value if value.dtype in INDEX_TYPES else _cast(value, "int64"))

    def element(self, buffer: Any, indices: Any) -> Load:
        if buffer in self.private:
            tensor, iteration = self.private[buffer]
            return Load(tensor, (*iteration, *map(self.index, indices[:])))
        if buffer not in self.tensors:
            raise Unreadable(f"uses '{buffer.name}', a view of another buffer")
        return Load(self.tensors[buffer], tuple(map(self.index, indices[:])))

    def value(self, expr: Any) -> Value:
        kind = type(expr)
        if kind is ir.Var and expr in self.variables:
            return self.variables[expr]
        if kind in _BINARY_NAMES:
            return _binary(_BINARY_NAMES[kind], self.value(expr.a), self.value(expr.b))
        if kind is tirx.IntImm or kind is tirx.FloatImm:
            dtype = dtype_of(expr)
            return Const(bool(expr.value) if dtype == "bool" else expr.value, dtype)
        if kind is ir.TensorLoad:
            return self._load(self.element(expr.source, expr.indices))
        if kind is tirx.Cast:
            return _cast(self.value(expr.value), dtype_of(expr))
        if kind in _UNARY_NAMES:
            return apply(_UNARY_NAMES[kind], self.value(expr.a))
        if kind is tirx.Select:
            if tf32.is_rounded(expr):
                return apply("tf32", self.value(tf32.unrounded(expr)))
            return branch(*map(self.value, (expr.condition, expr.true_value, expr.false_value)))
        if kind is tirx.Let:
            self.variables[expr.var] = self.value(expr.value)
            return self.value(expr.body)
        if kind is ir.StringImm:
            return Const(str(expr.value), "str")
        if kind is ir.Call and isinstance(expr.op, ir.Op):
            return self._call(expr)
        raise Unreadable(f"holds a {kind.__name__} that is not a plain scalar")

    def _load(self, load: Load) -> Value:
        name, is_register = load.tensor.name, load.tensor.scope == "local"
        others = (t for t in self.stored if t.tensor is load.tensor and t is not load)
        if not all(never_meet(target, load) for target in others):
            raise Unreadable(f"reads '{name}' after writing another element of it")
        if (write := self.stored.get(load)) is not None:
            return choose(
                write.condition, write.value, Const(0, load.dtype) if is_register else load
            )
        if is_register:
            raise Unreadable(f"reads an element of '{name}' that it may not have written")
        return load

    def _call(self, call: Any) -> Value:
        name = call.op.name
        if name == "prim.likely":
            return self.value(call.args[0])
        if call.op.get_attr("TCallEffectKind") != tirx.CallEffectKind.Pure.value:
            raise Unreadable(f"calls {name}, which may have side effects")
        if name == _IF_THEN_ELSE:
            return self._cases(call)
        args = tuple(map(self.value, call.args[:]))
        if name == "tirx.pow" and isinstance(args[1], Const) and args[1].value in (2, 3):
            square = apply("mul", args[0], args[0])
            return square if args[1].value == 2 else apply("mul", square, args[0])
        return apply(name, *args, dtype=dtype_of(call))

    def _cases(self, expr: Any) -> Value:
        cases = []
        while isinstance(expr, ir.Call) and getattr(expr.op, "name", "") == _IF_THEN_ELSE:
            condition, then, expr = expr.args[:]
            cases.append((self.value(condition), self.value(then)))
        return _first_that_holds(cases, self.value(expr))


def _first_that_holds(cases: Sequence[tuple[Value, Value]], otherwise: Value) -> Value:
    """By bisection if each condition implies the next, as those of a concatenation do."""
    conditions = [condition for condition, _ in cases]
    if len(cases) > 2 and all(map(_implies, conditions, conditions[1:])):
        middle = len(cases) // 2
        early = _first_that_holds(cases[:middle], cases[middle][1])
        return branch(conditions[middle], early, _first_that_holds(cases[middle + 1 :], otherwise))
    for condition, then in reversed(cases):
        otherwise = branch(condition, then, otherwise)
    return otherwise


def _implies(one: Value, other: Value) -> bool:
    if isinstance(one, NonNegative) and isinstance(other, NonNegative):
        return (other.index - one.index).is_nonnegative
    return one is FALSE or other is TRUE


def _as_index(value: Value) -> Index | None:
    """The value as an index, if it is a loop position or a size and not data, which may wrap."""
    is_index = value.dtype in INDEX_TYPES and isinstance(value, Const | FromIndex)
    return Index.of(value) if is_index else None


def _cast(value: Value, dtype: str) -> Value:
    index = _as_index(value)
    if index is not None and dtype in INDEX_TYPES:
        return FromIndex(index, dtype)
    return apply("cast", value, dtype=dtype)


def _binary(name: str, left: Value, right: Value) -> Value:
    if name in ("and", "or") and may_fault([right], given=left):
        return choose(left, right, FALSE) if name == "and" else choose(left, TRUE, right)
    if is_float(left.dtype) and name in ("floordiv", "floormod"):
        whole = apply("tirx.floor", apply("div", left, right))
        return whole if name == "floordiv" else apply("sub", left, apply("mul", whole, right))
    if is_float(left.dtype) and name == "div" and not right.reads_memory:
        right = Rewrite(_as_a_count)(right)
    a, b = _as_index(left), _as_index(right)
    result = None if a is None or b is None else _on_indices(name, a, b)
    if isinstance(result, Index):
        return FromIndex(result, left.dtype)
    return result or apply(name, left, right)


def _as_a_count(node: Node) -> Node:
    """An integer in a divisor, unrounded: TVM casts a mean's count to the type of its sum."""
    match node:
        case Op("cast", (count,), dtype) if is_narrow(dtype) and not is_float(count.dtype):
            return declared_as(dtype, apply("cast", count, dtype="float32"))
    return node


def _on_indices(name: str, a: Index, b: Index) -> Index | Value | None:
    can_divide = b.is_nonnegative and not b.free and b.constant != 0
    match name:
        case "add":
            return a + b
        case "sub":
            return a - b
        case "mul":
            return a * b
        case "floordiv" | "div" if can_divide and (name == "floordiv" or a.is_nonnegative):
            return a // b
        case "floormod" | "mod" if can_divide and (name == "floormod" or a.is_nonnegative):
            return a % b
        case "min" | "max":
            if (b - a).is_nonnegative:
                return a if name == "min" else b
            if (a - b).is_nonnegative:
                return b if name == "min" else a
            return Index.of(apply(name, FromIndex(a, "int64"), FromIndex(b, "int64")))
        case "lt" | "gt":
            return below(a, b) if name == "lt" else below(b, a)
        case "ge" | "le":
            return at_least(a, b) if name == "ge" else at_least(b, a)
        case "eq" | "ne":
            equal = all_of([at_least(a, b), at_least(b, a)])
            return equal if name == "eq" else apply("not", equal)
    return None
