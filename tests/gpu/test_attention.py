"""Attention is one kernel however it is spelled, and gives what that spelling gives."""

import math

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

import fusetir
from fusetir.testing import build_kernels, run_kernels, run_on_cpu
from tests.gpu.support import H100, assert_close, check, exact, inputs, module, softmax, templates

F16, F32 = "float16", "float32"
LOWEST = float(np.finfo(F32).min)


def number(value, like):
    return relax.const(value, str(emit(like).ty.dtype))


def emit(value):
    return relax.BlockBuilder.current().normalize(value)


def elementwise(function):
    def compute(x):
        return te.compute(x.shape, lambda *at: function(x[at]))

    return lambda x: relax.BlockBuilder.current().emit_te(compute, emit_var(x))


def emit_var(value):
    return relax.BlockBuilder.current().emit(value)


exp2, log2 = elementwise(tirx.exp2), elementwise(tirx.log2)


def dots(q, k):
    return emit_var(op.matmul(q, op.permute_dims(k, [0, 2, 1])))


def peak(x):
    return emit_var(op.max(x, -1, True))


def total(x):
    return emit_var(op.sum(x, -1, True))


def masked(x, keep, blank=-math.inf):
    return emit_var(op.where(keep, x, number(blank, x)))


def powers(s):
    return emit_var(op.exp(s - peak(s)))


def as_pytorch_decomposes_it(q, k, v, keep):
    dtype, root = emit(q).ty.dtype, relax.const(0.42, F32)
    q, k, v = (op.astype(x, F32) for x in (q, k, v))
    s = dots(q * root, k * root)
    s = emit_var(s + op.where(keep, number(0, s), number(-math.inf, s)))
    lives = op.astype(op.logical_not(op.equal(s, number(-math.inf, s))), "int8")
    weights = emit_var(op.nn.softmax(s))
    is_dead = op.logical_not(op.astype(peak(lives), "bool"))
    return op.astype(op.matmul(op.where(is_dead, op.zeros_like(weights), weights), v), dtype)


def as_onnx_exports_it(q, k, v, keep):
    weights = emit_var(op.nn.softmax(masked(dots(q, k), keep)))
    return op.matmul(op.where(op.isnan(weights), number(0, q), weights), v)


def divided_at_the_end(q, k, v, keep):
    e = powers(masked(dots(q, k), keep))
    return op.matmul(e, v) / total(e)


def with_a_reciprocal(q, k, v, keep):
    e = powers(masked(dots(q, k), keep, -1e4))
    return op.matmul(e * (number(1, q) / total(e)) * number(1, q), v)


def with_an_epsilon(q, k, v, keep):
    s = masked(dots(q, k), keep)
    e = emit_var(op.exp(s - op.maximum(peak(s), number(-1e4, s))))
    return op.matmul(e, v) / (total(e) + number(0.5, q))


def in_base_two_and_scaled_inside(q, k, v, keep):
    s = masked(dots(q, k), keep, LOWEST)
    e = exp2((s - peak(s)) * number(3, s))
    return op.matmul(e / total(e), v)


def with_log_sum_exp(q, k, v, keep):
    s = masked(dots(q, k) / number(4, q), keep)
    m = peak(s)
    return op.matmul(exp2(s - (m + log2(total(exp2(s - m))))), v)


def with_log_softmax(q, k, v, keep):
    return op.matmul(op.exp(op.nn.log_softmax(masked(dots(q, k), keep))), v)


def soft_capped_with_no_maximum(q, k, v, keep):
    e = emit_var(op.exp(masked(op.tanh(dots(q, k) / number(5, q)) * number(5, q), keep)))
    return op.matmul(e / total(e), v)


def masked_after_the_exponential(q, k, v, keep):
    e = masked(powers(dots(q, k)), keep, 0)
    return op.matmul(e / total(e), v)


def normalised_twice(q, k, v, keep):
    weights = masked(op.nn.softmax(dots(q, k)), keep, 0)
    return op.matmul(weights / total(weights), v)


def multiplied_by_a_mask(q, k, v, keep):
    e = emit_var(powers(dots(q, k)) * (op.astype(keep, emit(q).ty.dtype) * number(3, q)))
    return op.matmul(e / total(e), v)


def multiplied_and_with_an_epsilon(q, k, v, keep):
    e = emit_var(powers(dots(q, k)) * op.astype(keep, F32))
    return op.matmul(e / (total(e) + number(0.5, q)), v)


def masked_after_the_division(q, k, v, keep):
    return op.matmul(masked(op.nn.softmax(dots(q, k)), keep, 0), v)


def with_the_maximum_tested(q, k, v, keep):
    s = masked(dots(q, k), keep)
    mean = op.matmul(op.nn.softmax(s), v)
    return op.where(op.less(peak(s), number(-1e4, s)), number(7, s), mean)


