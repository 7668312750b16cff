"""Each template, over drawn shapes, axes and types, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm.relax import op

from tests.gpu.support import check, normalised, softmax

quickly = settings(max_examples=12, derandomize=True, deadline=None, database=None)
floats = st.sampled_from(["float32", "float16", "bfloat16", "float64"])
numbers = floats | st.sampled_from(["int32", "int8", "int64", "uint16"])


def extents(*values):
    return st.sampled_from(values)


def hidden(shape, axis):
    """The shape with one extent left to run time, unless `axis` is None; and that extent."""
    if axis is None:
        return tuple(shape), {}
    axis %= len(shape)
    return (*shape[:axis], "n", *shape[axis + 1 :]), {"n": shape[axis]}


symbolic_axes = st.none() | st.integers(0, 3)
REDUCTIONS = {
    "sum": (lambda x, a: op.sum(x, a), lambda x, a: x.sum(a)),
    "max": (lambda x, a: op.max(x, a), lambda x, a: x.max(a)),
    "variance": (lambda x, a: op.variance(x, a), lambda x, a: x.var(a)),
    "argmin": (lambda x, a: op.argmin(x, a[0]), lambda x, a: x.argmin(a[0])),
    "softmax": (lambda x, a: op.nn.softmax(x, a[0]), lambda x, a: softmax(x, a[0])),
    "centre": (
        lambda x, a: x - op.mean(x, a, keepdims=True),
        lambda x, a: x - x.mean(a, keepdims=True),
    ),
}


def check_reduction(name, shape, axes, dtype, symbolic=None):
    ours, theirs = REDUCTIONS[name]
    spec, sizes = hidden(shape, symbolic)
    return check(lambda x: ours(x, list(axes)), lambda x: theirs(x, axes), (spec, dtype), **sizes)


@quickly
@given(st.lists(extents(1, 2, 3, 8, 17, 40), min_size=1, max_size=3), numbers, symbolic_axes)
def test_map(shape, dtype, symbolic):
    spec, sizes = hidden(shape, symbolic)
    used = check(
        lambda x, y: op.concat([x * y + x, op.flip(x, 0)], -1),
        lambda x, y: np.concatenate([x * y + x, x[::-1]], -1),
        (spec, dtype),
        (spec[-1:], dtype),
        **sizes,
    )
    assert used == ["map"]


def test_map_with_several_steps_and_a_ragged_end():
    assert check(lambda x: op.exp(x), np.exp, (1499, 1451)) == ["map"]


@quickly
@given(extents(1, 3), extents(12, 33, 64, 130), extents(16, 31, 72), numbers, symbolic_axes)
def test_transpose(batch, height, width, dtype, symbolic):
    (b, h, w), sizes = hidden((batch, height, width), symbolic)
    used = check(
        lambda x, y: op.permute_dims(x, [0, 2, 1]) + y,
        lambda x, y: x.transpose(0, 2, 1) + y,
        ((b, h, w), dtype),
        ((w, h), dtype),
        **sizes,
    )
    # At these small sizes, odd lines may be cheaper without shared memory.
    assert used == ["transpose"] or (used == ["map"] and height % 2)


def test_transpose_of_merged_axes_in_large_squares():
    used = check(
        lambda x: op.permute_dims(x, [0, 2, 3, 1]),
        lambda x: x.transpose(0, 2, 3, 1),
        ((4, 72, 60, 66), "float16"),
    )
    assert used == ["transpose"]


@pytest.mark.parametrize("name", REDUCTIONS)
@settings(quickly, max_examples=6)
@given(extents(1, 5, 37), extents(9, 32, 100, 768, 1031, 5000), floats, symbolic_axes)
def test_row(name, rows, length, dtype, symbolic):
    used = check_reduction(name, (rows, length), (1,), dtype, symbolic)
    assert used == ["row"] or used[0] == "split"


@pytest.mark.parametrize("name", REDUCTIONS)
@settings(quickly, max_examples=6)
@given(extents(1, 3), extents(2, 7, 32, 300), extents(2, 24, 67, 256), floats, symbolic_axes)
def test_column(name, outer, length, inner, dtype, symbolic):
    used = check_reduction(name, (outer, length, inner), (1,), dtype, symbolic)
    assert used == ["column"] or used[0] == "split"


@settings(quickly, max_examples=20)
@given(st.lists(extents(1, 2, 5, 12), min_size=1, max_size=4), st.data(), floats, symbolic_axes)
def test_any_subset_of_reduced_axes(shape, data, dtype, symbolic):
    axes = data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))
    name = data.draw(st.sampled_from(["sum", "max", "variance", "centre"]))
    assert "plain" not in check_reduction(name, shape, tuple(sorted(axes)), dtype, symbolic)


@settings(quickly, max_examples=6)
@given(
    st.sampled_from([((2, 70_001), (1,)), ((40_000, 12), (0,)), ((50, 3, 1500), (0, 2))]),
    st.sampled_from(["sum", "max", "variance"]),
    st.sampled_from(["float32", "float64"]),
)
def test_split(problem, name, dtype):
    assert check_reduction(name, *problem, dtype)[0] == "split"


def test_split_argmin_keeps_positions():
    assert check_reduction("argmin", (2, 70_001), (1,), "float32")[0] == "split"


@pytest.mark.parametrize("shape, axis", [((70, 40_001), 1), ((40, 2000, 64), 1)])
@pytest.mark.parametrize("name", ["softmax", "norm"])
def test_rows_too_long_for_registers_take_one_pass(name, shape, axis):
    def norm(x):
        centred = x - op.mean(x, [axis], keepdims=True)
        return centred * op.rsqrt(op.mean(centred * centred, [axis], keepdims=True))

    # Far from 0, where a difference of two large sums would lose every digit.
    x = np.random.default_rng(0).normal(40, 3, shape).astype("float32")
    if name == "norm":
        used = check(norm, lambda x: normalised(x, axis, 0), shape, args=[x])
    else:
        used = check(lambda x: op.nn.softmax(x, axis), lambda x: softmax(x, axis), shape, args=[x])
    assert len(used) == 1


@settings(quickly, max_examples=20)
@given(
    st.tuples(extents(1, 3), extents(4, 33, 130), extents(5, 16, 72), extents(8, 47, 128)),
    st.booleans(),
    st.booleans(),
    floats | st.just("int32"),
    symbolic_axes,
)
def test_contraction(shape, flip_left, flip_right, dtype, symbolic):
    (b, m, k, n), sizes = hidden(shape, symbolic)

    def ours(x, w, bias):
        x = op.permute_dims(x, [0, 2, 1]) if flip_left else x
        return op.matmul(x, op.permute_dims(w) if flip_right else w) + bias

    def theirs(x, w, bias):
        return (x.transpose(0, 2, 1) if flip_left else x) @ (w.T if flip_right else w) + bias

    shapes = (b, k, m) if flip_left else (b, m, k), (n, k) if flip_right else (k, n), (n,)
    used = check(ours, theirs, *((each, dtype) for each in shapes), **sizes)
    after_padding = used[used[0] in ("map", "siblings") :]
    assert after_padding in (["contraction"], ["stream"]) or after_padding[0] == "split"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_contraction_with_few_tiles_is_split(dtype):
    assert check(op.matmul, np.matmul, ((20, 3000), dtype), ((3000, 40), dtype))[0] == "split"


@quickly
@given(extents(5, 9, 14), extents(2, 3, 4), floats)
def test_windows_whose_bounds_vary(size, out, dtype):
    def theirs(x):
        spans = [slice(i * size // out, -(-(i + 1) * size // out)) for i in range(out)]
        means = [[x[..., rows, columns].mean((2, 3)) for columns in spans] for rows in spans]
        return np.array(means).transpose(2, 3, 0, 1)

    check(lambda x: op.nn.adaptive_avg_pool2d(x, out), theirs, ((2, 3, size, size), dtype))
