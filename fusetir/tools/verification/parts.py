"""Cuts a grouped module into one small module for each call, with the values that the call gets.

def main(x):                       def main(sizes, a):
    a = fused_add_exp(x)     ->        return fused_matmul_relu(a)
    b = fused_matmul_relu(a)
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax

from fusetir.compat import graph
from fusetir.ir.dtypes import is_float
from fusetir.ir.tir import dtype_of, find
from fusetir.queries import globals_behind
from fusetir.runners.vm import Array
from fusetir.tools.verification.stubs import is_data

_MOST_ELEMENTS_KEPT = 64
"""A larger constant is a weight. It becomes an input of its part, and so stays out of files."""
_BOUNDS = ("tir_var_lower_bound", "tir_var_upper_bound")


@dataclass(frozen=True)
class Part:
    whole: tvm.IRModule
    entry: str
    call: Any
    is_repeat: bool
    """Whether an earlier part calls the same functions."""

    @cached_property
    def mod(self) -> tvm.IRModule:
        """The call alone. Its entry is `main`."""
        whole, call = self.whole, self.call
        callees = {whole.get_global_var(name): whole[name] for name in globals_behind(whole, call)}
        builder = relax.BlockBuilder(tvm.IRModule(callees, global_infos=whole.global_infos))
        sizes = [relax.Var("sizes", relax.ShapeType(_sizes(call)))] if _sizes(call) else []
        weights = {weight: relax.Var("weight", weight.ty) for weight in _weights(call)}
        if weights:
            call = tvm_ffi.structural_map(call, [(graph.Constant, lambda c: weights.get(c, c))])
        bounds = {key: value for key, value in whole[self.entry].attrs.items() if key in _BOUNDS}
        params = [*sizes, *_operands(self.call), *weights.values()]
        with builder.function("main", params, bounds, pure=False):
            builder.emit_func_output(builder.emit(call))
        return builder.get()

    def inputs(self, values: dict[Any, Any]) -> list[Any]:
        """The arguments of `mod`, from the values of the whole module's variables."""
        sizes = tuple(values[size] for size in _sizes(self.call))
        operands = (values[var] for var in _operands(self.call))
        weights = (weight.value.numpy() for weight in _weights(self.call))
        return [*[tvm_ffi.Shape(sizes)] * bool(sizes), *operands, *weights]


class Recording:
    """A form of a module whose entry also returns the values that its parts get.

    With `skips_repeats`, a call whose like has been made takes that one's result. The values stay
    about as large as the true ones, and a model of many layers costs as much as one layer.
    """

    def __init__(self, grouped: tvm.IRModule, entry: str, *, skips_repeats: bool) -> None:
        grouped = relax.transform.ToNonDataflow()(grouped)
        function = grouped[entry]
        self.parts: list[Part] = []
        firsts: dict[tuple[str, ...], Any] = {}
        bindings = []
        for binding in (each for block in function.body.blocks[:] for each in block.bindings[:]):
            if callees := _callees_if_it_can_stand_alone(grouped, binding.value):
                is_repeat = callees in firsts
                first = firsts.setdefault(callees, binding.var)
                if not (is_repeat and skips_repeats):
                    self.parts.append(Part(grouped, entry, binding.value, is_repeat))
                elif _can_stand_in(first, binding):
                    binding = relax.VarBinding(binding.var, first)
            bindings.append(binding)
        self._variables = list({var: None for part in self.parts for var in _operands(part.call)})
        self._sizes = list({var: None for part in self.parts for var in _sizes(part.call)})
        returned = [relax.ShapeExpr(self._sizes), *self._variables, function.body.body]
        body = relax.SeqExpr([relax.BindingBlock(bindings)], relax.Tuple(returned))
        body = relax.BlockBuilder(grouped).normalize(body)
        self.mod = grouped.clone()
        self.mod[entry] = relax.Function(
            function.params, body, None, function.is_pure, function.attrs
        )

    def read(self, results: Sequence[Array]) -> tuple[dict[Any, Any], list[Array]]:
        """The value of each variable, and the entry's own results."""
        leaves = iter(results)
        values = dict(zip(self._sizes, next(leaves).tolist(), strict=True))
        values |= {var: _rebuilt(var.ty, leaves) for var in self._variables}
        return values, list(leaves)


def _callees_if_it_can_stand_alone(mod: tvm.IRModule, value: Any) -> tuple[str, ...]:
    if not isinstance(value, ir.Call | relax.If):
        return ()
    takes_data = all(is_data(expr.ty) for expr in (value, *relax.analysis.free_vars(value)))
    return tuple(globals_behind(mod, value)) if takes_data else ()


def _can_stand_in(first: Any, binding: Any) -> bool:
    """Integers cannot, since they may be indices."""
    fields = getattr(first.ty, "fields", [first.ty])
    are_floats = all(isinstance(ty, relax.TensorType) and is_float(str(ty.dtype)) for ty in fields)
    is_alike = tvm_ffi.structural_equal(first.ty, binding.var.ty)
    return are_floats and is_alike and isinstance(binding, relax.VarBinding)


def _sizes(call: Any) -> list[Any]:
    """The symbolic sizes that the call takes from the function round it."""
    free = relax.analysis.free_vars(call)
    used = [*find([call.ty, *(var.ty for var in free)], ir.Var), *free]
    return list({var: None for var in used if ir.is_prim_var(var) and dtype_of(var) == "int64"})


def _operands(call: Any) -> list[Any]:
    sizes = set(_sizes(call))
    return [var for var in relax.analysis.free_vars(call) if var not in sizes]


def _weights(call: Any) -> list[Any]:
    constants = (c for c in find(call, graph.Constant) if isinstance(c.ty, relax.TensorType))
    return list({c: None for c in constants if math.prod(c.value.shape) > _MOST_ELEMENTS_KEPT})


def _rebuilt(ty: Any, leaves: Iterator[Array]) -> Any:
    if isinstance(ty, ir.TupleType):
        return tuple(_rebuilt(field, leaves) for field in ty.fields)
    leaf = next(leaves)
    if isinstance(ty, relax.ShapeType):
        return tvm_ffi.Shape(leaf.tolist())
    return leaf.item() if isinstance(ty, ir.PrimType) else leaf
