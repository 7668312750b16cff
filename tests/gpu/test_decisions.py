"""What is decided for an H100, in the printed form. Nothing runs: these hold the kernels' speed.

If a change to the prices moves one of these, check that the new choice is no slower before
accepting it.
"""

import textwrap

import pytest
from tvm.relax import op

from fusetir.backends.gpu.backend import GpuBackend
from fusetir.backends.gpu.device import Device
from fusetir.ir.printer import format_steps
from fusetir.passes.stages import Stages
from tests.gpu.support import H100, module

BACKEND = GpuBackend(Device.of(H100))


def half(*shape):
    return shape, "float16"


def planned(function, *specs):
    kernels = Stages(module(function, *specs), H100).grouping.kernels
    return [kernel for group in kernels.values() for kernel in group]


def assert_partition(function, specs, expected):
    assert format_steps(planned(function, *specs)) == textwrap.dedent(expected).strip()


def test_two_reshapes_cancel_inside_a_map():
    def function(x):
        return op.exp(op.reshape(op.reshape(x, (6, 2, 4)) + op.reshape(x, (6, 2, 4)), (48,)))

    (kernel,) = planned(function, (4, 12))
    assert format_steps([kernel.flattened()]).splitlines()[1:] == [
        "  gv.flat[i] = exp(x0.flat[i] + x0.flat[i])"
    ]


def test_a_residual_is_stored_by_the_kernel_of_its_norm():
    def function(x, y):
        total = x + y
        return total, total * op.rsqrt(op.sum(total * total, [1], keepdims=True))

    assert_partition(
        function,
        [(4096, 768)] * 2,
        """
        for i < 4096, j < 768:
          t0 = x0[i, j] + x1[i, j]
          lv[i, j] = t0
          t1 = x0[i, k] + x1[i, k]
          t2 = sum(t1 * t1 for k < 768)
          lv4[i, j] = t0 * rsqrt(t2)
        """,
    )


def test_an_activation_stays_with_its_product_and_out_of_the_next():
    def function(x, up, down):
        return op.matmul(op.nn.relu(op.matmul(x, up)), down)

    assert_partition(
        function,
        [(512, 256), (256, 1024), (1024, 256)],
        """
        for i < 512, j < 1024:
          t0 = sum(x0[i, k] * x1[k, j] for k < 256)
          lv1[i, j] = max(t0, 0)

        for i < 512, j < 256:
          t0 = sum(lv1[i, k] * x2[k, j] for k < 1024)
          gv[i, j] = t0
        """,
    )


def test_padding_after_a_pool_is_not_stored():
    def function(x, w):
        return conv(op.nn.max_pool2d(x, 2, 2, layout="NHWC"), w)

    assert len(planned(function, half(8, 112, 112, 64), half(64, 3, 3, 64))) == 2


def test_reductions_over_different_axes_stay_apart():
    def function(x):
        return op.sum(x - op.max(x, [0], keepdims=True), [1])

    assert_partition(
        function,
        [(2048, 2048)],
        """
        for i < 2048:
          t0 = max(x0[j, i] for j < 2048, from -inf)
          lv[0, i] = t0

        for i < 2048:
          t0 = sum(x0[i, j] - lv[0, j] for j < 2048)
          gv[i] = t0
        """,
    )


def linear(x, w):
    return op.matmul(x, op.permute_dims(w))


def attention(q, k, v):
    return op.matmul(op.nn.softmax(op.matmul(q, op.permute_dims(k, [0, 2, 1]))), v)


def conv(x, w):
    return op.nn.conv2d(x, w, padding=1, data_layout="NHWC", kernel_layout="OHWI")


CHOICES = [
    (op.add, [half(8192, 3072)] * 2, "map steps=2 lanes=8"),
    (op.permute_dims, [(4096, 4096)], "transpose side=64"),
    (op.nn.softmax, [half(49152, 512)], "row members=16 teams=8 lanes=8"),
    (op.nn.softmax, [(256, 50257)], "row members=512 teams=1 lanes=4"),
    (lambda x: op.nn.softmax(x, 1), [(8, 256, 4096)], "column members=32 teams=8 lanes=4"),
    (lambda x: op.sum(x, [0]), [(16384, 1024)], "column members=64 teams=8 lanes=4 split=8"),
    (lambda x: op.sum(x, [1]), [(2, "n")], "row members=1024 teams=1 lanes=1 split=16"),
    (linear, [half(1, 4096), half(11008, 4096)], "row members=128 teams=1 lanes=8"),
    (
        linear,
        [half(4096, 768), half(3072, 768)],
        "tensor-contraction rows=128 columns=128 depth=64 warps=4 teams=1 exchanges=0 stages=3",
    ),
    (
        linear,
        [half(1024, 768), half(768, 768)],
        "tensor-contraction rows=64 columns=96 depth=64 warps=8 teams=2 exchanges=1 stages=5",
    ),
    (op.matmul, [(256, 768), (768, 4096)], "contraction rows=64 columns=128"),
    (
        conv,
        [half(32, 56, 56, 64), half(64, 3, 3, 64)],
        "tensor-contraction rows=128 columns=64 depth=64 warps=4 teams=1 exchanges=0 stages=3",
    ),
    (attention, [half(96, 512, 64)] * 3, "tensor-attention queries=128 keys=64 stages=2"),
]


@pytest.mark.parametrize("function, specs, expected", CHOICES, ids=[each[-1] for each in CHOICES])
def test_the_chosen_candidate(function, specs, expected):
    (kernel,) = planned(function, *specs)
    assert str(BACKEND.offer(kernel).best) == expected
