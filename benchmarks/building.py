"""Building a module for an H100 with fusetir or with stock TVM, and counting what it launches."""

import importlib
import re
import sys
from typing import Any
from unittest import mock

import tvm
from tvm import relax

import fusetir

TARGET = tvm.target.Target("nvidia/nvidia-h100", host="llvm")


def build(mod: tvm.IRModule) -> Any:
    return tvm.compile(mod, TARGET, relax_pipeline=fusetir.pipeline(TARGET))


def build_with_stock(mod: tvm.IRModule) -> Any:
    # dlight takes the tag's sm_90a for a GPU without tensor cores; sm_90 is its best case.
    target = tvm.target.Target({**TARGET.export(), "arch": "sm_90"})
    # This import spends half a minute in inspect.getmodule.
    with mock.patch(
        "inspect.getmodule", lambda x, *_: sys.modules.get(getattr(x, "__module__", ""))
    ):
        importlib.import_module("tvm.s_tir.tensor_intrin.cuda")
    return tvm.compile(mod, target, relax_pipeline=relax.get_default_pipeline(target))


def launches(executable: Any) -> int:
    """Kernel launches in one call of a module without branches or variants."""
    source = "".join(_sources(executable.mod))
    owners = [owner for owner, _ in set(re.findall(r"(\w+)_kernel(_\d+)?\(", source))]
    called = re.findall(r"^\s+call\s+(\w+)\s", executable.as_text(), re.MULTILINE)
    return sum(map(owners.count, called))


def _sources(module: Any) -> list[str]:
    own = [module.inspect_source()] if module.kind == "cuda" else []
    return own + [source for child in module.imports for source in _sources(child)]
