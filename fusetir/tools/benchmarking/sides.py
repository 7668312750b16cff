"""The ways of running one model that are set side by side, each with its inputs on its device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from fusetir.runners.building import build
from fusetir.runtime.callers import Caller, DLPackCaller
from fusetir.runtime.execution import Executor
from fusetir.runtime.libraries import BuiltLibrary
from fusetir.runtime.loading import Loader
from fusetir.runtime.program import Program
from fusetir.runtime.tensors import Array, copy_to, leaves, to_numpy
from fusetir.runtime.timing import Job, job_of_model


@dataclass(frozen=True)
class Side:
    name: str
    results: Sequence[Array]
    job: Job


def on_tvm(name: str, executor: Executor, arguments: Sequence[Any]) -> Side:
    results = [np.asarray(each) for each in leaves(executor.run(arguments, Caller()))]
    return Side(name, results, job_of_model(executor, arguments))


def stock_tvm(mod: tvm.IRModule, ours: Program, arguments: Sequence[Any]) -> Side:
    """With TVM's default pipeline for the target."""
    options = dict(ours.target.export())
    if "arch" in options:
        # dlight takes an architecture with a suffix, such as sm_90a, for one without tensor cores.
        options["arch"] = str(options["arch"]).rstrip("af")
    target = tvm.target.Target(options)
    library = BuiltLibrary(build(mod, target, relax.get_default_pipeline(target)), target)
    return on_tvm(
        "stock TVM", Loader(replace(ours, library=library, weights=())).executor(), arguments
    )


def pytorch(path: Path, inputs: Mapping[str, Any], on_gpu: bool, precision: str | None) -> Side:
    """In eager mode, under autocast for half precision, and with its own switch for TF32."""
    torch, pytree = import_module("torch"), import_module("torch.utils._pytree")
    device = "cuda" if on_gpu and torch.cuda.is_available() else "cpu"
    with path.open("rb") as file:
        program = torch.export.load(file)
    examples, structure = pytree.tree_flatten(program.example_inputs)
    given = (torch.from_dlpack(copy_to(tvm.cpu(), each)).to(device) for each in inputs.values())
    flat = [next(given) if isinstance(each, torch.Tensor) else each for each in examples]
    args, kwargs = pytree.tree_unflatten(flat, structure)
    model = import_module("torch.export.passes").move_to_device_pass(program, device).module()
    is_narrowed = device == "cuda" and precision in ("float16", "bfloat16")
    half = getattr(torch, str(precision)) if is_narrowed else None

    def call() -> Any:
        products = torch.backends.cuda.matmul
        allowed, products.allow_tf32 = (
            products.allow_tf32,
            products.allow_tf32 or precision == "tf32",
        )
        try:
            with torch.no_grad(), torch.autocast(device, half, enabled=is_narrowed):
                return model(*args, **kwargs)
        finally:
            products.allow_tf32 = allowed

    tensors = (each for each in pytree.tree_leaves(call()) if isinstance(each, torch.Tensor))
    results = [to_numpy(DLPackCaller(t).take(t)) for t in (each.detach().cpu() for each in tensors)]
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    return Side(_named("PyTorch", on_gpu, device), results, Job(call, wait))


def onnx_runtime(
    path: Path, inputs: Mapping[str, Any], on_gpu: bool, _precision: str | None
) -> Side:
    runtime = import_module("onnxruntime")
    wanted = ["CUDAExecutionProvider"] * on_gpu + ["CPUExecutionProvider"]
    providers = [each for each in wanted if each in runtime.get_available_providers()]
    options = runtime.SessionOptions()
    # Its idle threads would otherwise spin on the cores while the next side is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(path, options, providers)
    device = "cuda" if "CUDAExecutionProvider" in session.get_providers() else "cpu"
    binding = session.io_binding()
    values = {
        name: runtime.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"), device)
        for name, array in inputs.items()
    }
    for output in session.get_outputs():
        binding.bind_output(output.name, device)

    def call() -> None:
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        session.run_with_iobinding(binding)

    call()
    job = Job(call, binding.synchronize_outputs)
    return Side(_named("ONNX Runtime", on_gpu, device), binding.copy_outputs_to_cpu(), job)


FRAMEWORKS: Mapping[str, tuple[str, Callable[..., Side]]] = {
    ".pt2": ("PyTorch", pytorch),
    ".onnx": ("ONNX Runtime", onnx_runtime),
}
"""By the suffix of a model's file."""


def _named(framework: str, on_gpu: bool, device: str) -> str:
    return f"{framework} (on the CPU)" if on_gpu and device == "cpu" else framework
