"""Tensors, and the scalar expressions that kernels compute from their elements."""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusetir.ir.dtypes import bytes_of, is_float, is_narrow, working_type
from fusetir.ir.index import Index, Monomial, Polynomial, product
from fusetir.ir.node import Node, derived, walk

ALLOCATION_ALIGNMENT = 64
"""Bytes to which TVM aligns whatever it allocates."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """Memory of any scope, down to an array of registers."""

    name: str
    shape: tuple[Index, ...]
    dtype: str
    scope: str = "global"
    widened: bool = False
    """Whether elements are held in the working type of `dtype`, unrounded."""
    strides: tuple[Index, ...] = ()
    """Empty for a compact row-major tensor."""
    start: Index | None = None
    """The offset of the first element from the data pointer."""
    alignment: int = ALLOCATION_ALIGNMENT
    whole: Tensor | None = None
    """The tensor of which this is the flat view."""

    @property
    def working_type(self) -> str:
        return working_type(self.dtype)

    @property
    def stored_type(self) -> str:
        return self.working_type if self.widened else self.dtype

    @derived
    def itemsize(self) -> int:
        return bytes_of(self.stored_type)

    @derived
    def size(self) -> Index:
        return product(self.shape)

    @property
    def base(self) -> Tensor:
        return self.whole or self

    @derived
    def flat(self) -> Tensor:
        """The same memory as one axis, from the data pointer to the last element."""
        if self.whole:
            return self
        span = self.offset([extent - 1 for extent in self.shape]) + 1
        return replace(self, shape=(span,), strides=(), start=None, whole=self)

    def offset(self, indices: Sequence[Index]) -> Index:
        offset = Index.of(0)
        if self.strides:
            for index, stride in zip(indices, self.strides, strict=True):
                offset += index * stride
        elif indices:
            offset = indices[0]
            for index, extent in zip(indices[1:], self.shape[1:], strict=True):
                offset = offset * extent + index
        return offset if self.start is None else offset + self.start

    def __getitem__(self, offset: Node | int) -> Load:
        return Load(self.flat, (Index.of(offset),))


class PaddedTensor(Tensor):
    """One whose lines are filled up with zeros to whole vectors, which may be read with them."""


class Value(Node):
    """A scalar of a declared type."""

    dtype: str


@dataclass(frozen=True, eq=False)
class Const(Value, Polynomial):
    """A literal. The text of an external function's name has the type "str"."""

    value: Any
    dtype: str

    @staticmethod
    def identity(fields: tuple[Any, ...]) -> Hashable:
        value, dtype = fields
        # As floats, 0.0 equals -0.0 and NaN equals nothing.
        return (repr(float(value)) if is_float(dtype) else value), dtype

    def as_index(self) -> Index | None:
        return Index.of(int(self.value))


TRUE, FALSE = Const(True, "bool"), Const(False, "bool")


@dataclass(frozen=True, eq=False)
class Parameter(Value):
    """A scalar argument of the function that cannot be an index, such as a float."""

    var: Any
    dtype: str


@dataclass(frozen=True, eq=False)
class FromIndex(Value, Polynomial):
    """An index as an int32 or an int64."""

    index: Index
    dtype: str

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.index,)

    def rebuilt(self, children: tuple[Any, ...]) -> Node:
        return FromIndex(children[0], self.dtype)

    def as_index(self) -> Index | None:
        return self.index


@dataclass(frozen=True, eq=False)
class NonNegative(Value):
    """Whether `index >= 0`: the one form of every comparison of indices. Built by `at_least`."""

    index: Index
    dtype = "bool"

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.index,)

    def rebuilt(self, children: tuple[Any, ...]) -> Node:
        return at_least(children[0], 0)


@dataclass(frozen=True, eq=False)
class Load(Value):
    """An element of a tensor; also the target of a store."""

    tensor: Tensor
    indices: tuple[Index, ...]
    reads_memory = True

    def __post_init__(self) -> None:
        vars(self)["dtype"] = self.tensor.dtype

    @property
    def children(self) -> tuple[Node, ...]:
        return self.indices

    def rebuilt(self, children: tuple[Any, ...]) -> Node:
        return Load(self.tensor, children)

    @derived
    def offset(self) -> Index:
        return self.tensor.offset(self.indices)


class Accuracy(enum.IntEnum):
    """How near to the true result an operation in `APPROXIMATED` must come."""

    QUICK = enum.auto()
    """Within the rounding of a 16-bit float."""
    CLOSE = enum.auto()
    """Within a few units in the last place of float32."""
    EXACT = enum.auto()
    """Correctly rounded."""


APPROXIMATED = frozenset(
    {"div", "prim.log2"}
    | {f"tirx.{name}" for name in ("sqrt", "rsqrt", "pow", "hypot", "erf", "sigmoid", "atan2")}
    | {f"tirx.{name}" for name in ("exp", "exp2", "exp10", "log", "log10", "log1p")}
    | {f"tirx.{a}{f}{h}" for f in ("sin", "cos", "tan") for a in ("", "a") for h in ("", "h")}
)
"""The operations on floats that a device may not round correctly."""


