"""The template for sliding windows: what it takes, what it leaves, and that it is right."""

import pytest
from tvm import relax
from tvm.relax.op import nn

import fusetir
from fusetir.testing import check_races, compile_kernels, opencl_target, run_on_cpu
from tests.gpu.support import (
    H100,
    assert_close,
    check,
    check_against_cpu,
    conv,
    exact,
    inputs,
    module,
    templates,
)


def half(*shape):
    return shape, "float16"


def depthwise(**options):
    return lambda x, w: nn.conv2d(x, w, groups=2, **options)


WINDOWS = {
    "unpadded": (depthwise(), half(1, 2, 11, 24), half(2, 1, 5, 5)),
    "strided and dilated": (
        depthwise(strides=(2, 3), dilation=(3, 2), padding=(1, 2, 0, 3)),
        *((1, 2, 13, 31), (2, 1, 3, 5)),
    ),
    "symbolic": (depthwise(padding=2), half("n", 2, "h", "w"), half(2, 1, 5, 5)),
    "two channels in a group": (depthwise(padding=1), half(1, 4, 9, 28), half(2, 2, 3, 3)),
    "taken a line at a time": (depthwise(padding=5), (4, 2, 96, 96), (2, 1, 11, 11)),
    "causal": (
        lambda x, w: nn.silu(nn.conv1d(x, w, padding=(8, 0), groups=2)),
        *(half(1, 2, 200), half(2, 1, 9)),
    ),
    "a block that spans filters": (depthwise(padding=3), half(5, 2, 14, 14), half(2, 1, 7, 7)),
    "channels last": (
        lambda x, w: nn.conv2d(x, w, padding=1, groups=64, data_layout="NHWC"),
        *(half("n", 9, "w", 64), half(64, 1, 3, 3)),
    ),
    "odd channels last": (
        lambda x: nn.max_pool2d(x, 5, 2, 2, layout="NHWC"),
        half(2, 11, 13, 33),
    ),
    "maximum": (lambda x: nn.max_pool2d(x, 5, 2, 2), half(1, 2, 11, 32)),
    "mean": (lambda x: nn.avg_pool2d(x, 5, 1, 2), half(1, 2, 9, 16)),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_overlapping_windows(name):
    function, *specs = WINDOWS[name]
    args = inputs(*specs, n=2, h=9, w=19)
    assert check_against_cpu(module(function, *specs), args) == ["window"]


@pytest.mark.parametrize(
    "pool",
    [lambda x: nn.max_pool2d(x, 4, 4), lambda x: nn.max_pool2d(x, 4, 4, layout="NHWC")],
    ids=["channels first", "channels last"],
)
def test_windows_that_do_not_overlap_are_left(pool):
    assert "window" not in templates(fusetir.optimize(H100)(module(pool, (2, 16, 16, 16))))


def test_a_depthwise_layer_between_products_keeps_its_channels_last():
    weights = inputs(half(16, 8, 1, 1), half(16, 1, 5, 5), half(8, 16, 1, 1))
    widening, filters, narrowing = map(relax.const, weights)

    def block(x):
        wide = nn.conv2d(nn.conv2d(x, widening), filters, padding=2, groups=16)
        return nn.conv2d(wide, narrowing)

    def in_numpy(x):
        first, second, third = map(exact, weights)
        return conv(conv(conv(x, first), second, pad=2, groups=16), third)

    spec = half(2, 8, 12, 12)
    assert check(block, in_numpy, spec) == ["contraction", "window", "contraction"]
    functions = fusetir.optimize(H100)(module(block, spec)).functions.values()
    (window,) = (f for f in functions if "window" in f.attrs.get("fusetir.templates", ()))
    shapes = {tuple(map(int, param.shape)) for param in window.params}
    assert shapes == {(2, 12, 12, 16), (5, 5, 1, 16)}


def test_patches_that_overhang_the_image_touch_nothing_beyond_it():
    specs, opencl = ((1, 2, 11, 23), (2, 1, 5, 5)), opencl_target(H100)
    mod, args = module(depthwise(), *specs), inputs(*specs)
    scheduled = fusetir.optimize(opencl)(mod)
    assert templates(scheduled) == ["window"]
    assert_close(check_races(scheduled, opencl, args), run_on_cpu(mod, args))


def test_a_large_patch_stays_in_registers():
    specs = half(32, 96, 56, 56), half(96, 1, 7, 7)
    mod = module(lambda x, w: nn.gelu(nn.conv2d(x, w, padding=3, groups=96)) + x, *specs)
    scheduled = fusetir.optimize(H100)(mod)
    assert templates(scheduled) == ["window"]
    assert [kernel.stack_bytes for kernel in compile_kernels(scheduled, H100)] == [0]
