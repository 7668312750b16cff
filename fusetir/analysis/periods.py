"""For how many neighbouring points a value stays the same: 8 along `k`, for `words[k // 8]`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusetir.ir.index import Axis, Quotient, unflatten, volume
from fusetir.ir.node import Node, Substitution, walk


def period_of(value: Node, axes: Sequence[Axis]) -> int:
    """It changes only at multiples of so many points of `axes`, in row-major order. 0 is never."""
    point = Axis.fresh(volume(axes))
    moved = Substitution(unflatten(point.index, axes))(value)
    if point not in moved.free:
        return 0
    quotients = (n for n in walk([moved]) if isinstance(n, Quotient) and point in n.free)
    period = math.gcd(*(each.divisor.constant or 1 for each in quotients)) or 1
    whole, within = Axis.fresh(point.extent.ceil_div(period)), Axis.fresh(period)
    return (
        1 if within in Substitution({point: whole.index * period + within})(moved).free else period
    )
