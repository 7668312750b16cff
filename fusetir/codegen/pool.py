"""Dynamic shared memory, for a CUDA kernel that reuses it or needs more than can be static.

A kernel has only one such allocation, so each of its arrays is a part of that.
"""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from fusetir.ir.dtypes import bytes_of
from fusetir.ir.tir import find
from fusetir.ir.values import Tensor

_SCOPE = "shared.dyn"
_ALIGNMENT = 128
"""The width of all banks, so that an array's swizzle holds wherever it starts."""


class SharedPool:
    def __init__(self) -> None:
        self.views: dict[Tensor, Any] = {}
        """For each array, the pool up to its end, in its type."""
        self.starts: dict[Tensor, int] = {}
        """In its own elements. PTX helpers take a bare pointer, so a view cannot hold this."""
        self._bytes = self._taken = 0

    def add(self, tensor: Tensor, dtype: str) -> None:
        start = self.starts[tensor] = -(-self._taken // _ALIGNMENT) * _ALIGNMENT // tensor.itemsize
        end = start + tensor.size.typical
        self.views[tensor] = tirx.decl_buffer((end,), dtype, tensor.name, scope=_SCOPE, layout=None)
        self._taken = end * tensor.itemsize
        self._bytes = max(self._bytes, self._taken)

    def start_again(self) -> None:
        """Later arrays lie over those so far."""
        self._taken = 0

    def declarations(self, body: Any) -> list[Any]:
        # All kernels of a module that use one name must give it one type, and TVM picks the type
        # from the accesses.
        name = f"pool_{tvm_ffi.structural_hash(body, map_free_vars=True) % 16**8:08x}"
        dtype = self._only_accessed_type(body) or "uint8"
        length = -(-self._bytes // bytes_of(dtype))
        pool = tirx.decl_buffer((length,), dtype, name, scope=_SCOPE, layout=None)
        views = (tirx.DeclBuffer(view, data=pool.data) for view in self.views.values())
        return [tirx.AllocBuffer(pool), *views]

    def _only_accessed_type(self, body: Any) -> str | None:
        """TVM would give the pool that type, and keep its number of elements."""
        accessed = {store.buffer for store in find(body, tirx.BufferStore)}
        accessed.update(load.source for load in find(body, ir.TensorLoad))
        dtypes = {str(view.dtype) for view in self.views.values() if view in accessed}
        return dtypes.pop() if len(dtypes) == 1 else None
