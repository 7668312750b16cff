"""Names the ways of writing a kernel that a module took, for a campaign's summary."""

from collections.abc import Iterator
from typing import Any

_TILED = {"stream", "attention", "contraction", "siblings"}
"""The templates that have a form for tensor cores."""
_MARKS = {
    "dynamic shared memory": ("shared.dyn",),
    "narrow copies": ("cp.async.ca",),
    "TF32 products": (".tf32.tf32",),
    "integer products": (".row.col.s32",),
    "float8 products": ("fusetir_widen_float8",),
}


def in_function(function: Any) -> Iterator[str]:
    """Of a scheduled PrimFunc: its templates, and the instructions that only some kernels use."""
    templates = list(map(str, function.attrs.get("fusetir.templates", ())))
    yield from templates
    if _TILED.isdisjoint(templates):
        return
    script = function.script()
    if "mma.sync" in script:
        yield from (f"{name} (tensor cores)" for name in templates if name in _TILED)
    yield from (name for name, marks in _MARKS.items() if any(each in script for each in marks))


def in_schedule(schedule: Any) -> Iterator[str]:
    """The choices that leave no mark on the function."""
    if any(schedule.ranges):
        yield "variants"
    for chosen in (offer.best for offer in schedule.offers if offer):
        if chosen.template == "lines":
            yield "lines"
        if chosen.padding:
            yield "padded operands"
        if chosen.tile.get("teams", 1) > 1:
            yield "teams"
