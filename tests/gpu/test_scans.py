"""Running sums and products, against NumPy."""

import numpy as np
import pytest
import tvm
from tvm.relax import op
from tvm.script import tirx as T

import fusetir
from fusetir.testing import build_kernels, check_races, opencl_target, run_kernels
from tests.gpu.support import H100, assert_close, check, inputs, module, schedule, templates


def exclusive(running, x, axis, identity):
    shifted = np.roll(running(x, axis), 1, axis)
    np.moveaxis(shifted, axis, 0)[:1] = identity
    return shifted


@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [
        ((300, 7), 1, ["scan"]),
        ((2, 41000), -1, ["split", "scan"]),
        ((5, 6, 7), None, ["scan"]),
    ],
)
def test_a_scan_takes_in_its_neighbours(shape, axis, expected):
    found = check(lambda x: op.abs(op.cumsum(x * x, axis)), lambda x: np.cumsum(x * x, axis), shape)
    assert found == expected


@pytest.mark.parametrize(("shape", "axis"), [((2, "n", 8), 1), (("b", "n"), 1)])
def test_one_build_serves_every_length(shape, axis):
    spec = shape, "int32"
    scheduled = fusetir.optimize(H100)(module(lambda x: op.cumsum(x, axis, exclusive=True), spec))
    run = build_kernels(scheduled, H100)
    for n in 0, 1, 4096, 4500:
        (x,) = inputs(spec, b=3, n=n)
        assert_close(run([x]), exclusive(np.cumsum, x, axis, 0))


def test_a_running_sum_times_a_running_product():
    def both(x):
        return op.cumsum(x, 1) * op.cumprod(op.exp(x), 1)

    assert check(both, lambda x: x.cumsum(1) * np.exp(x).cumprod(1), (5, 40)) == ["scan"]


def test_halves_are_added_up_in_float32():
    ones = np.ones((1, 3000), "float16")
    check(lambda x: op.cumsum(x, 1), lambda x: x.cumsum(1), (ones.shape, "float16"), args=[ones])


def test_a_consumer_that_reads_the_totals_in_another_order_does_not_add_them_up_again():
    def shares(x):
        totals = op.cumsum(op.exp(x), 1)
        return op.flip(totals, 1) / op.strided_slice(totals, [1], [59], [60])

    def reference(x):
        totals = np.exp(x).cumsum(1)
        return totals[:, ::-1] / totals[:, -1:]

    assert check(shares, reference, (4, 60)) == ["scan", "map"]


def test_a_hand_written_recurrence_from_a_start_of_its_own():
    @T.prim_func(s_tir=True)
    def offsets(counts: T.Buffer((99,), "int32"), starts: T.Buffer((100,), "int32")):
        for i in range(100):
            starts[i] = T.if_then_else(i == 0, 7, counts[i - 1] + starts[i - 1])

    def body(x):
        callee = tvm.relax.BlockBuilder.current().add_func(offsets, "offsets")
        return tvm.relax.call_tir(callee, (x,), tvm.relax.TensorType((100,), "int32"))

    (counts,) = inputs(((99,), "int32"))
    scheduled = schedule(module(body, ((99,), "int32")))
    assert_close(run_kernels(scheduled, H100, [counts]), np.r_[7, counts].cumsum())
    assert templates(scheduled) == ["scan"]


@pytest.mark.parametrize(("shape", "axis"), [((3, 150), 1), ((70, 4), 0)])
def test_threads_without_shuffles_do_not_race(shape, axis):
    spec = shape, "bool"
    target, (flags,) = opencl_target(H100), inputs(spec)
    scheduled = fusetir.optimize(target)(module(lambda x: op.cumsum(x, axis, "int32"), spec))
    assert_close(check_races(scheduled, target, [flags]), flags.cumsum(axis))
    assert templates(scheduled) == ["scan"]


def test_on_the_cpu():
    (x,) = inputs((3, 50, 4))
    model = fusetir.compile(
        module(lambda x: op.cumprod(op.exp(x), 1, exclusive=True), (3, "n", 4)), "llvm"
    )
    assert_close([model(x)], exclusive(np.cumprod, np.exp(x.astype("float64")), 1, 1))


def test_the_running_sum_of_a_scalar_is_itself():
    check(lambda x: op.cumsum(x, 0), lambda x: x, ())
