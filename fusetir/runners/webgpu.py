"""Run a module's WGSL under wgpu, as TVM's web runtime would, within WebGPU's default limits."""

import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusetir.runners import vm
from fusetir.runners.child import Child
from fusetir.runners.errors import KernelFault, MissingTool, RunnerLimit
from fusetir.runners.host import HostProgram
from fusetir.runners.launch import TIMEOUT, Argument, Launch
from fusetir.runners.lowering import Lowered

DEFAULT_LIMITS = {
    "max-buffer-size": 256 << 20,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-size-y": 256,
    "max-compute-workgroup-size-z": 64,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-workgroups-per-dimension": 65535,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "max-uniform-buffer-binding-size": 64 << 10,
}
"""Those that bear on a kernel. Asked for none, wgpu would grant all that the adapter has."""

_BINDING_TYPES = {
    "storage, read": "read-only-storage",
    "storage, read_write": "storage",
    "uniform": "uniform",
}
_WORKGROUP_ARRAY = r"var<workgroup> \w+ : array<(?:vec(\d)<)?[a-z]+(\d*)>?, (\d+)>"
_SCALAR_TYPES = {"i": "int32", "u": "uint32", "f": "float32"}


class UnderWgpu:
    """A module that is built once for many calls. Every kernel is validated, launched or not."""

    def __init__(self, lowered: Lowered, entry: str, timeout: float) -> None:
        shaders = _shaders(lowered.source)
        for kernel, shader in shaders.items():
            _check_workgroup_storage(kernel, shader)
        self._child, features = open_device()
        self._host, self._entry, self._timeout = HostProgram(lowered), entry, timeout
        for kernel, shader in shaders.items():
            if "enable f16;" in shader and "shader-f16" not in features:
                raise RunnerLimit(f"{kernel} uses float16, which this WebGPU device lacks")
            self._ask("compile", kernel, shader, _bindings(shader))

    def __call__(self, args: Sequence[Any]) -> list[vm.Array]:
        return self._host.run(self._entry, args, self._execute)

    def _execute(self, launch: Launch) -> None:
        # One buffer for each address, as WebGPU refuses to bind twice one that is written.
        tensors = [argument.memory for argument in launch.arguments if argument.is_buffer]
        keys = [memory.ctypes.data if memory.size else -i for i, memory in enumerate(tensors)]
        buffers = dict(sorted(zip(keys, tensors, strict=True), key=lambda pair: pair[1].size))
        contents = {key: _in_whole_words(memory) for key, memory in buffers.items()}
        scalars = [_as_word(argument) for argument in launch.arguments if not argument.is_buffer]
        uniform = b"".join([*scalars, np.uint32(launch.grid[0]).tobytes()])
        grid = _folded(launch.grid)
        results = self._ask("launch", launch.kernel, grid, contents, keys, uniform)
        for key, result in results.items():
            buffers[key][:] = np.frombuffer(result, "uint8", buffers[key].size)

    def _ask(self, action: str, kernel: str, *arguments: Any) -> Any:
        reply = self._child.ask((action, kernel, *arguments), kernel, self._timeout)
        if isinstance(reply, str):
            raise KernelFault(f"{kernel} does not {action} under wgpu: {reply.strip()}")
        return reply


def open_device() -> tuple[Child, set[str]]:
    """A process that holds a device, and the device's features. Raises `MissingTool`."""
    if importlib.util.find_spec("wgpu") is None:
        raise MissingTool("Running WebGPU kernels needs wgpu: pip install 'fusetir[webgpu]'")
    child = Child(Path(__file__).with_name("webgpu_server.py"))
    if (features := child.ask(DEFAULT_LIMITS, "wgpu", TIMEOUT)) is None:
        raise MissingTool("wgpu finds no device: apt install mesa-vulkan-drivers has one for CPUs")
    return child, features


def _shaders(source: str) -> dict[str, str]:
    """Each kernel's own WGSL module, out of TVM's listing of them all."""
    _, *parts = re.split(r"^// Function: (\w+)\n//-+\n// Function: \1\n", source, flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _check_workgroup_storage(kernel: str, shader: str) -> None:
    """Browsers enforce this limit, counting each array in units of 16 bytes. wgpu does not."""
    used, limit = 0, DEFAULT_LIMITS["max-compute-workgroup-storage-size"]
    for lanes, bits, length in re.findall(_WORKGROUP_ARRAY, shader):
        size = int(lanes.replace("3", "4") or 1) * int(bits or 32) // 8 * int(length)
        used += size + -size % 16
    if used > limit:
        raise KernelFault(f"{kernel} asks for {used} bytes of shared memory; the limit is {limit}")


def _bindings(shader: str) -> list[str]:
    return [_BINDING_TYPES[space] for space in re.findall(r"@binding\(\d+\) var<(.*?)>", shader)]


def _in_whole_words(memory: vm.Array) -> bytes:
    return memory.tobytes().ljust(max(memory.size + -memory.size % 4, 4), bytes([vm.POISON]))


def _as_word(scalar: Argument) -> bytes:
    return scalar.memory.view(scalar.dtype).astype(_SCALAR_TYPES[scalar.dtype[0]]).tobytes()


def _folded(grid: tuple[int, ...]) -> tuple[int, ...]:
    """The web runtime halves a long first dimension into the third, and rounds up as it does."""
    x, y, z = grid
    while x > DEFAULT_LIMITS["max-compute-workgroups-per-dimension"]:
        x, z = -(-x // 2), 2 * z
    return x, y, z
