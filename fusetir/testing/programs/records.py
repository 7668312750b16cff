"""A description as plain JSON values, and back."""

import dataclasses
from typing import Any

from fusetir.testing.programs.operators import (
    attention,
    callee,
    control,
    delicate,
    elementwise,
    irregular,
    movement,
    norms,
    quantised,
    reductions,
    windows,
)
from fusetir.testing.programs.prim_func import Style
from fusetir.testing.programs.program import Input, Node, Program
from fusetir.testing.programs.tensors import Symbol, Tensor

_FAMILIES = (
    *(attention, callee, control, delicate, elementwise, irregular),
    *(movement, norms, quantised, reductions, windows),
)
_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        *(Program, Input, Node, Tensor, Symbol, Style),
        *(thing for family in _FAMILIES for thing in vars(family).values()),
    )
    if isinstance(record, type) and dataclasses.is_dataclass(record)
}


def encoded(value: Any) -> Any:
    """A field that has its default is left out."""
    if dataclasses.is_dataclass(value):
        items = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        stated = {field.name: encoded(item) for field, item in items if item != field.default}
        return {"is": type(value).__name__, **stated}
    return [*map(encoded, value)] if isinstance(value, tuple) else value


def decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return _RECORDS[value["is"]](**{k: decoded(v) for k, v in value.items() if k != "is"})
    return tuple(map(decoded, value)) if isinstance(value, list) else value
