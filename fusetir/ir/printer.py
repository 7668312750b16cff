"""Prints the IR for people, and for tests of what was decided.

    for i < 4, j < 8:
      t0 = sum(x[i, k] for k < 8)
      y[i, j] = x[i, j] / t0

Axes are named as they are met. A reduction gets a line, as does a value that is used twice. The
text depends only on the kernel's structure and its tensors' names.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from fusetir.ir.index import Axis, Index, Monomial, Quotient, Size
from fusetir.ir.kernel import Kernel, Opaque, Step
from fusetir.ir.node import Node
from fusetir.ir.reductions import Operator, Reduced, Reduction, Running, State
from fusetir.ir.values import (
    TRUE,
    Choose,
    Const,
    FromIndex,
    Load,
    NonNegative,
    Op,
    Parameter,
    Tensor,
)
from fusetir.names import Names

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "and", "or": "or"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_REDUCTIONS = {"add": "sum", "mul": "product"}
_AXIS_NAMES = "ijklmnpqrs"


def format_steps(steps: Iterable[Step]) -> str:
    """One paragraph for each step. A tensor has one name throughout."""
    tensors = _TensorNames()
    return "\n\n".join(_format(step, tensors) for step in steps)


class _TensorNames(dict[Tensor, str]):
    def __init__(self) -> None:
        self._names = Names()

    def __missing__(self, tensor: Tensor) -> str:
        return self.setdefault(tensor, self._names.fresh(tensor.name))


def _format(step: Step, tensors: _TensorNames) -> str:
    if isinstance(step, Opaque):
        used = ", ".join(tensors[t] for t in dict.fromkeys(step.reads + step.writes))
        return f"opaque({used})  # it {step.reason}"
    return "\n".join(_KernelPrinter(step, tensors).lines())


class _KernelPrinter:
    def __init__(self, kernel: Kernel, tensors: _TensorNames) -> None:
        self._kernel, self._tensors = kernel, tensors
        self._uses = Counter(child for node in kernel.nodes for child in node.children)
        self._uses.update(store.value for store in kernel.stores)
        self._names: dict[Node, str] = {}
        self._axes = (f"{name}{turn or ''}" for turn in itertools.count() for name in _AXIS_NAMES)
        self._temporaries = (f"t{number}" for number in itertools.count())
        self._definitions: list[str] = []

    def lines(self) -> Iterator[str]:
        for axes, stores in itertools.groupby(self._kernel.stores, key=lambda store: store.axes):
            yield f"for {self._ranges(axes, [axis.extent for axis in axes])}:" if axes else "once:"
            for store in stores:
                line = f"{self._text(store.target)} = {self._text(store.value)}"
                if store.condition is not TRUE:
                    line = f"if {self._text(store.condition)}: {line}"
                if store.is_trusted:
                    line += "  # trusted"
                yield from (f"  {each}" for each in (*self._definitions, line))
                self._definitions.clear()

    def _ranges(self, axes: Sequence[Axis], limits: Sequence[Index]) -> str:
        pairs = zip(axes, limits, strict=True)
        return ", ".join(f"{self._text(axis)} < {self._text(limit)}" for axis, limit in pairs)

    def _text(self, node: Node) -> str:
        if node not in self._names:
            text = self._spelled(node)
            is_shared = isinstance(node, Op | Choose) and self._uses[node] > 1
            if not (is_shared or isinstance(node, Reduction | Axis | State)):
                return text
            if not isinstance(node, Axis | State):
                self._definitions.append(f"{(name := next(self._temporaries))} = {text}")
                text = name
            self._names[node] = text
        return self._names[node]

    def _operand(self, node: Node) -> str:
        """In brackets, unless it is a name, a number, a load or a call."""
        text = self._text(node)
        node = node.index if isinstance(node, FromIndex) else node
        is_infix = isinstance(node, Op) and node.name in _INFIX
        is_open = is_infix or isinstance(node, Index | Quotient | Choose | NonNegative)
        return f"({text})" if is_open and " " in text else text

    def _spelled(self, node: Node) -> str:
        match node:
            case Axis():
                return next(self._axes)
            case State():
                return f"state{sum(isinstance(each, State) for each in self._names)}"
            case Size(var) | Parameter(var):
                return str(var.name)
            case Const(value):
                return f"{value:.6g}" if isinstance(value, float) else repr(value)
            case Index(terms):
                return self._polynomial(terms)
            case Quotient(dividend, divisor):
                return f"{self._operand(dividend)} // {self._operand(divisor)}"
            case FromIndex(index):
                return self._text(index)
            case NonNegative(index):
                sides = (
                    [(m, c * sign) for m, c in index.terms if c * sign > 0] for sign in (1, -1)
                )
                return " >= ".join(map(self._polynomial, sides))
            case Load(tensor, indices):
                view = ".flat" if tensor.whole else ""
                return f"{self._tensors[tensor.base]}{view}[{', '.join(map(self._text, indices))}]"
            case Choose(condition, then, otherwise):
                return "{} if {} else {}".format(*map(self._operand, (then, condition, otherwise)))
            case Op(name, (left, right)) if name in _INFIX:
                return f"{self._operand(left)} {_INFIX[name]} {self._operand(right)}"
            case Op(name, args, dtype):
                called = dtype if name == "cast" else name.rpartition(".")[2]
                return f"{called}({', '.join(map(self._text, args))})"
            case Reduced(reduction, component):
                return self._text(reduction) + (f"[{component}]" if reduction.terms[1:] else "")
            case Reduction():
                return self._reduction(node)
        return f"{type(node).__name__}({', '.join(map(self._text, node.children))})"

    def _reduction(self, reduction: Reduction) -> str:
        combiner, ranges = reduction.combiner, self._ranges(reduction.axes, reduction.limits)
        name = type(combiner).__name__
        if isinstance(combiner, Operator | Running):
            kind = "running_" if isinstance(combiner, Running) else ""
            name = kind + _REDUCTIONS.get(combiner.name, combiner.name)
        terms = ", ".join(map(self._text, reduction.terms))
        inits = ", ".join(map(self._text, reduction.inits))
        start = "" if inits == "0" else f", from {inits}"
        return f"{name}({terms} for {ranges}{start})"

    def _polynomial(self, terms: Sequence[tuple[Monomial, int]]) -> str:
        spelled = [(self._term(monomial, abs(c), len(terms)), monomial, c) for monomial, c in terms]
        # Additions first, outer axes before inner ones, and the constant last.
        spelled.sort(key=lambda t: (t[2] < 0, not t[1], -len(t[1]), -abs(t[2]), t[0]))
        text = " ".join(f"{'-' if c < 0 else '+'} {term}" for term, _, c in spelled)
        return text.removeprefix("+ ").replace("- ", "-", text.startswith("-")) or "0"

    def _term(self, monomial: Monomial, factor: int, among: int) -> str:
        is_alone = len(monomial) == 1 and factor == 1
        if is_alone and (among == 1 or isinstance(monomial[0], Quotient)):
            return self._text(monomial[0])
        factors = sorted(map(self._operand, monomial))
        return " * ".join(factors + [str(factor)] * (factor != 1 or not factors))
