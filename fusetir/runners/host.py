"""Run a GPU module's host code on the CPU, and hand each launch to Python.

Before: call_ffi_kernel("add_kernel", A.data, n, 4, 128)
After:  call_packed(LAUNCH, "add_kernel", A.data, <bytes of A>, n, 4, 128)
"""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from fusetir.runners import vm
from fusetir.runners.errors import KernelFault
from fusetir.runners.launch import Argument, Launch, check_limits
from fusetir.runners.lowering import Lowered, last_passes
from fusetir.runners.scratch import poison_scratch, size_in_bytes

# TVM finds a packed function and a pipeline only by a name in its own registries.
LAUNCH = "fusetir.testing.launch"
PIPELINE = "fusetir.testing.host"
POISON = "fusetir.testing.poison"


@dataclass(frozen=True)
class _Run:
    """What the packed functions do during one call of a module."""

    on_launch: Callable[..., None]
    poison: int


_current_run: ContextVar[_Run] = ContextVar("current_run")


class HostProgram:
    """A module's host code, built for the CPU."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self._shared_bytes = {name: _static_shared_bytes(f) for name, f in lowered.kernels.items()}
        self._executable = _build(lowered.host)

    def run(
        self,
        entry: str,
        args: Sequence[Any],
        execute: Callable[[Launch], None],
        poison: int = vm.POISON,
    ) -> list[vm.Array]:
        """Call `entry`. Each launch is checked against the target, then given to `execute`."""
        with self.started(execute, poison) as machine:
            return vm.call_in(machine, tvm.cpu(), entry, args)

    @contextmanager
    def started(self, execute: Callable[[Launch], None], poison: int = vm.POISON) -> Iterator[Any]:
        """A virtual machine for several calls, which may share an object such as a KV cache."""

        def on_launch(kernel: str, *values: Any) -> None:
            launch = self._read_launch(str(kernel), iter(values))
            check_limits(launch, self._lowered.target)
            execute(launch)

        token = _current_run.set(_Run(on_launch, poison))
        try:
            yield vm.start(self._executable, tvm.cpu(), poison)
        finally:
            _current_run.reset(token)

    def _read_launch(self, name: str, values: Iterator[Any]) -> Launch:
        kernel = self._lowered.kernels[name]
        arguments = tuple(_read_argument(param, values) for param in kernel.params)
        tags = map(str, kernel.attrs["tirx.kernel_launch_params"])
        sizes = dict(zip(tags, values, strict=True))
        # TVM's runtime launches an extent of 0 as 1, so the kernel does run and needs its guards.
        grid, block = (
            tuple(sizes.get(f"{index}.{axis}") or 1 for axis in "xyz")
            for index in ("blockIdx", "threadIdx")
        )
        dynamic_bytes = sizes.get("tirx.use_dyn_shared_memory", 0)
        return Launch(name, grid, block, self._shared_bytes[name], dynamic_bytes, arguments)


def check_host_code(lowered: Lowered) -> None:
    """Raise KernelFault if a function that is given GPU tensors touches them outside a kernel."""
    for var, function in lowered.host.functions.items():
        if not _launches_kernels(function):
            continue
        for buffer in _accessed_buffers(function):
            if buffer.scope() == "global":
                raise KernelFault(
                    f"{var.name_hint} accesses {buffer.name}, which is in device memory, from the "
                    "host: bind its loops to threads"
                )


def _accessed_buffers(function: tirx.PrimFunc) -> list[Any]:
    calls = _find(function, tvm.ir.Call)
    addressed = {call.args[0] for call in calls if _is_call_to(call, "tirx.address_of")}
    loads = [load for load in _find(function, tvm.ir.TensorLoad) if load not in addressed]
    stores = _find(function, tirx.BufferStore)
    return [store.buffer for store in stores] + [load.source for load in loads]


def _launches_kernels(function: Any) -> bool:
    return isinstance(function, tirx.PrimFunc) and "gpu" in function.attrs["target"].keys


def _find(function: tirx.PrimFunc, node_type: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(function.body, [(node_type, found.append)])
    return found


def _static_shared_bytes(kernel: tirx.PrimFunc) -> int:
    buffers = [allocation.buffer for allocation in _find(kernel, tirx.AllocBuffer)]
    shared = [buffer for buffer in buffers if buffer.scope() == "shared"]
    return sum(int(size_in_bytes(buffer)) for buffer in shared)


def _read_argument(param: Any, values: Iterator[Any]) -> Argument:
    value = next(values)
    if isinstance(param.ty, tvm.ir.PointerType):
        size = next(values)
        memory = (ctypes.c_char * size).from_address(value.value) if size else bytearray()
        dtype = str(param.ty.element_type.dtype)
        return Argument(param.name, dtype, np.frombuffer(memory, "uint8"), is_buffer=True)
    dtype = str(param.ty.dtype)
    scalar = np.array([value]).astype(dtype)
    return Argument(param.name, dtype, scalar.view("uint8"), is_buffer=False)


def _build(host: tvm.IRModule) -> Any:
    # The host code does little, and optimising it would take most of the build.
    cpu = tvm.target.Target({"kind": "llvm", "opt-level": 0}, host={"kind": "llvm", "opt-level": 0})
    functions = dict(host.functions.items())
    for var, function in functions.items():
        if _launches_kernels(function):
            poisoned = poison_scratch(function, tirx.call_packed(POISON))
            functions[var] = _redirect_launches(poisoned).with_attr("target", cpu)
    _register()
    mod = tvm.IRModule(functions, attrs=host.attrs, global_infos=host.global_infos)
    return relax.build(mod, cpu, relax_pipeline=None, tir_pipeline=PIPELINE)


@functools.cache
def _register() -> None:
    _, finish_host, finish_device = tirx.get_tir_pipeline("s_tir")
    tirx.register_tir_pipeline(PIPELINE, lambda: (last_passes(), finish_host, finish_device))
    tvm.register_global_func(LAUNCH, lambda *args: _current_run.get().on_launch(*args))
    tvm.register_global_func(POISON, lambda: _current_run.get().poison)


def _is_call_to(expr: Any, op: str) -> bool:
    return isinstance(expr, tvm.ir.Call) and expr.op.same_as(tvm.ir.Op.get(op))


def _redirect_launches(function: tirx.PrimFunc) -> tirx.PrimFunc:
    aliases = {alias.buffer: alias.data for alias in _find(function, tirx.DeclBuffer)}

    def size_behind(pointer: Any) -> Any:
        buffer = pointer.args[0]
        source = aliases.get(buffer)
        is_alias = _is_call_to(source, "tirx.buffer_data")
        return size_behind(source) if is_alias else size_in_bytes(buffer)

    def redirect(call: Any) -> Any:
        if not _is_call_to(call, "tirx.call_ffi_kernel"):
            return call
        args = []
        for arg in call.args[1:]:
            args.append(arg)
            if _is_call_to(arg, "tirx.buffer_data"):
                args.append(size_behind(arg))
            elif isinstance(arg.ty, tvm.ir.PointerType):
                raise ValueError(
                    f"{call.args[0]} is passed the bare pointer {arg}, whose bounds are unknown. "
                    "Pass it a buffer to run it without a GPU."
                )
        return tirx.call_packed(LAUNCH, call.args[0], *args)

    return function.with_body(tvm_ffi.structural_map(function.body, [(tvm.ir.Call, redirect)]))
