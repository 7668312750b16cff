"""A name from the user's file is only ever text."""

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx

import fusetir
from fusetir.names import identifier
from fusetir.testing import compile_kernels, device_source, run_kernels
from tests.gpu.support import H100, assert_close, inputs, schedule, softmax

ODD = [
    "model/input",
    "seq len",
    "a*/ b; //\n#error",
    'q"\\',
    "",
    "7up",
    "größe",
    "张量",
    "a b",
    "a-b",
]
RESERVED = ["int", "half", "threadIdx", "max", "expf", "float4", "NULL", "linux", "global", "__"]


def named_everywhere(names):
    """Each name is that of a tensor, of its length, and of the function that is applied to it."""
    builder = relax.BlockBuilder()
    params = [relax.Var(n, relax.TensorType([tirx.Var(n, "int64"), 4], "float32")) for n in names]
    with builder.function("my model/run", params):
        with builder.dataflow():
            results = [
                builder.emit_te(_scaled, x, factor, x.name, primfunc_name_hint=x.name or "f")
                for factor, x in enumerate(params, 2)
            ]
            results.append(relax.op.nn.softmax(params[0], 0))
            result = builder.emit_output(relax.Tuple(results))
        builder.emit_func_output(result)
    return builder.get()


def _scaled(x, factor, name):
    return te.compute(x.shape, lambda i, j: te.max(te.exp(x[i, j]), 1.0) * factor, name)


def test_tensors_sizes_and_functions_may_have_any_name():
    names = ODD + RESERVED
    scheduled = fusetir.optimize(H100)(named_everywhere(names))
    assert [param.name for param in scheduled["my model/run"].params] == names
    args = inputs(*[(n, 4) for n in range(1, len(names) + 1)][::-1])
    expected = [np.maximum(np.exp(x), 1) * factor for factor, x in enumerate(args, 2)]
    results = run_kernels(scheduled, H100, args, entry="my model/run")
    assert_close(results, [*expected, softmax(args[0], 0)])


def test_nvcc_takes_any_name_in_kernels_of_tvms_own_too():
    sizes = [tirx.Var(name, "int64") for name in ("threadIdx", "seq len")]
    x, builder = relax.Var("a/b", relax.TensorType(sizes, "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.exp(relax.op.sort(x, 1)))
    assert len(compile_kernels(fusetir.optimize(H100)(builder.get()), H100)) > 1


@pytest.mark.parametrize("kind", ["opencl", "metal", "webgpu"])
def test_no_name_reaches_other_languages_bare(kind):
    target = tvm.target.Target(kind, host="llvm")
    source = device_source(fusetir.optimize(target)(named_everywhere(["a*/b", "fn", "é"])), target)
    assert source.isascii()
    assert "a*/b" not in source
    assert "fn_v" in source or kind == "webgpu"  # It numbers its scalars.
    assert "fn_ptr" in source


def test_code_that_runs_as_written_may_have_any_name():
    """A running sum, with a scalar, a local buffer and loop variables, in a public function."""
    x, y = (tirx.decl_buffer((4, 8), "float32", name, layout=None) for name in ("in put", "/*"))
    total = tirx.decl_buffer((1,), "float32", "2 cell", layout=None)
    i, j, step = tirx.Var("for", "int32"), tirx.Var("j;", "int32"), tirx.Var("while", "int64")
    turn = tirx.stmt_seq(
        tirx.BufferStore(total, total[0] + x[i, j] * step.astype("float32"), [0]),
        tirx.BufferStore(y, total[0], [i, j]),
    )
    row = tirx.stmt_seq(
        tirx.AllocBuffer(total),
        tirx.BufferStore(total, tirx.const(0, "float32"), [0]),
        tirx.For(j, 0, 8, tirx.ForKind.SERIAL, turn),
    )
    scan = tirx.PrimFunc([x, step, y], tirx.For(i, 0, 4, tirx.ForKind.SERIAL, row))
    data, builder = relax.Var("x", relax.TensorType((4, 8), "float32")), relax.BlockBuilder()
    with builder.function("main", [data]):
        callee = builder.add_func(scan.with_attr("global_symbol", "cumul/é"), "cumul/é")
        builder.emit_func_output(relax.call_tir(callee, (data, tirx.const(3, "int64")), data.ty))
    (arg,) = inputs((4, 8))
    assert_close(run_kernels(schedule(builder.get()), H100, [arg]), np.cumsum(3 * arg, 1))


@pytest.mark.parametrize("text", [*ODD, *RESERVED, "_x", "n" * 500])
def test_an_identifier_is_its_own(text):
    name = identifier(text)
    assert name.isascii()
    assert name.isidentifier()
    assert identifier(name) == name
