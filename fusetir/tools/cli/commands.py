"""What each command does with its parsed arguments."""

import json
import logging
from argparse import Namespace
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import tvm
from rich.console import RichCast
from tvm import relax
from tvm.ir.transform import Sequential

from fusetir.compat.graph import name_of
from fusetir.compat.kernels import SUPPORTS_KERNELS, require_kernel_support
from fusetir.errors import UsageError
from fusetir.files import check_can_write, replacing
from fusetir.frontends.files import write_text
from fusetir.frontends.modules import check_output_format, read_module, write_module
from fusetir.fusion.api import fuse
from fusetir.fusion.validation import check_thoroughly
from fusetir.passes.pipelines import Phase, pipeline, run_phases
from fusetir.passes.precision.api import with_precision
from fusetir.runners.building import build
from fusetir.runners.linking import write_library
from fusetir.tools.cli.arrays import read_arrays
from fusetir.tools.cli.targets import parse_target
from fusetir.tools.explanation.api import explain
from fusetir.tools.verification.api import verify
from fusetir.tools.verification.errors import BadArguments

_log = logging.getLogger(__name__)

LIBRARY_SUFFIXES = (".so", ".dylib", ".dll", ".tar")


@dataclass(frozen=True)
class Result:
    output: str | RichCast
    status: int = 0


def run_fuse(args: Namespace) -> Result:
    check_output_format(args.output)
    check_can_write(args.output, args.input)
    target = None if args.target is None else parse_target(args.target, may_guess=True)
    mod = read_model(args)
    if not _has_groups(mod):
        _log.info("Grouping")
        mod = _grouped(mod, target)
    _log.info("Fusing")
    fused, report = fuse(mod, unschedulable=args.unschedulable)
    write_module(args.output, fused)
    return Result(as_json(report) if args.json else str(report))


def run_build(args: Namespace) -> Result:
    if args.output.suffix not in LIBRARY_SUFFIXES:
        raise UsageError(f"cannot tell the format of {args.output}; end it in .so or .tar")
    check_can_write(args.output, args.input)
    target = parse_target(args.target, may_guess=True)
    mod = read_model(args)
    _log.info("Compiling")
    executable = build(_with_signatures(mod), target, pipeline(target))
    _log.info("Linking %s", args.output)
    with replacing(args.output) as draft:
        write_library(executable, target, draft)
    return Result(str(args.output))


def run_explain(args: Namespace) -> Result:
    if args.html:
        check_can_write(args.html, args.input)
    target = parse_target(args.target, may_guess=True)
    explanation = explain(read_model(args), target)
    if args.html:
        write_text(args.html, explanation.to_html())
    return Result(as_json(explanation) if args.json else explanation)


def run_verify(args: Namespace) -> Result:
    target = parse_target(args.target, may_guess=True)
    mod = read_model(args)
    try:
        verdict = verify(
            mod,
            target,
            _read_inputs(args.inputs, mod, args.entry) if args.inputs else None,
            entry=args.entry,
            sizes=dict(args.size),
            seed=args.seed,
            reproducer_dir=args.reproducer_dir,
            budget=args.budget,
        )
    except BadArguments as error:
        raise UsageError(str(error)) from error
    return Result(as_json(verdict) if args.json else str(verdict), 0 if verdict else 1)


def run_run(args: Namespace) -> Result:
    return _running().run(args)


def run_bench(args: Namespace) -> Result:
    return _running().run_bench(args)


def run_tune(args: Namespace) -> Result:
    return _running().run_tune(args)


def _running() -> Any:
    """Imported late: it is written against one release."""
    require_kernel_support("Running a model", "use fusetir build and TVM's runtime")
    return import_module("fusetir.tools.cli.running")


def read_model(args: Namespace) -> tvm.IRModule:
    mod = read_module(
        args.input, shapes=dict(args.shape), bounds=dict(args.bound), entry=args.entry
    )
    check_thoroughly(mod)
    return with_precision(mod, args.precision)


def _with_signatures(mod: tvm.IRModule) -> tvm.IRModule:
    """So that `run` can check a library's inputs. An older TVM builds, and cannot run."""
    if not SUPPORTS_KERNELS:
        return mod
    from fusetir.runtime.program import with_signatures

    return with_signatures(mod)


def _has_groups(mod: tvm.IRModule) -> bool:
    functions = mod.functions.values()
    return any(isinstance(f, relax.Function) and f.attrs.get("Primitive") for f in functions)


def _grouped(mod: tvm.IRModule, target: tvm.target.Target | None) -> tvm.IRModule:
    if target is None:
        names = ("LegalizeOps", "FoldConstant", "AnnotateTIROpPattern", "FuseOps")
        return Sequential([getattr(relax.transform, name)() for name in names])(mod)
    return run_phases(mod, target, last=Phase.GROUPING)


def as_json(result: Any) -> str:
    return json.dumps(result.to_dict(), indent=2)


def _read_inputs(path: Path, mod: tvm.IRModule, entry: str) -> list[Any]:
    return read_arrays(
        path, [name_of(param) for param in mod[entry].params] if entry in mod else []
    )
