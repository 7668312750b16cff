"""The two operands of a product: how each reaches the micro-kernel, and at what cost."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusetir.analysis.casts import without_casts
from fusetir.analysis.products import window_of
from fusetir.backends.cpu.components.multiplying import VECTORS, Element
from fusetir.backends.cpu.components.runs import START_CYCLES, cycles_of_vector
from fusetir.backends.cpu.components.staging import (
    LONGEST_UNROLLED_RUN,
    Span,
    fill,
    stage,
    stage_by_columns,
    stage_transposed,
    staging_cycles,
)
from fusetir.backends.cpu.counting import cycles_of
from fusetir.backends.cpu.device import Cpu
from fusetir.codegen.simd.code import SimdCode
from fusetir.codegen.simd.frames import scratch
from fusetir.codegen.simd.lanes import Lane, lane_stride, placed
from fusetir.ir.dtypes import working_type
from fusetir.ir.index import Axis, Index, volume
from fusetir.ir.node import derived, walk
from fusetir.ir.safety import is_in_bounds
from fusetir.ir.values import Choose, Const, Load, Value, apply, at_least, below, declared_as

LONGEST_RUN = 512
FETCHING_CYCLES = 2.0
"""For a vector of an operand to arrive from beyond the core's own caches."""


def converted(value: Value, dtype: str) -> Value:
    is_held_so = working_type(value.dtype) == dtype
    return declared_as(dtype, value) if is_held_so else apply("cast", value, dtype=dtype)


@dataclass(frozen=True)
class _Operand:
    source: Value
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    dtype: str
    device: Cpu

    @derived
    def value(self) -> Value:
        return converted(self.source, self.dtype)

    @derived
    def lane(self) -> Lane:
        return Lane.of(self.device.lanes_of(self.dtype))


class LeftOperand(_Operand):
    """Its elements are broadcast one by one, so a strip can keep the order that memory has."""

    @derived
    def run(self) -> int | None:
        """Terms that are staged together: for a convolution, the channels at one place."""
        return None if self._is_by_rows else self._by_columns[1]

    @derived
    def cycles(self) -> float:
        """For one element."""
        return min(self._by_columns[0], self._by_rows) + FETCHING_CYCLES / self.lane.width

    def stage(self, code: SimdCode, rows: Span, columns: Span) -> Element:
        """Rows past the end are zero, since a subnormal left there would be slow to multiply."""
        lane, zero = self.lane, Const(0, self.dtype)
        if self._is_by_rows:
            pitch = -(-rows.size // lane.width) * lane.width
            row_step, column_step, size = 1, pitch, columns.size * pitch
        else:
            pitch = columns.size + lane.width
            row_step, column_step, size = pitch, 1, rows.size * pitch
        strip = scratch("strip", self.dtype, size)

        def element(row: Index, column: Index) -> Load:
            return strip[row * row_step + column * column_step]

        with code.when(below(rows.end, rows.start + rows.size)):
            fill(code, strip[0], size, zero, lane)
        if self._is_by_rows:
            stage_by_columns(code, self.value, columns, rows, lambda j, i: element(i, j), lane)
        else:
            stage(code, self.value, rows, replace(columns, run=self.run), element, lane)
        return element

    @derived
    def _is_by_rows(self) -> bool:
        return self._by_rows < self._by_columns[0]

    @derived
    def _by_rows(self) -> float:
        """A strip starts anywhere, so its vector must be free to cross from one row to the next."""
        position = Axis.fresh(volume(self.rows))
        value = placed((self.rows, position.index + self.lane))(self.value)
        return 2 * (cycles_of([value], [self.lane], self.device) + 1) / self.lane.width

    @derived
    def _by_columns(self) -> tuple[float, int | None]:
        width, lengths = (
            self.lane.width,
            [volume(self.columns[n:]) for n in range(len(self.columns))],
        )
        whole = cycles_of_vector([self.value], self.columns, width, self.device) / width
        options: list[tuple[float, int | None]] = [(whole, None)]
        for length in (each.constant for each in lengths[1:] if volume(self.columns).constant):
            if length and (run := largest_divisor(length, LONGEST_RUN)) > 1:
                options.append((self._cycles_in_runs(run), run))
        return min(options, key=lambda option: option[0])

    def _cycles_in_runs(self, run: int) -> float:
        width, number = self.lane.width, Axis.fresh(volume(self.columns) // run)
        lane, vector = Lane.of(width, min(run, width)), Axis.fresh(max(run // width, 1))
        value = placed((self.columns, number.index * run + vector.index * width + lane))(self.value)
        each = cycles_of([value], [lane, vector], self.device) + 1
        return (-(-run // width) * each + START_CYCLES) / run


class RightOperand(_Operand):
    """It is read in panels of two vectors, each contiguous from its first term to its last."""

    @derived
    def is_packed(self) -> bool:
        """Whether memory holds it so already."""
        load, width = without_casts(self.source), VECTORS * self.lane.width
        if not isinstance(load, Load):
            return False
        term, panel = (
            Axis.fresh(volume(self.rows)),
            Axis.fresh(volume(self.columns).ceil_div(width)),
        )
        at = placed((self.rows, term.index), (self.columns, panel.index * width + Lane.of(width)))(
            load
        )
        is_contiguous = lane_stride(at) == 1 and at.offset.stride(term) is Index.of(width)
        return (
            is_contiguous and term not in (at.offset - term.index * width).free and is_in_bounds(at)
        )

    @derived
    def run(self) -> int | None:
        """Terms after which a window's pattern repeats. They are unrolled, to share their masks."""
        window = window_of(self.value, self.rows)
        is_whole = volume(self.rows).constant is not None and volume(self.rows).exact_div(window)
        return window if is_whole and 1 < window <= LONGEST_UNROLLED_RUN else None

    @derived
    def cycles(self) -> float:
        """For one term of one panel."""
        return VECTORS * (FETCHING_CYCLES + (0 if self.is_packed else self._staging[0]))

    def stage(self, code: SimdCode, rows: Span, columns: Span) -> Element:
        if self.is_packed:
            return lambda k, j: placed(
                (rows.axes, rows.start + k), (columns.axes, columns.start + j)
            )(self.value)
        lane, width = self.lane, VECTORS * self.lane.width
        panel_size = -(-rows.size // lane.width) * lane.width * width + lane.width
        panels = scratch("panels", self.dtype, columns.size // width * panel_size)

        def element(row: Index, column: Index) -> Load:
            return panels[column // width * panel_size + row * width + column % width]

        count = columns.end - columns.start
        with code.when(at_least(count % width, 1)):
            fill(code, panels[count // width * panel_size], panel_size, Const(0, self.dtype), lane)
        if self._staging[1]:
            stage_transposed(code, self.value, rows, columns, element, lane)
        elif any(isinstance(node, Choose) for node in walk([self.value])):
            stage_by_columns(code, self.value, replace(rows, run=self.run), columns, element, lane)
        else:
            stage(code, self.value, rows, columns, element, lane)
        return element

    @derived
    def _staging(self) -> tuple[float, bool]:
        return staging_cycles(self.value, self.rows, self.columns, self.lane.width, self.device)


def largest_divisor(number: int, most: int) -> int:
    return next(each for each in range(min(number, most), 0, -1) if number % each == 0)
