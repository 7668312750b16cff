"""Scatters with repeated indices, against NumPy's updates in order."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op
from tvm.script import tirx as T

import fusetir
from fusetir.reading import sorting
from fusetir.testing import build_kernels, run_kernels
from tests.gpu.support import H100, assert_close, inputs, module, schedule, templates

pytestmark = pytest.mark.filterwarnings("error:Part of .* runs as written")

REDUCTIONS = {
    "update": lambda _, new: new,
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "mean": lambda old, new: (old + new) / 2,
}


def in_order(data, places, updates, reduction):
    result = data.copy()
    for place, update in zip(places, updates, strict=True):
        result[tuple(place)] = REDUCTIONS[reduction](result[tuple(place)], update)
    return result


def indices(shape, extent, dtype="int64"):
    return np.random.default_rng(1).integers(-extent, extent, shape).astype(dtype)


def run(function, *args):
    scheduled = fusetir.optimize(H100)(module(function, *((a.shape, str(a.dtype)) for a in args)))
    assert "serial" not in templates(scheduled)
    return run_kernels(scheduled, H100, args)


@pytest.mark.parametrize(("count", "reduction"), [(9, "mul"), (150, "add"), (40, "min")])
def test_scatter_nd_gives_the_bits_of_the_loop(count, reduction):
    data, updates = inputs((3, 4, 6), (count, 6))
    places = indices((count, 2), 3)
    (result,) = run(lambda *xs: op.scatter_nd(*xs, reduction), data, places, updates)
    np.testing.assert_array_equal(result, in_order(data, places, updates, reduction))


@pytest.mark.parametrize(("axis", "reduction"), [(0, "update"), (-1, "mean")])
def test_scatter_elements_with_fewer_updates_than_rows(axis, reduction):
    data, updates = inputs((25, 30), (20, 21))
    chosen = indices(updates.shape, 7, "int32")
    places = np.indices(updates.shape)
    places[axis] = chosen
    expected = in_order(data, places.reshape(2, -1).T, updates.ravel(), reduction)
    found = run(lambda *xs: op.scatter_elements(*xs, axis, reduction), data, chosen, updates)
    np.testing.assert_array_equal(found[0], expected)


def test_index_put_with_indices_that_broadcast():
    data, values = inputs((5, 6), (8, 4))
    rows, columns = indices((8, 1), 5), indices((4,), 6)
    places = np.stack(np.broadcast_arrays(rows, columns), -1).reshape(-1, 2)
    found = run(lambda x, i, j, v: op.index_put(x, (i, j), v, True), data, rows, columns, values)
    expected = in_order(data, places, values.ravel(), "add")
    np.testing.assert_array_equal(found[0], expected)


def test_the_gradient_of_an_embedding_for_any_number_of_tokens(monkeypatch):
    # Short runs, so that every pass of the sort has several to merge.
    monkeypatch.setattr(sorting, "OPEN_RUNS", (8, 32, 128))
    specs = (2, "n", 3), (11, 3), ((2, "n"), "int32")
    mod = module(lambda *xs: op.grad.take_backward(*xs, axis=0), *specs)
    built = build_kernels(fusetir.optimize(H100)(mod), H100)
    for n in 0, 3, 701:
        gradient, table, _ = inputs(*specs, n=n)
        # Most are padding, which fills several chunks.
        tokens = np.where(indices((2, n), 9) < 6, 4, indices((2, n), 11)[::-1]).astype("int32")
        expected = np.zeros(table.shape)
        np.add.at(expected, tokens, gradient)
        assert_close(built([gradient, table, tokens]), expected)


def test_a_hand_written_histogram_skips_what_its_condition_does(monkeypatch):
    monkeypatch.setattr(sorting, "MOST_COMPARISONS", 0)

    @T.prim_func(s_tir=True)
    def histogram(values: T.Buffer((1100,), "int32"), counts: T.Buffer((2, 40), "int32")):
        for sign, i in T.grid(2, 40):
            counts[sign, i] = 0
        for i in range(1100):
            if values[i] >= 0:
                counts[0, values[i]] += 1
            elif values[i] > -30:
                counts[1, -values[i]] += 1

    def body(x):
        callee = relax.BlockBuilder.current().add_func(histogram, "histogram")
        return relax.call_tir(callee, (x,), relax.TensorType((2, 40), "int32"))

    values = indices(1100, 1000, "int32").clip(max=37)
    scheduled = schedule(module(body, ((1100,), "int32")))
    kept = values[values >= 0], -values[(values < 0) & (values > -30)]
    expected = np.stack([np.bincount(each, minlength=40) for each in kept])
    assert_close(run_kernels(scheduled, H100, [values]), expected)


def test_the_last_of_a_few_updates_wins_and_one_out_of_range_is_dropped():
    data, updates = inputs((4, 3), (4, 3))
    (result,) = run(op.scatter_nd, data, np.array([[4], [1], [-3], [-5]]), updates)
    np.testing.assert_array_equal(result, in_order(data, [[1]], updates[2:3], "update"))
