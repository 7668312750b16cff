"""Folds constants, but leaves quantised weights as small as they came.

TVM's FoldConstant would unpack them when the model is built. So it is shown variables instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax

from fusetir.analysis.quantised import holds_codes
from fusetir.compat import graph
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import deep_recursion
from fusetir.ir.values import Tensor
from fusetir.partition.unpacking import is_linear_layer, unpacked_tensors
from fusetir.passes.grouping.callees import Callees
from fusetir.passes.grouping.graph import Call, read_graph
from fusetir.queries import functions_by_name, is_gpu, subexpressions

FEWEST_CODES = 4096
"""In a weight that is worth unpacking on every run."""


def folded_but_for_codes(mod: tvm.IRModule, fold: Any) -> tvm.IRModule:
    hidden, constants = mod.clone(), dict[Any, Any]()
    for name, function in functions_by_name(mod, relax.Function).items():
        if variables := {each: ir.Var("codes", each.ty) for each in _codes_in(function, mod)}:
            hidden[name] = graph.replace_constants(mod, function, _looked_up_in(variables))
            constants |= {var: constant for constant, var in variables.items()}
    result = fold(hidden)
    for name, function in functions_by_name(result, relax.Function).items() if constants else ():
        result[name] = tvm_ffi.structural_map(function, (ir.Var, _looked_up_in(constants)))
    return result


def _looked_up_in(replacements: dict[Any, Any]) -> Any:
    return lambda expr: replacements.get(expr, expr)


@deep_recursion()
def _codes_in(function: Any, mod: tvm.IRModule) -> list[Any]:
    """The constants that are unpacked for a product or a gather."""
    expressions = list(subexpressions(function))
    if not any(map(_may_hold_codes, expressions)):
        return []
    callees = Callees(mod, function, on_gpu=is_gpu(tvm.target.Target.current()))
    blocks = (b for each in expressions if isinstance(each, relax.SeqExpr) for b in each.blocks[:])
    return [each for block in blocks for each in _codes_in_block(block, callees)]


def _codes_in_block(block: Any, callees: Callees) -> Iterator[Any]:
    calls = read_graph(block.bindings[:], (), callees)
    stages = [stage for node in calls.nodes if isinstance(node, Call) for stage in node.stages]
    unpacked = unpacked_tensors(stages)
    weights = {tensor for stage in stages for tensor in _weights_of(stage) if tensor in unpacked}
    codes = {t for each in weights if each.size.typical >= FEWEST_CODES for t in unpacked[each]}
    for expr, (tensor, *_) in calls.tensors.items():
        if _may_hold_codes(expr) and tensor in codes:
            yield expr


def _weights_of(stage: Kernel) -> Sequence[Tensor]:
    """The operands of a linear layer, or the table of an embedding."""
    if stage.reductions and is_linear_layer(stage):
        return stage.reads
    return [load.tensor for load in stage.loads if load.offset.reads_memory]


def _may_hold_codes(expr: Any) -> bool:
    ty = expr.ty if isinstance(expr, graph.Constant) else None
    return isinstance(ty, relax.TensorType) and ty.ndim > 1 and holds_codes(str(ty.dtype))
