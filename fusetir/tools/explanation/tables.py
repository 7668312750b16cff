"""An explanation as a summary and tables of strings, for both the terminal and the page."""

from collections.abc import Iterator
from dataclasses import dataclass

from fusetir.tools.explanation.records import Facts, Function, KernelSummary

UNKNOWN = "-"


@dataclass(frozen=True)
class Table:
    title: str
    headings: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    numeric: tuple[str, ...] = ()
    """The headings of the columns that align to the right."""


def summary(facts: Facts) -> str:
    before, after = facts.before, facts.after
    sizes = ", ".join(f"{name} = {value}" for name, value in facts.assumed_sizes.items())
    return (
        f"{facts.target}: {before.kernels} kernels before, {after.kernels} after; "
        f"{in_units(before.bytes_moved)} moved before, {in_units(after.bytes_moved)} after"
        + (f", with {sizes}" if sizes else "")
    )


def tables(facts: Facts) -> list[Table]:
    """Those that have rows. A function goes by its number in the first."""
    numbers = function_numbers(facts)
    kernels = Table(
        "Kernels",
        ("#", "Calls", "Operators", "Template", "Launch", "Shared", "Moved", "Tensor cores"),
        tuple(row for f in facts.functions if f.calls for row in _kernel_rows(numbers[f.name], f)),
        numeric=("#", "Calls", "Shared", "Moved"),
    )
    of_the_runtime = Table(
        "Kernels that the runtime launches",
        ("#", "Kernel", "Template", "Launch", "Shared"),
        tuple(
            (numbers[f.name], launch.name, *_launch_cells(launch))
            for f in facts.functions
            if not f.calls
            for launch in (*f.launches, *f.variants)
        ),
        numeric=("#", "Shared"),
    )
    candidates = Table(
        "Candidates",
        ("#", "Choice", "Candidate", "Launch", "Price"),
        tuple(row for f in facts.functions for row in _candidate_rows(numbers[f.name], f)),
        numeric=("#", "Price"),
    )
    boundaries = Table(
        "Boundaries",
        ("From", "To", "Times", "Why the result is stored"),
        tuple(
            (
                numbers[b.producer],
                ", ".join(map(numbers.__getitem__, b.consumers)),
                str(b.count),
                b.reason,
            )
            for b in facts.boundaries
        ),
        numeric=("From", "Times"),
    )
    notes = Table(
        "Notes",
        ("Kind", "Subject", "Reason"),
        tuple((note.kind, note.subject, note.message) for note in facts.notes),
    )
    return [
        table for table in (kernels, of_the_runtime, candidates, boundaries, notes) if table.rows
    ]


def function_numbers(facts: Facts) -> dict[str, str]:
    return {function.name: str(number) for number, function in enumerate(facts.functions, 1)}


def in_units(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def _kernel_rows(number: str, function: Function) -> Iterator[tuple[str, ...]]:
    heading = (number, str(function.calls), " ".join(function.operators))
    if not function.launches:
        yield (*heading, "nothing to run", *[UNKNOWN] * 4)
    for launch in (*function.launches, *function.variants):
        tensor_cores = {True: "yes", False: "no", None: UNKNOWN}[launch.uses_tensor_cores]
        yield (*heading, *_launch_cells(launch), in_units(launch.bytes_moved), tensor_cores)
        heading = ("", "", "")


def _candidate_rows(number: str, function: Function) -> Iterator[tuple[str, ...]]:
    for launch in (*function.launches, *function.variants):
        for rank, each in enumerate(launch.candidates):
            shape = _shape(each.launch.blocks, each.launch.threads)
            choice = "runner-up" if rank else _with_condition("chosen", launch)
            yield number, choice, str(each), shape, f"{each.seconds * 1e6:.2f} us"
            number = ""


def _shape(blocks: int | str, threads: tuple[int, int]) -> str:
    x, y = threads
    return f"{blocks} x {x}" if y == 1 else f"{blocks} x ({x}, {y})"


def _with_condition(text: str, launch: KernelSummary) -> str:
    return f"{text} if {launch.condition}" if launch.condition else text


def _launch_cells(launch: KernelSummary) -> tuple[str, ...]:
    blocks = launch.blocks if isinstance(launch.blocks, int) else f"({launch.blocks})"
    return (
        _with_condition(launch.template or UNKNOWN, launch),
        _shape(blocks, launch.threads) if launch.threads else UNKNOWN,
        UNKNOWN if launch.shared_bytes is None else in_units(launch.shared_bytes),
    )
