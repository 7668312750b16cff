"""Call a built Relax function with NumPy values, in memory that starts out poisoned."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray
from tvm import relax

Array = NDArray[Any]

# As a repeated byte this is a NaN in every float type, so that it shows in whatever it touches.
POISON = 0xFF
# max and min drop a NaN, so a second run uses a number: above 60,000 in every float type.
OTHER_POISON = 0x7B


def call(
    executable: Any, device: Any, entry: str, args: Sequence[Any], poison: int = POISON
) -> list[Array]:
    """The flattened results of `entry`, which is given copies of `args`."""
    return call_in(start(executable, device, poison), device, entry, args)


def start(executable: Any, device: Any, poison: int = POISON) -> Any:
    """A virtual machine whose new tensors are filled with `poison`."""

    def poison_new_tensor(_function: Any, name: str, before: bool, result: Any, *_: Any) -> None:
        # Each tensor, not each allocation: planned storage still holds its last tenant's values.
        if name == "vm.builtin.alloc_tensor" and not before:
            _fill(result, poison)

    machine = relax.VirtualMachine(executable, device, memory_cfg="naive")
    machine.set_instrument(poison_new_tensor)
    return machine


def call_in(machine: Any, device: Any, entry: str, args: Sequence[Any]) -> list[Array]:
    """As `call`. An object of the runtime is passed as it is, and is left out of the results."""
    return _flatten(machine[entry](*(_to_device(arg, device) for arg in to_plain(tuple(args)))))


def same_bits(these: Sequence[Array], those: Sequence[Array]) -> bool:
    return [array.tobytes() for array in these] == [array.tobytes() for array in those]


@dataclass(frozen=True)
class _Shape:
    extents: tuple[int, ...]


def to_plain(value: Any) -> Any:
    """An argument in a form that can be pickled."""
    if isinstance(value, tvm.runtime.Tensor):
        return value.numpy()
    if isinstance(value, tvm_ffi.Shape):
        return _Shape(tuple(value))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple | list):
        return tuple(to_plain(item) for item in value)
    return value


def _fill(tensor: Any, byte: int) -> None:
    size = math.prod(tensor.shape) * tvm.DataType(str(tensor.dtype)).itemsize
    filler = np.full(size, byte, "uint8")
    copy = tvm.get_global_func("runtime.TVMTensorCopyFromBytes")
    copy(tensor, ctypes.c_void_p(filler.ctypes.data), size)


def _to_device(value: Any, device: Any) -> Any:
    if isinstance(value, np.ndarray):
        return tvm.runtime.tensor(value, device)
    if isinstance(value, _Shape):
        return tvm_ffi.Shape(value.extents)
    if isinstance(value, tuple):
        return tuple(_to_device(item, device) for item in value)
    return value


def _flatten(value: Any) -> list[Array]:
    if isinstance(value, tvm.runtime.Tensor):
        return [value.numpy()]
    if isinstance(value, tvm_ffi.Shape):
        return [np.array(value, "int64")]
    if isinstance(value, int | float | str):
        return [np.array(value)]
    items = value if isinstance(value, Iterable) else ()
    return [leaf for item in items for leaf in _flatten(item)]
