"""The hand-written kernels of language models: the KV cache, experts and the sampler."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm import _page_kernels, position_embedding
from tvm.script import tirx as T

import fusetir
from fusetir.passes.scheduling.selection import read_program
from fusetir.testing import run_kernels, run_on_cpu
from tests.gpu.support import H100, assert_close, inputs, module, schedule, templates

pytestmark = pytest.mark.filterwarnings("error:Part of .* runs as written")


def calling(function, args, results, in_place=None, then=lambda result: result):
    """A module that calls `function` on arrays like `args`. A result is a shape and a dtype."""

    def body(*params):
        builder = relax.BlockBuilder.current()
        callee = builder.add_func(function.without_attr("global_symbol"), "kernel")
        types = [relax.TensorType(*each) for each in results]
        types = types if types[1:] else types[0]
        if in_place is None:
            return then(builder.emit(relax.call_tir(callee, params, types)))
        return relax.call_tir_inplace(callee, params, in_place, types)

    return module(body, *((arg.shape, str(arg.dtype)) for arg in args))


def trusted(function):
    return [tensor.name for step in read_program(function).steps for tensor in step.trusted]


def test_appending_to_the_cache_is_one_trusted_kernel():
    append = _page_kernels._kv_cache_transpose_append(2, 24, "float32", page_size=4)
    pages, k, v = inputs((5, 2, 2, 4, 24), (7, 2, 24), (7, 2, 24))
    places = np.array([3, 4, -1, 19, 0, -1, 9], "int32")
    scheduled = schedule(calling(append, [pages, k, v, places], [(pages.shape, "float32")], [0]))
    expected, kept = pages.copy(), places >= 0
    expected[places[kept] // 4, :, :, places[kept] % 4] = np.stack([k, v], 1)[kept]
    assert_close(run_kernels(scheduled, H100, [pages, k, v, places]), expected)
    assert len(templates(scheduled)) == 1 and trusted(append) == ["pages"]


def test_the_caches_rotary_embedding_is_one_kernel_and_needs_no_trust():
    rope = position_embedding.llama_rope_with_position_map(1e4, 1, 16, 4, 2, "float32", {})
    rope = rope.specialize({rope.params[-1]: T.int64(1)})
    args = [*inputs((3, 8, 16)), np.array([5, 0, 70], "int32")]
    mod = calling(rope, args, [((3, heads, 16), "float32") for heads in (4, 2, 2)])
    scheduled = schedule(mod)
    assert_close(run_kernels(scheduled, H100, args), run_on_cpu(mod, args))
    assert len(templates(scheduled)) == 1 and trusted(rope) == []


def test_a_copy_between_pages_that_data_names():
    @T.prim_func(s_tir=True)
    def copy(pages: T.Buffer((6, 2, 40), "float32"), moves: T.Buffer((2, 2), "int32")):
        for i, j in T.grid(2, 40):
            with T.sblock("copy"):
                m, d = T.axis.remap("SS", [i, j])
                pages[moves[m, 1], 0, d] = pages[moves[m, 0], 0, d]
                pages[moves[m, 1], 1, d] = pages[moves[m, 0], 1, d]

    args = [*inputs((6, 2, 40)), np.array([[0, 5], [3, 1]], "int32")]
    scheduled = schedule(calling(copy, args, [((6, 2, 40), "float32")], [0]))
    assert_close(run_kernels(scheduled, H100, args), args[0][[0, 3, 2, 3, 4, 0]])
    assert trusted(copy) == ["pages"]


def unpack(word, k):
    return T.Cast("float32", word >> T.Cast("uint32", k % 8 * 4) & T.uint32(15)) - T.float32(7)


def experts(outer):
    @T.prim_func(s_tir=True)
    def kernel(
        x: T.Buffer((2, 256), "float32"),
        w: T.Buffer((3, 24, 32), "uint32"),
        chosen: T.Buffer((1, 2), "int32"),
        y: T.Buffer((2, 24), "float32"),
    ):
        for slot in outer(2):
            with T.sblock("expert"):
                e = T.axis.spatial(2, slot)
                dense = T.sblock_alloc_buffer((24, 256), "float32")
                for a, b in T.grid(24, 256):
                    with T.sblock("unpack"):
                        n, k = T.axis.remap("SS", [a, b])
                        dense[n, k] = unpack(w[chosen[0, e], n, k // 8], k)
                for a, b in T.grid(24, 256):
                    with T.sblock("product"):
                        n, k = T.axis.remap("SR", [a, b])
                        with T.init():
                            y[e, n] = T.float32(0)
                        y[e, n] = y[e, n] + x[e, k] * dense[n, k]

    return kernel


@pytest.mark.parametrize(
    ("outer", "compile_"),
    [
        (lambda n: T.thread_binding(n, thread="blockIdx.y"), fusetir.optimize(H100)),
        (lambda n: T.serial(n), schedule),
    ],
)
def test_an_experts_weights_are_unpacked_inside_its_product(outer, compile_):
    w = np.random.default_rng(0).integers(0, 2**32, (3, 24, 32), "uint32")
    args = [*inputs((2, 256)), w, np.array([[2, 0]], "int32")]
    scheduled = compile_(calling(experts(outer), args, [((2, 24), "float32")]))
    dense = ((w[..., None] >> np.arange(0, 32, 4, dtype="uint32")) & 15).reshape(3, 24, 256) - 7.0
    expected = np.einsum("ek,enk->en", args[0], dense[[2, 0]])
    assert_close(run_kernels(scheduled, H100, args), expected)
    (template,) = templates(scheduled)
    assert template not in ("plain", "serial")


@T.prim_func(s_tir=True)
def over_windows(
    x: T.Buffer((9, 128), "float32"),
    w: T.Buffer((4, 6, 128), "float32"),
    ends: T.Buffer((5,), "int32"),
    y: T.Buffer((9, 6), "float32"),
):
    for e in T.thread_binding(4, thread="blockIdx.y"):
        for i, n in T.grid(ends[e + 1] - ends[e], 6):
            y[ends[e] + i, n] = T.float32(0)
            for k in range(128):
                y[ends[e] + i, n] += x[ends[e] + i, k] * w[e, n, k]


@T.prim_func(s_tir=True)
def under_a_condition(
    x: T.Buffer((9, 128), "float32"),
    w: T.Buffer((4, 6, 128), "float32"),
    ends: T.Buffer((5,), "int32"),
    y: T.Buffer((9, 6), "float32"),
):
    for e in T.thread_binding(4, thread="blockIdx.y"):
        for a, b, c in T.grid(9, 6, 128):
            with T.sblock("product"):
                T.where(ends[e] <= a and a < ends[e + 1])
                v, i, n, k = T.axis.remap("SSSR", [e, a, b, c])
                with T.init():
                    y[i, n] = T.float32(0)
                y[i, n] = y[i, n] + x[i, k] * w[v, n, k]


@pytest.mark.parametrize("function", [over_windows, under_a_condition])
def test_each_token_meets_the_expert_whose_group_it_is_in(function):
    x, w, y = inputs((9, 128), (4, 6, 128), (9, 6))
    args = [x, w, np.array([1, 4, 4, 5, 8], "int32"), y]
    scheduled = schedule(calling(function, args, [((9, 6), "float32")], [3]))
    expected = y.copy()
    expected[1:8] = np.einsum("ik,ink->in", x[1:8], w[[0, 0, 0, 2, 3, 3, 3]])
    assert_close(run_kernels(scheduled, H100, args), expected)
    assert templates(scheduled)[-1] not in ("plain", "serial")


def test_the_last_of_several_writers_wins():
    @T.prim_func(s_tir=True)
    def kernel(x: T.Buffer((4, 1100), "float32"), y: T.Buffer((4,), "float32")):
        for a, b in T.grid(4, 1100):
            with T.sblock("pick"):
                i, j = T.axis.remap("SS", [a, b])
                if x[i, j] > T.float32(0.9):
                    y[i] = x[i, j]

    x, y = inputs((4, 1100), (4,))
    x[2] = 0
    scheduled = schedule(calling(kernel, [x, y], [((4,), "float32")], [1]))
    expected = [[old, *row[row > 0.9]][-1] for row, old in zip(x, y, strict=True)]
    np.testing.assert_array_equal(run_kernels(scheduled, H100, [x, y])[0], expected)
    assert "row" in templates(scheduled)


def test_nests_whose_iterations_depend_on_each_other_are_not_run_apart():
    @T.prim_func(s_tir=True)
    def kernel(a: T.Buffer((5, 8), "float32"), b: T.Buffer((5, 8), "float32")):
        for i in range(4):
            for j in range(8):
                b[i, j] = a[i, j] * T.float32(2)
            for j in range(8):
                a[i + 1, j] = b[i, 7 - j]

    args = inputs((5, 8), (5, 8))
    mod = calling(kernel, args, [((5, 8), "float32")], [0])
    with pytest.warns(RuntimeWarning, match="one GPU thread"):
        scheduled = schedule(mod)
    assert_close(run_kernels(scheduled, H100, args), run_on_cpu(mod, args))


def test_the_top_p_sampler():
    class Sampler(nn.Module):
        def main(self, prob, index, p, k, u, row):
            return nn.op.sample_top_p_top_k_from_sorted_prob(prob, index, p, k, u, row)

    rng = np.random.default_rng(0)
    # Sums of 256ths are exact in any order.
    prob = -np.sort(-rng.multinomial(256, rng.dirichlet(np.ones(90)), 3) / 256).astype("float32")
    args = {
        "prob": prob,
        "index": rng.permuted(np.tile(np.arange(90, dtype="int32"), (3, 1)), axis=1),
        "p": np.array([[0.9], [0.01], [2]], "float32"),
        "k": np.array([[90], [90], [7]], "int32"),
        "u": rng.uniform(size=(8, 1)).astype("float32"),
        "row": np.arange(8, dtype="int32")[:, None] % 3,
    }
    spec = {name: nn.spec.Tensor(list(arg.shape), str(arg.dtype)) for name, arg in args.items()}
    modes = {"$": {"param_mode": "none", "effect_mode": "none"}}
    mod, _ = Sampler().export_tvm(spec={"main": spec | modes})
    scheduled = fusetir.optimize(H100)(mod)
    with tvm.target.Target("llvm"):
        reference = relax.backend.DispatchSortScan()(mod)
    values = list(args.values())
    assert_close(run_kernels(scheduled, H100, values), run_on_cpu(reference, values))
    assert "serial" not in templates(scheduled)
