"""Attention, as product, scale, mask, softmax and product, in the ways that models spell it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fusetir.testing.programs import enclosure as bounds
from fusetir.testing.programs.enclosure import Enclosure
from fusetir.testing.programs.operators.base import Chooser, Drawn, Operator, Value, constant_script
from fusetir.testing.programs.operators.elementwise import Where
from fusetir.testing.programs.operators.norms import Softmax
from fusetir.testing.programs.operators.windows import Matmul
from fusetir.testing.programs.tensors import FLOATS, Tensor, broadcast, require

HEAD_SIZES = (8, 16, 20, 32, 40, 64, 80, 128, 256)
SCALE = 0.125
MASKED_SCORE = -64.0
"""What a boolean mask leaves of a score. Like the scale, it is exact in every dtype."""
SCALINGS = ("scores", "query", "query_and_key", "division")
"""Where the scale is applied. It is a power of two, so each way gives the same scores."""
SOFTMAXES = ("operator", "in_float32", "written_out", "divided_last")
DIAGONALS = (0, 1, -1, 5, -20, 70)
WINDOWS = (0, 1, 16, 100)
FINITE_BLANKS = {"float16": -65504.0}
OTHER_FINITE_BLANK = -(2.0**100)


@dataclass(frozen=True)
class Attention(Operator):
    """Its operands are the query, the key, the value and perhaps a mask, additive or boolean."""

    scaling: str = SCALINGS[0]
    softmax: str = SOFTMAXES[0]
    diagonal: int | None = None
    """If given, a query sees no key that is further past its own position."""
    window: int = 0
    """Unless 0, it sees only so many keys up to that one."""
    hides_finitely: bool = False
    """Whether the other keys score very low, and not minus infinity."""

    RANKS = range(2, 5)
    DTYPES = FLOATS

    @property
    def name(self) -> str:
        return "attention" if self.diagonal is None else "causal_attention"

    @classmethod
    def draw(cls, choose: Chooser, x: Value) -> Drawn:
        """`x` is the query if its rows could be heads, and otherwise the mask."""
        *batch, queries, last = x.type.shape
        if isinstance(last, int) and 4 <= last <= HEAD_SIZES[-1]:
            query, keys = x, choose.extent(x.type.elements // min(last, max(int(queries), 1)))
            shape = choose.choice([(queries, keys), (keys,), (*batch, queries, keys)])
            dtypes = choose.choice([(), (x.type.dtype,), ("bool",)])
            mask = [choose.operand(Tensor(shape, dtype)) for dtype in dtypes]
        else:
            query = choose.operand(x.type.reshaped(*batch, queries, choose.choice(HEAD_SIZES)))
            keys, mask = last, [x]
        if batch and choose.chance(30):
            batch[-1] = 1  # Heads that share their keys and values.
        key = choose.operand(x.type.reshaped(*batch, keys, query.type.shape[-1]))
        wanted = key.type.resized(len(batch) + 1, choose.choice(HEAD_SIZES))
        value = choose.operand(wanted if choose.chance(30) else key.type)
        drawn = cls(choose.choice(SCALINGS), choose.choice(SOFTMAXES))
        if choose.chance(35):
            diagonal, window = choose.choice(DIAGONALS), choose.choice(WINDOWS)
            drawn = replace(
                drawn, diagonal=diagonal, window=window, hides_finitely=choose.chance(30)
            )
        return drawn, (query, key, value, *mask)

    def infer(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        query, key, value, *masks = operands
        require(key.rank == query.rank, "the key must have the query's rank")
        transposed = key.reshaped(*key.shape[:-2], key.shape[-1], key.shape[-2])
        (scores,) = Matmul().infer([query, transposed])
        for mask in masks:
            require(mask.dtype in (query.dtype, "bool"), "the mask's dtype must fit")
            require(broadcast(mask.shape, scores.shape) == scores.shape, "the mask must fit")
        require(scores.sizes[-1], "there must be a key")
        return Matmul().infer([scores, value])

    def script(self, operands: Sequence[Value]) -> str:
        query, key, value, *masks = operands
        dtype, rank = query.type.dtype, key.type.rank

        constant = partial(constant_script, dtype=dtype)
        transposed = f"R.permute_dims({key}, {[*range(rank - 2), rank - 1, rank - 2]})"
        scores = {
            "scores": f"R.matmul({query}, {transposed}) * {constant(SCALE)}",
            "query": f"R.matmul({query} * {constant(SCALE)}, {transposed})",
            "query_and_key": (
                f"R.matmul({query} * {constant(2 * SCALE)}, {transposed} * {constant(0.5)})"
            ),
            "division": f"R.matmul({query}, {transposed}) / {constant(1 / SCALE)}",
        }[self.scaling]
        for mask in masks:
            is_boolean = mask.type.dtype == "bool"
            chosen = f"R.where({mask}, {scores}, {constant(MASKED_SCORE)})"
            scores = chosen if is_boolean else f"{scores} + {mask}"
        if self.diagonal is None:
            return self._mixed(scores, value)
        seen = f"R.tril(R.ones_like($unmasked), {self.diagonal})"
        seen = f"R.triu({seen}, {self.diagonal - self.window + 1})" if self.window else seen
        blank = constant(self._blank(dtype)).replace("-inf", 'float("-inf")')
        masked = f'R.where(R.astype({seen}, "bool"), $unmasked, {blank})'
        return f"$unmasked = {scores}\n{self._mixed(masked, value)}"

    def _blank(self, dtype: str) -> float:
        return FINITE_BLANKS.get(dtype, OTHER_FINITE_BLANK) if self.hides_finitely else -np.inf

    def _mixed(self, scores: str, value: Value) -> str:
        """The script from the scores on."""
        dtype = value.type.dtype
        if self.softmax == "operator":
            return f"R.matmul(R.nn.softmax({scores}), {value})"
        if self.softmax == "in_float32":
            weights = f'R.nn.softmax(R.astype({scores}, "float32"))'
            return f'R.matmul(R.astype({weights}, "{dtype}"), {value})'
        total, is_last = "R.sum($raised, axis=-1, keepdims=True)", self.softmax == "divided_last"
        return (
            f"$scores = {scores}\n"
            "$raised = R.exp($scores - R.max($scores, axis=-1, keepdims=True))\n"
        ) + (
            f"R.matmul($raised, {value}) / {total}"
            if is_last
            else f"R.matmul($raised / {total}, {value})"
        )

    def evaluate(self, operands: Sequence[Enclosure]) -> Sequence[Enclosure]:
        query, key, value, *masks = operands
        (dots,) = Matmul().evaluate([query, key.moved(lambda array: np.swapaxes(array, -1, -2))])
        scores = bounds.multiply(dots, dots.constant(SCALE))
        for mask in masks:
            if mask.dtype == "bool":
                (scores,) = Where().evaluate([scores, scores.constant(MASKED_SCORE), mask])
            else:
                scores = bounds.add(scores, mask)
        if self.diagonal is not None:
            rows, keys = np.indices(scores.value.shape[-2:])
            behind = rows + self.diagonal - keys
            seen = (behind >= 0) & (behind < (self.window or np.inf))
            scores = scores.moved(lambda array: np.where(seen, array, self._blank(scores.dtype)))
        last = scores.value.ndim - 1
        if self.softmax in ("operator", "in_float32"):
            inner = "float32" if self.softmax == "in_float32" else scores.dtype
            (weights,) = Softmax("softmax", last).evaluate([replace(scores, dtype=inner).rounded()])
            return Matmul().evaluate([replace(weights, dtype=scores.dtype).rounded(), value])
        shifted = bounds.subtract(scores, bounds.largest(scores, (last,)))
        raised = bounds.approximate(np.exp, shifted)
        total = bounds.total(raised, (last,))
        if self.softmax == "divided_last":
            return [bounds.divide(Matmul().evaluate([raised, value])[0], total)]
        return Matmul().evaluate([bounds.divide(raised, total), value])
