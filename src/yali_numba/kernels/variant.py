"""What a kernel is compiled for."""

from dataclasses import dataclass, replace

from ..dtypes import Dtype, as_dtype
from .layout import PACKET_BYTES, STAGES, STAGING, VECTOR, WARP

KERNELS = ("packet", "flash", "stream")
COLLECTIVES = ("allreduce", "reduce_scatter", "allgather", "broadcast")
REDUCING = ("allreduce", "reduce_scatter")
SHARDED = ("reduce_scatter", "allgather")  # one of send and recv is a rank's part of the other


@dataclass(frozen=True)
class Variant:
    """A kernel's first argument. In device code, its numbers and flags are constants."""

    kernel: str
    collective: str
    dtype: Dtype
    op: str | None
    world: int
    threads: int

    def __str__(self) -> str:
        return f"{self.kernel}-{self.collective}-{self.dtype}-{self.op or 'copy'}-{self.world}"

    def simplest(self) -> "Variant":
        """The variant that serves this one: a copy cares only for the width of an access."""
        if self.reduces:
            return self
        if self.dtype.name in ("float16", "bfloat16", "float32", "float64"):
            return self  # A failure fills these with NaN.
        return replace(self, dtype=as_dtype(f"uint{8 * self.dtype.alignment}"))

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype.is_float

    @property
    def is_allreduce(self) -> bool:
        return self.collective == "allreduce"

    @property
    def is_reduce_scatter(self) -> bool:
        return self.collective == "reduce_scatter"

    @property
    def is_allgather(self) -> bool:
        return self.collective == "allgather"

    @property
    def is_broadcast(self) -> bool:
        return self.collective == "broadcast"

    @property
    def reduces(self) -> bool:
        return self.collective in REDUCING

    @property
    def sources(self) -> int:
        """How many ranks' values make one element of the result."""
        return self.world if self.reduces else 1

    @property
    def tile_bytes(self) -> int:
        """What a block moves with one vector per thread."""
        return self.threads * VECTOR

    @property
    def row_bytes(self) -> int:
        """What a warp moves with one element per thread."""
        return min(self.threads, WARP) * self.itemsize

    @property
    def whole_limit(self) -> int:
        """Up to here flash lets each rank reduce all of a message, which spares it a release.

        Above 2 ranks that moves more bytes. At 2 it only reads each byte twice.
        """
        return self.tile_bytes * (2048 if self.world <= 2 else 64)

    @property
    def packet_capacity(self) -> int:
        return packet_capacity(self.world)

    @property
    def shared_bytes(self) -> int:
        return 0 if self.kernel == "packet" else STAGING + STAGES * self.sources * self.tile_bytes


def packet_capacity(world: int) -> int:
    """The most bytes that one rank can push to one peer: two buffers, and half of each is tags."""
    return PACKET_BYTES // 4 >> (world - 1).bit_length()
