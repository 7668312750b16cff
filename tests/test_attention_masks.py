"""Attention skips the keys that a mask of positions hides, and its results stay the same."""

import math

import numpy as np
import pytest
from tvm import relax, te, tirx
from tvm.relax import op

import fusetir
from fusetir.analysis.anatomy import Anatomy
from fusetir.analysis.bands import find_band
from fusetir.backends.choice import backend_for
from fusetir.backends.schedule import plan_schedule
from fusetir.ir.index import Index
from fusetir.passes.scheduling.selection import read_program
from fusetir.passes.stages import Stages
from fusetir.testing import run_kernels, run_on_cpu
from tests.cpu.support import AVX2
from tests.gpu.support import H100, assert_close, exact, inputs, module, softmax, templates
from tests.gpu.test_attention import F16, F32, emit_var, number

QUERIES, KEYS = 70, 150


def chosen(sees, blank=-math.inf):
    """One PrimFunc that masks the scores, as PyTorch's `is_causal` arrives."""

    def compute(scores):
        hidden = tirx.const(blank, scores.dtype)
        return te.compute(scores.shape, lambda *at: tirx.Select(sees(*at[-2:]), scores[at], hidden))

    return lambda scores: relax.BlockBuilder.current().emit_te(compute, scores)


def added(blank, diagonal=1):
    return lambda s: s + op.triu(op.full(s.ty.shape.values[-2:], number(blank, s)), diagonal)


def multiplied(s):
    ones = op.tril(op.ones(s.ty.shape.values[-2:], s.ty.dtype))
    return s + (number(1, s) - ones) * number(-1e30, s)


def compared(sees, blank=-math.inf):
    """From `arange`, which leaves a constant if the sizes are known."""

    def mask(scores):
        i, j = (op.arange(0, n, 1, "int64") for n in scores.ty.shape.values[-2:])
        return op.where(sees(op.expand_dims(i, 1), j), scores, number(blank, scores))

    return mask


def recent(i, j):
    return op.logical_and(i >= j, i - j < relax.const(20, "int64"))


def attention(mask):
    def function(q, k, v, *others):
        k, v = (op.repeat(x, int(q.ty.shape[0]) // int(k.ty.shape[0]), 0) for x in (k, v))
        scores = emit_var(op.matmul(q, op.permute_dims(k, [0, 2, 1])) * number(0.5, q))
        return op.matmul(op.nn.softmax(mask(scores, *others)), v)

    return function


def in_numpy(sees, blank, q, k, v):
    q, k, v = (exact(x).repeat(len(q) // len(x), 0) for x in (q, k, v))
    i, j = np.ogrid[: q.shape[1], : k.shape[1]]
    with np.errstate(invalid="ignore"):
        return softmax(np.where(sees(i, j), q @ k.mT / 2, blank), -1) @ v


def band_of(function, *specs):
    fused, _ = Stages(module(function, *specs), H100).fusion
    kernels = (f for f in fused.functions.values() if isinstance(f, tirx.PrimFunc))
    schedules = (plan_schedule(read_program(f), backend_for(H100)) for f in kernels)
    found = (Anatomy(step).attention for each in schedules for step in each.partition.steps)
    return find_band(next(filter(None, found)))


SPECS = (1, QUERIES, 8), (1, KEYS, 8), (1, KEYS, 8)
BANDS = {
    "causal": (chosen(lambda i, j: j <= i), lambda i, j: j <= i),
    "the future": (chosen(lambda i, j: tirx.Not(j <= i + 3)), lambda i, j: j > i + 3),
    "both sides": (chosen(lambda i, j: tirx.abs(i - j) < 9), lambda i, j: abs(i - j) < 9),
    "chunks": (chosen(lambda i, j: (i // 24).equal(j // 24)), lambda i, j: i // 24 == j // 24),
    "strided": (chosen(lambda i, j: 3 * j < 5 * i + 4), lambda i, j: 3 * j < 5 * i + 4),
    "a prefix": (chosen(lambda i, j: tirx.any(j <= i, j < 30)), lambda i, j: (j <= i) | (j < 30)),
    "added": (added(-math.inf, 81), lambda i, j: j <= i + 80),
    "multiplied": (multiplied, lambda i, j: j <= i),
    "a constant": (compared(recent), lambda i, j: (i >= j) & (i - j < 20)),
}


@pytest.mark.parametrize(("mask", "sees"), BANDS.values(), ids=BANDS)
def test_a_range_of_queries_reaches_just_the_keys_that_it_sees(mask, sees):
    band, visible = band_of(attention(mask), *SPECS), sees(*np.ogrid[:QUERIES, :KEYS])
    for first, last in (0, 0), (0, 15), (20, 27), (47, 48), (64, 69):
        ends, rows = (Index.of(first), Index.of(last)), visible[first : last + 1]
        seen = np.flatnonzero(rows.any(0))
        assert [n.constant for n in band.reach(*ends)] == [seen[0], seen[-1] + 1]
        start, stop = (n.constant for n in band.interior(*ends))
        assert rows[:, start : max(stop, start)].all()
        assert start < stop or first < last


def test_a_mask_that_a_score_could_make_up_for_hides_nothing():
    def padded(scores, padding):
        return added(-3e38)(scores) + padding

    assert band_of(attention(added(-1e9)), *SPECS) is None
    assert band_of(attention(padded), *SPECS, (KEYS,)) is None


@pytest.mark.parametrize(("target", "dtype"), [(H100, F16), (H100, F32), (AVX2, F32)])
def test_hidden_keys_are_not_read_and_rows_with_no_key_are_as_unfused(target, dtype):
    def late(i, j):
        return j <= i - 40

    lowest = float(np.finfo(dtype).min)
    masks = compared(recent), chosen(late), chosen(late, lowest)
    specs = [((heads, n, 16), dtype) for heads, n in ((3, 203), (1, 330), (1, 330))]

    def each(*args):
        return tuple(attention(mask)(*args[3 * n : 3 * n + 3]) for n, mask in enumerate(masks))

    mod = fusetir.optimize(target, schedule=True)(module(each, *specs * len(masks)))
    assert templates(mod).count("attention") == len(masks)
    q, k, v = inputs(*specs)
    poisoned = v.copy()
    poisoned[:, -1] = np.nan
    args = [q, k, poisoned, q, k, poisoned, q, k, v]
    # The first 40 rows are NaN under the second mask, and the mean of all values under the third.
    expected = [
        in_numpy(lambda i, j: (i >= j) & (i - j < 20), -math.inf, q, k, v),
        in_numpy(late, -math.inf, q, k, v),
        in_numpy(late, lowest, q, k, v),
    ]
    results = run_on_cpu(mod, args) if target is AVX2 else run_kernels(mod, target, args)
    assert_close(results, expected)


def test_a_cache_is_read_up_to_a_length_that_is_in_a_tensor():
    def filled(scores, length):
        keys = op.arange(0, scores.ty.shape[2], 1, "int64")
        return op.where(keys < length, scores, number(-math.inf, scores))

    specs = ((4, 1, 16), F16), ((1, "n", 16), F16), ((1, "n", 16), F16), ((), "int64")
    mod = fusetir.optimize(H100)(module(attention(filled), *specs))
    q, k, v, _ = inputs(*specs, n=300)
    expected = in_numpy(lambda _, j: j < 100, -math.inf, q, k, v)
    v[:, 128:] = np.nan
    assert_close(run_kernels(mod, H100, [q, k, v, np.array(100)]), expected)
