"""The same module and its inputs in float64, whose results tell rounding from faults."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from fusetir.ir import tf32
from fusetir.queries import functions_by_name
from fusetir.runners.vm import Array
from fusetir.tools.verification.inputs import arrays_in, with_arrays

WIDE = "float64"
_WIDENING = dict.fromkeys(("float16", "bfloat16", "float32"), WIDE)
_NUDGES = {"float16": 2.0**-12, "bfloat16": 2.0**-9, "float32": 2.0**-20, "float64": 2.0**-46}
"""Relative. Neighbours in 16 bits keep their order; wider types have their sums' errors too."""
_SALTS = (0x9E3779B97F4A7C15, 0xD1B54A32D192ED03, 0xA24BAED4963EE407)
"""Odd, with well mixed bits."""


def widened_module(mod: tvm.IRModule) -> tvm.IRModule:
    """With nothing rounded to TF32 either."""
    unrounded = mod.clone()
    for name, function in functions_by_name(mod, tirx.PrimFunc).items():
        body = tvm_ffi.structural_map(function.body, (tirx.Select, tf32.unrounded))
        unrounded[name] = function.with_body(body)
    return retyped_module(unrounded, _WIDENING)


def widened_value(value: Any) -> Any:
    return retyped_value(value, _WIDENING)


def retyped_module(mod: tvm.IRModule, dtypes: Mapping[str, str]) -> tvm.IRModule:
    # The stored form is the one place where every dtype can be reached, those of constants too.
    graph = json.loads(tvm.ir.save_json(mod))
    graph["nodes"] = [_retyped_node(node, dtypes) for node in graph["nodes"]]
    return tvm.ir.load_json(json.dumps(graph))


def retyped_value(value: Any, dtypes: Mapping[str, str]) -> Any:
    if type(value) is tuple or type(value) is list:
        return tuple(retyped_value(item, dtypes) for item in value)
    changes = isinstance(value, np.ndarray) and str(value.dtype) in dtypes
    return value.astype(dtypes[str(value.dtype)]) if changes else value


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


def _retyped_node(node: dict[str, Any], dtypes: Mapping[str, str]) -> dict[str, Any]:
    def retyped(field: Any) -> Any:
        return dtypes.get(field, field) if isinstance(field, str) else field

    if node["type"] == "ffi.Tensor":
        tensor = tvm.ir.load_json(json.dumps({"root_index": 0, "nodes": [node]}))
        changed = tvm.runtime.tensor(retyped_value(tensor.numpy(), dtypes))
        return json.loads(tvm.ir.save_json(changed))["nodes"][0]
    if isinstance(data := node.get("data"), dict):
        return node | {"data": {key: retyped(field) for key, field in data.items()}}
    return node | {"data": retyped(data)} if node["type"] == "DataType" else node
