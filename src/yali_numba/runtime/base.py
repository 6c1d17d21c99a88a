"""What a Comm needs from the GPU runtime or the emulator."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from ..buffers.arrays import Buffer
from ..buffers.regions import Regions
from ..errors import CommTimeout
from ..group.base import Group, gather
from ..protocol.dtypes import Dtype
from ..protocol.variant import Variant
from ..util.waiting import ends_within
from .board import Board
from .launch import Launch, Launcher
from .scratch import Scratch

_RELEASE_SECONDS = 5.0

# What each rank adds to our address of an array to get its own. None if peers cannot address it.
Shifts = list[int] | None


def learn_shifts(group: Group, addresses: Sequence[int]) -> list[int]:
    """Collective, between processes: given where we find each rank's array, the shifts of ours."""
    (local_rank,) = group.local_ranks
    everyone = gather(group, "addresses", [list(addresses)])
    return [theirs[local_rank] - addresses[local_rank] for theirs in everyone]


def held_up(seconds: float) -> CommTimeout:
    return CommTimeout(
        f"set-up waited {seconds:g} s for a GPU, on which a kernel may be waiting for something "
        "else, as a posted receive does; make the Comm before that, or pass a longer timeout"
    )


def abandon(release: Callable[[], None], timeout: float) -> None:
    """After a failed set-up. Releasing waits for the whole GPU, and must not delay the error."""
    ends_within(min(timeout, _RELEASE_SECONDS), release)


class Runtime(Protocol):
    board: Board
    devices: tuple[int, ...]  # of the ranks driven here: a GPU's index, or CPU
    regions: Regions
    why_transport: str  # what made "auto" choose it, or nothing
    checks_links: bool  # whether set-up verifies and times them
    synchronous: bool  # whether a call is over when its launcher returns
    most_blocks: dict[str, int]  # per rank, by kernel; the same on every rank
    askable_blocks: dict[str, int]  # An override up to here is cut to those, and not refused.
    fallback_blocks: int  # a further limit on a kernel that runs as a fallback
    scratch: Scratch

    @property
    def transport(self) -> str: ...

    @property
    def default_table(self) -> str: ...

    @property
    def links(self) -> str:
        """What set-up found of them."""

    def connect(self, transport: str) -> None:
        """Collective, before any call: make the workspaces of "peer", "host" or "auto"."""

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
