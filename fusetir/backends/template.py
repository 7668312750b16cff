"""A template is a way to write one kind of kernel. It offers its choices as priced candidates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from fusetir.analysis.anatomy import Anatomy
from fusetir.codegen.dialect import Dialect
from fusetir.ir.index import Index
from fusetir.ir.kernel import Kernel, Step
from fusetir.partition.backend import Candidate, LaunchConfig
from fusetir.report import Reason

TileChoices = Mapping[str, int]
AnyDevice = TypeVar("AnyDevice", bound=Dialect)


class BaseTemplate(Generic[AnyDevice]):
    """An instance is for one kernel on one device, and keeps what all its candidates share."""

    name: ClassVar[str]
    family: ClassVar[str | None] = None
    """What the attribute `fusetir.templates` calls it, if not by its name."""
    uses_tensor_cores: ClassVar[bool] = False
    is_last_resort: ClassVar[bool] = False

    def __init__(self, anatomy: Anatomy, device: AnyDevice) -> None:
        self.anatomy, self.kernel, self.device = anatomy, anatomy.kernel, device

    def why_not(self) -> Reason | None:
        """Why the kernel is not of this template's kind. If it is not, nothing else is asked."""
        raise NotImplementedError

    def why_outclassed(self) -> Reason | None:
        """Why it could not win, and need not be priced, if an earlier template has candidates."""
        return None

    def candidates(self) -> Iterator[Candidate]:
        raise NotImplementedError

    def excess(self, candidate: Candidate) -> Reason | None:
        """Which of the device's limits a candidate exceeds. The back end then drops it."""
        return None

    def blocks(self, tile: TileChoices) -> Index:
        """How many pieces of work there are that can run at the same time."""
        raise NotImplementedError


class KernelLaunch(Protocol):
    """One step, with all that has been decided about it."""

    @property
    def step(self) -> Step: ...

    @property
    def family(self) -> str:
        """Its name in the attribute `fusetir.templates`."""

    @property
    def config(self) -> LaunchConfig: ...

    @property
    def blocks(self) -> Index: ...

    @property
    def uses_tensor_cores(self) -> bool: ...


@dataclass(frozen=True)
class TemplateLaunch:
    """A kernel with the candidate that it is to be written from."""

    template: BaseTemplate[Any]
    candidate: Candidate

    @property
    def step(self) -> Kernel:
        return self.template.kernel

    @property
    def family(self) -> str:
        return "split" if self.candidate.split > 1 else self.template.family or self.template.name

    @property
    def config(self) -> LaunchConfig:
        return self.candidate.launch

    @property
    def blocks(self) -> Index:
        return self.template.blocks(self.candidate.tile)

    @property
    def uses_tensor_cores(self) -> bool:
        return self.template.uses_tensor_cores


def power_of_two_from(number: int) -> int:
    """The least power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def powers_of_two(least: int, most: int) -> list[int]:
    """From the largest down, so that of equal prices the largest comes first."""
    return [1 << bit for bit in reversed(range(most.bit_length())) if 1 << bit >= least]
