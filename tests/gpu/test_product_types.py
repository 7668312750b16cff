"""Products of TF32 and 8-bit operands on tensor cores, run with the instructions emulated."""

import numpy as np
import pytest
import tvm
from tvm.relax import op

import fusetir
from fusetir.testing import device_source, run_kernels
from tests.gpu.support import H100, assert_close, conv, inputs, module, templates

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
A100 = tvm.target.Target("nvidia/nvidia-a100", host="llvm")


def tf32(x):
    """By arithmetic, where kernels work on bits."""
    fraction, exponent = np.frexp(x.astype("float64"))
    return np.ldexp(np.rint(fraction * 2**11), exponent - 11)


def operands(*specs, **sizes):
    """Integers take their whole range."""
    rng = np.random.default_rng(0)
    return [
        x if "float" in dtype else rng.integers(0, 256, x.shape, "uint8").view(dtype)
        for x, (_, dtype) in zip(inputs(*specs, **sizes), specs, strict=True)
    ]


def as_multiplied(x):
    return tf32(x) if x.dtype == "float32" else x.astype("float64")


def total_type(dtype):
    return "float32" if "float" in dtype else "int32"


def check(function, reference, *specs, instruction, target=H100, args=None, **sizes):
    """The sums are held to float32's tolerance, which only the right rounding meets."""
    args = args or operands(*specs, **sizes)
    scheduled = fusetir.optimize(target, precision="tf32")(module(function, *specs))
    assert instruction in device_source(scheduled, target)
    with np.errstate(all="ignore"):
        assert_close(run_kernels(scheduled, target, args), reference(*map(as_multiplied, args)))
    return templates(scheduled)


@pytest.mark.parametrize(
    ("left", "right", "flip_left", "flip_right", "instruction"),
    [
        ("float32", "float32", False, True, "tf32.tf32"),
        ("float32", "float32", True, False, "tf32.tf32"),
        ("int8", "int8", False, True, "s8.s8"),
        ("uint8", "int8", False, False, "u8.s8"),
        ("int8", "uint8", True, True, "s8.u8"),
        (E4M3, E5M2, False, False, "f16x2.e4m3x2"),
    ],
)
def test_each_type_in_each_layout(left, right, flip_left, flip_right, instruction):
    def ours(x, w):
        x, w = op.permute_dims(x) if flip_left else x, op.permute_dims(w) if flip_right else w
        return op.matmul(x, w, out_dtype=total_type(left))

    def theirs(x, w):
        return (x.T if flip_left else x) @ (w.T if flip_right else w)

    m, k, n = 208, 304, 176
    specs = ((k, m) if flip_left else (m, k), left), ((n, k) if flip_right else (k, n), right)
    assert check(ours, theirs, *specs, instruction=instruction) == ["contraction"]


@pytest.mark.parametrize(("dtype", "instruction"), [("float32", "tf32.tf32"), ("int8", "s8.s8")])
@pytest.mark.parametrize("channels", [5, 32])
def test_convolutions(dtype, instruction, channels):
    check(
        lambda x, w: op.nn.conv2d(x, w, padding=1, out_dtype=total_type(dtype)),
        lambda x, w: conv(x, w, 1, 1),
        ((2, channels, 13, 12), dtype),
        ((40, channels, 3, 3), dtype),
        instruction=instruction,
    )
