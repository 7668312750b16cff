"""Functions keep the error bounds of docs/numbers.md, on a device that errs as far as it may."""

import math

import ml_dtypes
import numpy as np
import pytest
from tvm import relax, te, tirx
from tvm.relax import op

from tests.gpu.test_rounding import run

NEAR_ONE = 1 + np.outer([1, -1], np.geomspace(1e-7, 0.6, 100)).ravel()
POSITIVE = np.concatenate([NEAR_ONE, np.geomspace(1e-37, 3e38, 312)])
SIGNED = np.outer([1, -1], np.append(np.geomspace(1e-30, 1, 56), np.linspace(1, 87, 200))).ravel()
ANGLES = np.concatenate([SIGNED[::2], np.arange(1, 129) * np.pi / 2, np.geomspace(1, 6e4, 128)])
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 2, -2, 3, -3, 0.5, -0.5]


def intrinsic(function):
    def compute(x):
        return te.compute(x.shape, lambda i: function(x[i]))

    return lambda x: relax.BlockBuilder.current().emit_te(compute, x)


# Ours, the true one, the operands, and the bound in float32.
FUNCTIONS = {
    "exp": (op.exp, np.exp, SIGNED, 4),
    "exp10": (intrinsic(tirx.exp10), lambda x: 10**x, SIGNED / 2.4, 4),
    "sigmoid": (op.sigmoid, lambda x: 1 / (1 + np.exp(-x)), SIGNED, 6),
    "log": (op.log, np.log, POSITIVE, 3),
    "log2": (intrinsic(tirx.log2), np.log2, POSITIVE, 6),
    "sqrt": (op.sqrt, np.sqrt, POSITIVE, 0),
    "rsqrt": (op.rsqrt, lambda x: x**-0.5, POSITIVE, 2),
    "tanh": (op.tanh, np.tanh, SIGNED, 4),
    "erf": (op.erf, np.vectorize(math.erf), np.append(SIGNED / 20, np.geomspace(1e-4, 3e38)), 2),
    "sin": (op.sin, np.sin, ANGLES, 1),
    "cos": (op.cos, np.cos, ANGLES, 1),
    "tan": (op.tan, np.tan, ANGLES, 1),
}


def numbers(values, dtype):
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(getattr(ml_dtypes, dtype, dtype))


def assert_within(units, got, exact, message=""):
    """Of the correctly rounded result, with its zeros, infinities and NaNs."""
    want = numbers(exact, str(got.dtype))
    wide = want.astype("float64")
    np.testing.assert_array_equal(np.isnan(got.astype("float64")), np.isnan(wide), message)
    integer = f"int{8 * got.itemsize}"
    distance = abs(got.view(integer).astype("int64") - want.view(integer))
    is_flushed = (wide != 0) & (abs(wide) < 2.0**-126)
    is_special = (wide == 0) | (np.isinf(exact) & np.isinf(wide))
    wrong = ~np.isnan(wide) & ~is_flushed & (distance > np.where(is_special, 0, units))
    assert not wrong.any(), (message, got[wrong], want[wrong])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_functions_of_one_operand(dtype):
    args = [numbers([*x, *SPECIAL], dtype) for _, _, x, _ in FUNCTIONS.values()]

    def function(*xs):
        return tuple(ours(x) for (ours, *_), x in zip(FUNCTIONS.values(), xs, strict=True))

    for name, x, got in zip(FUNCTIONS, args, run(function, *args), strict=True):
        _, exact, _, units = FUNCTIONS[name]
        with np.errstate(all="ignore"):
            true = 1 / np.sqrt(x.astype("float64")) if name == "rsqrt" else exact(x.astype("f8"))
        assert_within(units if dtype == "float32" else 1, got, true, name)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_quotients_and_powers(dtype):
    values = [*SPECIAL, 41, 123, 1.001, 0.99, 3e38, -2e38, 1e-30, 7.7, 60, -900]
    x, y = (numbers(each.ravel(), dtype) for each in np.meshgrid(values, values))
    root = relax.const(numbers(-0.5, dtype))
    quotient, power, of_root = run(lambda x, y: (x / y, op.power(x, y), op.power(x, root)), x, y)
    x, y = x.astype("float64"), y.astype("float64")
    with np.errstate(all="ignore"):
        assert_within(0 if dtype == "float32" else 1, quotient, x / y)
        assert_within(1, power, x**y)
        assert_within(2, of_root, np.power(x, np.full_like(x, -0.5)))


def test_a_float16_gelu_keeps_its_tail():
    x = np.linspace(-4, 4, 1024).astype("float16")
    wide = x.astype("float64")
    (got,) = run(lambda x: op.astype(op.nn.gelu(op.astype(x, "float32")), "float16"), x)
    assert_within(1, got, wide * np.vectorize(math.erfc)(-wide / math.sqrt(2)) / 2)


def test_a_quotient_by_a_root_is_right_up_to_the_largest_root():
    values = [*SPECIAL, 41, 1681, 3.4e38, 1e-30, 7.7]
    x, y = (numbers(each.ravel(), "float32") for each in np.meshgrid(values, values))
    (quotient,) = run(lambda x, y: x / op.sqrt(y), x, y)
    with np.errstate(all="ignore"):
        assert_within(1, quotient, x.astype("float64") / np.sqrt(y))


def test_a_float64_constant_keeps_all_its_digits():
    constants = 1.234567890123e-20, np.pi / 1000
    results = run(lambda x: tuple(x * relax.const(c, "float64") for c in constants), np.ones(2))
    assert [each[0] for each in results] == list(constants)
