"""Kernels for WebGPU are valid and right in the types that WGSL lacks, and keep to its limits."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.script import tirx as T

import fusetir
from fusetir.runners import webgpu
from fusetir.testing import device_source, run_kernels, run_on_cpu
from tests.gpu.support import assert_close, check, inputs, module, softmax, templates

WEBGPU = tvm.target.Target("webgpu", host="llvm")
RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def wgpu():
    """One device for all, since each takes a second to open. With none, nothing is built."""
    with pytest.MonkeyPatch.context() as patch:
        device = webgpu.open_device()
        patch.setattr(webgpu, "open_device", lambda: device)
        yield


def run(function, *args):
    mod = module(function, *((arg.shape, str(arg.dtype)) for arg in args))
    return run_kernels(fusetir.optimize(WEBGPU)(mod), WEBGPU, args)


def compute(shape, element, *tensors):
    """A call of a PrimFunc whose result is `element(*tensors, *position)`."""

    def define(*placeholders):
        names = list("ijk"[: len(shape)])
        return te.compute(shape, lambda *at: element(*placeholders, *at), varargs_names=names)

    return relax.BlockBuilder.current().call_te(define, *tensors)


def of_every_size(dtype, count):
    """Integers with any number of significant bits, and neither 0 nor -1."""
    limits = np.iinfo(dtype)
    values = RANDOM.integers(limits.min, limits.max, count, dtype, endpoint=True)
    values >>= RANDOM.integers(0, limits.bits, count).astype(dtype)
    return np.where((values == 0) | (values == -1), 3, values).astype(dtype)


@pytest.mark.parametrize("dtype", ["int64", "uint64", "int8"])
def test_integers_that_wgsl_lacks_are_exact(wgpu, dtype):
    a, b = of_every_size(dtype, 999), of_every_size(dtype, 999)
    distance = RANDOM.integers(0, np.iinfo(dtype).bits, 999).astype(dtype)

    def function(a, b, distance):
        mixed = op.bitwise_xor(op.left_shift(a * b - b, distance), op.right_shift(a, distance))
        divided = op.floor_divide(a, b) + op.floor_mod(a, b) * op.maximum(a, b)
        return mixed, divided, op.astype(a, "float32"), op.sum(a)

    mixed = ((a * b - b) << distance) ^ (a >> distance)
    expected = mixed, a // b + a % b * np.maximum(a, b), a.astype("float32"), a.sum(dtype=dtype)
    for got, want in zip(run(function, a, b, distance), expected, strict=True):
        np.testing.assert_array_equal(got, want)


def test_masks_and_positions_of_a_symbolic_size(wgpu):
    def function(x, mask, ids):
        picked = op.where(mask, op.take(x, ids, 1), relax.const(-np.inf))
        large = relax.const(2**30, "int64")
        steps = op.arange(x.ty.shape[0], dtype="int64") * large
        steps += op.where(op.less(op.min(x, 1), relax.const(2.0)), large, -large) * large
        return op.less(x, op.sum(x, 1, keepdims=True)), op.argmax(picked, 1) + steps, picked

    def reference(x, mask, ids):
        picked = np.where(mask, x[:, ids], -np.inf)
        steps = np.arange(len(x)) * 2**30 + 2**60
        return x < x.sum(1, keepdims=True), picked.argmax(1) + steps, picked

    check(function, reference, ("n", 7), (("n", 5), "bool"), ((5,), "int64"), target=WEBGPU, n=301)


def test_a_scatter_into_bools_keeps_their_neighbours(wgpu):
    flags, places = RANDOM.random(1001) < 0.5, RANDOM.permutation(1001)[:300]
    (actual,) = run(op.scatter_elements, flags, places, ~flags[places])
    flags[places] ^= True
    np.testing.assert_array_equal(actual, flags)


def test_floats_at_their_edges(wgpu):
    x = np.float32([0, -0.0, 1, -1, 2, -2.5, 1e-8, 0.3, 30, np.inf, -np.inf, np.nan])
    e4m3 = np.arange(256, dtype="uint8").view(ml_dtypes.float8_e4m3fn)
    e5m2 = e4m3.view(ml_dtypes.float8_e5m2)
    third = np.float32(1 / 3)

    def function(x, y, e4m3, e5m2):
        exact = op.mod(x, y), x * relax.const(third), op.isnan(x)
        return op.power(x, y), *exact, op.astype(e4m3, "float32"), op.astype(e5m2, "float32")

    power, *exact = run(function, x, x[:, None], e4m3, e5m2)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(power, x ** x[:, None], rtol=1e-4)
        expected = np.fmod(x, x[:, None]), x * third, np.isnan(x), e4m3, e5m2
    for got, want in zip(exact, expected, strict=True):
        np.testing.assert_array_equal(got, want.astype(got.dtype))


def test_functions_that_tvm_does_not_write_for_wgsl(wgpu):
    def negated_half(x, _):
        bits = tirx.reinterpret("uint16", x.astype("float16")) ^ tirx.const(2**15, "uint16")
        return tirx.reinterpret("float16", bits)

    elements = (
        lambda x, _: tirx.log1p(x * 1e-6) * 1e6,
        lambda x, _: tirx.log10(tirx.exp10(x) + 2),
        lambda x, y: tirx.copysign(tirx.hypot(x, y), y),
        tirx.atan2,
        negated_half,
    )

    def function(*args):
        return tuple(compute((50,), lambda x, y, i, f=f: f(x[i], y[i]), *args) for f in elements)

    def reference(x, y):
        length = np.copysign(np.hypot(x, y), y)
        return np.log1p(x * 1e-6) * 1e6, np.log10(10**x + 2), length, np.arctan2(x, y), -x

    check(function, reference, (50,), (50,), target=WEBGPU)


def test_a_loop_that_runs_as_written_has_exact_integers_and_may_return(wgpu):
    @T.prim_func(private=True, s_tir=True)
    def count_digits(X: T.Buffer((40,), "int64"), Y: T.Buffer((40,), "int32")):
        for i in range(40):
            Y[i] = 0
        for i in range(40):
            if X[i] == 0:
                return 0
            while X[i] >> T.Cast("int64", Y[i]) > 0:
                Y[i] = Y[i] + 1

    def function(x):
        callee = relax.BlockBuilder.current().add_func(count_digits, "count_digits")
        return relax.call_tir(callee, [x], relax.TensorType((40,), "int32"))

    x = np.abs(of_every_size("int64", 40))
    x[30] = 0
    with pytest.warns(RuntimeWarning, match="on one GPU thread"):
        (digits,) = run(function, x)
    assert digits.tolist() == [int(each).bit_length() for each in x[:30]] + [0] * 10


def test_a_layer_of_four_bit_weights_in_float16(wgpu):
    def weight(words, scales, n, k):
        code = words[n, k // 8] >> (k % 8 * 4).astype("uint32") & tirx.const(15, "uint32")
        return (code.astype("float16") - tirx.const(7, "float16")) * scales[n, k // 32]

    def function(x, words, scales):
        return op.nn.softmax(op.linear(x, compute((40, 128), weight, words, scales)))

    def reference(x, words, scales):
        codes = (words[..., None] >> np.arange(0, 32, 4) & 15).reshape(40, 128)
        return softmax(x @ ((codes - 7) * scales.repeat(32, 1)).T, 1)

    specs = ((2, 128), "float16"), ((40, 16), "uint32"), ((40, 4), "float16")
    x, _, scales = inputs(*specs)
    args = [x / 16, RANDOM.integers(0, 2**32, (40, 16), "uint32"), scales]
    assert check(function, reference, *specs, args=args, target=WEBGPU)[0] == "stream"


def test_a_grid_that_the_runtime_folds_and_pads_writes_nothing_more(wgpu):
    length = 65537 * 16

    @T.prim_func(private=True, s_tir=True)
    def negate_all_but_the_end(X: T.Buffer((length + 64,), "float32")):
        for i in range(length):
            X[i] = -X[i]

    def function(x):
        callee = relax.BlockBuilder.current().add_func(negate_all_but_the_end, "negate")
        return relax.call_tir_inplace(callee, [x], 0, x.ty)

    one_thread = tvm.target.Target({"kind": "webgpu", "max_num_threads": 1}, host="llvm")
    (x,) = inputs((length + 64,))
    scheduled = fusetir.optimize(one_thread)(module(function, x.shape))
    (actual,) = run_kernels(scheduled, one_thread, [x])
    np.testing.assert_array_equal(actual, np.concatenate([-x[:length], x[length:]]))


def with_many_tensors(*tensors):
    def weighted(*args):
        *terms, i, j = args
        k = te.reduce_axis((0, 3), "k")
        return te.sum(sum(term[i, k] * (n + j) for n, term in enumerate(terms)), k)

    return op.concat(list(tensors), 1), compute((4, 2), weighted, *tensors)


@pytest.fixture(scope="module")
def twelve_inputs():
    mod = module(with_many_tensors, *[(4, 3)] * 12)
    return mod, fusetir.optimize(WEBGPU)(mod)


def test_no_kernel_binds_more_than_eight_tensors(twelve_inputs):
    _, scheduled = twelve_inputs
    kernels = device_source(scheduled, WEBGPU).split("@compute")
    assert max(kernel.count("var<storage") for kernel in kernels) == 8
    assert len(templates(scheduled)) == 4


def test_a_stage_that_is_cut_up_computes_the_same(wgpu, twelve_inputs):
    (mod, scheduled), args = twelve_inputs, inputs(*[(4, 3)] * 12)
    assert_close(run_kernels(scheduled, WEBGPU, args), run_on_cpu(mod, args))


def test_the_stores_of_a_stage_that_is_cut_up_still_read_before_any_writes(wgpu):
    names = "abcdefghi"
    parameters = ", ".join(f'{name}: T.Buffer((5,), "float32")' for name in names)
    lines = [f"@T.prim_func(private=True, s_tir=True)\ndef rotate({parameters}):"]
    lines += ["    for k in range(5):", "        first = a[k]"]
    lines += [f"        {to}[k] = {of}[k]" for to, of in itertools.pairwise(names)]
    rotate = tvm.script.from_source("\n".join([*lines, "        i[k] = first"]))

    def function(*tensors):
        callee = relax.BlockBuilder.current().add_func(rotate, "rotate")
        return relax.call_tir_inplace(callee, tensors, list(range(9)), [t.ty for t in tensors])

    args = inputs(*[(5,)] * 9)
    np.testing.assert_array_equal(run(function, *args), np.roll(args, -1, 0))


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (op.exp, "float64", "no float64.*'x0'.*Use float32"),
        (lambda x: op.astype(x, "float8_e4m3fn"), "float32", "rounds a number to it"),
        (lambda x: op.argsort(x, dtype="int64"), "float32", "no int64.*'argsort'.*Use int32"),
    ],
    ids=["float64", "float8", "TVM's own kernel"],
)
def test_a_type_that_cannot_be_had_is_refused_with_a_remedy(function, dtype, message):
    with pytest.raises(fusetir.FusionError, match=message):
        fusetir.optimize(WEBGPU)(module(function, ((8,), dtype)))


def test_verify_runs_the_kernels_under_wgpu(wgpu):
    verdict = fusetir.verify(module(lambda x: op.argmax(x, 1), (5, 40)), WEBGPU, inputs((5, 40)))
    assert verdict and "under wgpu" in verdict.message, verdict
