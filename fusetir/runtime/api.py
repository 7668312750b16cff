"""`compile` and `load`.

The rest is imported late: it is written against one release, and `import fusetir` must stay cheap.
"""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusetir.compat.kernels import require_kernel_support
from fusetir.targets import resolve_target

if TYPE_CHECKING:
    from fusetir.runtime.model import CompiledModel

TUNING_SECONDS = 120.0


def compile(
    model: Any,
    target: Any = None,
    *,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    precision: str | None = None,
    tune: bool | float = False,
    entry: str = "main",
    cache: bool = True,
) -> CompiledModel:
    """A callable model for `target`; by default, for this machine's GPU or else its CPU.

    `model` is an `IRModule`, an ONNX model, an `ExportedProgram`, the path of a file that the
    command line reads, or a `torch.nn.Module`. The last needs `example_inputs`, and may have
    `dynamic_shapes`, both as for `torch.export`. A `precision` of "tf32", "float16" or "bfloat16"
    puts a float32 model's products on tensor cores. With `cache`, a build is kept on disk for next
    time. With `tune`, kernels are first timed on this machine's device: for that many seconds, or
    120.

    Raises `ValueError` for a bad argument or file, and `FusionError` if the passes refuse.
    """
    require_kernel_support("fusetir.compile", "use fusetir.pipeline with tvm.compile")
    from fusetir.frontends.models import import_model
    from fusetir.passes.precision.api import with_precision
    from fusetir.runtime.cache import cached_program
    from fusetir.runtime.model import CompiledModel
    from fusetir.runtime.program import build_program
    from fusetir.runtime.tuning.api import tune_on_examples

    chosen = resolve_target(target)
    mod = import_model(model, example_inputs=example_inputs, dynamic_shapes=dynamic_shapes)
    mod = with_precision(mod, precision)
    if tune is not False:
        tune_on_examples(
            mod, chosen, entry, example_inputs, TUNING_SECONDS if tune is True else tune
        )
    build = cached_program if cache else build_program
    return CompiledModel(build(mod, chosen, entry))


def load(path: str | PathLike[str]) -> CompiledModel:
    """A model that `save` wrote. Nothing is compiled, and **its native code is run**.

    Raises `ValueError` if `path` is not a whole saved model.
    """
    require_kernel_support("fusetir.load", "use tvm.runtime.load_module")
    from fusetir.runtime.model import CompiledModel
    from fusetir.runtime.storage import read_program

    return CompiledModel(read_program(Path(path)))
