"""The libraries that tensors come from: how each hands one over, and takes a result back."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from fusetir.errors import UsageError
from fusetir.runtime.tensors import ALIGNMENT, as_numpy, copy_to, from_numpy, leaves


class Caller:
    """NumPy, and the base of the others."""

    def take(self, value: Any) -> Any:
        """The value as a TVM tensor on the same memory or, failing that, as a NumPy array."""
        return from_numpy(np.asarray(value))

    def give(self, result: Any) -> Any:
        """The result as the caller's kind of tensor, on the caller's device."""
        return as_numpy(result)

    @property
    def gpu(self) -> int | None:
        """The index of the GPU that the caller's tensors are on."""
        return None

    @contextmanager
    def stream(self, device: Any) -> Iterator[None]:
        """Makes the stream that the caller works on TVM's current one."""
        yield


class DLPackCaller(Caller):
    """Any library with DLPack, such as CuPy, JAX or TVM itself."""

    def __init__(self, example: Any) -> None:
        self._example = example

    def take(self, value: Any) -> Any:
        return value if isinstance(value, tvm_ffi.Tensor) else tvm_ffi.from_dlpack(value)

    def give(self, result: Any) -> Any:
        home = self._device if self.gpu is not None else tvm.cpu()
        return self._adopt(result if result.device == home else copy_to(home, result))

    @property
    def gpu(self) -> int | None:
        return self._device.index if self._device.type == "cuda" else None

    @cached_property
    def _device(self) -> Any:
        """Asking takes microseconds, which add up over the inputs of a call."""
        return tvm.device(*map(int, self._example.__dlpack_device__()))

    def _adopt(self, result: Any) -> Any:
        if isinstance(self._example, tvm_ffi.Tensor):
            return result
        if hasattr(self._example, "__array_namespace__"):
            return self._example.__array_namespace__().from_dlpack(result)
        package = sys.modules.get(type(self._example).__module__.partition(".")[0])
        return getattr(package, "from_dlpack", lambda tensor: tensor)(result)


class TorchCaller(DLPackCaller):
    def take(self, value: Any) -> Any:
        # PyTorch makes a better copy than we can, without leaving the device.
        tensor = value.detach().resolve_neg().contiguous()
        return tvm_ffi.from_dlpack(tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor)

    @property
    def gpu(self) -> int | None:
        return None if self._example.is_cpu else super().gpu

    @contextmanager
    def stream(self, device: Any) -> Iterator[None]:
        if self.gpu is None or device.type != "cuda":
            yield
            return
        cuda = sys.modules["torch"].cuda
        if cuda.is_current_stream_capturing():
            raise UsageError(
                "a compiled model cannot be captured in PyTorch's CUDA graph, because it owns its "
                "memory; call it directly, and it replays a graph of its own"
            )
        with (
            cuda.device(self.gpu),
            tvm_ffi.use_raw_stream(device, cuda.current_stream().cuda_stream),
        ):
            yield

    def _adopt(self, result: Any) -> Any:
        return sys.modules["torch"].from_dlpack(result)


def caller_of(value: Any) -> Caller | None:
    """None if the value is no tensor."""
    if isinstance(value, np.ndarray | np.generic):
        return Caller()
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return TorchCaller(value)
    return DLPackCaller(value) if hasattr(value, "__dlpack__") else None


def main_caller(values: Sequence[Any]) -> Caller:
    """Whose kind of tensor the results are: the first tensor's on a GPU, or else the first's."""
    first = None
    for value in leaves(values):
        if (caller := caller_of(value)) is not None and caller.gpu is not None:
            return caller
        first = first or caller
    return first or Caller()
