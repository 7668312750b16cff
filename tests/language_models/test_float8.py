"""Float8 on the CPU runner, and so in `verify`."""

import math

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx
from tvm.relax import op

import fusetir
from fusetir.testing import run_kernels
from fusetir.tools.verification.budget import Budget
from fusetir.tools.verification.unfused import Conditions, Unfused
from tests.gpu.support import H100, module

A100 = tvm.target.Target("nvidia/nvidia-a100", host="llvm")


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("target", [H100, A100], ids=["native", "emulated"])
def test_the_runner_and_the_reference_convert_as_numpy_does_but_saturate(dtype, target):
    def decoded(bits):
        return te.compute((256,), lambda i: tirx.reinterpret(dtype, bits[i]).astype("float32"))

    def conversions(x, y, z):
        emit_te = relax.BlockBuilder.current().emit_te
        return op.astype(x, "float32"), op.astype(y, dtype), emit_te(decoded, z)

    codes = np.arange(256, dtype="uint8").view(dtype)
    halves = np.arange(0, 2**16, 4).astype("uint16").view("float16")
    args = [codes, halves, codes.view("uint8")]
    mod = module(conversions, *((each.shape, str(each.dtype)) for each in args))
    largest = float(ml_dtypes.finfo(dtype).max)
    expected = codes, np.clip(halves, -largest, largest).astype(dtype), codes
    reference = Unfused(mod, "main", Conditions(Budget(math.inf), widens_sums=True))
    on_the_runner = run_kernels(fusetir.optimize(target)(mod), target, args)
    for results in on_the_runner, reference.run(args, "plain", is_large=False):
        assert results[1].dtype == dtype
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(actual.astype("float32"), wanted.astype("float32"))


def test_a_product_with_float8_weights_is_verified():
    def layer(x, codes, scales):
        return op.matmul(x, op.astype(codes, "float16") * scales)

    mod = module(layer, ((1, 64), "float16"), ((64, 32), "float8_e4m3fn"), ((32,), "float16"))
    verdict = fusetir.verify(mod, H100, reproducer_dir=None)
    assert verdict and "float8 of every exponent" in verdict.checks[0].inputs, str(verdict)
