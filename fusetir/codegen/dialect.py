"""The little that code generation needs to know of a device. Each back end's figures provide it."""

from typing import Protocol

CUDA_WARP = 32


class Dialect(Protocol):
    @property
    def kind(self) -> str:
        """Of the TVM target, such as "cuda"."""

    @property
    def name(self) -> str:
        """Devices of one name take the same time over a kernel."""

    @property
    def has_int64(self) -> bool:
        """In its hardware, and so cheaply enough for indices."""

    @property
    def has_bfloat16(self) -> bool: ...

    @property
    def has_float8(self) -> bool:
        """Whether its kernels may name the type."""

    @property
    def has_nan_extrema(self) -> bool:
        """Whether it has PTX's `max.NaN` and `min.NaN`."""

    @property
    def shuffle_width(self) -> int:
        """How many lanes can exchange values without going through memory."""
