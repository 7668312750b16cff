"""Translates indices and values that need no memory into TIR expressions."""

from __future__ import annotations

import functools
import math
import operator
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from tvm import ir, tirx

from fusetir.codegen.dialect import Dialect
from fusetir.codegen.operations import operate
from fusetir.ir.dtypes import is_float, working_type
from fusetir.ir.index import Index, Quotient, Size
from fusetir.ir.node import Node
from fusetir.ir.tir import broadcast, cast, lanes_of
from fusetir.ir.values import Choose, Const, FromIndex, NonNegative, Op, Parameter

_INT32_LIMIT = 2**31 - 2**20
"""With room for TVM's simplifier, which turns `x <= c` into `x < c + 1` and rounds `c` up."""


class Expressions:
    """Enough for the host, which computes sizes. `Code` adds what only a kernel does."""

    def __init__(self, device: Dialect, scalars: Mapping[Node, Any] | None = None) -> None:
        self.device = device
        self.has_int64 = True
        """As every host has. A kernel may have to emulate it."""
        self.known: ChainMap[Node, Any] = ChainMap(dict(scalars or {}))
        """The expression for each node that has been evaluated in the enclosing scopes."""

    def evaluate(self, node: Node) -> Any:
        """A value in its working type, or an index in the narrowest type that is safe."""
        expr = self.known.get(node)
        if expr is None:
            expr = self.known[node] = self._translate(node)
        return expr

    def index_type(self, *indices: Index) -> str:
        """int32 if no partial sum of any of the indices can overflow it."""
        largest = max(map(_magnitude, indices), default=0)
        # Where int64 is emulated, no tensor is so large that an offset into it needs one.
        is_trusted = largest == math.inf and not self.has_int64
        return "int32" if largest < _INT32_LIMIT or is_trusted else "int64"

    def _translate(self, node: Node) -> Any:
        match node:
            case Index():
                return self._polynomial(node, self.index_type(node))
            case Quotient():
                return self._quotient(node)
            case Size(var):
                return var if self.has_int64 else cast(var, "int32")
            case Parameter(var, dtype):
                return cast(var, working_type(dtype))
            case Const(text, "str"):
                return ir.StringImm(text)
            case Const(value, dtype):
                return tirx.const(float(value) if is_float(dtype) else value, working_type(dtype))
            case FromIndex(index, "int64") if not self.has_int64 and _may_grow(index):
                return self._polynomial(index, "int64")
            case FromIndex(index, dtype):
                return cast(self.evaluate(index), dtype)
            case NonNegative(index):
                return self.evaluate(index) >= 0
            case Op():
                return operate(node, [self.evaluate(arg) for arg in node.args])
            case Choose():
                return tirx.if_then_else(*map(self.evaluate, node.children))
        raise AssertionError(f"a {type(node).__name__} has no value here")

    def _polynomial(self, index: Index, dtype: str) -> Any:
        total = tirx.IntImm(dtype, 0)
        for monomial, coefficient in sorted(index.terms, key=lambda term: term[1] < 0):
            factors = [cast(self.evaluate(atom), dtype) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.append(tirx.IntImm(dtype, abs(coefficient)))
            term = functools.reduce(operator.mul, factors)
            total = total + term if coefficient > 0 else total - term
        return total

    def _quotient(self, quotient: Quotient) -> Any:
        dtype = self.index_type(quotient.dividend, quotient.divisor)
        dividend, divisor = (cast(self.evaluate(part), dtype) for part in quotient.children)
        if quotient.divisor.bounds[0] < 1:
            # It is 0 only where the result is not used, but the division may be moved out of there.
            divisor = tirx.max(divisor, tirx.IntImm(dtype, 1))
        # These fold constants, without which TVM cannot compute the shape of scratch memory.
        divide = tirx.truncdiv if quotient.dividend.is_nonnegative else tirx.floordiv
        return divide(dividend, broadcast(divisor, lanes_of(dividend)))


def _may_grow(index: Index) -> bool:
    """Whether it may be beyond int32, although each size and position in it is not."""
    multiplies = any(len(atoms) > 1 or abs(factor) > 1 for atoms, factor in index.terms)
    return multiplies and _magnitude(index) >= _INT32_LIMIT


def _magnitude(index: Index) -> float:
    total = 0.0
    for monomial, coefficient in index.terms:
        term = float(abs(coefficient))
        for atom in monomial:
            term *= max(1, *map(abs, atom.bounds))
        total += term
    return total
