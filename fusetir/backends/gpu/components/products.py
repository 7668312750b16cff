"""What the templates for matrix products share."""

from __future__ import annotations

from collections.abc import Sequence

from fusetir.analysis.accesses import points
from fusetir.analysis.products import Product, core_operands, depth_axes
from fusetir.backends.gpu.template import Template
from fusetir.ir.index import Axis, volume
from fusetir.ir.kernel import Store
from fusetir.ir.node import Substitution, derived
from fusetir.ir.values import Load, Value
from fusetir.report import Reason

NOT_A_PRODUCT = Reason("not-a-product", "it is not a matrix product")
NO_TENSOR_CORES = Reason(
    "no-tensor-cores", "tensor cores need 16-bit, 8-bit or TF32 operands, and sm_80 or later"
)
TENSOR_CORES_ARE_FASTER = Reason("tensor-cores", "the tensor cores take it, at many times the rate")


class ProductTemplate(Template):
    shares_lines = True

    def why_not(self) -> Reason | None:
        if self.anatomy.product is None:
            return NOT_A_PRODUCT
        return None

    @property
    def product(self) -> Product:
        assert self.anatomy.product is not None
        return self.anatomy.product

    @derived
    def depth_axes(self) -> tuple[Axis, ...]:
        return depth_axes(self.product.reduction)

    @derived
    def for_cores(self) -> tuple[Value, ...] | None:
        """The operands as the tensor cores take them, if they can have them."""
        if not self.device.has_tensor_cores:
            return None
        product = self.product
        return core_operands(product.left, product.right, has_float8=self.device.has_float8)

    def stores_of(self, total: Load) -> tuple[Store, ...]:
        """The kernel's stores, once `total` holds the sum."""
        return self.kernel.mapped(Substitution({self.product.reduction.results[0]: total})).stores


def sides_for(axes: Sequence[Axis], sides: Sequence[int]) -> list[int]:
    """Those of the sides of a tile that `axes` can fill more than half of, and the smallest."""
    is_open = volume(axes).constant is None
    return [side for side in sides if side == min(sides) or is_open or side < 2 * points(axes)]
