"""Builds one Relax function from tensors whose every size is known, as a number or a symbol.

    y = graph.compute("flip", x.shape, lambda i: x[x.shape[0] - 1 - i[0]])

Relax's own operators give up on a shape that they cannot infer, and nothing after them can then be
legalized. So only products, reductions and sorts are left as such, for the passes that know them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, s_tir, te, tirx

from fusetir.compat.tir import nodes_in
from fusetir.frontends.graphs import scalars
from fusetir.frontends.graphs.sizes import Size, SizeFacts, as_expression, flat_position

Element = Callable[[list[Any]], Any]
"""The value at an index."""

OUTPUT_NAMES = "fusetir.output_names"
_LONGEST_FORMULA = 64
"""Nodes of an expression that its readers compute again instead of loading."""
_LONGEST_TABLE = 16
"""Elements of a tensor that may be a shape, or the widths by which to pad one."""


class Unsupported(Exception):
    """A use of an operator that cannot be imported. The message completes "because ..."."""


class Random(Unsupported):
    def __init__(self) -> None:
        super().__init__("it draws random numbers")


@dataclass(frozen=True, eq=False)
class Tensor:
    graph: Graph
    shape: tuple[Size, ...]
    dtype: str
    stored: Any = None
    """The Relax variable or constant that holds it, unless it has a formula."""
    formula: Element | None = None
    """Set if the index alone gives the value. So a causal mask stays a comparison of indices, and
    a shape that a model computes with tensors stays a list of sizes."""

    @property
    def expr(self) -> Any:
        if self.formula is None:
            return self.stored
        return self.graph.emit_kernel(_tensor_expression("fill", self.shape, self.formula))

    @property
    def elements(self) -> list[Any] | None:
        """In order, as numbers or symbolic sizes, if they are known before the model runs."""
        if isinstance(self.stored, ir.GenericConst):
            return self.stored.value.numpy().ravel().tolist()
        if self.formula is None or not all(isinstance(n, int) for n in self.shape):
            return None
        return [self.graph.sizes.simplify(self[index]) for index in np.ndindex(self.shape)]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Iterable[Any]) -> Any:
        position = [as_expression(each) for each in index]
        return self.formula(position) if self.formula else self._placeholder(*position)

    @cached_property
    def _placeholder(self) -> Any:
        placeholder = te.placeholder([*map(as_expression, self.shape)], self.dtype, "x")
        self.graph.tensor_behind[placeholder.op] = self
        return placeholder


class Graph:
    def __init__(self, params: Sequence[Any], sizes: SizeFacts) -> None:
        self.sizes = sizes
        self.builder = relax.BlockBuilder()
        self.tensor_behind: dict[Any, Tensor] = {}
        self._params = list(params)
        self._open_blocks = 0
        self.builder.begin_scope(self._params)
        self._begin_block()

    def __del__(self) -> None:
        # After an error, TVM would print a warning about each.
        while self._open_blocks:
            self._end_block()

    def tensor(self, expr: Any) -> Tensor:
        """The tensor that a Relax expression gives."""
        if not isinstance(expr, ir.Var | ir.GenericConst):
            expr = self.builder.emit(expr)
        if not isinstance(getattr(expr.ty, "shape", None), relax.ShapeExpr):
            raise Unsupported("the shape of its result is not known until it runs")
        return Tensor(self, _as_sizes(expr.ty.shape.values), str(expr.ty.dtype), expr)

    def constant(self, data: Any) -> Tensor:
        """`data` is a NumPy array or a TVM tensor."""
        shape, dtype = tuple(data.shape), str(data.dtype)
        if 0 in shape:
            return self.full(shape, 0, dtype)
        if is_short(shape) and "int" in dtype and not isinstance(data, np.ndarray):
            # Such as the distances by which a quantised layer shifts its words.
            data = array if _common_difference((array := data.numpy()).ravel().tolist()) else data
        if isinstance(data, np.ndarray):
            if data.size == 1 or (is_short(shape) and not scalars.is_float(dtype)):
                return self.table(shape, data.ravel().tolist(), dtype)
            data = tvm.runtime.tensor(data)
        return self.tensor(relax.const(data))

    def table(self, shape: Sequence[int], elements: Sequence[Any], dtype: str) -> Tensor:
        """A short tensor of numbers or symbolic sizes."""
        values = [scalars.cast(each, dtype) for each in elements]

        def look_up(index: list[Any]) -> Any:
            position = self.sizes.simplify(flat_position(index, shape))
            if isinstance(position, int):
                # A branch that is not taken may ask for any position.
                return values[position % len(values)]
            if (step := _common_difference(elements)) and "int" in dtype:
                return scalars.cast(position * step + elements[0], dtype)
            result = values[-1]
            for n, value in reversed(list(enumerate(values[:-1]))):
                result = tirx.Select(position <= n, value, result)
            return result

        return Tensor(self, tuple(shape), dtype, formula=look_up)

    def full(self, shape: Sequence[Size], value: Any, dtype: str) -> Tensor:
        return self.compute("full", shape, lambda _: scalars.cast(value, dtype))

    def compute(self, name: str, shape: Sequence[Size], element: Element) -> Tensor:
        """`element` may read any tensor and any size of this graph."""
        result = _tensor_expression(name, shape, element)
        extents, dtype = _as_sizes(result.shape[:]), str(result.dtype)
        if not result.op.input_tensors and not result.op.reduce_axis:
            inlined = Tensor(self, extents, dtype, formula=element)
            if is_short(extents) and all(map(_is_small, elements := inlined.elements or [])):
                return self.table(extents, elements, dtype)
            if _is_cheap(result.op.body[0]):
                return inlined
        return Tensor(self, extents, dtype, self.emit_kernel(result))

    def emit_kernel(self, result: Any) -> Any:
        """A call of the function that computes a tensor expression."""
        reads, extents = result.op.input_tensors[:], result.shape[:]
        given = [*extents, *(n for each in reads for n in each.shape[:])]
        reduced = [axis.dom.extent for axis in result.op.reduce_axis[:]]
        used = (node for part in (result.op.body[0], *given, *reduced) for node in nodes_in(part))
        passed = [size for size in self.sizes.among(used) if not any(map(size.same_as, given))]
        function = s_tir.renew_defs(te.create_prim_func([*reads, *passed, result], "int64"))
        callee = self.builder.add_func(function.without_attr("global_symbol"), result.op.name)
        args = [*(self.tensor_behind[each.op].stored for each in reads), *passed]
        its_type = relax.TensorType(extents, str(result.dtype))
        return self.builder.emit(relax.call_tir(callee, args, its_type))

    def choose(
        self, condition: Tensor, branches: Sequence[Callable[[], Sequence[Tensor]]]
    ) -> list[Tensor]:
        """The results of the first of two branches if `condition` holds, and else the second's."""
        flag = self.compute("condition", (), lambda _: condition[[0] * condition.ndim])
        bodies = []
        for branch in branches:
            self._begin_block()
            results = relax.Tuple([each.expr for each in branch()])
            bodies.append(relax.SeqExpr([self._end_block()], results))
        chosen = self.builder.emit(relax.If(flag.expr, *bodies))
        return [self.tensor(chosen[n]) for n in range(len(chosen.ty.fields))]

    def module(self, results: Sequence[Any], attributes: Mapping[str, Any]) -> tvm.IRModule:
        """Ends the function. One result is returned bare."""
        result = self.builder.emit(results[0] if len(results) == 1 else relax.Tuple(results))
        body = self.builder.normalize(relax.SeqExpr([self._end_block()], result))
        function = relax.Function(self._params, body).with_attrs(dict(attributes))
        self.builder.end_scope()
        self.builder.add_func(function.with_attr("global_symbol", "main"), "main")
        mod = relax.transform.ConvertToDataflow(min_size=1)(self.builder.get())
        return relax.transform.DeadCodeElimination()(mod)

    def _begin_block(self) -> None:
        self._open_blocks += 1
        self.builder._begin_binding_block()

    def _end_block(self) -> Any:
        self._open_blocks -= 1
        return self.builder._end_block()


def is_short(shape: Sequence[Size]) -> bool:
    return all(isinstance(n, int) for n in shape) and 0 < math.prod(shape) <= _LONGEST_TABLE


def _tensor_expression(name: str, shape: Sequence[Size], element: Element) -> Any:
    return te.compute([*map(as_expression, shape)], lambda *index: element(list(index)), name)


def _as_sizes(extents: Iterable[Any]) -> tuple[Size, ...]:
    return tuple(int(n) if isinstance(n, tirx.IntImm) else n for n in extents)


def _common_difference(elements: Sequence[Any]) -> int | None:
    """Of small whole numbers that rise or fall in equal steps."""
    if not all(type(each) is int and abs(each) < 2**31 for each in elements):
        return None
    steps = {after - before for before, after in itertools.pairwise(elements)}
    return steps.pop() if len(steps) == 1 else None


def _is_small(value: Any) -> bool:
    return not isinstance(value, ir.Expr) or len(nodes_in(value)) <= _LONGEST_FORMULA


def _is_cheap(value: Any) -> bool:
    calls = (node.op.name for node in nodes_in(value) if isinstance(node, ir.Call))
    return _is_small(value) and all(name.endswith("if_then_else") for name in calls)