@dataclass(frozen=True, eq=False)
class Op(Value):
    """A pure operation, all of whose arguments are evaluated. Built by `apply`.

    The name is one of ours ("add", "lt", "cast", "select") or a TVM intrinsic's ("tirx.exp").
    A narrow float keeps the digits of float32 until it is stored, or meets a "cast" or a "round".
    """

    name: str
    args: tuple[Value, ...]
    dtype: str
    accuracy: Accuracy

    @property
    def children(self) -> tuple[Node, ...]:
        return self.args

    def rebuilt(self, children: tuple[Any, ...]) -> Node:
        return apply(self.name, *children, dtype=self.dtype, accuracy=self.accuracy)

    def at_least(self, accuracy: Accuracy) -> Op:
        return Op(self.name, self.args, self.dtype, max(self.accuracy, accuracy))

    @derived
    def typical(self) -> int | None:
        """As an atom of an index, if it has a likelier value than its bounds suggest."""
        is_a_limit = self.name == "min" and not self.free and not self.reads_memory
        return max(min(Index.of(arg).typical for arg in self.args), 1) if is_a_limit else None

    @derived
    def bounds(self) -> tuple[float, float]:
        if self.name not in ("select", "min", "max", "bit_xor"):
            return -math.inf, math.inf
        lows, highs = zip(*(Index.of(arg).bounds for arg in self.args[-2:]), strict=True)
        if self.name == "bit_xor":
            return (0, sum(highs)) if min(lows) >= 0 else (-math.inf, math.inf)
        return (
            (max if self.name == "max" else min)(lows),
            (min if self.name == "min" else max)(highs),
        )


@dataclass(frozen=True, eq=False)
class Choose(Value):
    """A choice that evaluates only the branch it takes, as the other may read out of bounds."""

    condition: Value
    then: Value
    otherwise: Value

    def __post_init__(self) -> None:
        vars(self)["dtype"] = self.then.dtype

    @property
    def children(self) -> tuple[Node, ...]:
        return self.condition, self.then, self.otherwise

    def rebuilt(self, children: tuple[Any, ...]) -> Node:
        return choose(*children)


DIVISIONS = frozenset({"div", "mod", "floordiv", "floormod"})
COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})


def apply(
    name: str, *args: Value, dtype: str | None = None, accuracy: Accuracy = Accuracy.QUICK
) -> Value:
    """The operation `name` on `args`, with conditions that are known now folded away."""
    if name == "select" and isinstance(args[0], Const):
        return args[1] if args[0].value else args[2]
    if name in ("and", "or"):
        neutral = TRUE if name == "and" else FALSE
        for one, other in args, args[::-1]:
            if isinstance(one, Const) or one is other:
                return other if one is neutral else one
    if name == "not" and isinstance(args[0], Const):
        return FALSE if args[0].value else TRUE
    if name == "not" and isinstance(args[0], NonNegative):
        return below(args[0].index, 0)
    if name == "cast" and args[0].dtype == dtype:
        return args[0]
    if name in ("round", "tf32") and arguments_of(args[0], name):
        return args[0]
    if name == "tf32" and any(is_narrow(each.dtype) for each in arguments_of(args[0], "cast")):
        return args[0]
    return Op(name, args, dtype or ("bool" if name in COMPARISONS else args[-1].dtype), accuracy)


def arguments_of(value: Value, name: str) -> tuple[Value, ...]:
    """The arguments, if `value` is the operation `name`."""
    return value.args if isinstance(value, Op) and value.name == name else ()


def declared_as(dtype: str, value: Value) -> Value:
    """The value under another float type's name, without the rounding of a cast."""
    return value if value.dtype == dtype else apply("declare", value, dtype=dtype)


def choose(condition: Value, then: Value, otherwise: Value) -> Value:
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return Choose(condition, then, otherwise)


def all_of(conditions: Iterable[Value]) -> Value:
    result: Value = TRUE
    for condition in conditions:
        result = apply("and", result, condition)
    return result


def conjuncts(condition: Value) -> list[Value]:
    """The conditions of which `condition` is `all_of`."""
    if isinstance(condition, Op) and condition.name == "and":
        return [part for side in condition.args for part in conjuncts(side)]
    return [] if condition is TRUE else [condition]


def at_least(index: Index, least: Index | int) -> Value:
    excess = index - least
    if excess.is_nonnegative:
        return TRUE
    if excess.bounds[1] < 0 or (excess.bounds[1] == math.inf and (-excess - 1).is_nonnegative):
        return FALSE
    # 8 * i + lane >= 64 is i >= 8: without the lane, a whole vector takes one branch.
    common = math.gcd(16, *[c for monomial, c in excess.terms if monomial and abs(c) > 1])
    for factor in (8, 16) if common == 16 else (common,):
        if factor > 1 and any(_is_lane(term, factor) for term in excess.terms):
            coarse = excess // factor
            if set(coarse.children) < set(excess.children):
                return NonNegative(coarse)
    return NonNegative(excess)


def _is_lane(term: tuple[Monomial, int], lanes: int) -> bool:
    monomial, coefficient = term
    return abs(coefficient) == 1 and len(monomial) == 1 and monomial[0].bounds[1] < lanes


def below(index: Index, limit: Index | int) -> Value:
    return at_least(Index.of(limit) - 1, index)


def least(one: Index, other: Index) -> Index:
    if (other - one).is_nonnegative:
        return one
    if (one - other).is_nonnegative:
        return other
    return Index.of(apply("min", FromIndex(one, "int64"), FromIndex(other, "int64")))


def loads_in(roots: Iterable[Node]) -> Iterator[Load]:
    return (node for node in walk(roots) if isinstance(node, Load))
