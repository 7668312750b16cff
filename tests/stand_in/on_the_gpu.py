"""Tests that need the stand-in GPU in their own process. test_machines.py starts that."""

import os
import sys
import types
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import op

import fusetir
from fusetir.backends.gpu.device import Device
from fusetir.runners import building
from fusetir.runtime.callers import TorchCaller
from fusetir.runtime.replay import MOST_GRAPHS
from tests.gpu.support import module, softmax
from tests.runtime.support import Foreign, arguments, assert_classifies, classifier

GPU = tvm.cuda()


@contextmanager
def watching():
    """Gives the lines of the stand-in's log, as lists of words, once the block has ended."""
    log, lines = Path(os.environ["STAND_IN_LOG"]), []
    log.write_text("")
    yield lines
    lines += [line.split() for line in log.read_text().splitlines()]


def kinds(lines):
    return {" ".join(words[:3]) if words[0] == "copy" else words[0] for words in lines}


def on_the_gpu(arrays):
    return [tvm.runtime.tensor(array, GPU) for array in arrays]


@pytest.fixture(scope="module")
def dynamic():
    return fusetir.compile(classifier())


def static():
    return fusetir.compile(classifier(3))


@pytest.mark.parametrize("target", [None, "cuda", {"kind": "cuda"}])
def test_no_target_and_a_bare_cuda_are_the_gpu_that_is_present(target):
    found = fusetir.compile(classifier(), target).target
    assert (found.attrs["arch"], Device.of(found).processors) == ("sm_86", 28)


def test_inputs_on_the_gpu_are_not_copied_and_results_stay_there(dynamic):
    dynamic(*arguments())
    for rows in 1, 5:
        inputs = on_the_gpu(arguments(rows))
        with watching() as work:
            result = dynamic(*inputs)
        assert kinds(work) == {"launch"} and result.device == GPU
        assert_classifies(result.numpy(), *arguments(rows))


def test_a_misaligned_slice_on_the_gpu_is_right(dynamic):
    x, bias = arguments()
    (padded,) = on_the_gpu([np.concatenate([np.float32([0]), x.ravel()])])
    result = dynamic(Foreign(padded._create_view(x.shape, None, 4)), bias)
    assert_classifies(result.numpy(), x, bias)


def test_work_goes_on_the_current_stream_and_a_new_stream_waits_for_the_last(dynamic):
    results, inputs = [], [on_the_gpu(arguments(seed=seed)) for seed in (0, 1)]
    for each in inputs:
        stream = GPU.create_raw_stream()
        with watching() as work, tvm_ffi.use_raw_stream(GPU, stream):
            results.append(dynamic(*each))
        (number,) = {words[2] for words in work}
        assert number != "0"
    GPU.sync(stream)
    for seed, result in enumerate(results):
        assert_classifies(result.numpy(), *arguments(seed=seed))
    with tvm_ffi.use_raw_stream(GPU, stream):
        assert_classifies(dynamic(*arguments(seed=2)), *arguments(seed=2))


def test_pytorchs_current_stream_becomes_tvms(monkeypatch):
    """No build of PyTorch runs on the stand-in, so this gives what it would answer."""
    stream = GPU.create_raw_stream()
    cuda = types.SimpleNamespace(
        device=nullcontext,
        is_current_stream_capturing=lambda: False,
        current_stream=lambda: types.SimpleNamespace(cuda_stream=stream),
    )
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    (tensor,) = on_the_gpu([np.zeros(1)])
    example = types.SimpleNamespace(is_cpu=False, __dlpack_device__=tensor.__dlpack_device__)
    caller = TorchCaller(example)
    with caller.stream(GPU):
        assert tvm_ffi.get_raw_stream(GPU) == stream
    assert tvm_ffi.get_raw_stream(GPU) == 0


def test_static_shapes_replay_as_one_graph_with_fresh_results(dynamic):
    compiled, results = static(), []
    for seed in range(4):
        with watching() as work:
            results.append(compiled(*arguments(seed=seed)))
        # Another model must not be given the memory that the graph holds.
        dynamic(*arguments(seed=9))
    assert "graph" in kinds(work) and not kinds(work) & {"launch", "capture"}
    for seed, result in enumerate(results):
        assert_classifies(result, *arguments(seed=seed))


def test_each_set_of_addresses_has_its_own_graph_up_to_a_limit():
    compiled = static()
    inputs = [on_the_gpu(arguments(seed=seed)) for seed in range(MOST_GRAPHS + 1)]
    for _ in range(3):
        with watching() as work:
            results = [compiled(*each) for each in inputs]
    assert [words[0] for words in work].count("graph") == MOST_GRAPHS
    assert "copy host device" not in kinds(work)
    for seed, result in enumerate(results):
        assert_classifies(result.numpy(), *arguments(seed=seed))


def test_a_model_that_the_host_steers_is_not_replayed():
    builder = relax.BlockBuilder()
    flag, x = (
        relax.Var("flag", relax.TensorType((), "bool")),
        relax.Var("x", relax.TensorType((4,), "float32")),
    )
    with builder.function("main", [flag, x]):
        builder.emit_func_output(builder.emit(relax.If(flag, x + x, op.negative(x))))
    compiled = fusetir.compile(builder.get())
    results = [compiled(np.array(turn % 2 == 0), np.ones(4, "float32"))[0] for turn in range(4)]
    assert results == [2, -1, 2, -1]


def test_a_float32_attention_runs_on_tensor_cores_at_half_precision(tmp_path):
    def attention(q, k, v):
        return op.matmul(op.nn.softmax(op.matmul(q, op.permute_dims(k, [0, 2, 1]))), v)

    q, k, v = np.random.default_rng(0).normal(0, 0.4, (3, 2, 20, 16)).astype("float32")
    fusetir.compile(module(attention, *[[2, "n", 16]] * 3), precision="float16").save(tmp_path)
    result = fusetir.load(tmp_path)(q, k, v)
    error = np.abs(result - softmax(np.float64(q) @ k.transpose(0, 2, 1), 2) @ v).max()
    assert result.dtype == "float32" and 1e-6 < error < 1e-3


def test_a_model_for_a_later_gpu_is_refused():
    compiled = fusetir.compile(classifier(), "nvidia/nvidia-h100")
    with pytest.raises(fusetir.FusionError, match="sm_90a, but this machine's GPU is sm_86"):
        compiled(*arguments())


def test_tvms_own_compile_works_without_a_toolkit(monkeypatch):
    monkeypatch.setattr(building.nvcc, "find_cuda_path", _no_toolkit)
    executable = tvm.compile(classifier(), "cuda", relax_pipeline=fusetir.pipeline("cuda"))
    result = relax.VirtualMachine(executable, GPU)["main"](*on_the_gpu(arguments()))
    assert_classifies(result.numpy(), *arguments())


def _no_toolkit():
    raise RuntimeError("Cannot find CUDA path")
