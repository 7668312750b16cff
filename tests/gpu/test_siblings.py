"""Products that share an input are one launch."""

import numpy as np
import pytest
import tvm
from tvm.relax import op

import fusetir
from fusetir.testing import build_kernels, compile_kernels, opencl_target
from tests.gpu.support import (
    H100,
    assert_close,
    check,
    check_against_cpu,
    exact,
    inputs,
    module,
    templates,
)


def half(*shape):
    return shape, "float16"


def layers(x, *weights):
    return tuple(op.linear(x, weight) for weight in weights)


def layers_in_numpy(x, *weights):
    return [x @ weight.T for weight in weights]


@pytest.mark.parametrize("rows", [1, 5, 70])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_products_of_different_widths(rows, dtype):
    specs = (((n, 72), dtype) for n in (rows, 136, 40, 33))
    assert check(layers, layers_in_numpy, *specs) == ["siblings"]


def test_each_keeps_its_own_layout_and_epilogue():
    def function(x, w, v, bias):
        heads = op.permute_dims(op.reshape(op.linear(x, w, bias), (40, 4, 16)), (1, 0, 2))
        return heads, op.nn.relu(op.matmul(x, v, out_dtype="float32"))

    specs = half(40, 64), half(64, 64), half(64, 24), half(64)
    assert check_against_cpu(module(function, *specs), inputs(*specs)) == ["siblings"]


def test_convolutions_of_one_image():
    def function(x, w, v):
        return op.nn.conv2d(x, w, strides=2, padding=1), op.nn.conv2d(x, v, strides=2)

    specs = (1, 8, 10, 10), (16, 8, 3, 3), (16, 8, 1, 1)
    assert check_against_cpu(module(function, *specs), inputs(*specs)) == ["siblings"]


def test_a_symbolic_batch_keeps_its_variants():
    specs = half("n", 256), half(256, 256), half(64, 256)
    mod = module(layers, *specs)
    (function,) = fusetir.explain(mod, H100).functions
    assert {each.template for each in function.launches + function.variants} == {"siblings"}
    assert function.variants
    run = build_kernels(fusetir.optimize(H100)(mod), H100)
    for rows in 0, 1, 2, 9, 33, 130:
        args = inputs(*specs, n=rows)
        assert_close(run(args), layers_in_numpy(*map(exact, args)))


def test_a_product_that_needs_its_sibling_runs_after_it():
    def function(x, w, v):
        return op.matmul(x, op.matmul(op.permute_dims(x), op.matmul(x, w)) + v)

    def reference(x, w, v):
        return x @ (x.T @ (x @ w) + v)

    assert "siblings" not in check(function, reference, (24, 16), (16, 16), (16, 16))


def test_products_are_apart_where_shared_memory_cannot_be_laid_over_itself():
    scheduled = fusetir.optimize(opencl_target(H100))(module(layers, *[(32, 32)] * 3))
    assert templates(scheduled) == ["contraction"] * 2


def test_float32_siblings_keep_within_the_memory_of_a_small_gpu():
    """TVM multiplies the size of a pool of bytes by that of the one type that is kept in it."""
    small = tvm.target.Target({"kind": "cuda", "arch": "sm_75", "keys": ["gpu", "processors-2"]})
    specs = [(128, 64)] * 3
    assert check(layers, layers_in_numpy, *specs, target=small) == ["siblings"]


def test_large_siblings_take_the_memory_and_registers_of_one():
    mod = module(layers, half(1024, 768), *[half(768, 768)] * 3)
    (function,) = fusetir.explain(mod, H100).functions
    (launch,) = function.launches
    parts = launch.candidates[0].siblings
    assert launch.shared_bytes == np.max([part.launch.shared_bytes for part in parts])
    (kernel,) = compile_kernels(fusetir.optimize(H100)(mod), H100)
    assert kernel.stack_bytes == 0
