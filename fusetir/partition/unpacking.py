"""Finds the tensors that are quantised weights, written out at several times their size.

Storing one would undo what quantising is for, so a product always computes it in its own loads.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusetir.analysis.anatomy import Anatomy
from fusetir.analysis.quantised import MOST_CODES_IN_A_WORD, holds_codes
from fusetir.ir.kernel import Kernel, Step
from fusetir.ir.values import Tensor

LEAST_GROWTH = 1.5
"""Of the bytes. 8-bit codes with a scale and a zero point for every 16 grow by 1.6."""
MOST_SOURCES = 8


def unpacked_tensors(steps: Sequence[Step]) -> dict[Tensor, set[Tensor]]:
    """Each result of elementwise work that is far larger than its codes, with those codes."""
    sources: dict[Tensor, frozenset[Tensor]] = {}
    found = {}
    for step in steps:
        if not isinstance(step, Kernel) or step.reductions or len(step.stores) > 1:
            continue
        (result,) = step.writes
        roots = frozenset().union(*(sources.get(tensor, {tensor}) for tensor in step.reads))
        # No weight is made of many tensors, and a long chain would take quadratic time.
        if len(roots) > MOST_SOURCES:
            continue
        sources[result] = roots
        codes = {root for root in roots if holds_codes(root.dtype) and _fills(root, result)}
        if codes and _bytes(result) >= LEAST_GROWTH * sum(map(_bytes, roots)):
            found[result] = codes
    return found


def is_linear_layer(kernel: Kernel) -> bool:
    """Whether it is a matrix product. A convolution's weights are too small to matter."""
    products = Anatomy(kernel).products_of(fewest_rows=1)
    return bool(products) and len(products[0].reduction.axes) == 1


def _fills(codes: Tensor, result: Tensor) -> bool:
    """If not, it is broadcast, as a mask is, or holds the indices of a gather."""
    return codes.size.typical * MOST_CODES_IN_A_WORD >= result.size.typical


def _bytes(tensor: Tensor) -> int:
    return tensor.size.typical * tensor.itemsize
