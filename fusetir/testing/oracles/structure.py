"""What any pass's result must be, and what a fused module must keep."""

from collections.abc import Callable, Iterator
from typing import Any

import tvm
from tvm import relax, tirx
from tvm_ffi import get_first_structural_mismatch, structural_equal

from fusetir.compat import graph, tir
from fusetir.compat.script import verify_well_formed
from fusetir.fusion.api import fuse
from fusetir.report import Outcome
from fusetir.testing.oracles.regions import check_regions

Transform = Callable[[tvm.IRModule], tvm.IRModule]


def check_pass(transform: Transform, mod: tvm.IRModule) -> tvm.IRModule:
    """Run a pass and return its result, or raise `AssertionError` for the first promise it breaks.

    The input must be untouched. The result must be well formed, with the same signature for
    `main`, true regions and true calls. A second run must change nothing.
    """
    result = run_untouched(transform, mod)
    check_well_formed(result)
    check_signature(mod, result)
    check_regions(result)
    check_calls(result)
    check_equal(transform(result), result, "a second run changes the module")
    return result


def run_untouched(transform: Transform, mod: tvm.IRModule) -> tvm.IRModule:
    before = tvm.ir.save_json(mod)
    result = transform(mod)
    if tvm.ir.save_json(mod) != before:
        raise AssertionError("the input was changed")
    return result


def check_well_formed(mod: tvm.IRModule) -> None:
    try:
        verify_well_formed(mod)
    except (RuntimeError, ValueError) as error:
        raise AssertionError(f"not well formed: {error}") from error


def check_equal(actual: tvm.IRModule, wanted: tvm.IRModule, cause: str) -> None:
    if paths := get_first_structural_mismatch(actual, wanted):
        raise AssertionError(f"{cause}: they first differ at {paths[0]}")


def check_signature(mod: tvm.IRModule, result: tvm.IRModule) -> None:
    """Whatever could be called by name still can, with the same arguments."""
    for var, func in mod.functions.items():
        if not isinstance(func, relax.Function) or "global_symbol" not in func.attrs:
            continue
        name = var.name_hint
        if name not in result or not isinstance(result[name], relax.Function):
            raise AssertionError(f"a public function is gone: {name}")
        new = result[name]
        if not structural_equal(_parameter_types(new), _parameter_types(func), map_free_vars=True):
            raise AssertionError(f"a public function has other parameters: {name}")


def _parameter_types(func: relax.Function) -> list[graph.Type]:
    return [graph.type_of(param) for param in func.params]


def prim_funcs(mod: tvm.IRModule) -> list[tirx.PrimFunc]:
    return [func for func in mod.functions.values() if isinstance(func, tirx.PrimFunc)]


def _kernel_calls(mod: tvm.IRModule) -> Iterator[relax.Call]:
    for func in mod.functions.values():
        if isinstance(func, relax.Function):
            nodes: list[Any] = []
            relax.analysis.post_order_visit(func, nodes.append)
            for node in nodes:
                is_call = isinstance(node, relax.Call)
                if is_call and any(map(node.op.same_as, (graph.CALL_TIR, graph.CALL_TIR_INPLACE))):
                    yield node


def check_calls(mod: tvm.IRModule) -> None:
    """A call declares each argument that its kernel writes, and keeps the kernel's `noalias`."""
    for call in _kernel_calls(mod):
        name, kernel = call.args[0].name_hint, mod[call.args[0]]
        arguments = call.args[1].fields[:]
        is_in_place = call.op.same_as(graph.CALL_TIR_INPLACE)
        declared = {int(index) for index in call.attrs.inplace_indices} if is_in_place else set()
        stores = [node for node in tir.nodes_in(kernel.body) if isinstance(node, tirx.BufferStore)]
        written = {tir.buffer_of(store) for store in stores}
        pairs = zip(arguments, tir.parameters(kernel), strict=False)
        for index, (argument, param) in enumerate(pairs):
            if param.buffer is None or param.buffer not in written:
                continue
            if index not in declared:
                raise AssertionError(f"undeclared update: {name} overwrites its argument {index}")
            if kernel.attrs.get("tirx.noalias") and sum(map(argument.same_as, arguments)) > 1:
                raise AssertionError(f"false noalias: {name} writes a tensor that it gets twice")


