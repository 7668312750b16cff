"""Gives the products of a float32 model half-precision or TF32 operands, and leaves all else wide.

    matmul(x, w)    becomes    matmul(half(x), half(w), out_dtype="float32")

Nothing is rounded but what a product reads. So masks, epsilons, norms, softmax and residual sums
keep float32's range, however they are spelled.

Relax has no type for TF32, so the module is only marked, and its products are rounded once they
have been legalized.
"""

import tvm

from fusetir.compat.kernels import SUPPORTS_KERNELS, require_kernel_support
from fusetir.errors import UsageError
from fusetir.module_pass import Pass

PRECISIONS = ("float32", "tf32", "float16", "bfloat16")
WANTS_TF32 = "fusetir.tf32"


def check_precision(precision: object) -> None:
    if precision is not None and precision not in PRECISIONS:
        raise UsageError(f"there is no precision {precision!r}; use {', '.join(PRECISIONS)}")


def with_precision(mod: tvm.IRModule, precision: str | None) -> tvm.IRModule:
    check_precision(precision)
    if precision is None or precision == "float32":
        return mod
    require_kernel_support("Choosing a precision", "leave it out")
    if precision == "tf32":
        return mod.with_attr(WANTS_TF32, True)
    from fusetir.passes.precision.narrowing import narrow_products

    return narrow_products(mod, precision)


def wants_tf32(mod: tvm.IRModule) -> bool:
    return bool(mod.attrs and mod.attrs.get(WANTS_TF32))


class RoundProducts(Pass):
    """For a legalized module. It does nothing unless `with_precision` marked that for TF32."""

    def __init__(self) -> None:
        super().__init__(_rounded_if_marked)


def _rounded_if_marked(mod: tvm.IRModule) -> tvm.IRModule:
    if not SUPPORTS_KERNELS or not wants_tf32(mod):
        return mod
    from fusetir.passes.precision.tf32 import round_products

    return round_products(mod)
