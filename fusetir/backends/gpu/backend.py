"""The back end for GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from fusetir.analysis.anatomy import Anatomy
from fusetir.analysis.scans import NOT_A_SCAN, find_scan, has_running_totals
from fusetir.backends.backend import SplitChoices, TemplateBackend
from fusetir.backends.functions import Body
from fusetir.backends.gpu.device import Device
from fusetir.backends.gpu.launches import with_wide_scalars, write_launch
from fusetir.backends.gpu.limits import can_launch, check_foreign, launchable
from fusetir.backends.gpu.machine import CALL_SECONDS
from fusetir.backends.gpu.scan_splits import ScanSplits
from fusetir.backends.gpu.serial import SerialLaunch
from fusetir.backends.gpu.siblings import SiblingLaunch, joint_candidates, shares_of
from fusetir.backends.gpu.splits import Splits
from fusetir.backends.gpu.templates import TEMPLATES
from fusetir.backends.template import BaseTemplate, KernelLaunch
from fusetir.ir.kernel import Kernel, Opaque, Step
from fusetir.ir.values import PaddedTensor
from fusetir.partition.backend import Candidate, Offer
from fusetir.report import Reason
from fusetir.rewrites.fission import tensors_of
from fusetir.rewrites.padding import with_padded_operands


class GpuBackend(TemplateBackend[Device]):
    is_gpu = True
    call_seconds = CALL_SECONDS
    row_counts = (1, 8, 16, 32, 128, 256, 512, 1024, 2048, 4096, 16384)

    def __init__(
        self, device: Device, templates: Sequence[type[BaseTemplate[Device]]] = TEMPLATES
    ) -> None:
        super().__init__(device, templates)
        self.runs_attention = device.runs_attention
        self._shares: dict[Device, GpuBackend] = {}

    def objection(self, kernel: Kernel) -> Reason | None:
        if len(tensors_of(kernel)) > self.device.arguments:
            return Reason("too-many-tensors", "the target allows a kernel fewer tensors")
        if has_running_totals(kernel) and find_scan(kernel) is None:
            return NOT_A_SCAN
        anatomy = Anatomy(kernel)
        if self._adjoins(anatomy):
            return None
        kinds = (kind for kind in TEMPLATES if kind.family == "attention")
        if anatomy.disorder and all(kind(anatomy, self.device).why_not() for kind in kinds):
            return anatomy.disorder
        return None

    def splits(self, anatomy: Anatomy) -> SplitChoices:
        if (scan := find_scan(anatomy.kernel)) is not None:
            return ScanSplits(anatomy.kernel, scan, self.device)
        return Splits(anatomy, self.device)

    def padded(self, anatomy: Anatomy) -> tuple[Kernel, Kernel] | None:
        return with_padded_operands(anatomy) if self.device.has_tensor_cores else None

    def can_launch(self, kernel: Kernel) -> bool:
        return can_launch(kernel, self.device)

    def launchable(self, step: Step) -> Sequence[Step]:
        return launchable(step, self.device)

    def check_foreign(self, name: str, function: Any) -> None:
        check_foreign(name, function, self.device)

    def as_written(self, step: Opaque) -> SerialLaunch:
        return SerialLaunch(step, self.device)

    def write(self, launch: KernelLaunch, body: Body) -> Any:
        return write_launch(launch, body, self.device)

    def guarded(self, statement: Any, condition: Any) -> Any:
        # Or TVM would refuse to put a barrier under it.
        invariant = tirx.call_intrin("bool", "tirx.tvm_thread_invariant", condition)
        return super().guarded(statement, invariant)

    def enclosed(self, statement: Any, params: Sequence[Any]) -> Any:
        return with_wide_scalars(statement, params)

    def _launch(self, anatomy: Anatomy, candidate: Candidate) -> KernelLaunch:
        if not candidate.siblings:
            return super()._launch(anatomy, candidate)
        pairs = zip(self._members(anatomy), candidate.siblings, strict=True)
        members = tuple(share._template_launch(member, part) for (share, member), part in pairs)
        return SiblingLaunch(anatomy.kernel, candidate.launch, members)

    def _unsplit(self, anatomy: Anatomy) -> Offer:
        if self._adjoins(anatomy):
            members = self._members(anatomy)
            offers = [share._remembered(each.kernel) for share, each in members]
            if candidates := joint_candidates(offers, [share.device for share, _ in members]):
                return Offer(candidates, declined={})
        return super()._unsplit(anatomy)

    def _adjoins(self, anatomy: Anatomy) -> bool:
        """Whether its parts get blocks of their own. Only on CUDA can they share their memory."""
        is_padding = all(isinstance(tensor, PaddedTensor) for tensor in anatomy.kernel.writes)
        parts = anatomy.parts if is_padding else anatomy.siblings
        return self.device.kind == "cuda" and bool(parts)

    def _members(self, anatomy: Anatomy) -> list[tuple[GpuBackend, Anatomy]]:
        """Each of the kernel's parts, with a back end for its share of the device."""
        shares = shares_of(self.device, anatomy.parts)
        for share in set(shares) - self._shares.keys():
            self._shares[share] = GpuBackend(share, self.templates)
        return list(zip(map(self._shares.__getitem__, shares), anatomy.parts, strict=True))
