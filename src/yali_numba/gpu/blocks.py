"""How many of a kernel's blocks a GPU holds at once."""

from fractions import Fraction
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


def block_size(capacity: Capacity, kernel: KernelSpec, world: int) -> Fraction:
    """The most that a block of any variant takes of any of a multiprocessor's resources."""
    threads = kernel.threads(world)
    # A reduction has the most sources.
    largest = kernel.variant(kernel.collective, REDUCIBLE[0], "sum", world)
    return max(
        Fraction(1, capacity.blocks),
        Fraction(threads, capacity.threads),
        Fraction(threads * kernel.registers(world), capacity.registers),
        Fraction(kernel.shared_bytes(largest) + _RESERVED_SHARED_BYTES, capacity.shared_bytes),
    )


def resident_blocks(capacity: Capacity, kernel: KernelSpec, world: int) -> int:
    """A lower bound for every variant of the kernel. Loading one checks it against the driver."""
    return capacity.multiprocessors * (1 // block_size(capacity, kernel, world))
