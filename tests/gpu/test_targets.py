"""Limits are read from the target, and the same plans build for the other GPU APIs."""

import re

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

import fusetir
from fusetir.backends.gpu.backend import GpuBackend
from fusetir.backends.gpu.device import Device
from fusetir.backends.schedule import plan_schedule
from fusetir.passes.scheduling.selection import read_program
from fusetir.testing import check_races, compile_kernels, device_source, opencl_target, run_on_cpu
from tests.gpu.support import H100, assert_close, check, inputs, module, softmax, templates

PROGRAMS = {
    "map": (lambda x, y: op.concat([x + y, x], 1), (9, 21), (21,)),
    "transpose": (lambda x: op.exp(op.permute_dims(x)), (33, 40)),
    "row": (op.nn.softmax, (3, 301)),
    "column": (lambda x: op.nn.softmax(x, 0), (70, 12)),
    "split": (lambda x: op.variance(x), (33_001,)),
    "contraction": (lambda x, w: op.nn.relu(op.matmul(x, w)), (20, 37), (37, 18)),
    "plain": (lambda x: op.nn.adaptive_avg_pool2d(x, 2), (1, 2, 21, 23)),
}


def target(config):
    return tvm.target.Target(config, host="llvm")


@pytest.mark.parametrize("template", PROGRAMS)
def test_no_races_or_stray_accesses_under_oclgrind(template):
    function, *specs = PROGRAMS[template]
    mod, args, opencl = module(function, *specs), inputs(*specs), opencl_target(H100)
    scheduled = fusetir.optimize(opencl)(mod)
    assert templates(scheduled)[0] == template
    assert_close(check_races(scheduled, opencl, args), run_on_cpu(mod, args))


def everything(rows=None):
    """A module that reaches every template. `rows` replaces each leading extent of a matrix."""
    entries = [(f, specs) for f, *specs in PROGRAMS.values()]

    def function(*args):
        remaining = iter(args)
        return tuple(f(*(next(remaining) for _ in specs)) for f, specs in entries)

    specs = [s for _, (first, *rest) in entries for s in ((rows or first[0], *first[1:]), *rest)]
    return module(function, *specs)


@pytest.mark.parametrize("rows", [None, "n"])
@pytest.mark.parametrize("kind", ["opencl", "metal", "webgpu"])
def test_other_apis_build_without_shuffles(kind, rows):
    chosen = target(kind)
    scheduled = fusetir.optimize(chosen)(everything(rows))
    assert {"map", "row", "column", "contraction"} <= set(templates(scheduled))
    assert not re.search("shuffle|shfl", device_source(scheduled, chosen), re.IGNORECASE)


@pytest.mark.parametrize("rows", [None, "n"])
def test_nvidias_compiler_accepts_every_template_and_spills_nothing(rows):
    kernels = compile_kernels(fusetir.optimize(H100)(everything(rows)), H100)
    assert len(kernels) >= len(PROGRAMS)
    assert [kernel.name for kernel in kernels if kernel.stack_bytes] == []


@pytest.mark.parametrize(
    "limits",
    [{"max_num_threads": 16}, {"max_shared_memory_per_block": 64}, {"max_num_threads": 96}],
)
def test_a_small_target_is_respected(limits):
    small = target({**H100.export(), **limits})
    check(
        lambda x, w: op.nn.softmax(op.permute_dims(op.nn.softmax(op.matmul(x, w))) + w, 0),
        lambda x, w: softmax(softmax(x @ w, -1).T + w, 0),
        (90, 90),
        (90, 90),
        target=small,
    )


def test_a_template_that_does_not_fit_says_why():
    legalized = relax.transform.LegalizeOps()(module(op.matmul, (64, 64), (64, 64)))
    small = Device.of(target({**H100.export(), "max_num_threads": 128}))
    (offer,) = plan_schedule(read_program(legalized["matmul"]), GpuBackend(small)).offers
    assert str(offer.declined["contraction"]) == (
        "over-limit: it needs 256 threads in a block; the target allows 128"
    )
    assert offer.best.template in ("row", "column")


def test_a_suffix_on_the_architecture_changes_nothing():
    assert Device.of(H100) == Device.of(target({**H100.export(), "arch": "sm_90"}))


@pytest.mark.parametrize("make", [fusetir.ScheduleGPU, fusetir.GroupOps])
def test_without_a_gpu_target_the_error_says_how_to_give_one(make):
    mod = module(op.exp, (4,))
    with pytest.raises(fusetir.FusionError, match=r"there is none.*with tvm\.target\.Target"):
        make()(mod)
    with target("c"), pytest.raises(fusetir.FusionError, match="'c' is not one"):
        make()(mod)


def test_indices_are_wide_only_where_they_must_be():
    def source(*shape):
        scheduled = fusetir.optimize(H100)(module(op.nn.softmax, (shape, "float16")))
        return device_source(scheduled, H100).rpartition("__global__")[2]

    assert "int64_t" not in source(1 << 20, 1024)
    assert "(int64_t)((int)blockIdx.x)" in source(1 << 22, 1024)


def test_positions_past_two_to_the_31st():
    """The tensor that is indexed exists only as a formula, so it needs no memory."""
    rows = 5_000_000

    def function(x):
        far = op.reshape(op.broadcast_to(x, (rows, 1000)), (rows * 1000,))
        return op.strided_slice(op.flip(far, 0), [0], [7], [10**9], [1_000_003])

    (x,) = inputs((1000,))
    check(function, lambda x: x[(rows * 1000 - 1 - np.arange(7, 10**9, 1_000_003)) % 1000], x.shape)


@pytest.mark.parametrize("length", [3001, 4100])
def test_a_residual_norm_of_odd_rows_is_one_kernel_that_spills_nothing(length):
    specs = [((4096, length), "float16")] * 2 + [((length,), "float16")] * 2
    mod = module(lambda x, y, *affine: op.nn.layer_norm(x + y, *affine, [-1]), *specs)
    (kernel,) = compile_kernels(fusetir.optimize(H100)(mod), H100)
    assert kernel.stack_bytes == 0


def test_a_target_that_states_all_its_shared_memory_may_have_it_dynamically():
    a100 = target({"kind": "cuda", "arch": "sm_80", "max_shared_memory_per_block": 166912})
    mod = module(op.matmul, ((4096, 1024), "float16"), ((1024, 4096), "float16"))
    (kernel,) = compile_kernels(fusetir.optimize(a100)(mod), a100)
    (function,) = fusetir.explain(mod, a100).functions
    assert kernel.shared_bytes == 0 and 48 << 10 < function.launches[0].shared_bytes <= 166912
