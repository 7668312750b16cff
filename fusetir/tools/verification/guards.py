"""Makes an unfused module raise an error where its result would mean nothing.

Y[i] = table[ids[i]]    ->    Y[i] = table[ids[i] if 0 <= ids[i] < 50 else raise]
Y[i] = max(A[i], 0)     ->    Y[i] = raise if isnan(A[i]) else max(A[i], 0)
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, tirx

from fusetir.ir.dtypes import is_float, is_narrow, working_type
from fusetir.ir.tir import cast, dtype_of, find, lanes_of
from fusetir.queries import functions_by_name
from fusetir.tools.verification.errors import InvalidIndex, Undefined
from fusetir.tools.verification.roles import axes_of

# TVM finds a packed function only by a name in its own registry.
_REFUSE_INDEX = "fusetir.verification.refuse_index"
_REFUSE = "fusetir.verification.refuse"
_STEEP_AT_ZERO = ("log", "log2", "log10", "sqrt", "rsqrt", "pow")
_PERIODIC = ("sin", "cos", "tan")
_LARGEST_ANGLE = 2.0**30
"""For a result of 16 bits, as docs/numbers.md has it."""


def with_checked_indices(lowered: tvm.IRModule) -> tvm.IRModule:
    """Raises `InvalidIndex` where an index that comes from data is outside its axis."""
    return _rewritten(lowered, _index_rules)


def with_checked_operations(lowered: tvm.IRModule) -> tvm.IRModule:
    """Raises `Undefined` at an operation for which a CPU and a GPU may have different answers."""
    return _rewritten(lowered, _operation_rules)


def _rewritten(lowered: tvm.IRModule, rules: Callable[[str, Any], list[Any]]) -> tvm.IRModule:
    _register()
    checked = lowered.clone()
    for name, function in functions_by_name(lowered, tirx.PrimFunc).items():
        body = tvm_ffi.structural_map(function.body, rules(name, function))
        checked[name] = function.with_body(body)
    return checked


def _index_rules(name: str, function: Any) -> list[Any]:
    sizes = find([getattr(param.ty, "shape", []) for param in function.params], ir.Var)
    data = set(filter(ir.is_prim_var, function.params)) - set(sizes)

    def is_from_data(expressions: Any) -> bool:
        variables = find(expressions, ir.Var)
        return bool(find(expressions, ir.TensorLoad)) or not data.isdisjoint(variables)

    data.update(each.var for each in find(function.body, tirx.Bind) if is_from_data(each.value))

    def check(index: Any, extent: Any) -> Any:
        if lanes_of(index) > 1 or not is_from_data(index):
            return index
        value, end = cast(index, "int64"), cast(extent, "int64")
        refusal = cast(tirx.call_packed(_REFUSE_INDEX, name, value, end), dtype_of(index))
        return tirx.if_then_else(tirx.all(value >= 0, value < end), index, refusal)

    def rebuilt(access: Any) -> Any:
        if not is_from_data(access.indices):
            return access
        indices = [check(*axis) for axis in axes_of(access)]
        if isinstance(access, ir.TensorLoad):
            return tirx.BufferLoad(access.source, indices)
        return tirx.BufferStore(access.buffer, access.value, indices)

    return [(ir.TensorLoad, rebuilt), (tirx.BufferStore, rebuilt)]


def _operation_rules(_kernel: str, function: Any) -> list[Any]:
    hazards: dict[Any, Callable[[Any], Any]] = {
        (tirx.Max, tirx.Min, tirx.LT, tirx.LE, tirx.GT, tirx.GE): _compares_nan,
        (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod): _divides_by_nothing,
        (tirx.LShift, tirx.RShift): _shifts_too_far,
        (tirx.Cast,): _overflows_an_integer,
        (ir.Call,): _magnifies_a_subnormal,
    }
    if find([getattr(param.ty, "shape", []) for param in function.params], ir.Var):
        hazards[ir.TensorLoad,] = _outruns_a_size
    guards = {kind: _guard(hazard) for kinds, hazard in hazards.items() for kind in kinds}
    if any(is_narrow(dtype_of(param)) for param in function.params):
        of_angles, of_calls = _guard(_turns_too_far), guards[ir.Call]
        guards[ir.Call] = lambda call: (of_angles if _name(call) in _PERIODIC else of_calls)(call)
    return list(guards.items())


def _guard(hazard: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`hazard` gives the condition under which an operation is undefined, or None."""

    def guarded(operation: Any) -> Any:
        dtype = dtype_of(operation)
        is_scalar = dtype not in ("handle", "") and tvm.DataType(dtype).lanes == 1
        if not is_scalar or not find(operation, ir.TensorLoad):
            return operation
        if (condition := hazard(operation)) is None:
            return operation
        refusal = tirx.call_packed(_REFUSE, hazard.__name__.replace("_", " ").strip())
        return tirx.if_then_else(condition, cast(refusal, dtype), operation)

    return guarded


