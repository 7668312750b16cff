"""Puts a small kernel in the place of each packed call that needs a runtime which is not here.

    y = call_dps_packed("attend", (cache, qkv), Y)     ->     y = call_tir(stub, (qkv,), Y)

The stub spreads its operands over its result. With the same one in the unfused module and in the
optimized, both run from end to end, and a wrong operand still shows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import ir, relax, te, tirx

from fusetir.ir.dtypes import is_float
from fusetir.ir.tir import cast
from fusetir.passes.pipelines import Phase, run_phases
from fusetir.queries import functions_by_name, is_gpu, subexpressions

AN_OBJECT = "an object of the runtime"

_COLLECTIVES = "runtime.disco."
"""They need a session with a worker for each device."""
_PACKED_CALLS = ("relax.call_dps_packed", "relax.call_pure_packed", "relax.call_inplace_packed")
_DATA = relax.TensorType | relax.ShapeType | ir.PrimType


@dataclass(frozen=True)
class Stubs:
    lacks_objects: bool
    """Whether None stands for each object of the runtime, such as a KV cache."""

    def reasons(self, mod: tvm.IRModule) -> dict[str, str]:
        """The name of each packed function that gets a stub, and what it needs."""
        return {
            _packed_name(call): need for call in _packed_calls(mod) if (need := self.need_of(call))
        }

    def need_of(self, call: Any) -> str | None:
        if not (name := _packed_name(call)) or not _can_be_made(call.ty):
            return None
        if name.startswith(_COLLECTIVES):
            return "the other workers"
        types = [operand.ty for operand in _operands(call)]
        makes_one = is_object(call.ty) and any(isinstance(ty, relax.FuncType) for ty in types)
        needs_one = makes_one or any(map(is_object, types))
        return AN_OBJECT if self.lacks_objects and needs_one else None

    def put_into(self, mod: tvm.IRModule, target: tvm.target.Target | None = None) -> tvm.IRModule:
        """`mod` with its stubs, which are scheduled if there is a `target` that needs that."""
        if not self.reasons(mod):
            return mod
        mutator = _Stubbing(mod, self)
        for var, function in mod.functions.items():
            if isinstance(function, relax.Function):
                mutator.builder_.update_func(var, mutator.visit_expr(function))
        stubbed = mutator.builder_.get()
        new = {name: f for name, f in functions_by_name(stubbed).items() if name not in mod}
        if new and target is not None and is_gpu(target):
            scheduled = run_phases(tvm.IRModule(new), target, first=Phase.SCHEDULING)
            for name in new:
                stubbed[name] = scheduled[name]
        return stubbed


def handed_to_the_runtime(mod: tvm.IRModule) -> list[str]:
    """The PrimFuncs that are arguments of packed calls, as those of a KV cache are."""
    operands = (operand for call in _packed_calls(mod) for operand in _operands(call))
    names = {str(each.name_hint) for each in operands if isinstance(each, ir.GlobalVar)}
    return [name for name in functions_by_name(mod, tirx.PrimFunc) if name in names]


def is_object(ty: Any) -> bool:
    return isinstance(ty, relax.AnyType)


def is_data(ty: Any) -> bool:
    return all(map(is_data, ty.fields)) if isinstance(ty, ir.TupleType) else isinstance(ty, _DATA)


def _packed_calls(mod: tvm.IRModule) -> list[Any]:
    functions = functions_by_name(mod, relax.Function).values()
    return [expr for each in functions for expr in subexpressions(each) if _packed_name(expr)]


def _packed_name(call: Any) -> str:
    if not isinstance(call, ir.Call):
        return ""
    callee = call.args[0] if getattr(call.op, "name", "") in _PACKED_CALLS else call.op
    return str(callee.global_symbol) if isinstance(callee, relax.ExternFunc) else ""


def _operands(call: Any) -> list[Any]:
    def flattened(expr: Any) -> list[Any]:
        is_tuple = isinstance(expr, relax.Tuple)
        return [leaf for field in expr.fields for leaf in flattened(field)] if is_tuple else [expr]

    arguments = call.args[:] if isinstance(call.op, relax.ExternFunc) else call.args[1:]
    return [leaf for argument in arguments for leaf in flattened(argument)]


def _has_shape(ty: Any) -> bool:
    is_tensor = isinstance(ty, relax.TensorType) and ty.dtype is not None
    return is_tensor and isinstance(ty.shape, relax.ShapeExpr)


def _can_be_made(ty: Any) -> bool:
    if isinstance(ty, ir.TupleType):
        return all(map(_can_be_made, ty.fields))
    return is_object(ty) or _has_shape(ty)


@relax.expr_functor.mutator
class _Stubbing(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule, stubs: Stubs) -> None:
        super().__init__(mod)
        self.stubs = stubs

    def visit_call_(self, call: Any) -> Any:
        visited = self.visit_expr_post_order(call)
        if not self.stubs.need_of(call):
            return visited
        return self.made(call.ty, [each for each in _operands(visited) if _has_shape(each.ty)])

    def made(self, ty: Any, tensors: Sequence[Any]) -> Any:
        if isinstance(ty, ir.TupleType):
            return relax.Tuple([self.builder_.emit(self.made(f, tensors)) for f in ty.fields])
        if is_object(ty):
            return relax.op.null_value()
        dtype = str(ty.dtype.dtype)
        floats = [each for each in tensors if is_float(dtype) and is_float(str(each.ty.dtype))]
        return self.builder_.call_te(_stub, ty.shape, dtype, *floats, primfunc_name_hint="stub")


def _stub(shape: Sequence[Any], dtype: str, *operands: Any) -> Any:
    """Integers are 0, which is valid as an index."""

    def element(*indices: Any) -> Any:
        if not is_float(dtype):
            return tirx.const(0, dtype)
        position = tirx.const(0, "int64")
        for index, extent in zip(indices, shape, strict=True):
            position = position * extent + index
        # Each operand has its own weight, so that their order matters.
        terms = [_spread(x, position, math.prod(shape)) / i for i, x in enumerate(operands, 1)]
        total = sum(terms[1:], terms[0]) if terms else cast(position % 7, "float32") / 4 - 0.5
        return cast(total, dtype)

    return te.compute(shape, element, "stub")


def _spread(tensor: Any, position: Any, positions: Any) -> Any:
    """The element that is as far through `tensor` as `position` is through `positions`."""
    size = math.prod(tensor.shape, start=tirx.const(1, "int64"))
    flat, shape = position * size // positions, tensor.shape[:]
    indices = [flat // math.prod(shape[axis + 1 :]) % extent for axis, extent in enumerate(shape)]
    return tirx.if_then_else(size > 0, cast(tensor(*indices), "float32"), tirx.const(0, "float32"))
