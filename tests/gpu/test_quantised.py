"""Quantised weights are unpacked inside their product, for any packing and any number of rows."""

import re

import numpy as np
import pytest
import tvm
from tvm import relax, te
from tvm.relax import op

import fusetir
from fusetir.queries import subexpressions
from fusetir.runners.kernels import build_kernels
from fusetir.testing import device_source, run_kernels
from tests.gpu.support import H100, assert_close, exact, inputs, module, templates
from tests.packings import Packing

T4 = tvm.target.Target("nvidia/nvidia-t4", host="llvm")
IN_PAIRS = "fusetir_mask_and_flip"

# With rows, outputs and terms. Most have a ragged edge along each.
CASES = {
    "4 bits": (Packing(), 3, 40, 416),
    "4 bits, turned": (Packing(turned=True), 11, 24, 288),
    "3 bits, a word cut short": (Packing(3, group=40, zero=3), 1, 19, 404),
    "2 bits, zeros as floats": (Packing(2, group=16, zero="floats"), 5, 16, 320),
    "4 bits in bytes, zeros as codes": (Packing(4, "uint8", 128, "codes"), 1, 17, 256),
    "int8 by channel": (Packing(8, "int8", None, 0), 70, 20, 136),
    "bfloat16": (Packing(dtype="bfloat16"), 1, 16, 128),
}


def run_layer(packing, rows, n, k, target=H100):
    """Compares with NumPy, and returns the scheduled module."""
    spec = (rows, k), packing.dtype
    scheduled = fusetir.optimize(target)(module(packing.linear, spec, *packing.specs(n, k)))
    (x,), weights = inputs(spec), packing.random(n, k)
    expected = exact(x) @ packing.in_numpy(k, *weights).T
    assert_close(run_kernels(scheduled, target, [x, *weights]), expected)
    return scheduled


@pytest.mark.parametrize("name", CASES)
def test_tensor_cores_unpack_in_pairs(name):
    scheduled = run_layer(*CASES[name])
    assert templates(scheduled) == ["stream"]
    assert IN_PAIRS in device_source(scheduled, H100)


@pytest.mark.parametrize(
    ("packing", "target"),
    [(Packing(3, group=40, zero=3), T4), (Packing(turned=True, dtype="float32"), H100)],
)
def test_without_tensor_cores_the_weights_are_still_streamed(packing, target):
    assert templates(run_layer(packing, 3, 44, 1004, target)) == ["stream"]


def test_codes_that_a_pair_would_round_are_unpacked_one_by_one():
    scheduled = run_layer(Packing(8, "uint8", 32, 128, dtype="bfloat16"), 1, 16, 128)
    assert IN_PAIRS not in device_source(scheduled, H100)