def in_mixed_precision(q, k, v, keep):
    s = op.matmul(q, op.permute_dims(k, [0, 2, 1]), out_dtype=F32)
    s = op.astype(op.astype(s, F16) * number(0.25, q), F32)
    weights = op.astype(op.nn.softmax(masked(s, keep, LOWEST)), F16)
    return op.astype(op.matmul(weights, v, out_dtype=F32), F16)


def across_the_queries(q, k, v, _keep):
    return op.matmul(op.nn.softmax(dots(q, k), 1), v)


def run(spellings, dtype, queries, keys):
    """One module with them all, compared with the graph as it is written."""
    specs = [((2, n, 16), dtype) for n in (queries, keys, keys)] + [((queries, keys), "bool")]
    args = inputs(*specs)
    args[3][0] = False
    args[3][1, : keys // 2] = False

    def everything(*params):
        return tuple(f(*params[4 * i : 4 * i + 4]) for i, f in enumerate(spellings))

    mod, args = module(everything, *specs * len(spellings)), args * len(spellings)
    scheduled = fusetir.optimize(H100)(mod)
    assert_close(run_kernels(scheduled, H100, args), run_on_cpu(mod, args))
    return scheduled


def test_every_spelling_is_one_kernel_and_agrees_on_a_row_that_is_all_masked():
    spellings = [
        as_onnx_exports_it,
        with_a_reciprocal,
        in_base_two_and_scaled_inside,
        with_log_sum_exp,
        with_log_softmax,
        soft_capped_with_no_maximum,
        masked_after_the_exponential,
        masked_after_the_division,
        normalised_twice,
        multiplied_and_with_an_epsilon,
        with_the_maximum_tested,
    ]
    assert templates(run(spellings, F32, 20, 40)) == ["attention"] * len(spellings)


def test_half_precision_reaches_the_tensor_cores():
    spellings = [
        as_pytorch_decomposes_it,
        divided_at_the_end,
        multiplied_by_a_mask,
        in_mixed_precision,
    ]
    scheduled = run(spellings, F16, 20, 40)
    assert templates(scheduled) == ["attention"] * len(spellings)
    kernels = (f for f in scheduled.functions.values() if isinstance(f, tirx.PrimFunc))
    assert all("mma.sync" in kernel.script() for kernel in kernels)


def test_few_queries_share_out_their_keys():
    used = templates(run([as_pytorch_decomposes_it, with_an_epsilon], F32, 4, 2100))
    assert used.count("split") == 2
    assert "contraction" not in used


def of_a_cache(q, k, v):
    """The queries of each head of the cache are rows of one matrix."""
    return op.matmul(op.nn.softmax(dots(q, k)), v)


def test_one_build_decodes_any_batch_and_queries_against_any_length():
    specs = [(("b", n, 16), F16) for n in ("m", "n", "n")]
    scheduled = fusetir.optimize(H100)(module(of_a_cache, *specs))
    assert "partial" in scheduled.script()
    run = build_kernels(scheduled, H100)
    for batch, queries, length in (1, 1, 1), (2, 5, 200), (20, 1, 70), (1, 9, 70):
        args = inputs(*specs, b=batch, m=queries, n=length)
        q, k, v = map(exact, args)
        assert_close(run(args), softmax(q @ k.mT, -1) @ v)


def test_heads_of_256_are_one_kernel_on_tensor_cores_alone():
    def reference(q, k, v):
        return softmax(q @ k.mT, -1) @ v

    shapes = (1, 40, 256), (1, 40, 256), (1, 40, 200)
    assert check(of_a_cache, reference, *((shape, F16) for shape in shapes)) == ["attention"]
    assert "attention" not in templates(fusetir.optimize(H100)(module(of_a_cache, *shapes)))


def test_a_softmax_along_the_queries_is_no_attention():
    mod = module(across_the_queries, *[(2, 20, 16)] * 3, ((20, 20), "bool"))
    assert "attention" not in templates(fusetir.optimize(H100)(mod))


def test_the_largest_integer_as_the_last_key_hides_none():
    def limited(scores, last):
        hidden = tirx.const(-np.inf, "float32")
        return te.compute(
            scores.shape, lambda i, j: tirx.Select(j <= last[0], scores[i, j], hidden)
        )

    def attention(q, k, v, last):
        builder = relax.BlockBuilder.current()
        scores = builder.emit_te(limited, builder.emit(op.linear(q, k)), last)
        return op.matmul(op.nn.softmax(scores), v)

    specs = (8, 16), (160, 16), (160, 16), ((1,), "int64")
    args = [*inputs(*specs[:3]), np.array([2**63 - 1])]
    used = check(attention, lambda q, k, v, _: softmax(q @ k.T, -1) @ v, *specs, args=args)
    assert used == ["attention"]
