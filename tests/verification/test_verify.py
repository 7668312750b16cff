import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm.relax import op

import fusetir
import fusetir.testing
from fusetir.runners.errors import require_program
from tests.fusion import support as fusion
from tests.gpu.support import H100, inputs, module
from tests.verification.support import name_with, scaled, shifted, with_stores


def layer(x, w):
    return op.nn.softmax(op.nn.relu(op.matmul(x, w)) + x)


def verify(mod, *args, target=H100, **options):
    return fusetir.verify(mod, target, *args, **{"reproducer_dir": None} | options)


def faulty(mod, word, change, target=H100):
    optimized = fusetir.optimize(target)(mod)
    name = name_with(optimized, word)
    return name, with_stores(optimized, name, change)


def run_alone(script):
    environment = {"PYTHONPATH": str(Path(fusetir.__file__).parents[1])}
    return subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=os.environ | environment
    )


@pytest.mark.parametrize("target", [H100, "llvm"], ids=["cuda", "llvm"])
def test_a_right_module_passes_and_is_not_edited(target):
    if target == "opencl":
        require_program("oclgrind", "without it, verify can only say that nothing ran")
    mod = module(layer, ["n", 16], [16, 16])
    before = tvm.ir.save_json(mod)
    verdict = verify(mod, target=target, sizes={"n": 5})
    assert verdict and verdict.status == "passed", verdict
    assert verdict.kernels_checked >= 1
    assert json.loads(json.dumps(verdict.to_dict()))["sizes"] == {"n": 5}
    assert tvm.ir.save_json(mod) == before


def test_opencl_runs_under_oclgrind():
    require_program("oclgrind", "without it, verify can only say that nothing ran")
    specs = [5, 16], [16, 16]
    verdict = verify(module(layer, *specs), inputs(*specs), target="opencl")
    assert verdict and verdict.kernels_checked >= 1 and "Oclgrind" in verdict.message


def test_a_fault_among_fifty_kernels_is_named_and_its_reproducer_fails_alone(tmp_path):
    def model(x, w):
        for depth in range(50):
            x = (op.sin if depth == 31 else op.tanh)(op.matmul(x, w))
        return x

    mod = module(model, [32, 64], [64, 64])
    assert fusetir.explain(mod, H100).after.kernels == 50
    name, optimized = faulty(mod, "sin", scaled(1.001))
    verdict = verify(mod, optimized=optimized, reproducer_dir=tmp_path)
    assert (bool(verdict), verdict.status, verdict.kernel) == (False, "mismatch", name)

    folder = verdict.reproducer.parent
    assert sum(file.stat().st_size for file in folder.iterdir()) < 1 << 20
    assert not (folder / "inputs.npz").exists()
    failed = run_alone(verdict.reproducer)
    assert failed.returncode == 1 and f"mismatch: {name}" in failed.stdout, failed.stderr

    mended = fusetir.optimize(H100)(tvm.ir.load_json((folder / "unfused.json").read_text()))
    (folder / "optimized.json").write_text(tvm.ir.save_json(mended))
    assert run_alone(verdict.reproducer).returncode == 0


def test_a_fault_that_the_results_hide_is_still_found():
    mod = module(lambda x, w: op.sign(op.matmul(op.sin(op.matmul(x, w)), w)), [32, 64], [64, 64])
    name, optimized = faulty(mod, "sin", scaled(2))
    assert verify(mod, optimized=optimized).kernel == name


def test_a_fault_that_needs_the_given_inputs_takes_them_along(tmp_path):
    def wrong_at_one_value(store):
        is_that_value = store.value == tvm.tirx.const(2**40, "bfloat16")
        value = tvm.tirx.Select(is_that_value, tvm.tirx.const(0, "bfloat16"), store.value)
        return tvm.tirx.BufferStore(store.buffer, value, store.indices)

    spec = (("n",), "bfloat16")
    mod = module(lambda x: op.negative(x + x), spec)
    name, optimized = faulty(mod, "negative", wrong_at_one_value, "llvm")
    (x,) = inputs(spec, n=9)
    assert verify(mod, target="llvm", optimized=optimized)
    big = np.full_like(x, -(2**39))
    verdict = verify(mod, [big], target="llvm", optimized=optimized, reproducer_dir=tmp_path)
    assert verdict.kernel == name
    assert verdict.reproducer.with_name("inputs.npz").exists()
    assert f"mismatch: {name}" in run_alone(verdict.reproducer).stdout


def test_an_access_out_of_bounds_is_a_mismatch():
    mod = module(lambda x: op.exp(x) + x, [7])
    name, optimized = faulty(mod, "exp", shifted)
    verdict = verify(mod, optimized=optimized)
    assert verdict.kernel == name and "out-of-bounds" in verdict.message


