import json
import re
from pathlib import Path

import pytest
from tvm import relax
from tvm.relax import op

import fusetir
from fusetir.partition import reasons
from fusetir.report import Reason
from fusetir.testing import device_source
from fusetir.tools.explanation.layers import Run, runs
from tests.explanation.support import stack, threads_in, threads_of
from tests.fusion import support as fusion
from tests.gpu.support import H100, module, templates


@pytest.fixture(scope="module")
def explanation():
    return fusetir.explain(stack(), H100)


def test_repeated_layers_are_folded(explanation):
    assert [(f.calls, f.operators) for f in explanation.functions] == [
        (3, ("matmul", "relu")),
        (3, ("matmul", "add")),
        (1, ("softmax",)),
    ]
    assert [call.inputs for call in explanation.graph] == [
        (),
        (0,),
        (1,),
        (1, 2),
        (3,),
        (3, 4),
        (5,),
    ]


def test_a_module_that_tvm_alone_cannot_legalize_is_explained():
    def gated(x, c):
        return op.nn.batch_norm(x, c, c, c, c, 1, training=False)[0] * x

    mod = module(gated, ((2, 8, 4, 4), "float16"), ((8,), "float16"))
    with pytest.raises(TypeError, match="same datatype"):
        relax.transform.LegalizeOps()(mod)
    explanation = fusetir.explain(mod, H100)
    assert explanation.before.kernels > explanation.after.kernels == 1


def test_the_kernels_are_those_that_optimize_makes(explanation):
    optimized = fusetir.optimize(H100)(stack())
    assert explanation.after.kernels == len(templates(optimized))
    source = device_source(optimized, H100)
    for function in explanation.functions:
        launches = function.launches
        assert [each.template for each in launches] == list(
            optimized[function.name].attrs["fusetir.templates"]
        )
        for launch in launches:
            x, y = launch.threads
            assert re.search(rf"__launch_bounds__\({x * y}\b.* {launch.name}\(", source)


def test_every_stored_result_has_the_groupers_reason(explanation):
    assert sum(b.count for b in explanation.boundaries if b.consumers != (b.producer,)) == 6
    assert not any("came grouped" in boundary.reason for boundary in explanation.boundaries)


@pytest.mark.parametrize("target", [H100, "llvm"], ids=["cuda", "llvm"])
def test_totals_count_each_tensor_that_is_read_or_written(target):
    result = fusetir.explain(module(lambda x, y: op.exp(x + y), [1000], [1000]), target)
    assert (result.before.kernels, result.before.bytes_moved) == (2, 5 * 4000)
    assert (result.after.kernels, result.after.bytes_moved) == (1, 3 * 4000)


def test_a_symbolic_size_is_named():
    result = fusetir.explain(module(op.exp, ["tokens", 1024]), H100)
    assert "tokens" in result.functions[0].launches[0].blocks
    assert result.after.bytes_moved == 2 * 4 * 1024 * result.assumed_sizes["tokens"]
    assert "with tokens = " in str(result)


def test_a_split_reduction_has_two_launches_and_a_boundary():
    result = fusetir.explain(module(op.sum, [1 << 24]), H100)
    assert [each.name for each in result.functions[0].launches] == ["sum_kernel", "sum_kernel_1"]
    assert "split in two" in result.boundaries[0].reason


def test_tensors_of_one_name_keep_their_own_reasons():
    def boundaries(name):
        builder = relax.BlockBuilder()
        x, w = (relax.Var(n, relax.TensorType([512, 512], "float32")) for n in "xw")
        with builder.function("main", [x, w]):
            with builder.dataflow():
                y = x
                for i, step in enumerate([op.nn.softmax, lambda y: op.matmul(y, w)] * 2):
                    value, y = builder.normalize(step(y)), relax.DataflowVar(name(i), x.ty)
                    builder.emit_normalized(relax.VarBinding(y, value))
                y = builder.emit_output(y)
            builder.emit_func_output(y)
        return [call.boundary for call in fusetir.explain(builder.get(), H100).graph]

    distinct = boundaries(lambda i: f"t{i}")
    assert len(set(distinct)) > 2 and boundaries(lambda _: "t") == distinct


