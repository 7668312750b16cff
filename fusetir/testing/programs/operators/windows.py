"""Matrix products, convolutions and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusetir.testing.programs import enclosure as bounds
from fusetir.testing.programs.enclosure import Array, Enclosure
from fusetir.testing.programs.operators.base import Chooser, Drawn, Operator, Value
from fusetir.testing.programs.tensors import FLOATS, Shape, Tensor, broadcast, require

LEADING = (slice(None), slice(None))
"""All of the batch and all the channels."""
MOST_PRODUCTS = 2**23
"""In one operator. More would add time and no coverage."""
BYTES = ("int8", "uint8")
"""Their products are summed in int32, and one may have operands of both."""


def _other_operand(choose: Chooser, wanted: Tensor) -> Value:
    dtype = choose.choice(BYTES) if wanted.dtype in BYTES else wanted.dtype
    return choose.operand(Tensor(wanted.shape, dtype))


def _total(operand: Tensor) -> Tensor:
    """The same shape, in the type of a sum of products."""
    return Tensor(operand.shape, "int32" if operand.dtype in BYTES else operand.dtype)


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype or {a.dtype, b.dtype} <= set(BYTES)


def _total_script(operand: Value) -> str:
    return ', out_dtype="int32"' * (operand.type.dtype in BYTES)


@dataclass(frozen=True)
class Matmul(Operator):
    RANKS = range(1, 5)
    DTYPES = (*FLOATS, "int32", *BYTES)

    @classmethod
    def draw(cls, choose: Chooser, x: Value) -> Drawn:
        *batch, rows, inner = (1, *x.type.shape)[-max(x.type.rank, 2) :]
        if choose.chance(15):
            return cls(), (x, choose.operand(x.type.reshaped(inner)))
        batch = batch[choose.integer(0, len(batch)) :]
        columns = rows if choose.chance(25) else choose.extent(max(x.type.sizes))
        return cls(), (x, _other_operand(choose, x.type.reshaped(*batch, inner, columns)))

    def infer(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        a, b = operands
        require(b.rank and _are_alike(a, b), "the operands must be of one kind")
        require(a.shape[-1] == b.shape[-min(b.rank, 2)], "the inner extents must agree")
        columns = b.shape[-1:] if b.rank > 1 else ()
        result = a.reshaped(*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)
        require(result.elements * a.sizes[-1] <= MOST_PRODUCTS, "the product must be cheap")
        return [_total(result)]

    def script(self, operands: Sequence[Value]) -> str:
        return "R.matmul({}, {}{})".format(*operands, _total_script(operands[0]))

    def evaluate(self, operands: Sequence[Enclosure]) -> Sequence[Enclosure]:
        a, b = operands
        return [bounds.product(np.matmul, a, b, a.value.shape[-1])]


@dataclass(frozen=True)
class Projections(Operator):
    """One tensor times each of several weights, as for a layer's queries, keys and values."""

    RANKS = (2, 3)
    DTYPES = FLOATS

    @classmethod
    def draw(cls, choose: Chooser, x: Value) -> Drawn:
        widths = [choose.extent(max(x.type.sizes)) for _ in range(choose.integer(2, 3))]
        return cls(), (x, *(choose.operand(x.type.reshaped(n, x.type.shape[-1])) for n in widths))

    def infer(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        x, *weights = operands
        require(all(weight.rank == 2 for weight in weights), "the weights must be matrices")
        return [Matmul().infer([x, each.reshaped(*each.shape[::-1])])[0] for each in weights]

    def script(self, operands: Sequence[Value]) -> str:
        x, *weights = operands
        return "({},)".format(", ".join(f"R.linear({x}, {weight})" for weight in weights))

    def evaluate(self, operands: Sequence[Enclosure]) -> Sequence[Enclosure]:
        x, *weights = operands
        return [Matmul().evaluate([x, weight.moved(np.transpose)])[0] for weight in weights]


@dataclass(frozen=True)
class Window:
    """How a window slides along each axis but those of the batch and the channels."""

    sizes: tuple[int, ...]
    stride: int
    padding: int
    dilation: int
    channels_last: bool = False

    @classmethod
    def draw(cls, choose: Chooser, x: Tensor) -> "Window":
        longest, channels_last = choose.choice([3, 3, 7]), choose.chance(20)
        padding, dilation = choose.integer(0, longest // 2), 1 + choose.chance(20)
        image = x.sizes[1:-1] if channels_last else x.sizes[2:]
        fitting = [(size + 2 * padding - 1) // dilation + 1 for size in image]
        sizes = tuple(choose.integer(1, max(1, min(most, longest))) for most in fitting)
        return cls(sizes, choose.choice([1, 1, 2, 3]), padding, dilation, channels_last)

    @property
    def layout(self) -> str:
        image = "HW"[-len(self.sizes) :]
        return f"N{image}C" if self.channels_last else f"NC{image}"

    @property
    def channel_axis(self) -> int:
        return -1 if self.channels_last else 1

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * self.dilation + 1 for size in self.sizes]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(2, 2 + len(self.sizes)))

    def result(self, x: Tensor, channels: Shape = ()) -> Tensor:
        """With the channels of `x`, unless others are given."""
        require(x.rank == 2 + len(self.sizes), "the window must have the tensor's rank")
        image = x.shape[1:-1] if self.channels_last else x.shape[2:]
        rooms = [n + (2 * self.padding - s) for n, s in zip(image, self.spans, strict=True)]
        require(all(int(room) >= 0 for room in rooms) and x.elements, "the window must fit")
        positions = (room // self.stride + 1 for room in rooms)
        if self.channels_last:
            return x.reshaped(x.shape[0], *positions, *(channels or x.shape[-1:]))
        return x.reshaped(x.shape[0], *(channels or x.shape[1:2]), *positions)

    def in_layout(self, array: Array) -> Array:
        """From an array with its channels first."""
        return np.moveaxis(array, 1, -1) if self.channels_last else array

    def script(self) -> str:
        rank = len(self.sizes)
        strides, dilation = [self.stride] * rank, [self.dilation] * rank
        return f"strides={strides}, padding={[self.padding] * 2 * rank}, dilation={dilation}"

    def gather(self, array: Array, outside: float = 0) -> Array:
        """The elements under the window: (batch, channel, *position, *offset)."""
        rank, array = len(self.sizes), np.moveaxis(array, -1, 1) if self.channels_last else array
        widths = [(0, 0)] * 2 + [(self.padding, self.padding)] * rank
        padded = np.pad(array, widths, constant_values=outside)
        steps = [slice(None, None, self.stride)] * rank + [slice(None, None, self.dilation)] * rank
        return sliding_window_view(padded, tuple(self.spans), self.axes)[(*LEADING, *steps)]


def _filtered(convolve: bounds.Function, x: Enclosure, weight: Enclosure, terms: int) -> Enclosure:
    """A kernel may multiply the zeros of its padding too, and an infinite weight makes them NaN."""
    is_wild = ~np.isfinite(weight.magnitude).all()
    return bounds.product(convolve, x, weight, terms).unknown_where(is_wild)


def _convolve(image: Array, weight: Array, window: Window, groups: int) -> Array:
    patches = window.gather(image)
    batch, positions = len(image), patches.shape[2 : image.ndim]
    patches = patches.reshape(batch, groups, weight.shape[1], math.prod(positions), -1)
    filters = weight.reshape(groups, -1, weight.shape[1], math.prod(window.sizes))
    result = np.einsum("bgcpk,gfck->bgfp", patches, filters)
    return window.in_layout(result.reshape(batch, -1, *positions))


@dataclass(frozen=True)
class Conv(Operator):
    window: Window
    groups: int

    RANKS = (3, 4)
    DTYPES = ("float32", "float16", *BYTES)

    @classmethod
    def draw(cls, choose: Chooser, x: Value) -> Drawn:
        window = Window.draw(choose, x.type)
        channels = x.type.sizes[window.channel_axis]
        groups = choose.choice([n for n in (1, 1, 2, channels or 1) if channels % n == 0])
        filters = groups * max(1, int(choose.extent(x.type.elements * groups)))
        filters = groups if groups == channels and choose.chance(70) else filters
        weight = x.type.reshaped(filters, channels // groups, *window.sizes)
        return cls(window, groups), (x, _other_operand(choose, weight))

    def infer(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        x, weight = operands
        require(_are_alike(x, weight) and weight.shape[2:] == self.window.sizes, "the filter")
        result = self.window.result(x, weight.shape[:1])
        channels = x.shape[self.window.channel_axis]
        require(weight.shape[1] * self.groups == channels, "the channels must agree")
        require(weight.elements and weight.sizes[0] % self.groups == 0, "groups must divide")
        require(not weight.symbols, "the filter must be of a fixed shape")
        products = result.elements * math.prod(weight.sizes[1:])
        require(products <= MOST_PRODUCTS, "the convolution must be cheap")
        return [_total(result)]

    def script(self, operands: Sequence[Value]) -> str:
        x, weight = operands
        settings = (
            f"{self.window.script()}, groups={self.groups}, data_layout={self.window.layout!r}"
        )
        return f"R.nn.conv{x.type.rank - 2}d({x}, {weight}, {settings}{_total_script(x)})"

    def evaluate(self, operands: Sequence[Enclosure]) -> Sequence[Enclosure]:
        def convolve(image: Array, weight: Array) -> Array:
            return _convolve(image, weight, self.window, self.groups)

        x, weight = operands
        return [_filtered(convolve, x, weight, weight.value[0].size)]


@dataclass(frozen=True)
class ConvTranspose(Operator):
    stride: int

    RANKS = (3, 4)
    DTYPES = ("float32", "float16")

    @classmethod
    def draw(cls, choose: Chooser, x: Value) -> Drawn:
        sizes = (choose.integer(1, 3) for _ in range(x.type.rank - 1))
        weight = choose.operand(x.type.reshaped(x.type.shape[1], *sizes))
        return cls(choose.integer(1, 2)), (x, weight)

    def infer(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        x, weight = operands
        require((weight.dtype, weight.rank) == (x.dtype, x.rank), "the filter must fit")
        require(weight.shape[0] == x.shape[1] and not weight.symbols, "the channels must agree")
        require(x.elements and weight.elements, "the operands must not be empty")
        spans = zip(x.shape[2:], weight.sizes[2:], strict=True)
        positions = (extent * self.stride + (size - self.stride) for extent, size in spans)
        return [x.reshaped(x.shape[0], weight.shape[1], *positions)]

    def script(self, operands: Sequence[Value]) -> str:
        x, weight = operands
        rank = x.type.rank - 2
        return f"R.nn.conv{rank}d_transpose({x}, {weight}, strides={[self.stride] * rank})"

    def evaluate(self, operands: Sequence[Enclosure]) -> Sequence[Enclosure]:
        x, weight = operands
        return [_filtered(self._scatter, x, weight, weight.value[:, 0].size)]

    def _scatter(self, image: Array, weight: Array) -> Array:
        spans = [(size - 1) * self.stride + 1 for size in image.shape[2:]]
        result = np.zeros((len(image), weight.shape[1], *np.add(spans, weight.shape[2:]) - 1))
        for offset in np.ndindex(weight.shape[2:]):
            steps = (slice(o, o + span, self.stride) for o, span in zip(offset, spans, strict=True))
            result[(*LEADING, *steps)] += np.einsum(
                "bc...,cf->bf...", image, weight[(..., *offset)]
            )
        return result


@dataclass(frozen=True)
class Pool(Operator):
    kind: str
    window: Window

    RANKS = (3, 4)
    DTYPES = FLOATS

    @classmethod
    def draw(cls, choose: Chooser, x: Value) -> Drawn:
        return cls(choose.choice(["max_pool", "avg_pool"]), Window.draw(choose, x.type)), (x,)

    def infer(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        (x,) = operands
        return [self.window.result(x)]

    def script(self, operands: Sequence[Value]) -> str:
        (x,) = operands
        settings = f"{list(self.window.sizes)}, {self.window.script()}, count_include_pad=True"
        settings += f", layout={self.window.layout!r}"
        return f"R.nn.{self.kind}{x.type.rank - 2}d({x}, {settings})"

    def evaluate(self, operands: Sequence[Enclosure]) -> Sequence[Enclosure]:
        (x,) = operands
        combine, outside = (
            (bounds.largest, -np.inf) if self.kind == "max_pool" else (bounds.mean, 0)
        )
        patches = x.moved(lambda array: self.window.gather(array, outside))
        offsets = tuple(range(x.value.ndim, patches.value.ndim))
        pooled = combine(patches, offsets)
        return [pooled.moved(lambda array: self.window.in_layout(array.squeeze(offsets)))]


@dataclass(frozen=True)
class AdaptivePool(Operator):
    """Averages whose windows depend on the position in the result."""

    height: int
    width: int

    RANKS = (4,)
    DTYPES = ("float32", "float16")

    @classmethod
    def draw(cls, choose: Chooser, x: Value) -> Drawn:
        return cls(choose.integer(1, 3), choose.integer(1, 4)), (x,)

    def infer(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        (x,) = operands
        require(x.elements, "the image must not be empty")
        return [x.reshaped(*x.shape[:2], self.height, self.width)]

    def script(self, operands: Sequence[Value]) -> str:
        return f"R.nn.adaptive_avg_pool2d({operands[0]}, [{self.height}, {self.width}])"

    def evaluate(self, operands: Sequence[Enclosure]) -> Sequence[Enclosure]:
        (x,) = operands
        rows = _membership(self.height, x.value.shape[2])
        columns = _membership(self.width, x.value.shape[3])
        areas = np.outer(rows.sum(1), columns.sum(1))
        sums = bounds.accumulate(lambda array: rows @ array @ columns.T, x, int(areas.max()))
        return [bounds.divide(sums, x.constant(areas))]


def _membership(windows: int, size: int) -> Array:
    """For each window and element, 1 if the window covers the element."""
    window, element = np.arange(windows)[:, None], np.arange(size)
    starts, ends = window * size // windows, -(-(window + 1) * size // windows)
    return ((starts <= element) & (element < ends)).astype("float64")