def test_a_fault_between_kernels_is_a_mismatch_that_names_none():
    mod = module(lambda x, y: x - y, [8], [8])
    swapped = fusetir.optimize(H100)(module(lambda x, y: y - x, [8], [8]))
    verdict = verify(mod, optimized=swapped)
    assert (verdict.status, verdict.kernel) == ("mismatch", None)


def test_a_reference_that_sums_in_float16_does_not_condemn_a_better_sum():
    spec = ((2, 8192), "float16")
    mod = module(lambda x: op.sum(x, axis=1), spec)
    ones = [np.ones(spec[0], "float16")]
    assert fusetir.testing.run_on_cpu(mod, ones)[0].tolist() == [2048, 2048]
    assert verify(mod, ones)


def test_a_fault_in_float16_is_found():
    mod = module(layer, ((8, 64), "float16"), ((64, 64), "float16"))
    assert verify(mod)
    name, optimized = faulty(mod, "softmax", scaled(1.05))
    assert verify(mod, optimized=optimized).kernel == name


def test_a_scan_is_checked_like_any_other_kernel():
    mod = module(lambda x: op.exp(op.cumsum(op.sin(x) * x, axis=1)) + x, [3, 40])
    verdict = verify(mod)
    assert verdict and verdict.kernels_checked == 1, verdict


def test_a_target_that_cannot_run_here_is_no_pass():
    verdict = verify(module(op.exp, [8]), target="metal")
    assert not verdict and "not executed: metal kernels cannot be run" in str(verdict)


@pytest.mark.skipif(tvm.cuda().exist, reason="a GPU needs no g++")
def test_a_missing_compiler_is_no_pass(monkeypatch):
    monkeypatch.setenv("PATH", "")
    verdict = verify(module(op.exp, [8]))
    assert verdict.status == "incomplete" and "g++ is not on PATH" in str(verdict)


def test_results_that_are_all_nan_are_no_pass():
    verdict = verify(module(lambda x: op.sqrt(op.negative(op.exp(x))), [8]), target="llvm")
    assert verdict.status == "incomplete" and "NaN" in verdict.message


def test_branches_tuples_and_other_entries():
    mod = tvm.script.from_source(
        """
@I.ir_module
class Module:
    @R.function
    def step(pair: R.Tuple(R.Tensor((4,), "float32"), R.Tensor((4,), "float32")), flag: R.Tensor((), "bool")):
        total = R.add(pair[0], pair[1])
        if flag:
            y = R.exp(total)
        else:
            y = R.exp(R.negative(total))
        return y
"""  # noqa: E501
    )
    assert verify(mod, entry="step")
    name, optimized = faulty(mod, "exp", scaled(1.01))
    assert name in verify(mod, entry="step", optimized=optimized).kernel


def test_the_kernels_of_a_convolution_are_those_of_its_changed_layout():
    def block(x, w, gamma, beta, mean, variance):
        y = op.nn.conv2d(x, w, padding=1)
        y = op.nn.batch_norm(y, gamma, beta, mean, variance, axis=1, training=False)[0]
        return op.nn.max_pool2d(op.nn.relu(y), 2, 2)

    shapes = [(1, 16, 8, 8), (16, 16, 3, 3), *[(16,)] * 4]
    mod = module(block, *((shape, "float16") for shape in shapes))
    verdict = verify(mod)
    assert verdict, verdict
    assert verdict.kernels_checked == len(fusetir.explain(mod, H100).functions)


def test_a_callee_with_no_blocks():
    mod = fusion.module("""
    @kernel
    def bare(A: BUF, B: BUF):
        for i in range(8):
            B[i] = A[7 - i]

    @public
    def main(x: V) -> V:
        with R.dataflow():
            a = R.call_tir(M.bare, (x,), V)
            b = R.call_tir(M.double, (a,), V)
            R.output(b)
        return b
    """)
    verdict = verify(mod)
    assert verdict and verdict.kernels_checked > 0, verdict


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([], {"entry": "forward"}, "no public Relax function named 'forward'. Choose one of main"),
        ([], {"sizes": {"m": 3}}, "no symbolic size named 'm'. It has n"),
        ([[]], {}, "takes 1 inputs, and got 0"),
        ([[np.ones((2, 4))]], {}, r"should be float32\[n, 4\], and is float64\[2, 4\]"),
        ([[np.ones((2, 5), "float32")]], {}, r"and is float32\[2, 5\]"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        verify(module(op.exp, ["n", 4]), *arguments, **options)


def test_a_half_precision_batch_norm_has_one_element_type_on_both_sides():
    def normalized(x, scale):
        return op.nn.batch_norm(x, scale, scale, scale, scale * scale, axis=1, training=True)[0]

    verdict = verify(module(normalized, ((2, 8, 5, 5), "float16"), ((8,), "float16")))
    assert verdict.status == "passed", verdict
