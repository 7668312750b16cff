"""Which splits of a long reduction are worth pricing. The prices then decide among them."""

from __future__ import annotations

import math

from fusetir.analysis.accesses import bytes_touched, points
from fusetir.analysis.anatomy import Anatomy
from fusetir.analysis.products import LONGEST_PERIOD, depth_axes, window_of
from fusetir.backends.gpu.components.layers import Layer
from fusetir.backends.gpu.components.slices import DEPTHS
from fusetir.backends.gpu.device import Device
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.ir.index import TYPICAL_SIZE, Index, volume
from fusetir.ir.kernel import Kernel
from fusetir.ir.node import derived
from fusetir.ir.values import least
from fusetir.rewrites.padding import ONE_TILE
from fusetir.rewrites.splitting import split, splittable

BUSY_ENOUGH = 2 / 3
"""The share of processors with a block, above which a second launch cannot win its time back."""
BLOCKS_PER_PROCESSOR = 4
"""What the finest split aims at, so that uneven shares of blocks cost little."""
SPLITS_PRICED = 3
"""The finest, and then each time half as many parts."""
TYPICAL_TILE = 64
"""Rows or columns of a product, or queries, that one block takes."""

WORTHWHILE_BYTES = 128 << 10
"""What one block reads in the time of a second launch: 2 us at about 60 GB/s."""
SMALLEST_PART_BYTES = 16 << 10
"""One round of four 16-byte loads for each of 256 threads."""
SHORTEST_PRODUCT = 1024
"""Terms that one block takes about as long over as a second launch would."""
SHORTEST_PRODUCT_PART = 128
"""Terms below which a tile spends more on storing its part than on computing it."""
SHORTEST_ATTENTION_PART = 512
"""Keys that one block takes about as long over as a second launch would."""
SHORTEST_DECODING = 256
"""The same for a block that has few queries, and so few warps to hide its waits."""
SHORTEST_DECODING_PART = 64
"""One slice of keys."""
PART_ALIGNMENT = 32
"""Parts start at multiples of this, which keeps vectors and sectors whole."""

OPEN_LENGTH = 1 << 16
"""What a symbolic length is taken to be here, and `OPEN_KEYS` a symbolic number of keys."""
OPEN_KEYS = 4096