def check_storage(mod: tvm.IRModule, fused: tvm.IRModule) -> None:
    """What all the callees say of their buffers, the fused functions say of those they use."""
    declared = (param for func in prim_funcs(mod) for param in tir.parameters(func))
    before = [param.storage for param in declared if param.buffer is not None]
    after = [param.storage for func in prim_funcs(fused) for param in _accessed_parameters(func)]
    for attribute in ("scope", "axis_separators", "alignment"):
        agreed = {getattr(storage, attribute) for storage in before}
        others = {getattr(storage, attribute) for storage in after} - agreed
        if len(agreed) == 1 and others:
            raise AssertionError(f"{attribute} was lost: {agreed.pop()} became {others.pop()}")


def _accessed_parameters(func: tirx.PrimFunc) -> list[tir.Parameter]:
    nodes = tir.nodes_in(func.body)
    accessed = {tir.buffer_of(n) for n in nodes if isinstance(n, tir.Load | tirx.BufferStore)}
    return [param for param in tir.parameters(func) if param.buffer in accessed]


def check_annotations(mod: tvm.IRModule, fused: tvm.IRModule) -> None:
    """No kind of block annotation is lost. Every callee of `mod` must be needed."""

    def keys(module: tvm.IRModule) -> set[str]:
        return {str(key) for block in _blocks(module) for key in block.annotations}

    if lost := keys(mod) - keys(fused):
        raise AssertionError(f"an annotation was lost: {', '.join(sorted(lost))}")


def check_domains(mod: tvm.IRModule, fused: tvm.IRModule) -> None:
    """A block axis that starts at another's value, as a window's does, keeps a fixed extent."""

    def has_only_varying_extents(block: tir.Stmt) -> bool:
        domains = [axis.dom for axis in block.iter_vars if tir.scalar_vars_in(axis.dom.min)]
        return bool(domains) and all(tir.scalar_vars_in(each.extent) for each in domains)

    before, after = (any(map(has_only_varying_extents, _blocks(each))) for each in (mod, fused))
    if after and not before:
        raise AssertionError("a block's axis has another extent")


def _blocks(mod: tvm.IRModule) -> list[tir.Stmt]:
    nodes = (node for func in prim_funcs(mod) for node in tir.nodes_in(func.body))
    return [node for node in nodes if isinstance(node, tir.SBlock)]


def check_groups_are_gone(mod: tvm.IRModule, fused: tvm.IRModule) -> None:
    """Groups meant for another compiler are as they were, and no other group is left."""
    for var, func in fused.functions.items():
        if isinstance(func, relax.Function) and func.attrs.get("Primitive"):
            name = var.name_hint
            if "Composite" not in func.attrs:
                raise AssertionError(f"a group is left: {name}")
            if name not in mod or len(func.params) != len(mod[name].params):
                raise AssertionError(f"another compiler's group was changed: {name}")


def check_report(mod: tvm.IRModule, *, may_split: bool) -> None:
    """`fuse` reports on each group, names kernels that exist, and explains what it did not fuse."""
    fused, report = fuse(mod)
    primitive = [var.name_hint for var, func in mod.functions.items() if "Primitive" in func.attrs]
    if sorted(group.name for group in report.groups) != sorted(primitive):
        raise AssertionError(f"the report lists other groups: {report}")
    for group in report.groups:
        if any(kernel not in fused for kernel in group.kernels):
            raise AssertionError(f"the report names a kernel that is absent: {report}")
        if group.outcome is not Outcome.FUSED and not group.reasons:
            raise AssertionError(f"the report gives no reason: {report}")
        if group.outcome is Outcome.SPLIT and not may_split:
            raise AssertionError(f"a group was split for no good reason: {report}")
