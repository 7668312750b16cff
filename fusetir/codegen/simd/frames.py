"""A thread's own memory: its registers, and one block of scratch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from fusetir.codegen.float8 import FORMATS
from fusetir.codegen.simd.lanes import Lane
from fusetir.ir.dtypes import bytes_of
from fusetir.ir.index import Index
from fusetir.ir.values import ALLOCATION_ALIGNMENT, Load, Tensor

REGISTERS, SCRATCH = "local", "scratch"
"""The scopes of a thread's own tensors. They are allocated where they are first used."""
_STACK_BYTES = 960
"""TVM takes a buffer of 1,024 bytes or more from its pool."""
_THE_CPU, _BYTES = (1, 0), (1, 8)
"""A device and a type, as DLPack numbers them."""


def registers(name: str, dtype: str, lane: Lane | None = None) -> Load:
    """A variable, which is a vector if it has a lane."""
    tensor = Tensor(name, (Index.of(lane.width if lane else 1),), dtype, REGISTERS, True)
    return tensor[lane or 0]


def scratch(name: str, dtype: str, length: int) -> Tensor:
    """Memory of the thread's own, aligned for any vector."""
    return Tensor(name, (Index.of(length),), dtype, SCRATCH, True)


def type_in_memory(dtype: str) -> str:
    """TVM's lowering is not sound for vectors of these."""
    return "int8" if dtype in ("bool", *FORMATS) else "uint16" if dtype == "bfloat16" else dtype


class Frame:
    def __init__(self) -> None:
        self._registers: dict[Tensor, Any] = {}
        self._scratch: dict[Tensor, Any] = {}
        self._slots: dict[str, list[tuple[Any, int]]] = defaultdict(list)
        self._held: list[Any] = []

    def buffer(self, tensor: Tensor) -> Any:
        known = self._scratch if tensor.scope == SCRATCH else self._registers
        if tensor not in known:
            shape, dtype = (tensor.size.typical,), type_in_memory(tensor.stored_type)
            known[tensor] = tirx.decl_buffer(shape, dtype, tensor.name, layout=None)
        return known[tensor]

    def slot(self, dtype: str) -> tuple[Any, Any]:
        """A buffer and an index in it, for a scalar or a vector. TVM takes two loads from one place
        for the same value, so no slot is given out twice."""
        element, _, lanes = dtype.partition("x")
        width, free = int(lanes or 1), self._slots[dtype]
        if not free:
            length = max(_STACK_BYTES // (width * bytes_of(element)), 1) * width
            buffer = tirx.decl_buffer((length,), element, "held", layout=None)
            self._held.append(buffer)
            free += [(buffer, start) for start in reversed(range(0, length, width))]
        buffer, start = free.pop()
        first, one = tirx.const(start, "int32"), tirx.const(1, "int32")
        return buffer, tirx.Ramp(first, one, width) if lanes else first

    def around(self, statements: Sequence[Any]) -> list[Any]:
        """The statements, with all that they use allocated."""
        # TVM puts small buffers of the global scope on the stack, from which LLVM promotes them.
        allocations = list(map(tirx.AllocBuffer, [*self._registers.values(), *self._held]))
        return allocations + (self._with_scratch(statements) if self._scratch else list(statements))

    def _with_scratch(self, statements: Sequence[Any]) -> list[Any]:
        """From TVM's pool, past its passes, which would shrink, merge and retype the buffers."""
        size, views = 0, []
        block = ir.Var("scratch", ir.PointerType(ir.PrimType("void"), "global"))
        for tensor, view in self._scratch.items():
            start = tirx.op.handle_add_byte_offset(block, size)
            views.append(tirx.DeclBuffer(view, data=start))
            lines = -(-tensor.size.typical * tensor.itemsize // ALLOCATION_ALIGNMENT)
            size += lines * ALLOCATION_ALIGNMENT
        taken = tirx.op.TVMBackendAllocWorkspace(*_THE_CPU, tirx.const(size, "uint64"), *_BYTES)
        failing = tirx.Evaluate(tirx.op.tvm_throw_last_error())
        return [
            tirx.Bind(block, taken),
            tirx.IfThenElse(tirx.op.isnullptr(block), failing, None),
            *views,
            *statements,
            tirx.Evaluate(tirx.op.TVMBackendFreeWorkspace(*_THE_CPU, block)),
        ]
