"""Products and attention on tensor cores, run with the instructions emulated."""

from dataclasses import replace

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax
from tvm.relax import op

import fusetir
from fusetir.backends.measurements import Measurements
from fusetir.codegen import ptx
from fusetir.testing import KernelFault, build_kernels, compile_kernels, device_source
from tests.gpu.support import (
    H100,
    assert_close,
    check,
    check_against_cpu,
    conv,
    exact,
    inputs,
    module,
    softmax,
    templates,
)

quickly = settings(max_examples=14, derandomize=True, deadline=None, database=None)
halves = st.sampled_from(["float16", "bfloat16"])
F16 = "float16"


def linear(x, w):
    return op.matmul(x, op.permute_dims(w))


@pytest.mark.parametrize("flip_left", [False, True])
@pytest.mark.parametrize("flip_right", [False, True])
@pytest.mark.parametrize("m, k, n", [(1500, 72, 1400), (600, 264, 720), (40, 32, 24)])
def test_every_tile_and_transposition(m, k, n, flip_left, flip_right):
    def ours(x, w):
        x, w = op.permute_dims(x) if flip_left else x, op.permute_dims(w) if flip_right else w
        return op.nn.relu(op.matmul(x, w))

    def theirs(x, w):
        return np.maximum((x.T if flip_left else x) @ (w.T if flip_right else w), 0)

    shapes = (k, m) if flip_left else (m, k), (n, k) if flip_right else (k, n)
    assert check(ours, theirs, *((shape, F16) for shape in shapes)) == ["contraction"]


@quickly
@given(
    st.sampled_from([1, 3]),
    st.sampled_from([1, 2]),
    st.sampled_from([3, 8, 20]),
    st.booleans(),
    halves,
)
def test_convolutions(window, stride, channels, channels_last, dtype):
    pad = window // 2

    def ours(x, w):
        layouts = {"data_layout": "NHWC", "kernel_layout": "OHWI"} if channels_last else {}
        return op.nn.conv2d(x, w, stride, pad, out_dtype="float32", **layouts).astype(dtype)

    def theirs(x, w):
        if not channels_last:
            return conv(x, w, stride, pad)
        return conv(x.transpose(0, 3, 1, 2), w.transpose(0, 3, 1, 2), stride, pad).transpose(
            0, 2, 3, 1
        )

    shapes = (2, channels, 12, 10), (40, channels, window, window)
    shapes = [(n, h, w, c) if channels_last else (n, c, h, w) for n, c, h, w in shapes]
    check(ours, theirs, *((shape, dtype) for shape in shapes))


