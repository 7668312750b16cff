"""Products of TF32 and 8-bit operands on tensor cores, run with the instructions emulated."""

import numpy as np
import pytest
import tvm
from tvm.relax import op

import fusetir
from fusetir.errors import UsageError
from fusetir.passes.precision.api import with_precision
from fusetir.testing import compile_kernels, device_source, run_kernels, run_on_cpu
from fusetir.tools.verification.budget import Budget
from fusetir.tools.verification.unfused import Conditions, Unfused
from tests.gpu.support import H100, assert_close, conv, inputs, module, softmax, templates

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
T4 = tvm.target.Target("nvidia/nvidia-t4", host="llvm")
AMPERE, HOPPER = (
    tvm.target.Target(
        {"kind": "cuda", "arch": arch, "keys": ["cuda", "gpu", "processors-2"]}, host="llvm"
    )
    for arch in ("sm_80", "sm_90")
)
"""With so few processors that small products take the tiles of large ones."""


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
    assert check(ours, theirs, *specs, instruction=instruction, target=HOPPER) == ["contraction"]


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


def test_bytes_with_symbolic_sizes_and_unaligned_lines():
    specs = ((150, "k"), "uint8"), (("k", 133), "uint8")

    def ours(x, w):
        return op.matmul(x, w, out_dtype="int32")

    check(ours, np.matmul, *specs, instruction="u8.u8", k=77)


@pytest.mark.parametrize(("target", "instruction"), [(H100, "f16x2.e5m2x2"), (AMPERE, "f16.f16")])
def test_every_8_bit_float_is_multiplied_exactly(target, instruction):
    codes = np.arange(256, dtype="uint8")
    left, right = np.zeros((2, 256, 64), "uint8")
    left[:, 37], right[:, 37] = codes, codes
    args = [left.view(E4M3), right.view(E5M2)]
    mod = module(
        lambda x, w: op.linear(x, w, out_dtype="float32"), ((256, 64), E4M3), ((256, 64), E5M2)
    )
    scheduled = fusetir.optimize(target)(mod)
    assert instruction in device_source(scheduled, target)
    with np.errstate(invalid="ignore"):
        expected = np.outer(*(x[:, 37].astype("float32") for x in args))
    np.testing.assert_array_equal(run_kernels(scheduled, target, args)[0], expected)


@pytest.mark.parametrize("target", [H100, AMPERE, T4, "llvm"], ids=["H100", "sm_80", "T4", "CPU"])
def test_every_device_rounds_to_tf32_alike(target):
    bits = [0x3F801000, 0x3F803000, 0x3F801001, 0x3F800FFF, 0x3FFFF000, 0x7F7FFFFF, 0x7F800000]
    bits = np.array([*bits, 0x7FFFFFFF], "uint32")
    x, w = np.zeros((2, 16, 16), "float32")
    x[:, 3], w[3] = np.concatenate([bits, bits | 1 << 31]).view("float32"), 1
    mod = module(op.matmul, x.shape, w.shape)
    scheduled = fusetir.optimize(target, schedule=True, precision="tf32")(mod)
    on_cpu = isinstance(target, str)
    (result,) = run_on_cpu(scheduled, [x, w]) if on_cpu else run_kernels(scheduled, target, [x, w])
    rounded = np.array([1, 1 + 2**-9, 1 + 2**-10, 1, 2, np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(result[:, 0], [*rounded, *-rounded])


def test_tf32_must_be_asked_for_and_leaves_other_sums_alone():
    def source(function, *shapes, precision=None):
        return device_source(
            fusetir.optimize(H100, precision=precision)(module(function, *shapes)), H100
        )

    def depthwise(x, w):
        return op.nn.conv2d(x, w, groups=8)

    assert "mma" not in source(op.matmul, (64, 64), (64, 64))
    for case in (op.matmul, (64, 4), (4, 64)), (depthwise, (1, 8, 9, 9), (8, 1, 3, 3)):
        assert source(*case, precision="tf32") == source(*case)
    with pytest.raises(UsageError, match="tf32"):
        fusetir.pipeline(H100, precision="tf16")


@pytest.mark.parametrize(
    ("queries", "head", "is_turned", "target"),
    [(200, 40, False, HOPPER), (20, 32, True, AMPERE), (20, 256, False, H100)],
    ids=["queries in shared memory", "keys and values transposed", "the widest head"],
)
def test_attention_in_tf32(queries, head, is_turned, target):
    def ours(q, k, v, mask):
        scores = op.matmul(q, k) if is_turned else op.linear(q, k)
        weights = op.nn.softmax(scores * tvm.relax.const(0.25, "float32") + mask)
        return op.linear(weights, v) if is_turned else op.matmul(weights, v)

    shapes = (queries, head), *[(head, 76) if is_turned else (76, head)] * 2, (queries, 76)
    q, k, v, mask = args = inputs(*shapes)
    scheduled = fusetir.optimize(target, precision="tf32")(module(ours, *shapes))
    assert templates(scheduled) == ["attention"]
    assert "tf32.tf32" in device_source(scheduled, target)
    k, v = (tf32(x.T if is_turned else x) for x in (k, v))
    weights = softmax(tf32(q) @ k.T / 4 + mask, -1)
    (result,) = run_kernels(scheduled, target, args)
    # Each weight is off by at most half a unit of TF32.
    assert (np.abs(result - weights @ v) <= 2**-11 * weights @ np.abs(v) + 1e-6).all()


def test_the_reference_of_a_large_product_rounds_as_its_kernel_does():
    mod = with_precision(module(op.linear, (512, 256), (512, 256)), "tf32")
    x, w = inputs((512, 256), (512, 256))
    unfused = Unfused(mod, "main", Conditions(Budget(60), widens_sums=True))
    assert_close(unfused.run([x, w], "plain", is_large=True), tf32(x) @ tf32(w).T)
    assert_close(unfused.run([x, w], "float64", is_large=True), x.astype("float64") @ w.T)


def test_the_machine_code_copies_asynchronously_and_spills_nothing():
    def function(x, a, b):
        return op.linear(x, x), op.matmul(a, b, out_dtype="int32")

    mod = module(function, (4096, 768), ((4096, 768), "int8"), ((768, 3072), "int8"))
    for kernel in compile_kernels(fusetir.optimize(H100, precision="tf32")(mod), H100):
        assert kernel.stack_bytes == 0
        assert kernel.sass is None or ("MMA" in kernel.sass and " LDG." not in kernel.sass)
