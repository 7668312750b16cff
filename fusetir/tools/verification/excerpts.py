"""Small modules that are cut from a large one: what one entry needs, or one kernel alone."""

from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from fusetir.ir.tir import dtype_of, find
from fusetir.queries import functions_by_name, subexpressions
from fusetir.tools.verification.errors import CannotRun


def needed_by(mod: tvm.IRModule, entry: str) -> tvm.IRModule:
    """Without the other entries, and the kernels that only they use."""
    functions, needed, pending = functions_by_name(mod), set(), [entry]
    while pending:
        if (name := pending.pop()) in functions and name not in needed:
            needed.add(name)
            pending += _names_in(functions[name])
    kept = {mod.get_global_var(name): functions[name] for name in functions if name in needed}
    return tvm.IRModule(kept, attrs=mod.attrs, global_infos=mod.global_infos)


def kernel_alone(mod: tvm.IRModule, name: str) -> tvm.IRModule:
    """A module whose `main` calls a PrimFunc as the runtime would, and returns all its tensors."""
    kernel = mod[name]
    sizes: dict[Any, Any] = {}

    def size(var: Any) -> Any:
        return sizes.setdefault(var, tirx.Var(var.name, "int64"))

    def parameter(param: Any) -> Any:
        if ir.is_prim_var(param) and dtype_of(param) != "handle":
            return relax.Var(param.name, param.ty)
        if not tirx.is_buffer_var(param):
            raise CannotRun(f"no input can be generated for {param.name}, which is a pointer")
        shape = [_as_int64(extent, size) for extent in param.shape]
        return relax.Var(param.name, relax.TensorType(shape, str(param.dtype)))

    params = list(map(parameter, kernel.params))
    builder = relax.BlockBuilder(needed_by(mod, name))
    with builder.function("main", params, {"num_input": len(params)}, pure=False):
        builder.emit(relax.Call(mod.get_global_var(name), params))
        builder.emit_func_output([p for p in params if isinstance(p.ty, relax.TensorType)])
    return builder.get()


def _as_int64(extent: Any, size: Any) -> Any:
    rule = (ir.Var, lambda var: tirx.Cast(dtype_of(var), size(var)))
    if isinstance(extent, ir.Var):
        return size(extent)
    wide = tirx.Cast("int64", tvm_ffi.structural_map(extent, [rule]))
    return tvm.sym.Analyzer().simplify(wide)


def _names_in(function: Any) -> list[str]:
    """A packed call can reach a public function of the module by its name."""
    if isinstance(function, relax.Function):
        parts = subexpressions(function)
    else:
        parts = find(getattr(function, "body", []), (ir.GlobalVar, ir.StringImm))
    fields = {ir.GlobalVar: "name_hint", relax.ExternFunc: "global_symbol", ir.StringImm: "value"}
    return [str(getattr(part, fields[type(part)])) for part in parts if type(part) in fields]