@pytest.mark.parametrize(
    ("image", "filters", "window", "stride"),
    [
        ((1, 64, 9, 9), 40, 3, 1),
        ((2, 96, 40, 40), 136, 3, 2),
        ((1, 160, 7, 7), 24, 3, 1),
        ((4, 32, 64, 64), 16, 3, 1),
        ((1, 3, 40, 36), 24, 7, 2),
        ((1, 24, 12, 12), 24, 5, 1),
        ((2, 16, 16, 16), 32, 4, 4),
    ],
)
def test_slices_that_follow_a_window_hold_each_term_once(image, filters, window, stride):
    specs = (image, F16), ((filters, image[1], window, window), F16)
    check(
        lambda x, w: op.nn.conv2d(x, w, stride, window // 2, out_dtype="float32"),
        lambda x, w: conv(x, w, stride, window // 2),
        *specs,
    )


def test_a_padded_image_is_gathered_without_a_branch_for_each_element():
    specs = ((8, 28, 56, 56), F16), ((32, 28, 3, 3), F16)  # These channels stay first.
    mod = module(lambda x, w: op.nn.conv2d(x, w, padding=1), *specs)
    (kernel,) = compile_kernels(fusetir.optimize(H100)(mod), H100)
    assert kernel.stack_bytes == 0
    assert kernel.sass is None or 4 * kernel.sass.count(" BRA ") < kernel.sass.count(" LDG.")


def test_the_first_of_two_products_that_meet_is_stored_rounded():
    def gated(x, gate, up):
        gate, up = (op.matmul(x, w, out_dtype="float32").astype(F16) for w in (gate, up))
        return op.nn.silu(gate) * up

    mod = module(gated, ((256, 128), F16), *[((128, 512), F16)] * 2)
    scheduled = fusetir.optimize(H100)(mod)
    assert templates(scheduled) == ["contraction"] * 2
    assert "float32" not in scheduled["main"].script()


def test_activations_between_convolutions_with_constant_weights_are_stored_channels_last():
    first, second = inputs(((32, 16, 3, 3), F16), ((24, 32, 3, 3), F16))

    def ours(x):
        hidden = op.nn.relu(op.nn.conv2d(x, relax.const(first), padding=1))
        return op.nn.conv2d(hidden, relax.const(second), 2, 1)

    def theirs(x):
        return conv(np.maximum(conv(x, exact(first), 1, 1), 0), exact(second), 2, 1)

    spec = (2, 16, 10, 12), F16
    assert check(ours, theirs, spec) == ["contraction"] * 2
    main = fusetir.optimize(H100)(module(ours, spec))["main"].script()
    assert "R.Tensor((2, 10, 12, 32)" in main
    assert "R.Tensor((2, 32, 10, 12)" not in main


def test_dequantisation_folds_into_the_loads():
    used = check(
        lambda x, w, scale: linear(x, op.astype(w, F16) * scale),
        lambda x, w, scale: x @ (w * scale).T,
        ((24, 96), F16),
        ((80, 96), "int8"),
        ((80, 1), F16),
    )
    assert used == ["stream"]


def attention(q, k, v, mask=None):
    scores = op.matmul(q, op.permute_dims(k, [0, 1, 3, 2])) * relax.const(0.5, str(q.ty.dtype))
    if mask is not None and str(mask.ty.dtype) == "bool":
        scores = op.where(mask, scores, relax.const(-np.inf, str(q.ty.dtype)))
    elif mask is not None:
        scores += mask
    return op.matmul(op.nn.softmax(scores), v)


def attention_in_numpy(q, k, v, mask=None):
    scores = q @ k.swapaxes(2, 3) * 0.5
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    return softmax(scores, -1) @ v


@pytest.mark.parametrize("dtype", [F16, "bfloat16", "float32"])
@settings(quickly, max_examples=7)
@given(
    st.sampled_from([1, 7, 64, 100]),
    st.sampled_from([5, 64, 77, 200]),
    st.sampled_from([32, 40, 64, 80, 128]),
    st.sampled_from([None, "bool", "added"]),
    st.booleans(),
)
def test_attention(dtype, queries, keys, head, mask, symbolic):
    m, n = ("m", "n") if symbolic else (queries, keys)
    specs = [((2, 3, length, head), dtype) for length in (m, n, n)]
    specs += [((2, 1, m, n), "bool" if mask == "bool" else dtype)] if mask else []
    assert check(attention, attention_in_numpy, *specs, m=queries, n=keys) == ["attention"]


def test_grouped_heads_share_their_keys():
    used = check(
        lambda q, k, v: attention(q, op.repeat(k, 3, 1), op.repeat(v, 3, 1)),
        lambda q, k, v: attention_in_numpy(q, k.repeat(3, 1), v.repeat(3, 1)),
        ((1, 6, 30, 64), F16),
        *[((1, 2, 90, 64), F16)] * 2,
    )
    assert used == ["attention"]


@pytest.mark.parametrize("causal", [None, "TopLeft"])
def test_the_attention_operator(causal):
    def theirs(*qkv):
        mask = np.tri(70, dtype=bool) if causal else None
        return attention_in_numpy(*(x.swapaxes(1, 2) for x in qkv), mask).swapaxes(1, 2)

    def ours(q, k, v):
        return op.nn.attention(q, k, v, scale=tvm.tirx.FloatImm("float32", 0.5), causal_mask=causal)

    assert check(ours, theirs, *[((2, 70, 3, 32), F16)] * 3) == ["attention"]


@pytest.mark.parametrize("dtype", [F16, "float32"])
def test_one_query_against_a_cache_of_any_length(dtype):
    specs = ((1, 4, 1, 64), dtype), *[((1, 4, "n", 64), dtype)] * 2, ((1, 4, 1, "n"), "bool")
    scheduled = fusetir.optimize(H100)(module(attention, *specs))
    assert templates(scheduled) == ["split", "column"]
    run = build_kernels(scheduled, H100)
    for n in 1, 45, 1500:
        args = inputs(*specs, n=n)
        args[3][0, 0], args[3][0, 1, 0, : n - 1], args[3][0, 1, 0, -1] = False, False, True
        with np.errstate(invalid="ignore"):
            assert_close(run(args), attention_in_numpy(*map(exact, args)))
    assert_close(run(inputs(*specs, n=0)), np.zeros((1, 4, 1, 64)))


def test_weights_that_are_also_an_output_are_not_hidden_in_one_kernel():
    def both(q, k, v):
        weights = relax.BlockBuilder.current().emit(op.nn.softmax(op.matmul(q, k)))
        return weights, op.matmul(weights, v)

    def theirs(q, k, v):
        return [softmax(q @ k, -1), softmax(q @ k, -1) @ v]

    assert "attention" not in check(both, theirs, *[((32, 32), F16)] * 3)


@pytest.mark.parametrize("dtype", [F16, "bfloat16"])
def test_the_machine_code_has_the_instructions_and_no_spills(dtype):
    def function(x, w, q):
        return linear(x, w), attention(q, q, q)

    specs = ((4096, 768), dtype), ((3072, 768), dtype), ((8, 12, 512, 128), dtype)
    for kernel in compile_kernels(fusetir.optimize(H100)(module(function, *specs)), H100):
        assert kernel.stack_bytes == 0
        assert kernel.sass is None or all(op in kernel.sass for op in ("HMMA", "LDGSTS", "LDSM"))


@pytest.mark.parametrize(("rows", "columns"), [(64, 688), (4096, 2000)])
def test_a_tile_that_hangs_over_the_edge_keeps_its_totals_in_registers(rows, columns):
    mod = module(linear, ((rows, 256), F16), ((columns, 256), F16))
    (kernel,) = compile_kernels(fusetir.optimize(H100)(mod), H100)
    assert kernel.stack_bytes == 0


def strided_convolution(x, w):
    return op.nn.relu(op.nn.conv2d(x, w, strides=2, padding=1))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        pytest.param(op.matmul, [(2361, 2489), (2489, 820)], id="few blocks on each processor"),
        pytest.param(
            strided_convolution, [(8, 416, 32, 32), (128, 416, 3, 3)], id="parts cut the window"
        ),
    ],
)
def test_a_tile_that_is_short_of_registers_spills_nothing(function, shapes):
    mod = module(function, *((shape, F16) for shape in shapes))
    kernels = compile_kernels(fusetir.optimize(H100)(mod), H100)
    assert {kernel.stack_bytes for kernel in kernels} == {0}


