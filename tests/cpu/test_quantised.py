"""Products unpack quantised weights in their own loads, and get NumPy's values."""

import re

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx
from tvm.relax import op

from fusetir.testing import run_on_cpu
from tests.cpu.support import AVX2, AVX512, NEON, assembly, scheduled
from tests.gpu.support import assert_close, exact, inputs, module, templates
from tests.packings import Packing

Q4 = Packing(dtype="float32")

# The packing, the rows, the columns, the depth, the target. Most sizes fill no vector or group.
CASES = {
    "4 bits": (Packing(), 1, 70, 608, AVX512),
    "4 bits, k first": (Packing(turned=True, dtype="float32"), 3, 70, 608, AVX2),
    "4 bits in bytes": (Packing(4, "uint8", 64, "codes", dtype="float32"), 2, 9, 330, NEON),
    "3 bits": (Packing(3, group=40, zero=3, dtype="float32"), 2, 37, 333, AVX2),
    "3 bits, k first": (Packing(3, group=32, zero=3, turned=True), 5, 37, 333, AVX512),
    "2 bits": (Packing(2, "uint16", 16, "floats", dtype="float32"), 1, 5, 8300, AVX2),
    "8 bits": (Packing(8, "int8", None, 0), 1, 21, 100, AVX2),
    "float8": (Packing(8, "float8_e4m3fn", 32, 0, True, "float32"), 1, 50, 70, AVX2),
}


def specs_of(arrays):
    return [(each.shape, str(each.dtype)) for each in arrays]


def check(function, args, expected, target=AVX2):
    mod = scheduled(module(function, *specs_of(args)), target)
    assert templates(mod) == ["quantised"]
    assert_close(run_on_cpu(mod, args), expected)


@pytest.mark.parametrize("name", CASES)
def test_each_packing_is_one_kernel_with_the_right_values(name):
    packing, rows, n, k, target = CASES[name]
    tensors, (x,) = packing.random(n, k), inputs(((rows, k), packing.dtype))
    check(packing.linear, [x, *tensors], exact(x) @ packing.in_numpy(k, *tensors).T, target)


def test_signed_halves_of_a_byte_with_an_offset_in_one_function():
    def product(x, codes, scales, offsets):
        def weight(i, k):
            byte = codes[i, k // 2].astype("int32")
            code = tirx.Select(k % 2 == 0, byte << 28 >> 28, byte << 24 >> 28)
            return code.astype("float32") * scales[i, k // 16] + offsets[i, k // 16]

        k = te.reduce_axis((0, 96))
        return te.compute((2, 11), lambda r, i: te.sum(x[r, k] * weight(i, k), axis=k))

    x, scales, offsets = inputs((2, 96), (11, 6), (11, 6))
    codes = np.random.default_rng(0).integers(-8, 8, (11, 96), "int8")
    dense = codes * exact(scales).repeat(16, 1) + offsets.repeat(16, 1)
    args = [x, codes[:, ::2] & 15 | codes[:, 1::2] << 4, scales, offsets]
    check(lambda *a: relax.BlockBuilder.current().emit_te(product, *a), args, x @ dense.T)


def test_a_weight_of_zero_hides_a_large_activation():
    """It would not, if the zero point were taken off the sum and not off each code."""
    words, scales = Q4.random(8, 32)
    words[:] = [0x7777_7787, *[0x7777_7777] * 3]
    x = np.full((1, 32), 1e30, "float32")
    x[0, 1] = 1
    check(Q4.linear, [x, words, scales], scales.T)


def constants_of(mod):
    found = []
    relax.analysis.post_order_visit(mod["main"], found.append)
    values = (each.value for each in found if isinstance(each, tvm.ir.Constant))
    return [each for each in values if isinstance(each, tvm.runtime.Tensor)]


def test_constant_weights_stay_packed_and_serve_any_number_of_rows():
    tensors = Q4.random(70, 1088)
    mod = scheduled(module(lambda x: Q4.linear(x, *map(relax.const, tensors)), ("rows", 1088)))
    shapes = sorted(tuple(each.shape) for each in constants_of(mod))
    assert shapes == [(1, 5, 34, 16), (1, 5, 136, 16)]
    main = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    for rows in 1, 3, 8, 70:
        (x,) = inputs((rows, 1088))
        expected = exact(x) @ Q4.in_numpy(1088, *tensors).T
        assert_close([main(tvm.runtime.tensor(x)).numpy()], expected)


def test_both_halves_of_a_gated_layer_are_one_kernel():
    tensors, (x,) = Q4.random(2 * 40, 64), inputs((1, 64))

    def layer(x):
        both = op.split(Q4.linear(x, *map(relax.const, tensors)), 2, axis=1)
        return op.nn.relu(both[0]) * both[1]

    gate, up = np.split(exact(x) @ Q4.in_numpy(64, *tensors).T, 2, axis=1)
    check(layer, [x], np.maximum(gate, 0) * up)


def test_a_field_needs_no_shift_and_no_conversion_of_its_own():
    packing = Packing(turned=True)
    text = assembly(module(packing.linear, ((1, 256), "float16"), *packing.specs(64, 256)), AVX512)
    fields, shifts = (len(re.findall(name, text)) for name in ("vpternlog", "vpsrl"))
    assert fields == 8 * shifts > 0 and "dq2ps" not in text


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_8_bit_floats_are_widened_moved_and_rounded_exactly(dtype):
    every = np.resize(np.arange(256, dtype="uint8"), (131, 270)).view(getattr(ml_dtypes, dtype))
    wide = every.astype("float32")
    steps = np.unique(wide[np.isfinite(wide)])
    ties = (steps[1:] + steps[:-1]) / 2
    near = [ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)]
    x = np.concatenate([steps, *near, [1e-30, 1e9, -np.inf, np.nan]], dtype="float32")

    def function(one, other, x):
        return one.astype("float32"), op.permute_dims(other), x.astype(dtype)

    mod = scheduled(module(function, *specs_of([every, every, x])))
    assert sorted(templates(mod)) == ["map", "map", "transpose"]
    expected = wide, wide.T, x.clip(steps[0], steps[-1]).astype(every.dtype)
    for actual, wanted in zip(run_on_cpu(mod, [every, every, x]), expected, strict=True):
        np.testing.assert_array_equal(actual.astype("float32"), wanted.astype("float32"))