def signed(pairs, _table, i, j):
    return ((pairs[i, j // 2] << (4 - j % 2 * 4).astype("int8")) >> 4).astype("float16")


def looked_up(pairs, table, i, j):
    return table[(pairs[i, j // 2] >> (j % 2 * 4).astype("int8")) & 15]


@pytest.mark.parametrize("element", [signed, looked_up])
def test_signed_codes_and_codes_that_index_a_table(element):
    def unpack(*tensors):
        return te.compute((16, 512), lambda i, j: element(*tensors, i, j))

    def layer(x, *tensors):
        return op.linear(x, relax.BlockBuilder.current().emit_te(unpack, *tensors))

    specs = ((4, 512), "float16"), ((16, 256), "int8"), ((16,), "float16")
    (x, _, table), (pairs, _) = inputs(*specs), Packing(storage="int8").random(16, 512)
    codes = (pairs[..., None] >> np.array([0, 4]) & 15).reshape(16, 512)
    dense = (codes ^ 8) - 8 if element is signed else exact(table)[codes]
    scheduled = fusetir.optimize(H100)(module(layer, *specs))
    assert_close(run_kernels(scheduled, H100, [x, pairs, table]), exact(x) @ dense.T)
    assert templates(scheduled) == ["stream"]
    assert (IN_PAIRS in device_source(scheduled, H100)) == (element is signed)


@pytest.mark.parametrize("target", [H100, T4])
def test_a_gate_folds_into_the_layer_before(target):
    packing, spec = Packing(), ((2, 256), "float16")

    def gated(*tensors):
        both = relax.BlockBuilder.current().emit(op.split(packing.linear(*tensors), 2, axis=1))
        return op.nn.silu(both[0]) * both[1]

    scheduled = fusetir.optimize(target)(module(gated, spec, *packing.specs(48, 256)))
    x, weights = inputs(spec)[0] / 16, packing.random(48, 256)
    gate, up = np.split(exact(x) @ packing.in_numpy(256, *weights).T, 2, axis=1)
    assert_close(run_kernels(scheduled, target, [x, *weights]), gate / (1 + np.exp(-gate)) * up)
    assert templates(scheduled) == ["stream"]


def any_batch(bound=None):
    packing = Packing()
    mod = module(packing.linear, (("b", "s", 256), "float16"), *packing.specs(32, 256))
    if bound:
        mod["main"] = mod["main"].with_attr("tir_var_upper_bound", {"b": 1, "s": bound})
    return fusetir.optimize(H100)(mod)


def kernels_in(scheduled):
    return len(set(re.findall(r"\w+_kernel\w*", device_source(scheduled, H100))))


def test_one_build_has_a_kernel_for_each_range_of_rows():
    scheduled, weights = any_batch(), Packing().random(32, 256)
    run, dense = build_kernels(scheduled, H100), Packing().in_numpy(256, *weights)
    for shape in (0, 3), (1, 1), (2, 4), (3, 3), (1, 16), (1, 17), (4, 8), (3, 11), (1, 129):
        (x,) = inputs(((*shape, 256), "float16"))
        assert_close(run([x, *weights]), exact(x) @ dense.T)
    assert kernels_in(scheduled) > kernels_in(any_batch(bound=8))


def test_a_declared_bound_leaves_out_the_larger_kernels_but_not_their_sizes():
    scheduled, weights = any_batch(bound=8), Packing().random(32, 256)
    assert kernels_in(scheduled) <= 2
    (x,) = inputs(((2, 9, 256), "float16"))
    expected = exact(x) @ Packing().in_numpy(256, *weights).T
    assert_close(run_kernels(scheduled, H100, [x, *weights]), expected)


def test_constant_weights_stay_packed():
    packing, spec = Packing(), ((1, 256), "float16")
    (x,), weights = inputs(spec), packing.random(32, 256)
    scheduled = fusetir.optimize(H100)(
        module(lambda x: packing.linear(x, *map(relax.const, weights)), spec)
    )
    constants = [e for e in subexpressions(scheduled["main"]) if isinstance(e, tvm.ir.Constant)]
    tensors = (each.ty for each in constants if isinstance(each.ty, relax.TensorType))
    assert sorted(str(each.dtype) for each in tensors) == ["float16", "uint32"]
    assert_close(run_kernels(scheduled, H100, [x]), exact(x) @ packing.in_numpy(256, *weights).T)


@pytest.mark.parametrize("rows", [1, "rows"])
def test_between_two_layers_the_gate_is_stored_and_not_its_halves(rows):
    packing = Packing()

    def feed_forward(x, *weights):
        builder = relax.BlockBuilder.current()
        both = builder.emit(op.split(packing.linear(x, *weights[:2]), 2, axis=1))
        return packing.linear(builder.emit(op.nn.silu(both[0]) * both[1]), *weights[2:])

    specs = ((rows, 2048), "float16"), *packing.specs(11264, 2048), *packing.specs(2048, 5632)
    main = fusetir.optimize(H100)(module(feed_forward, *specs))["main"].script()
    assert ', 5632), dtype="float16")' in main
    assert ', 11264), dtype="float16")' not in main


def test_a_symbolic_sum_may_be_shorter_than_its_split():
    packing = Packing(group=1 << 20, dtype="float32")

    def layer(x, *weights):
        builder, terms = relax.BlockBuilder.current(), x.ty.shape.values[1] * 8
        dense = builder.emit_te(lambda w, s: packing.in_te(w.shape[1] * 8, w, s), *weights)
        return op.linear(builder.emit(op.reshape(x, (4, terms))), dense)

    specs = (4, "words", 8), ((64, "words"), "uint32"), (64, 1)
    scheduled = fusetir.optimize(H100)(module(layer, *specs))
    (x,), weights = inputs(specs[0], words=5), packing.random(64, 40)
    assert templates(scheduled)[0] == "split"
    expected = exact(x).reshape(4, 40) @ packing.in_numpy(40, *weights).T
    assert_close(run_kernels(scheduled, H100, [x, *weights]), expected)


def test_a_constant_table_at_constant_indices_is_still_folded():
    table, indices = (relax.const(a) for a in inputs((169, 3), ((49, 49), "int32")))
    mod = module(lambda x: x + op.take(table, indices, axis=0), (49, 49, 3))
    assert "int32" not in fusetir.optimize(H100)(mod)["main"].script()
