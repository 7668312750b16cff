"""Shows kernels that a constant is a band along a diagonal, as a causal mask is.

A model may keep such a mask as a buffer, and FoldConstant makes one of any mask whose sizes are
known. Attention could not then tell which keys it hides.

    scores + const([[0, -inf], [0, 0]])    becomes    scores + compute(select(j <= i, 0, -inf))
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, te, tirx

from fusetir.ir.dtypes import is_float, is_plain
from fusetir.ir.tir import find
from fusetir.queries import functions_by_name, is_for_another_compiler, subexpressions
from fusetir.reading.calls import KernelCall

FEWEST_KEYS = 65
"""More than a slice, of which a kernel could skip nothing."""


def with_masks_written_out(mod: tvm.IRModule) -> tvm.IRModule:
    """`mod` with a call for each such constant, which must come after FoldConstant."""
    mutator = _BandedConstants(mod.clone())
    for name, function in functions_by_name(mod, relax.Function).items():
        is_ours = not is_for_another_compiler(function) and not function.attrs.get("Primitive")
        if is_ours and any(map(mutator.banded_arguments, subexpressions(function))):
            mutator.builder_.update_func(mod.get_global_var(name), mutator.visit_expr(function))
    return mutator.builder_.get()


@dataclass(frozen=True)
class _Steps:
    """Matrices whose element at `i, j` depends on `j - i` alone, and changes once or twice."""

    edges: tuple[int, ...]
    """The values of `j - i` from which each of `values` but the first holds."""
    values: tuple[Any, ...]

    def computed(self, shape: list[Any]) -> Any:
        def element(*at: Any) -> Any:
            result, *others = self.values
            for edge, value in zip(self.edges, others, strict=True):
                result = tirx.Select(at[-1] - at[-2] >= edge, value, result)
            return result

        return te.compute(shape, element, "mask")


@relax.expr_functor.mutator
class _BandedConstants(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule) -> None:
        super().__init__(mod)
        self.mod, self.steps_of = mod, functools.cache(_steps_of)

    def banded_arguments(self, expr: Any) -> dict[Any, _Steps]:
        """Of a call that reduces nothing. A product reads its weights faster than it makes them."""
        if (call := KernelCall.of(expr)) is None or max(call.in_place, default=0) >= 0:
            return {}
        constants = [each for each in call.arguments if isinstance(each, ir.Constant)]
        if not constants or len(find(self.mod[call.callee].body, tirx.BufferStore)) != 1:
            return {}
        return {each: steps for each in constants if (steps := self.steps_of(each))}

    def visit_binding_block_(self, block: Any) -> Any:
        """Outside a dataflow block nothing is grouped, so a call would be one more launch."""
        return block

    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        if not (masks := self.banded_arguments(call)):
            return call
        arguments = [
            self._computed(each, masks[each]) if each in masks else each
            for each in KernelCall(call).arguments
        ]
        return relax.call_tir(call.args[0], arguments, call.ty_args[0])

    def _computed(self, constant: Any, steps: _Steps) -> Any:
        shape = list(constant.ty.shape.values)
        return self.builder_.emit_te(steps.computed, shape, primfunc_name_hint="mask")


def _steps_of(constant: Any) -> _Steps | None:
    shape, dtype = constant.value.shape, str(constant.ty.dtype)
    if len(shape) < 2 or shape[-2] < 2 or shape[-1] < FEWEST_KEYS or not is_plain(dtype):
        return None
    matrices = constant.value.numpy().reshape(-1, *shape[-2:])
    diagonals = np.concatenate([matrices[0, :0:-1, 0], matrices[0, 0]])
    # By their bits, which tell the zeros apart.
    bits, first = (array.view(f"u{array.itemsize}") for array in (matrices, diagonals))
    changes = np.flatnonzero(first[1:] != first[:-1]) + 1
    if len(changes) not in (1, 2):
        return None
    if (bits != np.lib.stride_tricks.sliding_window_view(first, shape[-1])[::-1]).any():
        return None
    numbers = (float(x) if is_float(dtype) else x.item() for x in diagonals[[0, *changes]])
    edges = (int(change) - (shape[-2] - 1) for change in changes)
    return _Steps(tuple(edges), tuple(tirx.const(number, dtype) for number in numbers))
