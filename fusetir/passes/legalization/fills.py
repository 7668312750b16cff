"""Fills a tensor with an infinity or NaN, as a mask needs. TVM's own legalization fails on that."""

from __future__ import annotations

import math
from typing import Any

from tvm import topi

from fusetir.compat import graph
from fusetir.ir.dtypes import is_float


def _filled(builder: Any, call: Any) -> Any:
    fill, shape, dtype = call.args[1], graph.shape_in(call.ty), str(call.ty.dtype)
    if isinstance(fill, graph.Constant) and shape is not None and is_float(dtype):
        value = float(fill.value.numpy())
        if not math.isfinite(value):
            return builder.call_te(topi.full, list(shape), dtype, value)
    return call.op.get_attr("FLegalize")(builder, call)


LEGALIZERS = {"relax.full": _filled, "relax.full_like": _filled}
