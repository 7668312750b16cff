"""Chooses the products that take half precision, and where their operands are rounded.

A value is rounded where it is computed, before any view of it, so that a kernel can end there:

    q = transpose(add(p, bias))    becomes    q = transpose(half(add(p, bias)))
    matmul(q, k)                              matmul(q, half(k), out_dtype="float32")
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, s_tir, tirx

from fusetir.compat.graph import shape_in
from fusetir.compat.substitution import substitute
from fusetir.compat.tir import nodes_in
from fusetir.errors import UsageError
from fusetir.queries import functions_by_name, is_for_another_compiler, subexpressions

FEWEST_TERMS = 8
"""A shorter sum gains nothing, and is often exact on purpose: positions times frequencies."""
_LARGEST_FLOAT16 = 65504

_CONVOLUTIONS = {f"relax.nn.conv{n}d{kind}" for n in "123" for kind in ("", "_transpose")}
_ATTENTIONS = {"relax.nn.attention", "relax.nn.attention_bias"}
_VIEWS = {
    f"relax.{name}"
    for name in (
        *("broadcast_to", "expand_dims", "flatten", "permute_dims", "repeat", "reshape"),
        *("split", "squeeze", "strided_slice"),
    )
}


@dataclass(frozen=True)
class _Plan:
    products: set[Any]
    """The variables that they are bound to."""
    rounded: set[Any]
    """Every use of these sees them rounded. Each is all read by products, so it fits the type."""
    views: dict[Any, Any]
    """What each of these is a view of. Only products read them, so they may be narrow."""


def narrow_products(mod: tvm.IRModule, half: str) -> tvm.IRModule:
    functions = functions_by_name(mod, relax.Function)
    ours = (name for name, each in functions.items() if not is_for_another_compiler(each))
    plans = {name: _plan(_Flow(mod, functions[name]), half) for name in ours}
    if not any(plan.products for plan in plans.values()):
        _refuse_if_legalized(mod, half)
        return mod
    result, constants = mod.clone(), _Constants(half)
    for name, plan in plans.items():
        narrower = _Narrower(result, plan, constants)
        narrowed = relax.analysis.remove_all_unused(narrower.visit_expr(functions[name]))
        result = narrower.builder_.get()
        result[name] = narrowed
    return result


class _Flow:
    """Where each variable of a function comes from, and where it goes."""

    def __init__(self, mod: tvm.IRModule, function: Any) -> None:
        sequences = [each for each in subexpressions(function) if isinstance(each, relax.SeqExpr)]
        blocks = (block for sequence in sequences for block in sequence.blocks[:])
        self.values = {each.var: each.value for block in blocks for each in block.bindings[:]}
        viewed = ((var, _viewed(mod, value)) for var, value in self.values.items())
        self.views = {var: source for var, source in viewed if source is not None}
        self.users: defaultdict[Any, list[Any]] = defaultdict(list)
        self.returned = {var for sequence in sequences for var in _variables(sequence.body)}
        for var, value in reversed(self.values.items()):
            for used in _variables(value):
                self.users[used].append(var)
                if var in self.returned and isinstance(value, ir.Var | ir.Tuple):
                    self.returned.add(used)

    def source(self, value: Any) -> Any:
        while value in self.views:
            value = self.views[value]
        return value


def _plan(flow: _Flow, half: str) -> _Plan:
    candidates = {var: _operands(value) for var, value in flow.values.items()}
    products = {
        var
        for var, operands in candidates.items()
        if operands and all(_fits(flow.source(each), half) for each in operands)
    }
    operands = {each for var in products for each in candidates[var]}
    only_for_products: set[Any] = set()
    for var in reversed(flow.values):
        takers = products if var in operands else ()
        leads_on = (
            u in (only_for_products if u in flow.views else takers) for u in flow.users[var]
        )
        if flow.users[var] and var not in flow.returned and all(leads_on):
            only_for_products.add(var)

    def is_rounded(var: Any) -> bool:
        is_computed = isinstance(var.ty, relax.TensorType) and flow.source(var) in flow.values
        if not is_computed or var in flow.returned or flow.views.get(var) in only_for_products:
            return False
        return var in operands or var in only_for_products

    views = {var: source for var, source in flow.views.items() if var in only_for_products}
    return _Plan(products, set(filter(is_rounded, flow.values)), views)


def _variables(expr: Any) -> set[Any]:
    return {each for each in subexpressions(expr) if isinstance(each, ir.Var)}


def _operator(value: Any) -> str:
    return getattr(value.op, "name", "") if isinstance(value, ir.Call) else ""


def _operands(value: Any) -> list[Any]:
    """Those to be narrowed, if it is a float32 product that gains."""
    name = _operator(value)
    if name in _ATTENTIONS:
        operands, gains = value.args[:3], True
    elif name == "relax.matmul" or name in _CONVOLUTIONS:
        operands = value.args[:2]
        gains = _terms(value) >= FEWEST_TERMS
    else:
        return []
    are_wide = all(str(each.ty.dtype) == "float32" for each in (value, *operands))
    return operands if gains and are_wide else []


def _terms(product: Any) -> float:
    if _operator(product) == "relax.matmul":
        return _extents(product.args[0])[-1]
    axes = zip(product.attrs.kernel_layout, _extents(product.args[1]), strict=False)
    return math.prod(extent for letter, extent in axes if letter != "O")


def _extents(tensor: Any) -> list[float]:
    """One that is not known is taken to be large."""
    return [
        int(n) if isinstance(n, tirx.IntImm) else math.inf for n in shape_in(tensor.ty) or [None]
    ]


def _viewed(mod: tvm.IRModule, value: Any) -> Any:
    """The one tensor whose elements `value` rearranges, or None."""
    if isinstance(value, ir.Var | ir.GenericConst):
        return value
    if isinstance(value, relax.TupleGetItem):
        return value.tuple_value
    if _operator(value) in _VIEWS:
        return value.args[0]
    if _operator(value) == "relax.call_tir" and isinstance(value.args[1], ir.Tuple):
        tensors = [x for x in value.args[1].fields[:] if isinstance(x.ty, relax.TensorType)]
        stores = _stores(mod[value.args[0]])
        if len(tensors) == len(stores) == 1 and isinstance(stores[0].value, ir.TensorLoad):
            return tensors[0]
    return None


def _stores(function: Any) -> list[Any]:
    body = function.body if isinstance(function, tirx.PrimFunc) else []
    return [node for node in nodes_in(body) if isinstance(node, tirx.BufferStore)]


def _fits(value: Any, half: str) -> bool:
    if half != "float16" or not isinstance(value, ir.GenericConst):
        return True
    data = np.from_dlpack(value.value)
    return bool(
        data.max(initial=0) <= _LARGEST_FLOAT16 and data.min(initial=0) >= -_LARGEST_FLOAT16
    )


def _refuse_if_legalized(mod: tvm.IRModule, half: str) -> None:
    for name, function in functions_by_name(mod, tirx.PrimFunc).items():
        if any(map(_adds_a_product, _stores(function))):
            raise UsageError(
                f"the precision {half} applies to Relax's own matmul and convolutions, and this "
                f"module has them as PrimFuncs such as {name}; give it as it was before LegalizeOps"
            )


def _adds_a_product(store: Any) -> bool:
    total = store.value
    if not (isinstance(total, tirx.Add) and isinstance(total.b, tirx.Mul)):
        return False
    parts = total.a, total.b.a, total.b.b
    if str(total.ty.dtype) != "float32" or not all(isinstance(x, ir.TensorLoad) for x in parts):
        return False
    return total.a.source.same_as(store.buffer)


class _Constants:
    """Narrows each constant once, so that tied weights stay one."""

    def __init__(self, half: str) -> None:
        self.half = half
        self._narrowed: dict[Any, Any] = {}

    def narrowed(self, constant: Any) -> Any:
        if constant not in self._narrowed:
            data = np.from_dlpack(constant.value).astype(self.half)
            self._narrowed[constant] = relax.const(tvm.runtime.tensor(data))
        return self._narrowed[constant]


@relax.expr_functor.mutator
class _Narrower(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule, plan: _Plan, constants: _Constants) -> None:
        super().__init__(mod)
        self._mod, self._plan, self._constants = mod, plan, constants
        self._halves: dict[Any, Any] = {}

    def visit_var_binding_(self, binding: Any) -> None:
        var, value = binding.var, binding.value
        if var in self._plan.products:
            value = self._product(value)
        if (viewed := self._plan.views.get(var)) in self._halves:
            self._bind_half(var, self._view(value, self._halves[viewed]))
        elif var in self._plan.rounded:
            self._bind_half(var, self.visit_expr(self._half(value)))
        else:
            super().visit_var_binding_(relax.VarBinding(var, value))

    def _bind_half(self, var: Any, value: Any) -> None:
        builder = self.builder_
        outlives_block = builder.current_block_is_dataflow() and not isinstance(
            var, relax.DataflowVar
        )
        self._halves[var] = builder.emit_output(value) if outlives_block else builder.emit(value)
        if isinstance(var.ty, relax.TensorType):
            wide = relax.op.astype(self._halves[var], "float32")
            super().visit_var_binding_(relax.VarBinding(var, wide))

    def _view(self, view: Any, half: Any) -> Any:
        """The same view, of a half-precision tensor."""
        if isinstance(view, ir.Var):
            return half
        if isinstance(view, relax.TupleGetItem):
            return relax.TupleGetItem(half, view.index)
        if _operator(view) != "relax.call_tir":
            return ir.Call(view.op, [half, *map(self.visit_expr, view.args[1:])], view.attrs)
        callee, dtype = view.args[0], self._constants.half
        narrow = self.builder_.add_func(_retyped(self._mod[callee], dtype), callee.name_hint)
        args = [half if isinstance(x.ty, relax.TensorType) else x for x in view.args[1].fields[:]]
        return relax.call_tir(narrow, args, relax.TensorType(view.ty.shape, dtype))

    def _product(self, call: Any) -> Any:
        operands = [self._half(each) for each in _operands(call)]
        if _operator(call) in _ATTENTIONS:
            narrow = ir.Call(call.op, [*operands, *call.args[3:]], call.attrs)
            return relax.op.astype(narrow, "float32")
        kind = type(call.attrs).__tvm_ffi_type_info__
        fields = {each.name: getattr(call.attrs, each.name) for each in kind.fields}
        fields["out_dtype"] = tvm.DataType("float32")
        return ir.Call(call.op, operands, ir.make_node(kind.type_key, **fields))

    def _half(self, value: Any) -> Any:
        if isinstance(value, ir.GenericConst):
            return self._constants.narrowed(value)
        if value in self._halves:
            return self._halves[value]
        return relax.op.astype(value, self._constants.half)


def _retyped(view: Any, dtype: str) -> Any:
    """A PrimFunc that only moves elements, for elements of another type."""
    buffers = {
        p: tirx.decl_buffer(p.shape, dtype, p.name, layout=None)
        for p in view.params[:]
        if tirx.is_buffer_var(p)
    }
    params = [buffers.get(param, param) for param in view.params[:]]
    body = substitute(view.body, list(buffers.items()), [])
    return s_tir.renew_defs(
        tirx.PrimFunc(params, body, attrs=view.attrs).without_attr("global_symbol")
    )
