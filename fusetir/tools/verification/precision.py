"""The same module and its inputs in float64, whose results tell rounding from faults."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tvm

from fusetir.runners.vm import Array
from fusetir.tools.verification.inputs import arrays_in, with_arrays

WIDE = "float64"
_NARROW = ("float16", "bfloat16", "float32")
"""A float8 stays as it is: rounding to it is what the module is for, and no error."""
_NUDGES = {"float16": 2.0**-12, "bfloat16": 2.0**-9, "float32": 2.0**-20, "float64": 2.0**-46}
"""Relative. Neighbours in 16 bits keep their order; wider types have their sums' errors too."""
_SALTS = (0x9E3779B97F4A7C15, 0xD1B54A32D192ED03, 0xA24BAED4963EE407)
"""Odd, with well mixed bits."""


def widened_module(mod: tvm.IRModule) -> tvm.IRModule:
    # The stored form is the one place where every dtype can be reached, those of constants too.
    graph = json.loads(tvm.ir.save_json(mod))
    graph["nodes"] = [_widened_node(node) for node in graph["nodes"]]
    return tvm.ir.load_json(json.dumps(graph))


def widened_value(value: Any) -> Any:
    if type(value) is tuple or type(value) is list:
        return tuple(map(widened_value, value))
    is_narrow = isinstance(value, np.ndarray) and str(value.dtype) in _NARROW
    return value.astype(WIDE) if is_narrow else value


def nudged_inputs(inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """The inputs in float64, each time with every float moved by about a rounding of its own.

    Equal numbers move alike, so a tie stays a tie. Each nudge is followed by its opposite, so that
    a result just beside a step crosses it.
    """
    arrays = arrays_in(inputs)
    for salt, sign in itertools.product(_SALTS, (1, -1)):
        yield with_arrays(inputs, (_nudged(array, salt, sign) for array in arrays))


def _nudged(array: Array, salt: int, sign: int) -> Array:
    if str(array.dtype) not in _NUDGES:
        return array
    wide = array.astype(WIDE).ravel()
    bits = wide.view("uint64")
    mixed = (bits ^ (bits >> np.uint64(32))) * np.uint64(salt)
    noise = mixed.view("int64") / 2.0**63
    return (wide * (1 + sign * _NUDGES[str(array.dtype)] * noise)).reshape(array.shape)


def _widened_node(node: dict[str, Any]) -> dict[str, Any]:
    if node["type"] == "ffi.Tensor":
        tensor = tvm.ir.load_json(json.dumps({"root_index": 0, "nodes": [node]}))
        wide = tvm.runtime.tensor(widened_value(tensor.numpy()))
        return json.loads(tvm.ir.save_json(wide))["nodes"][0]
    if isinstance(data := node.get("data"), dict):
        return node | {"data": {key: WIDE if it in _NARROW else it for key, it in data.items()}}
    return node | {"data": WIDE} if node["type"] == "DataType" and data in _NARROW else node
