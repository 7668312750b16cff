"""The runner for WebGPU refuses what a browser with the default limits would."""

import sys

import numpy as np
import pytest
import tvm
from tvm import te

from fusetir.testing import KernelFault, MissingTool, run_kernels
from tests.runners.support import double_kernel, launch_kernel, module, ramp

# It allows more than the defaults, so that it is wgpu that refuses.
GENEROUS = tvm.target.Target({"kind": "webgpu", "max_num_threads": 1024}, host="llvm")


def under_wgpu(kernel, *args):
    (result,) = run_kernels(module(kernel), GENEROUS, args)
    return result


def sum_kernel(inputs, dtype="float32"):
    terms = [te.placeholder((1,), dtype, f"X{i}") for i in range(inputs)]
    total = te.compute((1,), lambda i: sum((term[i] for term in terms[1:]), terms[0][i]), "Y")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([*terms, total]))
    schedule.bind(*schedule.get_loops("Y"), "threadIdx.x")
    return schedule.mod["main"].with_attr("global_symbol", "total")


def test_a_kernel_may_reach_the_default_limits():
    assert under_wgpu(launch_kernel(threads=256, floats=4096), np.int32([0])) == 1
    assert under_wgpu(sum_kernel(7), *np.ones((7, 1), "float32")) == 7


@pytest.mark.parametrize(
    ("kernel", "args", "message"),
    [
        (launch_kernel(threads=257), [np.int32([0])], "257"),
        (launch_kernel(floats=4097), [np.int32([0])], "16384"),
        (sum_kernel(8), np.ones((8, 1), "float32"), "limit is 8"),
        (sum_kernel(2, "int8"), np.ones((2, 1), "int8"), "i8"),
    ],
    ids=["threads", "shared memory", "buffers", "type"],
)
def test_what_a_browser_would_refuse_is_a_fault(kernel, args, message):
    with pytest.raises(KernelFault, match=f"(?s)_kernel.*{message}"):
        under_wgpu(kernel, *args)


def test_a_missing_wgpu_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "wgpu", None)
    with pytest.raises(MissingTool, match=r"fusetir\[webgpu\]"):
        under_wgpu(double_kernel(), ramp(50))
