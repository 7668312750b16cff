"""Generated inputs find faults that ordinary numbers hide, and condemn no right kernel."""

import ctypes
import time

import numpy as np
import pytest
import tvm
from tvm import relax, tirx
from tvm.relax import op

import fusetir
from fusetir.runners.isolation import Crash, isolated
from tests.gpu.support import H100, module
from tests.verification.support import name_with, with_stores


def verify(mod, target="llvm", **options):
    return fusetir.verify(mod, target, reproducer_dir=None, **options)


def constant(value, dtype="float32"):
    return relax.const(value, dtype)


def centred_variance(x):
    return op.mean(op.square(x - op.mean(x, 1, True)), 1)


# By the inputs that tell them apart: a function, one that is alike otherwise, and their shapes.
LOOK_ALIKES = {
    "a large mean": (
        centred_variance,
        lambda x: op.mean(op.square(x), 1) - op.square(op.mean(x, 1)),
        [[4, 64]],
    ),
    "large values": (op.abs, lambda x: op.minimum(op.abs(x), constant(1e6)), [[8]]),
    "ties": (
        lambda a, b: op.trunc(a / b),
        lambda a, b: op.trunc(a * (constant(1) / b)),
        [[64], [64]],
    ),
    "masks of -inf": (op.add, lambda x, y: op.maximum(x + y, constant(-1e30)), [[4, 9], [9]]),
    "integers over their whole range": (
        lambda x: op.maximum(x, constant(1 << 20, "uint32")),
        lambda x: op.full_like(x, constant(1 << 20, "uint32")),
        [((16,), "uint32")],
    ),
    "n = 70002": (
        lambda x: op.sum(op.ones_like(x)),
        lambda x: op.minimum(op.sum(op.ones_like(x)), constant(65504)),
        [["n"]],
    ),
}


@pytest.mark.parametrize("kind", LOOK_ALIKES)
def test_a_look_alike_is_told_apart(kind):
    right, wrong, specs = LOOK_ALIKES[kind]
    verdict = verify(
        module(right, *specs), optimized=fusetir.optimize("llvm")(module(wrong, *specs))
    )
    assert verdict.status == "mismatch" and f"(on inputs with {kind})" in verdict.message


def test_a_size_that_is_given_or_bounded_stays_so():
    mod = module(op.exp, ["n", "m"])
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", {"m": 100})
    sized = [kind for kind in verify(mod, sizes={"n": 3}).checks[0].inputs if " = " in kind]
    assert sized == ["n = 3, m = 100"]


@pytest.mark.parametrize(
    ("function", "specs"),
    [
        (lambda x: op.astype(op.nn.softmax(x) * constant(255), "uint8"), [[16, 33]]),
        (lambda x: op.floor(op.sum(x, 1)), [[256, 300]]),
        (lambda a, b, n: op.left_shift(op.floor_divide(a, b), n), [((512,), "int8")] * 3),
        (lambda x, y: op.max(op.nn.relu(x - y * x), 0), [((40, 8), "float16")] * 2),
        (lambda x, y: op.argmax(x - y * x, 1), [[8, 70]] * 2),
    ],
    ids=["a cast", "a step after a sum", "a divisor and a shift", "max of NaN", "argmax of NaN"],
)
def test_what_right_kernels_may_differ_on_is_no_mismatch(function, specs):
    verdict = verify(module(function, *specs), H100)
    assert verdict and len(verdict.checks[0].inputs) > 1, str(verdict)


def test_a_crash_of_the_optimized_module_is_a_mismatch():
    def far_away(store):
        return tirx.BufferStore(store.buffer, store.value, [store.indices[0] + 2**45])

    mod = module(op.exp, [8])
    optimized = fusetir.optimize("llvm")(mod)
    verdict = verify(mod, optimized=with_stores(optimized, name_with(optimized, "exp"), far_away))
    assert verdict.status == "mismatch" and "it crashes" in verdict.message


def test_a_crash_of_the_unfused_module_is_no_pass():
    tvm.register_global_func("test.crash", lambda x: ctypes.string_at(0), override=True)
    mod = module(lambda x: op.call_pure_packed("test.crash", x, ty_args=x.ty), [8])
    verdict = verify(mod)
    assert verdict.status == "incomplete" and "crashes on the CPU" in verdict.not_executed[0]


def test_isolated_code_returns_raises_crashes_or_is_stopped():
    assert isolated(lambda: np.arange(3), None).tolist() == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        isolated(lambda: 1 // 0, None)
    with pytest.raises(Crash, match="Segmentation fault"):
        isolated(lambda: ctypes.string_at(0), None)
    with pytest.raises(TimeoutError):
        isolated(lambda: time.sleep(600), 0.05)


def test_ordinary_values_that_no_integer_holds_are_drawn_again():
    """A CPU wraps a negative float round, and CUDA makes it 0. Both are right."""

    def bytes_of(factor):
        return module(lambda x: (x * constant(factor)).astype("uint8"), (8, 40))

    assert verify(bytes_of(20), H100).status == "passed"
    wrong = fusetir.optimize(H100)(bytes_of(21))
    assert verify(bytes_of(20), H100, optimized=wrong).status == "mismatch"
