"""What the partitioner asks of a back end: the ways to run a kernel, each with its price."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from fusetir.ir.kernel import Kernel
from fusetir.report import Reason


@dataclass(frozen=True)
class LaunchConfig:
    """What a kernel takes of the device."""

    blocks: int
    """With each symbolic size at its typical value."""
    threads: tuple[int, int]
    shared_bytes: int = 0
    registers: int = 0
    """The most that the device's compiler may give a thread; 0 leaves that to it."""


@dataclass(frozen=True)
class Candidate:
    """One way to run a kernel. It is plain data, and serves every kernel of the same structure."""

    template: str
    tile: Mapping[str, int]
    """The template's own choices, by name."""
    launch: LaunchConfig
    seconds: float
    """The price: a prediction from the back end's model of the machine, and no measurement."""
    stages: int = 1
    """Slices of an operand that shared memory holds at once."""
    split: int = 1
    """Parts that the reduction is cut into. The fields above are then for computing the parts."""
    combining: Candidate | None = None
    """How a second launch combines the parts. Its price is included in `seconds`."""
    padding: Candidate | None = None
    """How a launch before all others copies operands into aligned lines. So is its price."""
    siblings: tuple[Candidate, ...] = ()
    """For a kernel of several products, how each is computed."""

    def to_dict(self) -> dict[str, Any]:
        """The candidate in a form that `json.dumps` takes."""
        return asdict(self)

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> Candidate:
        launch = LaunchConfig(**{**data["launch"], "threads": tuple(data["launch"]["threads"])})
        others = {k: Candidate.from_dict(data[k]) for k in ("combining", "padding") if data.get(k)}
        siblings = tuple(map(Candidate.from_dict, data.get("siblings", ())))
        return Candidate(**{**data, "launch": launch, "siblings": siblings, **others})

    def __str__(self) -> str:
        counts = {"stages": self.stages, "split": self.split}
        choices = {**self.tile, **{name: n for name, n in counts.items() if n > 1}}
        choices |= {"padded": 1} if self.padding else {}
        words = [self.template, *(f"{name}={n}" for name, n in choices.items())]
        return " ".join([*words, *(f"({each})" for each in self.siblings)])


@dataclass(frozen=True)
class Offer:
    """A back end's answer about one kernel."""

    candidates: tuple[Candidate, ...]
    """The cheapest first. There is always one, since a stage must run even if it runs badly."""
    declined: Mapping[str, Reason]
    """Why each of the other templates has none."""

    @property
    def best(self) -> Candidate:
        return self.candidates[0]


class Backend(Protocol):
    """A set of templates, and the figures of one device."""

    @property
    def runs_attention(self) -> bool:
        """Whether it has a template for product, softmax, product as one kernel."""

    def objection(self, kernel: Kernel) -> Reason | None:
        """Why no such kernel should be made by fusing, whatever its price."""

    def offer(self, kernel: Kernel) -> Offer:
        """The partitioner asks this of every fusion that it considers, so it must be quick."""
