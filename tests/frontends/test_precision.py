"""Half-precision products in a float32 model."""

import numpy as np
import pytest
from tvm import ir, relax
from tvm.relax import op

from fusetir.errors import UsageError
from fusetir.passes.precision.api import with_precision
from fusetir.queries import subexpressions
from tests.frontends.support import assert_same, built, launches, needs_own_importers

pytestmark = needs_own_importers


def randn(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def module(function, *arrays):
    params = [
        relax.Var(f"x{n}", relax.TensorType(a.shape, "float32")) for n, a in enumerate(arrays)
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(function(*params))
        builder.emit_func_output(result)
    return builder.get()


def operand_types(mod):
    calls = (each for each in subexpressions(mod["main"]) if isinstance(each, ir.Call))
    products = (call for call in calls if call.op.name in ("relax.matmul", "relax.nn.conv2d"))
    return [{str(each.ty.dtype) for each in call.args} for call in products]


def block(x, mask):
    """Attention after a spelled-out norm, with a residual and a mask that half cannot hold."""
    centred = x - op.mean(x, -1, True)
    normal = centred / op.sqrt(op.mean(centred * centred, -1, True) + relax.const(1e-12))
    packed = op.matmul(normal, relax.const(randn(32, 96) / 6))
    parts = op.split(op.permute_dims(op.reshape(packed, (32, 6, 16)), [1, 0, 2]), 3)
    scores = op.matmul(parts[0], op.permute_dims(parts[1], [0, 2, 1])) * relax.const(0.25)
    mixed = op.matmul(op.nn.softmax(scores + mask), parts[2])
    merged = op.reshape(op.permute_dims(mixed, [1, 0, 2]), (32, 32))
    return x + op.matmul(merged, relax.const(randn(32, 32) / 6))


@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 0.03), ("bfloat16", 0.06)])
def test_only_products_are_narrow_and_they_reach_tensor_cores(precision, tolerance):
    mask = np.where(np.arange(32) < 20, 0, np.finfo("float32").min).astype("float32")
    args = randn(32, 32) * 1e5, mask
    mod = module(block, *args)
    narrow = with_precision(mod, precision)
    assert operand_types(narrow) == [{precision}] * 4 and operand_types(mod) == [{"float32"}] * 4
    (expected,), (actual,) = built(mod)(*args), built(narrow)(*args)
    assert_same([actual - args[0]], [expected - args[0]], tolerance=tolerance)
    assert not np.array_equal(actual, expected)
    found = [(each.template, each.uses_tensor_cores) for each in launches(narrow)]
    assert found[1:] == [("contraction", True), ("attention", True), ("contraction", True)]


def test_a_convolution_gets_a_narrow_constant():
    x = randn(1, 8, 6, 6)
    mod = module(lambda x: op.nn.conv2d(x, relax.const(randn(8, 8, 3, 3) / 8), padding=1), x)
    narrow = with_precision(mod, "float16")
    (weight,) = (
        each for each in subexpressions(narrow["main"]) if isinstance(each, ir.GenericConst)
    )
    assert str(weight.ty.dtype) == "float16"
    assert_same(built(narrow)(x), built(mod)(x), tolerance=5e-3)


def test_the_attention_operator_reaches_tensor_cores():
    def model(q, w):
        return op.matmul(op.nn.attention(q, q, q), w)

    args = randn(1, 32, 2, 16), randn(16, 32) / 4
    narrow = with_precision(mod := module(model, *args), "float16")
    assert_same(built(narrow)(*args), built(mod)(*args), tolerance=1e-2)
    found = [each.template for each in launches(narrow) if each.uses_tensor_cores]
    assert found == ["attention", "contraction"]


def test_short_sums_and_weights_that_would_overflow_stay_wide():
    def model(positions, x):
        angles = op.matmul(positions, relax.const(randn(1, 16)))
        return angles + op.matmul(x, relax.const(randn(16, 16) * 1e5))

    mod = module(model, randn(16, 1), randn(16, 16))
    assert operand_types(with_precision(mod, "float16")) == [{"float32"}, {"float32"}]
    assert operand_types(with_precision(mod, "bfloat16")) == [{"float32"}, {"bfloat16"}]


def test_a_value_that_is_returned_is_not_rounded():
    def model(x):
        hidden = op.exp(x)
        return relax.Tuple([hidden, op.matmul(hidden, hidden)])

    x = randn(16, 16)
    hidden, _ = built(with_precision(module(model, x), "bfloat16"))(x)
    assert_same([hidden], [np.exp(x)])


def test_a_wrong_request_is_explained():
    mod = module(lambda x: op.matmul(x, x), randn(16, 16))
    assert with_precision(mod, None) is mod and with_precision(mod, "float32") is mod
    with pytest.raises(UsageError, match="no precision 'half'"):
        with_precision(mod, "half")
    with pytest.raises(UsageError, match="before LegalizeOps"):
        with_precision(relax.transform.LegalizeOps()(mod), "float16")
