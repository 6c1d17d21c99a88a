"""How many of a kernel's blocks a GPU holds at once."""

from typing import NamedTuple

from ..kernels import KernelSpec
from ..protocol.dtypes import REDUCIBLE

# The driver sets this much shared memory aside for each block.
_RESERVED_SHARED_BYTES = 1024


class Capacity(NamedTuple):
    """A GPU's multiprocessors, and what each of them holds."""

    multiprocessors: int
    threads: int
    blocks: int
    registers: int
    shared_bytes: int


def resident_blocks(capacity: Capacity, kernel: KernelSpec, world: int) -> int:
    """A lower bound for every variant of the kernel. Loading one checks it against the driver."""
    threads = kernel.threads(world)
    # A reduction has the most sources.
    largest = kernel.variant(kernel.collective, REDUCIBLE[0], "sum", world)
    return capacity.multiprocessors * min(
        capacity.blocks,
        capacity.threads // threads,
        capacity.registers // (threads * kernel.registers(world)),
        capacity.shared_bytes // (kernel.shared_bytes(largest) + _RESERVED_SHARED_BYTES),
    )