class Splits:
    def __init__(self, anatomy: Anatomy, device: Device) -> None:
        self._whole = anatomy
        self.counts: list[int] = []
        """The numbers of parts to price."""
        if not anatomy.kernel.reductions:
            return
        blocks, wanted = _blocks(anatomy), _wanted_blocks(anatomy, device)
        if blocks > BUSY_ENOUGH * device.processors and not _is_streaming(anatomy):
            return
        most = min(wanted // blocks, _most_parts(anatomy, blocks))
        if most < 2 or (whole := splittable(anatomy)) is None:
            return
        self._whole, self._wanted_blocks = whole, wanted
        counts = [most] if self._is_open else [most >> n for n in range(SPLITS_PRICED)]
        self.counts = [n for n in dict.fromkeys(map(self._aligned, counts)) if n > 1]

    @property
    def are_needed(self) -> bool:
        """Whether to split whatever the prices say, since they cannot know the length.

        A needless split costs one launch, and a missed one can cost a hundredfold.
        """
        return bool(self.counts) and self._is_open

    def halves(self, count: int) -> tuple[Kernel, Kernel]:
        """The kernel that computes `count` parts, and the one that combines them."""
        if (batch := _open_batch(self._whole)) is None:
            return split(self._whole, count, self._alignment)
        # Up to `count` parts for the smallest batch, down to one for a batch that fills the GPU.
        parts = Index.of(self._wanted_blocks - 1) // (batch + self._wanted_blocks // count) + 1
        return split(self._whole, least(parts, Index.of(count)), self._alignment)

    @property
    def _is_open(self) -> bool:
        return _length(self._whole).constant is None or _open_batch(self._whole) is not None

    def _aligned(self, count: int) -> int:
        """How many parts there are once each starts where it may."""
        length, alignment = _length(self._whole).constant, self._alignment
        if length is None or count < 2:
            return count
        return -(-length // (-(-length // (count * alignment)) * alignment))

    @derived
    def _alignment(self) -> int:
        """Attention's parts hold whole slices. A convolution's hold whole periods of them, so that
        all gather alike."""
        if (product := self._whole.product) is None:
            return max(DEPTHS) if self._whole.attention else PART_ALIGNMENT
        window = window_of(product.reduction.terms[0], depth_axes(product.reduction))
        return max(DEPTHS) * window if 1 < window <= LONGEST_PERIOD else PART_ALIGNMENT


def _length(anatomy: Anatomy) -> Index:
    found = anatomy.attention
    return (found.output if found else anatomy.kernel.reductions[0]).length


def _is_decoding(anatomy: Anatomy) -> bool:
    """Whether it is attention whose queries fit one tile, so that a block only streams its keys.

    A processor needs several such blocks to keep memory busy.
    """
    found = anatomy.attention
    return found is not None and volume(found.queries).bounds[1] <= TYPICAL_TILE


def _is_streaming(anatomy: Anatomy) -> bool:
    """Whether it decodes, or multiplies one tile of rows by weights that are loaded singly."""
    if (product := anatomy.product) is None or product.reduction.axes[1:]:
        return _is_decoding(anatomy)
    layer = Layer.of([product])
    return points(layer.rows) <= ONE_TILE and layer.is_unaligned


def _wanted_blocks(anatomy: Anatomy, device: Device) -> int:
    """Twice as many to decode without tensor cores, since those blocks fetch nothing ahead."""
    has_cores = device.has_tensor_cores and anatomy.attention and anatomy.attention.for_cores
    times = 2 if _is_decoding(anatomy) and not has_cores else 1
    return times * BLOCKS_PER_PROCESSOR * device.processors


def _open_batch(anatomy: Anatomy) -> Index | None:
    """The blocks of such attention before it is split, if they are symbolic and may be long."""
    if anatomy.attention is None or not _is_decoding(anatomy):
        return None
    batch, is_long = (
        volume(anatomy.attention.batch),
        _length(anatomy).typical >= SHORTEST_ATTENTION_PART,
    )
    return batch if batch.constant is None and is_long else None


def _blocks(anatomy: Anatomy) -> int:
    """About how many blocks the kernel can keep busy as it is."""
    if _open_batch(anatomy) is not None:
        return 1
    if (product := anatomy.product) is not None:
        tiles = (-(-points(side) // TYPICAL_TILE) for side in (product.rows, product.columns))
        return points(product.batch) * math.prod(tiles)
    if (attention := anatomy.attention) is not None:
        return points(attention.batch) * -(-points(attention.queries) // TYPICAL_TILE)
    rows = points(anatomy.rows)
    return -(-rows // CUDA_WARP) if anatomy.keeps_contiguous_axis else rows


def _most_parts(anatomy: Anatomy, blocks: int) -> int:
    length = _length(anatomy)
    if (found := anatomy.attention) is not None:
        # With many queries the cache is at most as long as they are; with few it may be any length.
        is_open = length.constant is None and length.typical >= TYPICAL_SIZE
        is_open &= volume(found.queries).bounds[1] < math.inf
        keys = OPEN_KEYS if is_open else length.typical
        if not _is_decoding(anatomy):
            return keys // SHORTEST_ATTENTION_PART
        return keys // SHORTEST_DECODING_PART if keys >= SHORTEST_DECODING else 1
    if anatomy.product is not None:
        return length.typical // SHORTEST_PRODUCT_PART if length.typical >= SHORTEST_PRODUCT else 1
    if anatomy.main_load is None or anatomy.is_windowed:
        return 1
    stretch = 1 if length.constant else max(OPEN_LENGTH // max(length.typical, 1), 1)
    block_bytes = bytes_touched(anatomy.main_load) * stretch // blocks
    if block_bytes < WORTHWHILE_BYTES:
        return 1
    return min(block_bytes // SMALLEST_PART_BYTES, length.typical * stretch // PART_ALIGNMENT)
