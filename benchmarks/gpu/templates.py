"""Checks the values of every kernel template on this machine's GPU.

    python -m benchmarks.gpu.templates

The sizes are ragged, so that each kernel has edges, and small enough to run under a sanitizer.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.script import from_source

import fusetir
from benchmarks.workloads import F16, F32, Workload, attention, inputs_of
from fusetir.ir.dtypes import is_float
from fusetir.passes.precision.api import with_precision
from fusetir.runtime.agreement import difference
from fusetir.runtime.tensors import numpy_dtype
from fusetir.testing import run_on_cpu

BF16, F8, I8, TF32 = "bfloat16", "float8_e4m3fn", "int8", "tf32"
TOLERANCES = {F32: 1e-5, TF32: 2e-3, F16: 2e-3, BF16: 2e-2, F8: 1e-5, I8: 0}


_RUNNING_SUMS = """
@T.prim_func(private=True, s_tir=True)
def running_sums(X: T.Buffer((300, 9), "float32"), Y: T.Buffer((300, 9), "float32")):
    for i in range(300):
        Y[i, 0] = X[i, 0]
        for j in range(1, 9):
            Y[i, j] = Y[i, j - 1] + X[i, j]
"""


def _running_sums(_: Any, x: Any) -> Any:
    function = relax.BlockBuilder.current().add_func(from_source(_RUNNING_SUMS), "running_sums")
    return relax.call_tir(function, [x], x.ty)


def _product(o: Any, x: Any, w: Any) -> Any:
    return o.relu(o.matmul(x, w))


def _projections(o: Any, x: Any, *weights: Any) -> Any:
    return op.concat([o.matmul(x, weight) for weight in weights], 1)


def _product_of_bytes(_: Any, x: Any, w: Any) -> Any:
    return op.matmul(x, w, out_dtype={I8: "int32", F8: F32}.get(str(x.ty.dtype)))


def _convolution(o: Any, x: Any, w: Any) -> Any:
    return o.conv2d(x, w, 1)


def _four_bits(_: Any, x: Any, words: Any, scales: Any) -> Any:
    def unpack(words: Any, scales: Any) -> Any:
        def weight(n: Any, k: Any) -> Any:
            code = (words[n, k // 8] >> (k % 8 * 4).astype("uint32")) & tirx.const(15, "uint32")
            return (code.astype(scales.dtype) - 7) * scales[n, k // 32]

        return te.compute((words.shape[0], words.shape[1] * 8), weight)

    return op.linear(x, relax.BlockBuilder.current().emit_te(unpack, words, scales))


def _layer(dtype: str) -> list[Any]:
    return [((20, 992), dtype), ((38, 124), "uint32"), ((38, 31), dtype)]


CASES = {
    "map": Workload(lambda o, x, b: o.gelu(x + b), inputs_of(F16, (33, 520), (520,))),
    "lines": Workload(
        lambda o, x, s: x * o.exp(o.tanh(s)), inputs_of(F32, (2100, 1031), (2100, 1))
    ),
    "transpose": Workload(lambda o, x: o.permute(x, [1, 0]), inputs_of(F32, (150, 70))),
    "row": Workload(lambda o, x: o.softmax(x, 1), inputs_of(F32, (9, 1031))),
    "column": Workload(lambda o, x: o.softmax(x, 0), inputs_of(F32, (70, 132))),
    "window": Workload(
        lambda _, x, w: op.nn.conv2d(x, w, padding=2, groups=3),
        inputs_of(F32, (2, 3, 19, 27), (3, 1, 5, 5)),
    ),
    "split": Workload(lambda o, x: o.sum(x * x, [1]), inputs_of(F32, (1, 1 << 20))),
    "contraction": Workload(_product, inputs_of(F32, (70, 50), (50, 90))),
    "contraction, float16": Workload(
        _product, inputs_of(F16, (140, 264), (264, 136)), is_memory_bound=False
    ),
    "contraction, bfloat16": Workload(_product, inputs_of(BF16, (70, 50), (50, 90))),
    "contraction, tf32": Workload(_product, inputs_of(F32, (140, 264), (264, 136))),
    "contraction, int8": Workload(_product_of_bytes, inputs_of(I8, (210, 272), (272, 176))),
    "contraction, float8": Workload(_product_of_bytes, inputs_of(F8, (210, 272), (272, 176))),
    "contraction, gathered": Workload(_convolution, inputs_of(F16, (2, 16, 9, 9), (24, 16, 3, 3))),
    "siblings": Workload(_projections, inputs_of(F16, (70, 72), (72, 136), (72, 40))),
    "stream": Workload(_four_bits, _layer(F32)),
    "stream, float16": Workload(_four_bits, _layer(F16)),
    "scan": Workload(lambda _, x: op.cumsum(x, 1), inputs_of(F32, (5, 1031))),
    "attention": Workload(attention, inputs_of(F32, *[(1, 2, 70, 32)] * 3)),
    "attention, float16": Workload(attention, inputs_of(F16, *[(1, 2, 100, 64)] * 3)),
    "attention, tf32": Workload(attention, inputs_of(F32, *[(1, 2, 100, 64)] * 3)),
    "plain": Workload(
        lambda _, x: op.nn.adaptive_avg_pool2d(x, (3, 4)),
        inputs_of(F32, (2, 3, 7, 9)),
    ),
    "serial": Workload(_running_sums, inputs_of(F32, (300, 9))),
}
"""Each is named after the template that it is for, and after its precision if that is TF32."""


@dataclass(frozen=True)
class Check:
    case: str
    templates: tuple[str, ...]
    is_reached: bool
    difference: float
    tolerance: float

    @property
    def verdict(self) -> str:
        if not self.difference <= self.tolerance:
            return "WRONG"
        return "right" if self.is_reached else "right, but by another template"


def check_all() -> Iterator[Check]:
    return (_check(name, case) for name, case in CASES.items())


def _check(name: str, case: Workload) -> Check:
    """Against the unfused module on the CPU, in float64. Three calls, so that a graph replays."""
    random = np.random.default_rng(0)
    inputs = [
        random.normal(0, 0.5, shape).astype(numpy_dtype(dtype))
        if is_float(dtype)
        else random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
        for shape, dtype in case.inputs
    ]
    # The serial case is written for float32.
    dtype = F32 if case.function is _running_sums else "float64"
    wide = [(shape, dtype if is_float(own) else own) for shape, own in case.inputs]
    widened = [each.astype(own) for each, (_, own) in zip(inputs, wide, strict=True)]
    expected = run_on_cpu(replace(case, inputs=wide).module(), widened)
    precision = TF32 if name.endswith(TF32) else None
    mod = with_precision(case.module(), precision)
    compiled = fusetir.compile(mod, "cuda")
    apart = max(difference([compiled(*inputs)], expected) for _ in range(3))
    functions = fusetir.explain(mod, compiled.target).functions
    launches = [launch for function in functions for launch in function.launches]
    used = (
        f"{each.template}{' on tensor cores' * bool(each.uses_tensor_cores)}" for each in launches
    )
    chosen = {best.template for each in launches for best in each.candidates[:1]}
    is_reached = name.partition(",")[0] in chosen | {each.template for each in launches}
    return Check(name, tuple(used), is_reached, apart, TOLERANCES[precision or case.inputs[0][1]])


if __name__ == "__main__":
    sys.exit(any(check.verdict == "WRONG" for check in list(check_all())))
