"""What the templates that stream a layer's weights share: which operand those are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusetir.analysis.accesses import bytes_touched, in_vectors, largest, points, vector_width
from fusetir.analysis.products import Product
from fusetir.analysis.quantised import holds_codes
from fusetir.backends.gpu.components.products import NOT_A_PRODUCT
from fusetir.backends.gpu.components.streams import Stream
from fusetir.backends.gpu.machine import FIRST_LEVEL_BYTES
from fusetir.backends.gpu.template import Template
from fusetir.backends.template import TileChoices
from fusetir.codegen.layouts import Tiling
from fusetir.ir.index import Axis, Index
from fusetir.ir.kernel import Store
from fusetir.ir.node import Substitution, derived, walk
from fusetir.ir.reductions import Reduction
from fusetir.ir.values import Choose, Value, loads_in
from fusetir.report import Reason


@dataclass(frozen=True)
class Layer:
    """`activation[rows, depth]` times each of `weights[columns, depth]`. A gated layer has two."""

    reductions: tuple[Reduction, ...]
    activation: Value
    weights: tuple[Value, ...]
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]

    @staticmethod
    def of(products: Sequence[Product]) -> Layer:
        first, reductions = products[0], tuple(each.reduction for each in products)
        rights = tuple(each.right for each in products)
        layer = Layer(reductions, first.left, rights, first.batch, first.rows, first.columns)
        turned = Layer(
            reductions, first.right, (first.left,), first.batch, first.columns, first.rows
        )
        is_turned = len(products) == 1 and turned._weightiness > layer._weightiness
        return turned if is_turned else layer

    @property
    def depth(self) -> Axis:
        return self.reductions[0].axes[0]

    @derived
    def is_quantised(self) -> bool:
        loads = (load for load in loads_in(self.weights) if self.depth in load.free)
        return any(holds_codes(load.dtype) and load.free & {*self.columns} for load in loads)

    @derived
    def is_unaligned(self) -> bool:
        """Whether its weights are plain, and can be loaded only one at a time."""
        load, sides = largest(loads_in(self.weights)), ((self.depth,), self.columns)
        if self.is_quantised or load is None:
            return False
        return all(vector_width(*in_vectors(load, axes, 2)) == 1 for axes in sides)

    @property
    def _weightiness(self) -> tuple[bool, int]:
        return self.is_quantised, points(self.columns)


class StreamTemplate(Template):
    """A block takes `rows` by `columns` of the output, and a thread `own` of those columns."""

    family = "stream"
    shares_lines = True
    most_rows: int
    """For weights that need no unpacking. With more, tiles in shared memory are faster."""

    def why_not(self) -> Reason | None:
        if not self._products or len(self._products[0].reduction.axes) > 1:
            return NOT_A_PRODUCT
        layer = self.layer
        if any(isinstance(node, Choose) for node in walk(layer.weights)):
            return Reason("conditional-weights", "its weights are loaded under a condition")
        if layer.is_quantised:
            return None
        if not layer.rows:
            return Reason("one-row", "one row times plain weights is a reduction like any other")
        is_small = sum(map(bytes_touched, loads_in(layer.weights))) <= FIRST_LEVEL_BYTES
        if is_small or points(layer.rows) > self.most_rows:
            return Reason("weights-reused", "its weights are few, or each is used many times")
        return None

    def blocks(self, tile: TileChoices) -> Index:
        return self.tiling(tile).blocks

    def tiling(self, tile: TileChoices) -> Tiling:
        sides = (self.layer.rows, tile["rows"]), (self.layer.columns, tile["columns"])
        return Tiling(self.layer.batch, sides)

    @derived
    def layer(self) -> Layer:
        return Layer.of(self._products)

    @property
    def weights(self) -> Sequence[Value]:
        """As the template multiplies them."""
        return self.layer.weights

    def stream(self, own: int, run: int) -> Stream:
        if (own, run) not in self._streams:
            layer = self.layer
            self._streams[own, run] = Stream(self.weights, layer.columns, layer.depth, own, run)
        return self._streams[own, run]

    def has_rest(self, terms: int) -> bool:
        """Whether the sum may end between two multiples of `terms`."""
        reduction = self.layer.reductions[0]
        return any(end.exact_div(terms) is None for end in (reduction.length, reduction.limit))

    def stores_of(self, totals: Sequence[Value]) -> tuple[Store, ...]:
        """The kernel's stores, given the sum for each weight."""
        results = (each.results[0] for each in self.layer.reductions)
        return self.kernel.mapped(Substitution(dict(zip(results, totals, strict=True)))).stores

    @derived
    def _products(self) -> tuple[Product, ...]:
        return self.anatomy.products_of(fewest_rows=1)

    @derived
    def _streams(self) -> dict[tuple[int, int], Stream]:
        return {}
