"""The back end that `torch.compile(model, backend="fusetir")` finds through its entry point.

AOTAutograd makes functional graphs of the forward and the backward pass. Each is cut into segments
that `fusetir.compile` builds, and whatever is left runs in PyTorch.
"""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import unset_fake_temporarily

from fusetir.compat.kernels import require_kernel_support
from fusetir.errors import UsageError, summary
from fusetir.frontends.pytorch import decompositions
from fusetir.frontends.pytorch.attention import as_arithmetic, keep_attention_whole
from fusetir.frontends.pytorch.partitioning import Partition
from fusetir.frontends.pytorch.segments import ImportedSegment, import_segment
from fusetir.frontends.pytorch.translation import operator_name
from fusetir.passes.precision.api import check_precision
from fusetir.runtime.api import compile
from fusetir.targets import resolve_target, this_cpu

_log = logging.getLogger(__name__)

_OPTIONS = ("precision", "cache", "tune")


def backend(
    module: Any,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`options` are keywords of `fusetir.compile`. Every `mode` means the same."""
    require_kernel_support("torch.compile with fusetir", "use another back end")
    compiler = _Compiler(_checked(options or {}))
    trace = aot_autograd(
        fw_compiler=compiler.compile_graph,
        decompositions=decompositions.for_autograd(),
        partition_fn=min_cut_rematerialization_partition,
    )
    keep_attention_whole(module)
    with as_arithmetic():
        return trace(module, example_inputs)


def _checked(options: Mapping[str, Any]) -> Mapping[str, Any]:
    for name in options:
        if name not in _OPTIONS:
            raise UsageError(f"fusetir has no option {name!r}; use {' or '.join(_OPTIONS)}")
    check_precision(options.get("precision"))
    return options


class _Compiler:
    """For the forward and the backward graph of one piece of a model."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._named: set[str] = set()

    def compile_graph(self, module: Any, _examples: Sequence[Any]) -> Any:
        with unset_fake_temporarily():
            partition, segments = _imported(module)
            names = list(map(operator_name, partition.unsupported))
            callables, failures = {}, []
            for level, segment in segments.items():
                try:
                    callables[level] = self._built(segment, partition.device)
                except Exception as error:
                    _log.debug("A segment does not build", exc_info=True)
                    calls = (n for n in partition.segments[level].nodes if n.op == "call_function")
                    failures.append(_describe(list(map(operator_name, calls)), error))
        self._warn([*names, *failures])
        return make_boxed_func(partition.assemble(callables).forward)

    def _built(self, segment: ImportedSegment, device: Any) -> Callable[..., Any]:
        model = compile(segment.mod, _target_of(device), **self._options)
        before, after = segment.input_orders, segment.output_orders

        def fusetir_segment(*inputs: Any) -> list[Any]:
            results = model(*map(_permuted, inputs, before))
            results = results if isinstance(results, tuple) else (results,)
            # With no tensor of the device to go by, the results come as arrays or on the host.
            tensors = (torch.as_tensor(each, device=device) for each in results)
            return list(map(_permuted, tensors, after))

        return fusetir_segment

    def _warn(self, parts: Sequence[str]) -> None:
        if new := [part for part in dict.fromkeys(parts) if part not in self._named]:
            self._named.update(new)
            warnings.warn(
                f"fusetir leaves {', '.join(new)} to PyTorch", RuntimeWarning, stacklevel=1
            )


def _imported(module: Any) -> tuple[Partition, dict[int, ImportedSegment]]:
    refused: set[Any] = set()
    while True:
        partition = Partition(module, frozenset(refused))
        needed = {level: each for level, each in partition.segments.items() if each.outputs}
        segments = {level: import_segment(each, refused) for level, each in needed.items()}
        if None not in segments.values():
            return partition, {level: each for level, each in segments.items() if each}


def _target_of(device: Any) -> Any:
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"there is no target for the device {device.type}")
    return this_cpu() if device.type == "cpu" else resolve_target("cuda")


def _permuted(value: Any, order: Sequence[int] | None) -> Any:
    return value if order is None else value.permute(order)


def _describe(operators: Sequence[str], error: Exception) -> str:
    return (
        f"a part with {', '.join(dict.fromkeys(operators))} that does not build ({summary(error)})"
    )
