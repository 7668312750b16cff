"""The facts of an explanation, as plain data. docs/api.md describes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fusetir.partition.backend import Candidate


@dataclass(frozen=True)
class KernelSummary:
    """One GPU kernel. What is not known, as the template of one that came scheduled, is None."""

    name: str
    bytes_moved: int
    template: str | None = None
    blocks: int | str | None = None
    """A formula if it depends on a symbolic size."""
    threads: tuple[int, int] | None = None
    """Along x, and along y and z together."""
    shared_bytes: int | None = None
    uses_tensor_cores: bool | None = None
    candidates: tuple[Candidate, ...] = ()
    """The one that was chosen, then the runners-up. A split's first launch has those of both."""
    condition: str | None = None
    """The sizes at which the host chooses it, if it has a choice."""


@dataclass(frozen=True)
class Function:
    """A PrimFunc of the optimized module. Repeated layers share one."""

    name: str
    calls: int
    """0 if only the runtime calls it, as a KV cache does the kernels that it is handed."""
    operators: tuple[str, ...]
    launches: tuple[KernelSummary, ...]
    """Those of one call, at the assumed sizes."""
    variants: tuple[KernelSummary, ...] = ()
    """Those that the host launches instead, at other sizes."""


@dataclass(frozen=True)
class Call:
    """A node of the graph."""

    caller: str
    function: str
    inputs: tuple[int, ...]
    """The positions of the calls whose results it reads."""
    boundary: str | None
    """Why its result is stored for another kernel, if it is."""
    boundary_codes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Boundary:
    producer: str
    consumers: tuple[str, ...]
    reason: str
    count: int
    codes: tuple[str, ...] = ()
    """The stable name of each part of the reason."""


@dataclass(frozen=True)
class Note:
    kind: str
    """"wrapped", "split", "left", "fused", "fallback" or "trusted"."""
    subject: str
    message: str
    code: str | None = None


@dataclass(frozen=True)
class Totals:
    kernels: int
    bytes_moved: int


@dataclass(frozen=True)
class Facts:
    target: str
    before: Totals
    after: Totals
    assumed_sizes: dict[str, int]
    """What each symbolic size counts as in `bytes_moved`."""
    functions: tuple[Function, ...]
    boundaries: tuple[Boundary, ...]
    notes: tuple[Note, ...]
    graph: tuple[Call, ...]
