"""The back end for CPUs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from tvm import tirx

from fusetir.analysis.accesses import points
from fusetir.analysis.anatomy import Anatomy
from fusetir.backends.backend import TemplateBackend
from fusetir.backends.cpu.device import Cpu
from fusetir.backends.cpu.machine import CALL_SECONDS
from fusetir.backends.cpu.splits import Splits
from fusetir.backends.cpu.template import Template
from fusetir.backends.cpu.templates import TEMPLATES
from fusetir.backends.cpu.templates.quantised import Quantised
from fusetir.backends.functions import Body, FlatViews
from fusetir.backends.template import KernelLaunch, TemplateLaunch
from fusetir.codegen.simd.code import SimdCode
from fusetir.codegen.simd.frames import type_in_memory
from fusetir.ir.kernel import Kernel
from fusetir.ir.values import Tensor
from fusetir.report import Reason
from fusetir.rewrites.packing import Packing

FEWEST_QUERIES = 8
"""For attention as one kernel, whose vectors run along the queries."""


class CpuBackend(TemplateBackend[Cpu]):
    is_gpu = False
    call_seconds = CALL_SECONDS
    row_counts = (1, 4, 16, 512)
    runs_attention = True

    def __init__(self, device: Cpu, templates: Sequence[type[Template]] = TEMPLATES) -> None:
        super().__init__(device, templates)

    def objection(self, kernel: Kernel) -> Reason | None:
        anatomy = Anatomy(kernel)
        if anatomy.disorder is None or anatomy.attention is None:
            return anatomy.disorder
        if points(anatomy.attention.queries) < FEWEST_QUERIES:
            return Reason("few-queries", "it has too few queries to fill a vector")
        return None

    def splits(self, anatomy: Anatomy) -> Splits:
        return Splits(anatomy)

    def packing(self, kernel: Kernel, constants: Collection[Tensor]) -> Packing | None:
        # Quantised weights get the same panels whichever template is to unpack them.
        candidates = self.offer(kernel).candidates
        chosen = next((c for c in candidates if c.template == Quantised.name), candidates[0])
        launch = self.launches(kernel, chosen)[0]
        assert isinstance(launch, TemplateLaunch) and isinstance(launch.template, Template)
        return launch.template.packing(constants)

    def write(self, launch: KernelLaunch, body: Body) -> Any:
        assert isinstance(launch, TemplateLaunch) and isinstance(launch.template, Template)
        views = FlatViews(body, type_in_memory)
        code = SimdCode(self.device, views, is_threaded=launch.config.threads[0] > 1)
        launch.template.write(code, launch.candidate.tile)
        return tirx.stmt_seq(*views.declarations(), code.finish())
