"""Linear layers whose operands are narrow codes: integers with a scale, or 8-bit floats."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusetir.testing.programs import enclosure as bounds
from fusetir.testing.programs.enclosure import Array, Enclosure
from fusetir.testing.programs.operators.base import Chooser, Drawn, Operator, Value, constant_script
from fusetir.testing.programs.operators.windows import Matmul
from fusetir.testing.programs.tensors import Tensor, require

FIELDS: dict[str, tuple[str, bounds.Function]] = {
    "byte": ("{}", lambda codes: codes),
    "low": ('R.bitwise_and({}, R.const(15, "int8"))', lambda codes: codes & 15),
    "high": ('R.right_shift({}, R.const(2, "int8"))', lambda codes: codes >> 2),
}
"""Which bits of a byte are the code, as a script and in NumPy."""


@dataclass(frozen=True)
class QuantisedLinear(Operator):
    """Its operands are the activations, the codes as [outputs, terms] or turned, and the scales."""

    field: str = "byte"
    zero: int = 0
    is_turned: bool = False
    is_gated: bool = False
    """Whether the result is the product of the outputs' two halves."""

    RANKS = range(2, 4)
    DTYPES = ("float16", "bfloat16", "float32")

    @classmethod
    def draw(cls, choose: Chooser, x: Value) -> Drawn:
        field, zero = choose.choice(list(FIELDS)), choose.choice([0, 7])
        layer = cls(field, zero, is_turned=choose.chance(40), is_gated=choose.chance(30))
        outputs = int(choose.extent(max(x.type.sizes))) * (1 + layer.is_gated)
        order = -1 if layer.is_turned else 1
        codes = Tensor((outputs, x.type.shape[-1])[::order], "int8")
        scales = x.type.reshaped(*(outputs, 1)[::order])
        return layer, (x, choose.operand(codes), choose.operand(scales))

    def infer(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        x, codes, scales = operands
        require(codes.rank == 2 and codes.dtype == "int8", "the codes must be a matrix of bytes")
        terms, outputs = codes.shape if self.is_turned else codes.shape[::-1]
        wanted = x.reshaped(*((1, outputs) if self.is_turned else (outputs, 1)))
        require(scales == wanted, "each output must have a scale")
        (result,) = Matmul().infer([x, x.reshaped(terms, outputs)])
        if not self.is_gated:
            return [result]
        require(isinstance(outputs, int) and outputs and outputs % 2 == 0, "a gate needs halves")
        return [result.resized(result.rank - 1, outputs // 2)]

    def script(self, operands: Sequence[Value]) -> str:
        x, codes, scales = operands
        levels = f'R.astype({FIELDS[self.field][0].format(codes)}, "{x.type.dtype}")'
        weights = f"({levels} - {constant_script(self.zero, x.type.dtype)}) * {scales}"
        product = f"R.matmul({x}, {weights if self.is_turned else f'R.permute_dims({weights})'})"
        if not self.is_gated:
            return product
        return f"$halves = R.split({product}, 2, {x.type.rank - 1})\n$halves[0] * $halves[1]"

    def evaluate(self, operands: Sequence[Enclosure]) -> Sequence[Enclosure]:
        x, codes, scales = operands

        def level(values: Array) -> Array:
            return FIELDS[self.field][1](np.nan_to_num(values).astype("int8")) - float(self.zero)

        # A field is not monotonic in its byte, so it is known only where the byte is.
        levels = replace(codes.moved(level), dtype=x.dtype)
        levels = levels.unknown_where(codes.is_unknown | (codes.low < codes.high))
        weights = bounds.multiply(levels, scales)
        (y,) = Matmul().evaluate([x, weights if self.is_turned else weights.moved(np.transpose)])
        if not self.is_gated:
            return [y]
        gate = y.moved(lambda values: np.split(values, 2, -1)[0])
        up = y.moved(lambda values: np.split(values, 2, -1)[1])
        return [bounds.multiply(gate, up)]


@dataclass(frozen=True)
class Float8Linear(Operator):
    """Both operands are made whole numbers from 1 to 8 in size, which each format holds exactly.

    That also keeps them from zero, which TVM's own conversions on a CPU get wrong.
    """

    format: str = "float8_e4m3fn"
    is_turned: bool = False

    RANKS = range(2, 4)
    DTYPES = ("float32",)
    RANGES = ((1.0, 8.0), (-8.0, -1.0))

    @classmethod
    def draw(cls, choose: Chooser, x: Value) -> Drawn:
        layer = cls(choose.choice(["float8_e4m3fn", "float8_e5m2"]), choose.chance(40))
        outputs, order = choose.extent(max(x.type.sizes)), -1 if layer.is_turned else 1
        return layer, (x, choose.operand(x.type.reshaped(*(outputs, x.type.shape[-1])[::order])))

    def infer(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        x, weights = operands
        require(weights.rank == 2, "the weights must be a matrix")
        turned = weights if self.is_turned else weights.reshaped(*weights.shape[::-1])
        return Matmul().infer([x, turned])

    def script(self, operands: Sequence[Value]) -> str:
        x, weights = (
            f'R.astype(R.clip(R.floor({each}), {low}, {high}), "{self.format}")'
            for each, (low, high) in zip(operands, self.RANGES, strict=True)
        )
        turned = weights if self.is_turned else f"R.permute_dims({weights})"
        return f'R.matmul({x}, {turned}, out_dtype="float32")'

    def evaluate(self, operands: Sequence[Enclosure]) -> Sequence[Enclosure]:
        x, weights = map(_whole_numbers, operands, self.RANGES)
        return Matmul().evaluate([x, weights if self.is_turned else weights.moved(np.transpose)])


def _whole_numbers(x: Enclosure, limits: tuple[float, float]) -> Enclosure:
    whole = bounds.apply(lambda values: np.clip(np.floor(values), *limits), x)
    return whole.unknown_where(np.isnan(x.value))
