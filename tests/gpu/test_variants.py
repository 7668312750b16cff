"""A product with a symbolic number of rows has a kernel for each range of them."""

import numpy as np
import pytest
import tvm
from tvm.relax import op

import fusetir
from fusetir.testing import build_kernels
from tests.gpu.support import H100, assert_close, exact, inputs, module


def launch_for(mod, **sizes):
    (function,) = fusetir.explain(mod, H100).functions
    launches = function.launches + function.variants
    return next(each for each in launches if eval(each.condition or "True", sizes))


def layer(*rows):
    return module(op.linear, ((*rows, 768), "float16"), ((768, 768), "float16"))


@pytest.mark.parametrize("rows", [(200,), (1000,), (40_000,), (8, 128)])
def test_its_tile_is_about_that_of_the_fixed_size(rows):
    sizes = dict(zip("nm", rows, strict=False))
    ours, fixed = (
        each.candidates[0].tile
        for each in (launch_for(layer(*sizes), **sizes), launch_for(layer(*rows)))
    )
    assert 1 / 2 <= ours["rows"] * ours["columns"] / (fixed["rows"] * fixed["columns"]) <= 2


def test_no_variant_is_for_more_rows_than_a_large_bound():
    mod = layer("n")
    assert launch_for(mod, n=1024).name != launch_for(mod, n=40_000).name
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", {"n": 1024})
    assert launch_for(mod, n=1024).name == launch_for(mod, n=40_000).name


def test_each_side_of_every_threshold_is_right():
    few = tvm.target.Target({"kind": "cuda", "arch": "sm_90", "keys": ["gpu", "processors-16"]})
    specs = (("n", 72), "float16"), ((72, 40), "float16")
    run = build_kernels(fusetir.optimize(few)(module(op.matmul, *specs)), few)
    for rows in 0, 128, 129, 512, 513, 2048, 2049, 4097:
        args = inputs(*specs, n=rows)
        assert_close(run(args), np.matmul(*map(exact, args)))
