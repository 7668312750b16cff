"""The grammar of the command line, and its help."""

import argparse
import math
import re
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NoReturn

import tvm

from fusetir.passes.precision.api import PRECISIONS
from fusetir.runtime.api import TUNING_SECONDS
from fusetir.tools.cli import commands

_FORMATS = (
    "IN is TVM's JSON (.json, .json.xz, .json.gz), TVMScript (.py), ONNX (.onnx) or a torch.export "
    "program (.pt2). It may be high-level, legalized or grouped. run and bench also take a saved "
    "model's folder or a built library. A .py, a .pt2, a saved model and a library can run code: "
    "give only files that you trust."
)
_STATUSES = (
    "Exit status: 0 on success; 1 on a refusal, a mismatch or an incomplete check; 2 on a bad "
    "argument or file."
)
_TARGET = "a tag such as nvidia/nvidia-h100, a kind such as llvm, or a JSON object"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see {self.prog} --help\n")


def parser() -> argparse.ArgumentParser:
    main = _Parser(
        prog="fusetir",
        description="Operator fusion and GPU and CPU kernels for Apache TVM.",
        epilog=f"{_FORMATS} {_STATUSES}",
    )
    main.add_argument("--version", action="version", version=_version())
    subparsers = main.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        name: str,
        run: Callable[..., commands.Result],
        summary: str,
        no_target: str = "this machine",
    ) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=summary, description=summary, epilog=main.epilog)
        sub.set_defaults(run=run)
        sub.add_argument("input", metavar="IN", type=Path, help="the model")
        sub.add_argument("-t", "--target", metavar="T", help=f"{_TARGET} (default: {no_target})")
        _add_model_options(sub)
        sub.add_argument(
            "-v",
            "--verbose",
            action="store_true",
            help="show each step, TVM's own messages and tracebacks",
        )
        return sub

    _add_run(command("run", commands.run_run, "compile a model and call it once"))
    _add_bench(
        command("bench", commands.run_bench, "time a model and its kernels beside its peers")
    )
    _add_tune(command("tune", commands.run_tune, "time candidate kernels, and remember the best"))
    _add_build(command("build", commands.run_build, "optimize and compile to a library"))
    _add_explain(command("explain", commands.run_explain, "show each kernel and each boundary"))
    _add_verify(
        command("verify", commands.run_verify, "compare the kernels with the unfused module")
    )
    _add_fuse(
        command("fuse", commands.run_fuse, "make one PrimFunc of each group", "group with FuseOps")
    )
    return main


def _add_model_options(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "--entry", metavar="NAME", default="main", help="the model's function (default: main)"
    )
    sub.add_argument(
        "--shape",
        metavar="INPUT=1,128",
        type=_shape,
        action="append",
        default=[],
        help="fix an input's shape; a name in place of a number keeps that axis symbolic",
    )
    _add_sizes(sub, "--bound", "the largest value of a symbolic size")
    sub.add_argument(
        "--precision", choices=PRECISIONS, help="of a float32 model's products (default: as it is)"
    )


def _add_run(sub: argparse.ArgumentParser) -> None:
    _add_inputs(sub, "an .npz of its inputs")
    sub.add_argument("-o", "--output", metavar="OUT", type=Path, help="an .npz for its results")
    _add_no_cache(sub)


def _add_bench(sub: argparse.ArgumentParser) -> None:
    _add_generated_inputs(sub)
    sub.add_argument(
        "--seconds",
        metavar="S",
        type=_seconds,
        default=2.0,
        help="about how long each side is timed for (default: %(default)g)",
    )
    _add_no_cache(sub)
    _add_json(sub)


def _add_tune(sub: argparse.ArgumentParser) -> None:
    _add_generated_inputs(sub)
    sub.add_argument(
        "--budget",
        metavar="SECONDS",
        type=_seconds,
        default=TUNING_SECONDS,
        help="start no kernel after this long (default: %(default)g)",
    )
    _add_json(sub)


def _add_fuse(sub: argparse.ArgumentParser) -> None:
    _add_output(sub, "a .json, .json.xz, .json.gz or .py")
    sub.add_argument(
        "--unschedulable",
        choices=("wrap", "reject"),
        default="wrap",
        help="what to do with a callee that has no blocks (default: wrap)",
    )
    _add_json(sub)


def _add_build(sub: argparse.ArgumentParser) -> None:
    _add_output(sub, "a .so, or a .tar of objects")


def _add_explain(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "--html", metavar="FILE", type=Path, help="also write a page with the graph and the code"
    )
    _add_json(sub)


def _add_verify(sub: argparse.ArgumentParser) -> None:
    _add_generated_inputs(sub)
    sub.add_argument(
        "--seed", metavar="N", type=_natural, default=0, help="of generated inputs (default: 0)"
    )
    sub.add_argument(
        "--budget",
        metavar="SECONDS",
        type=_seconds,
        help="stop checking after this long (default: 600, and 90 for awkward inputs)",
    )
    sub.add_argument(
        "--reproducer-dir",
        metavar="DIR",
        type=Path,
        default=Path(),
        help="where a mismatch's reproducer goes (default: here)",
    )
    _add_json(sub)


def _add_generated_inputs(sub: argparse.ArgumentParser) -> None:
    _add_inputs(sub, "an .npz of its inputs (default: generated)")
    _add_sizes(sub, "--size", "a symbolic size of generated inputs")


def _add_inputs(sub: argparse.ArgumentParser, about: str) -> None:
    sub.add_argument("--inputs", metavar="FILE", type=Path, help=about)


def _add_sizes(sub: argparse.ArgumentParser, flag: str, about: str) -> None:
    sub.add_argument(
        flag,
        metavar="NAME=N",
        type=_size,
        action="append",
        default=[],
        help=f"{about}; may be repeated",
    )


def _add_no_cache(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--no-cache", action="store_true", help="compile anew, and keep nothing")


def _add_output(sub: argparse.ArgumentParser, formats: str) -> None:
    sub.add_argument("-o", "--output", metavar="OUT", type=Path, required=True, help=formats)


def _add_json(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--json", action="store_true", help="print the result as JSON")


def _natural(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} should be like seq=128")
    return name.strip(), _natural(value)


def _shape(text: str) -> tuple[str, tuple[int | str, ...]]:
    """Such as ids=1,128 or ids=[batch, 128] or image=1x3x224x224."""
    name, _, listed = text.rpartition("=")
    axes = re.split(r",|(?<=\d)x(?=\d)", listed.strip().strip("[]()").rstrip(", "))
    extents = [axis.strip() for axis in axes if axes != [""]]
    if not name or not all(each.isdecimal() or each.isidentifier() for each in extents):
        raise argparse.ArgumentTypeError(f"{text!r} should be like ids=1,128 or ids=batch,128")
    return name.strip(), tuple(int(each) if each.isdecimal() else each for each in extents)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def _version() -> str:
    try:
        version = metadata.version("fusetir")
    except metadata.PackageNotFoundError:
        version = "from source"
    return f"fusetir {version} (apache-tvm {tvm.__version__})"
