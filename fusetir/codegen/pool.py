"""Dynamic shared memory, for a CUDA kernel that needs more than can be static.

A kernel has only one such allocation, so each of its arrays is a part of that.
"""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import tirx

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
        """Later arrays lie over those so far, for a block that uses only the ones or the others."""
        self._taken = 0

    def declarations(self, body: Any) -> list[Any]:
        # All kernels of a module that use one name must give it one type, and TVM picks the type
        # from the accesses.
        name = f"pool_{tvm_ffi.structural_hash(body, map_free_vars=True) % 16**8:08x}"
        pool = tirx.decl_buffer((self._bytes,), "uint8", name, scope=_SCOPE, layout=None)
        views = (tirx.DeclBuffer(view, data=pool.data) for view in self.views.values())
        return [tirx.AllocBuffer(pool), *views]