def test_kernels_of_tvms_have_their_own_threads_and_the_sizes_of_their_call():
    mod = module(lambda x: op.sort(x, axis=1), [3, 40])
    result = fusetir.explain(mod, H100)
    (function,) = result.functions
    assert threads_of(function.launches) == threads_in(
        device_source(fusetir.optimize(H100)(mod), H100)
    )
    assert (function.launches[0].bytes_moved, result.assumed_sizes) == (2 * 4 * 120, {})
    assert [note.kind for note in result.notes] == ["left"]


def test_variants_are_shown_and_not_counted_and_a_size_keeps_to_its_bound():
    mod = module(op.matmul, (("rows", 1024), "float16"), ((1024, 1024), "float16"))
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", {"rows": 100})
    result = fusetir.explain(mod, H100)
    (function,) = result.functions
    assert result.assumed_sizes == {"rows": 100}
    assert function.variants and result.after.kernels == len(function.launches) <= 2
    assert threads_of(function.launches + function.variants) == threads_in(
        device_source(fusetir.optimize(H100)(mod), H100)
    )
    for rows in range(1, 101):
        launches = function.launches + function.variants
        assert sum(eval(each, {"rows": rows}) for each in {x.condition for x in launches}) == 1


def test_wraps_and_fallbacks_are_noted():
    mod = fusion.module("""
    @kernel
    def scan(A: BUF, B: BUF):
        B[0] = A[0]
        for i in range(1, 8):
            B[i] = B[i - 1] + A[i]

    @private
    def group(x: V) -> V:
        PRIMITIVE
        with R.dataflow():
            a = R.call_tir(M.double, (x,), V)
            b = R.call_tir(M.scan, (a,), V)
            R.output(b)
        return b

    @public
    def main(x: V) -> V:
        return M.group(x)
    """)
    result = fusetir.explain(mod, H100)
    assert result.functions[0].operators == ("double", "scan")
    assert {"wrapped", "fallback"} <= {note.kind for note in result.notes}
    assert "on one thread" in " ".join(str(result).split())


def test_each_form_tells_the_same(explanation):
    data = json.loads(explanation.to_json())
    assert data["version"] == 1
    assert data["after"]["kernels"] == explanation.after.kernels
    totals = f"{explanation.before.kernels} kernels before, {explanation.after.kernels} after"
    for text in (str(explanation), explanation._repr_html_()):
        assert totals in text and "matmul relu" in text


def test_a_module_with_no_kernels():
    result = fusetir.explain(module(lambda x: x, [4]), H100)
    assert "0 kernels before, 0 after" in result.to_html()


def test_a_name_cannot_steer_a_terminal():
    mod = module(op.exp, ["[bold]\x1b[2J"])
    text = str(fusetir.explain(mod, H100))
    assert "[bold]\\x1b[2J" in text and "\x1b" not in text


def test_runs_cover_the_sequence():
    assert list(runs("abcbcbcd")) == [Run(0, 1, 1), Run(1, 2, 3), Run(7, 1, 1)]
    assert list(runs("aabaab")) == [Run(0, 3, 2)]


def test_every_form_shows_the_chosen_candidate_and_the_runners_up_with_prices():
    result = fusetir.explain(module(op.nn.softmax, (4096, 1024)), H100)
    (launch,) = result.functions[0].launches
    chosen, *others = launch.candidates
    assert chosen.launch.threads == launch.threads and len(others) == 2
    assert all(chosen.seconds <= other.seconds for other in others)
    stored = json.loads(result.to_json())["functions"][0]["launches"][0]["candidates"]
    assert [each["tile"] for each in stored] == [each.tile for each in launch.candidates]
    for text in str(result), result.to_html():
        assert all(
            str(c) in text and f"{c.seconds * 1e6:.2f} us" in text for c in launch.candidates
        )


def test_every_boundary_has_a_code_that_the_manual_explains(explanation):
    manual = (Path(__file__).parents[2] / "docs/gpu.md").read_text()
    assert all(each.codes for each in explanation.boundaries)
    codes = {code for each in explanation.boundaries for code in each.codes}
    codes |= {each.code for each in vars(reasons).values() if isinstance(each, Reason)}
    assert [code for code in codes if f"`{code}`" not in manual] == []
