"""What a Comm needs from the GPU runtime or the emulator."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from ..buffers.arrays import Buffer
from ..buffers.regions import Regions
from ..group.base import Group, gather
from ..protocol.dtypes import Dtype
from ..protocol.variant import Variant
from .board import Board
from .launch import Launch, Launcher
from .scratch import Scratch

# What each rank adds to our address of an array to get its own. None if peers cannot address it.
Shifts = list[int] | None


def learn_shifts(group: Group, addresses: Sequence[int]) -> list[int]:
    """Collective, between processes: given where we find each rank's array, the shifts of ours."""
    (local_rank,) = group.local_ranks
    everyone = gather(group, "addresses", [list(addresses)])
    return [theirs[local_rank] - addresses[local_rank] for theirs in everyone]


class Runtime(Protocol):
    board: Board
    devices: tuple[int, ...]  # of the ranks driven here: a GPU's index, or CPU
    regions: Regions
    transport: str
    why_not_peer: str  # what made "auto" choose host, or nothing
    synchronous: bool  # whether a call is over when its launcher returns
    default_table: str
    most_blocks: dict[str, int]  # per rank, by kernel; the same on every rank
    lone_blocks: dict[str, int]  # what those would be with no other Comm on the GPUs
    scratch: Scratch

    def locate(self, buffer: Buffer) -> int:
        """The device of an array whose framework does not say."""

    def load(self, variants: Iterable[Variant]) -> None:
        """Compile and load these kernels, unless that is done."""

    def prepare(self, launch: Launch) -> Launcher:
        """Do once all that does not depend on the arrays or the stream."""

    def allocate(
        self, shape: tuple[int, ...], dtype: Dtype, undo: ExitStack
    ) -> tuple[list[Any], Shifts]:
        """Collective: an array for each rank driven here. It stays valid after `undo`."""

    def expose(self, buffers: Sequence[Buffer], undo: ExitStack) -> Shifts:
        """Collective: let peers address the caller's arrays, until `undo`."""

    def write_state(self, offset: int, raw: bytes) -> None:
        """Write into the state of the one rank driven here."""

    def release(self, undo: ExitStack) -> None:
        """Wait for the calls made so far, and then close `undo`."""

    def collect(self) -> None:
        """Free the arrays of `allocate` that nobody holds any more."""

    def sync(self) -> None:
        """Wait for the calls made so far. Ctrl-C interrupts this."""

    def close(self) -> None:
        """Wait for the calls made so far, and release everything."""