def _widened(value: Any) -> Any:
    return cast(value, working_type(dtype_of(value)))


def _is_tiny(value: Any) -> Any:
    """A GPU may take a subnormal float32 for zero."""
    wide = _widened(value)
    return tirx.abs(wide) < tirx.const(float(np.finfo("float32").tiny), dtype_of(wide))


def _compares_nan(operation: Any) -> Any:
    """With a NaN among them, the largest of some numbers depends on their order."""
    if not is_float(dtype_of(operation.a)):
        return None
    return tirx.any(tirx.isnan(_widened(operation.a)), tirx.isnan(_widened(operation.b)))


def _divides_by_nothing(operation: Any) -> Any:
    """For floats, the sign of a computed zero may differ, and with it that of the infinity."""
    if isinstance(operation.b, tirx.IntImm | tirx.FloatImm):
        return None
    if not is_float(dtype_of(operation)):
        return tirx.EQ(operation.b, tirx.const(0, dtype_of(operation.b)))
    is_nonzero = tirx.any(*(tirx.abs(_widened(side)) > 0 for side in (operation.a, operation.b)))
    return tirx.all(_is_tiny(operation.b), is_nonzero)


def _shifts_too_far(operation: Any) -> Any:
    amount = cast(operation.b, "int64")
    return tirx.any(amount < 0, amount >= tvm.DataType(dtype_of(operation)).bits)


def _overflows_an_integer(operation: Any) -> Any:
    dtype = dtype_of(operation)
    if "int" not in dtype or not is_float(dtype_of(operation.value)):
        return None
    value, limits = cast(_widened(operation.value), "float64"), np.iinfo(dtype)
    low, high = (tirx.const(float(end), "float64") for end in (limits.min - 1, limits.max + 1))
    return tirx.Not(tirx.all(value > low, value < high))


def _magnifies_a_subnormal(call: Any) -> Any:
    if _name(call) not in _STEEP_AT_ZERO:
        return None
    return tirx.all(_is_tiny(call.args[0]), tirx.abs(_widened(call.args[0])) > 0)


def _turns_too_far(call: Any) -> Any:
    angle = _widened(call.args[0])
    return tirx.abs(angle) > tirx.const(_LARGEST_ANGLE, dtype_of(angle))


def _name(call: Any) -> str:
    return str(getattr(call.op, "name", "")).rpartition(".")[2]


def _outruns_a_size(load: Any) -> Any:
    """A symbolic size can have a limit that nothing declares, as a slice of a table gives it."""
    axes = [(cast(at, "int64"), cast(extent, "int64")) for at, extent in axes_of(load)]
    outside = [tirx.any(at < 0, at >= n) for at, n in axes if not find(at, ir.TensorLoad)]
    return tirx.any(*outside) if outside else None


@functools.cache
def _register() -> None:
    @tvm.register_global_func(_REFUSE_INDEX, override=True)
    def _refuse_index(function: str, index: int, extent: int) -> None:
        raise InvalidIndex(f"The inputs make {function} use index {index} on an axis of {extent}.")

    @tvm.register_global_func(_REFUSE, override=True)
    def _refuse(hazard: str) -> None:
        raise Undefined(f"the unfused module {hazard}")
