"""No product or convolution is priced far above its twin, whose sizes are rounded up."""

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from tvm.relax import op

import fusetir
from tests.gpu.support import H100, module

MOST_OF_ITS_TWIN = 2
# Shrinking would only walk to the limit, which takes minutes.
phases = Phase.explicit, Phase.generate
quickly = settings(max_examples=20, derandomize=True, deadline=None, database=None, phases=phases)
rows = st.integers(1, 64) | st.integers(65, 8192)
widths = st.integers(100, 8192)
channels = st.integers(3, 512)
batches, windows = st.sampled_from([1, 8]), st.sampled_from([1, 3, 5])


def aligned(size, step=16):
    return -(-size // step) * step


def price(function, *shapes):
    mod = module(function, *((shape, "float16") for shape in shapes))
    functions = fusetir.explain(mod, H100).functions
    return sum(each.seconds for f in functions for k in f.launches for each in k.candidates[:1])


def permutes(image, weight):
    mod = module(lambda x, w: op.nn.conv2d(x, w, padding=1), image, weight)
    return any("transpose" in f.operators for f in fusetir.explain(mod, H100).functions)


@quickly
@given(rows, widths, widths, st.booleans())
@example(4096, 3072, 769, True)
@example(512, 50257, 768, False)
@example(3, 4096, 4095, True)
def test_a_product(m, n, k, is_linear):
    def price_at(m, n, k):
        if is_linear:
            return price(op.linear, (m, k), (n, k))
        return price(op.matmul, (m, k), (k, n))

    assert price_at(m, n, k) <= MOST_OF_ITS_TWIN * price_at(*map(aligned, (m, n, k)))


@settings(quickly, max_examples=8)
@given(batches, channels, channels, st.integers(7, 60), windows, st.integers(1, 2))
@example(8, 512, 512, 7, 3, 1)
def test_a_convolution(batch, inputs, outputs, side, window, stride):
    def price_at(inputs, outputs, side):
        return price(
            lambda x, w: op.nn.conv2d(x, w, strides=stride, padding=window // 2),
            (batch, inputs, side, side),
            (outputs, inputs, window, window),
        )

    twin = price_at(aligned(inputs), aligned(outputs), aligned(side, 8))
    assert price_at(inputs, outputs, side) <= MOST_OF_ITS_TWIN * twin


@pytest.mark.parametrize(("inputs", "outputs", "is_permuted"), [(74, 52, True), (512, 512, False)])
def test_a_small_image_has_its_channels_last_if_its_weight_is_small(inputs, outputs, is_permuted):
    specs = ((1, inputs, 7, 7), "float16"), ((outputs, inputs, 3, 3), "float16")
    assert permutes(*specs) == is_permuted


@pytest.mark.parametrize(
    ("batch", "outputs", "is_permuted"), [(32, 200, True), (1, 200, False), (64, 16, False)]
)
def test_an_image_of_few_channels_has_them_last_if_it_meets_many_filters(
    batch, outputs, is_permuted
):
    specs = ((batch, 20, 40, 40), "float16"), ((outputs, 20, 3, 3), "float16")
    assert permutes(*specs) == is_permuted


def test_a_window_is_unrolled_only_where_its_offsets_become_constants():
    specs = ((2, 28, 56, 56), "float16"), ((128, 28, 3, 3), "float16")
    mod = module(lambda x, w: op.nn.conv2d(x, w, padding=1), *specs)
    (function,) = fusetir.explain(mod, H100).functions
    tiles = [each.tile for each in function.launches[0].candidates]
    unrolled = [tile for tile in tiles if "period" in tile]
    assert all(t["run"] == t["depth"] or t["period"] * t["run"] % 9 == 0 for t in unrolled)


def test_many_narrow_copies_lose_to_padding():
    specs = ((1400, 2170), "float16"), ((256, 2170), "float16")
    (function,) = fusetir.explain(module(op.linear, *specs), H100).functions
    assert len(function.launches) == 2


def test_a_large_weight_that_is_read_once_is_split_and_not_copied():
    specs = ((24, 8191), "float16"), ((8191, 8191), "float16")
    explanation = fusetir.explain(module(op.linear, *specs), H100)
    assert explanation.functions[0].launches[0].candidates[0].split > 1
    assert explanation.after.bytes_moved < 1.2 * 8191 * 8191 * 2
