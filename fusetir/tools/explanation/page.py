"""An explanation as HTML. The page has no script and loads nothing."""

import logging
import re
from collections.abc import Iterator
from importlib import resources
from xml.etree.ElementTree import Element

import tvm

from fusetir.passes.stages import Stages
from fusetir.runners.lowering import device_source
from fusetir.tools.explanation.drawing import draw
from fusetir.tools.explanation.markup import serialized, tag
from fusetir.tools.explanation.records import Facts, Function
from fusetir.tools.explanation.tables import Table, function_numbers, summary, tables

_log = logging.getLogger(__name__)

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_KINDS_WITH_SOURCE = ("cuda", "opencl", "metal", "webgpu")


def fragment(facts: Facts) -> str:
    """The summary and the tables, for a notebook."""
    return serialized(tag("div", tag("p", summary(facts)), *map(_table, tables(facts))))


def page(facts: Facts, stages: Stages) -> str:
    _log.info("Writing kernels")
    has_source = stages.target.kind.name in _KINDS_WITH_SOURCE
    source = device_source(stages.optimized, stages.target) if has_source else ""
    numbers = function_numbers(facts)
    sections = (_section(f, numbers[f.name], stages, source) for f in facts.functions)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width"),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"fusetir: {facts.target}"),
        tag("style", resources.files(__package__).joinpath("page.css").read_text("utf-8")),
    )
    hint = tag("p", "Choose a group to see its code. Point at an arrow to see why it is there.")
    links = (
        tag("p", tag("a", f"{numbers[f.name]}. {f.name}", href=f"#function-{numbers[f.name]}"))
        for f in facts.functions
        if not f.calls
    )
    body = tag(
        "body",
        tag("h1", summary(facts)),
        tag("main", draw(facts), tag("aside", hint, *sections, *links)),
        *map(_table, tables(facts)),
    )
    return f"<!DOCTYPE html>\n{serialized(tag('html', head, body, lang='en'))}\n"


def _table(table: Table) -> Element:
    classes = [{"class_": "number"} if name in table.numeric else {} for name in table.headings]

    def row(cell: str, texts: tuple[str, ...]) -> Element:
        return tag("tr", *(tag(cell, t, **c) for t, c in zip(texts, classes, strict=True)))

    return tag(
        "table",
        tag("caption", table.title),
        tag("thead", row("th", table.headings)),
        tag("tbody", *(row("td", texts) for texts in table.rows)),
    )


def _section(function: Function, number: str, stages: Stages, source: str) -> Element:
    listings = (
        tag("details", tag("summary", title), tag("pre", code), **({} if i else {"open": ""}))
        for i, (title, code) in enumerate(_listings(function.name, stages, source))
    )
    return tag(
        "section", tag("h3", f"{number}. {function.name}"), *listings, id=f"function-{number}"
    )


def _listings(name: str, stages: Stages, source: str) -> Iterator[tuple[str, str]]:
    fused = stages.fusion[0][name]
    if kernels := _kernels_of(name, source):
        yield "Device source", "\n\n".join(kernels)
    yield "Fused TIR", _script(fused)
    if name in stages.optimized and not stages.optimized[name].same_as(fused):
        yield "Scheduled TIR", _script(stages.optimized[name])


def _kernels_of(function: str, source: str) -> list[str]:
    name = rf"\b{re.escape(function)}_kernel(?:_\d+)?"
    return re.findall(rf"^[^\n]*{name} ?\([^;{{]*\{{.*?^\}}", source, re.MULTILINE | re.DOTALL)


def _script(function: tvm.tirx.PrimFunc) -> str:
    return re.sub(r"\A(# from .*\n)*\n", "", function.script())
