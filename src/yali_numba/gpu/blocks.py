"""The shape of each kernel's blocks, and how many of them a GPU holds at once."""

from typing import NamedTuple

from ..dtypes import REDUCIBLE
from ..kernels.variant import Variant

# The driver sets this much shared memory aside for each block.
_RESERVED_SHARED_BYTES = 1024


class Capacity(NamedTuple):
    """A GPU's multiprocessors, and what each of them holds."""

    multiprocessors: int
    threads: int
    blocks: int
    registers: int
    shared_bytes: int


def entry_name(variant: Variant) -> str:
    """The kernel's name in its cubin, and so in profiles."""
    return f"yali_{variant}".replace("-", "_")


def block_threads(kernel: str, world: int) -> int:
    """A thread stages a vector of every rank's, so more ranks mean fewer threads in 48 KiB."""
    if kernel == "packet":
        return 64
    return 256 if world <= 4 else 128


def register_limit(kernel: str, world: int) -> int:
    """Kernels are assembled under this limit, so grids can be planned before any is compiled."""
    return 128 if world > 4 or kernel == "packet" else 80 if world > 2 else 64


def resident_blocks(capacity: Capacity, kernel: str, world: int) -> int:
    """A lower bound for every variant of the kernel. Loading one checks it against the driver."""
    threads = block_threads(kernel, world)
    largest = Variant(kernel, "allreduce", REDUCIBLE[0], "sum", world, threads)
    return capacity.multiprocessors * min(
        capacity.blocks,
        capacity.threads // threads,
        capacity.registers // (threads * register_limit(kernel, world)),
        capacity.shared_bytes // (largest.shared_bytes + _RESERVED_SHARED_BYTES),
    )