def test_older_gpus_get_the_register_tiled_kernel():
    turing = tvm.target.Target("nvidia/nvidia-t4", host="llvm")
    specs = ((40, 64), F16), ((48, 64), F16)
    assert check(linear, lambda x, w: x @ w.T, *specs, target=turing) == ["contraction"]
    heads = [((1, 2, 20, 32), F16)] * 3
    assert check(attention, attention_in_numpy, *heads, target=turing) == ["attention"]
    assert "mma" not in device_source(fusetir.optimize(turing)(module(linear, *specs)), turing)


def test_the_runner_notices_a_missing_wait(monkeypatch):
    monkeypatch.setattr(ptx, "wait_for_copies", lambda code, pending: None)
    specs = ((40, 64), F16), ((48, 64), F16)
    run = build_kernels(fusetir.optimize(H100)(module(linear, *specs)), H100, use_gpu=False)
    with pytest.raises(KernelFault):
        run(inputs(*specs))


@pytest.fixture
def padded_first(monkeypatch):
    def ranked(_self, _kernel, offer):
        candidates = sorted(offer.candidates, key=lambda each: (not each.padding, -each.split))
        return replace(offer, candidates=tuple(candidates))

    monkeypatch.setattr(Measurements, "ranked", ranked)


@pytest.mark.parametrize(
    ("left", "right", "is_turned"),
    [((34, 4099), (40, 4099), False), ((2, 36, "k"), ("k", 67), True)],
    ids=["along the sum, which is split", "symbolic, and along the columns"],
)
def test_operands_are_right_when_their_lines_are_padded(left, right, is_turned, padded_first):
    ours, theirs = (op.matmul, np.matmul) if is_turned else (op.linear, lambda x, w: x @ w.T)
    used = check(ours, theirs, (left, F16), (right, F16), k=43)
    assert used[0] in ("map", "siblings") and used[1] == ("contraction" if is_turned else "split")


@pytest.mark.parametrize("channels, groups", [(35, 1), (60, 2)])
def test_a_convolutions_channels_are_padded(channels, groups, padded_first):
    def function(x, w):
        layouts = {"data_layout": "NHWC", "kernel_layout": "OHWI"}
        return op.nn.conv2d(x, w, strides=(1, 2), padding=1, groups=groups, **layouts)

    specs = ((4, 11, 12, channels), F16), ((22, 3, 3, channels // groups), F16)
    assert "siblings" in check_against_cpu(module(function, *specs), inputs(*specs))


def test_a_large_product_with_an_odd_sum_is_padded():
    scheduled = fusetir.optimize(H100)(module(op.linear, ((2048, 771), F16), ((1024, 771), F16)))
    assert templates(scheduled) == ["siblings", "contraction"]
