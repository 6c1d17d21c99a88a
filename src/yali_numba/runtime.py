"""What a Comm needs from the GPU runtime or the emulator."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

from .arrays import Buffer
from .board import Board
from .dispatch.chooser import rank_bytes
from .dispatch.fit import ring_lanes
from .dispatch.plan import Plan
from .dispatch.table import Message
from .dtypes import Dtype
from .group.base import Group, gather
from .kernels.layout import MAX_RANKS, PRIVATE, REGION_SHIFTS, WORD, Call
from .kernels.signature import Signature, signed_name
from .kernels.variant import Variant
from .regions import Regions


class Launch(NamedTuple):
    """Everything about a call that all ranks share."""

    message: Message
    op: str | None
    root: int
    plan: Plan

    def __str__(self) -> str:
        count = self.message.nbytes // self.message.dtype.itemsize
        op = f" ({self.op})" if self.op else ""
        return f"{self.message.collective}{op} of {count} {self.message.dtype}"

    @property
    def blocks(self) -> int:
        return self.plan.lanes * self.plan.ctas_per_lane + (self.plan.kernel == "packet")

    def variant(self, threads: int) -> Variant:
        collective, dtype, _, world = self.message
        return Variant(self.plan.kernel, collective, dtype, self.op, world, threads).simplest()

    def call(
        self,
        *,
        most_blocks: Mapping[str, int],
        rank: int,
        workspaces: int,
        state: int,
        board: int,
        timeout_ns: int,
    ) -> Call:
        """One rank's arguments, less its arrays."""
        message, plan = self.message, self.plan
        signature = Signature(
            *(message.collective, signed_name(message.dtype), self.op, self.root),
            *(plan.kernel, plan.lanes, plan.ctas_per_lane, plan.slot_bytes),
        )
        return Call(
            send=0,
            recv=0,
            send_region=PRIVATE,
            recv_region=PRIVATE,
            nbytes=rank_bytes(message),
            signature=signature.pack(),
            root=self.root,
            slot_bytes=plan.slot_bytes,
            ring_lanes=ring_lanes(plan, message.world),
            leaves_room=int(2 * self.blocks <= most_blocks[plan.kernel]),
            rank=rank,
            workspaces=workspaces,
            state=state,
            board=board,
            timeout_ns=timeout_ns,
        )


# Takes the send and recv buffers of the ranks driven here, and the caller's `stream` argument.
Launcher = Callable[[Sequence[Buffer], Sequence[Buffer], Any], None]

# For each rank, its address of an array less ours. None where peers cannot address the array.
Shifts = list[int] | None


def learn_shifts(group: Group, addresses: Sequence[int]) -> list[int]:
    """Collective, between processes: given where we find each rank's array, the shifts of ours."""
    (rank,) = group.ranks
    everyone = gather(group, "addresses", [list(addresses)])
    return [theirs[rank] - addresses[rank] for theirs in everyone]


def shifts_row(row: int, shifts: Sequence[int]) -> tuple[int, bytes]:
    """A row's offset in the state, and its contents."""
    return REGION_SHIFTS + row * MAX_RANKS * WORD, struct.pack(f"{len(shifts)}q", *shifts)


class Runtime(Protocol):
    board: Board
    devices: tuple[int, ...]  # of the ranks driven here: a GPU's index, or CPU
    regions: Regions
    transport: str
    why_not_peer: str  # what made "auto" choose host, or nothing
    synchronous: bool  # whether a call is over when its launcher returns
    default_table: str
    most_blocks: dict[str, int]  # per rank, by kernel; the same on every rank

    def locate(self, buffer: Buffer) -> int:
        """The device of an array whose framework does not say."""

    def load(self, launches: Iterable[Launch]) -> None:
        """Compile and load these launches' kernels, unless that is done."""

    def prepare(self, launch: Launch) -> Launcher:
        """Do once all that does not depend on the arrays or the stream."""

    def allocate(
        self, shape: tuple[int, ...], dtype: Dtype, undo: ExitStack
    ) -> tuple[list[Any], Shifts]:
        """Collective: an array for each rank driven here. It stays valid after `undo`."""

    def expose(self, buffers: Sequence[Buffer], undo: ExitStack) -> Shifts:
        """Collective: let peers address the caller's arrays, until `undo`."""

    def write_shifts(self, row: int, shifts: Sequence[int]) -> None:
        """Fill a row of the state of the one rank driven here."""

    def release(self, undo: ExitStack) -> None:
        """Wait for the calls made so far, and unwind."""

    def collect(self) -> None:
        """Free the arrays of `allocate` that nobody holds any more."""

    def sync(self) -> None:
        """Wait for the calls made so far. Ctrl-C interrupts this."""

    def close(self) -> None:
        """Wait for the calls made so far, and release everything."""
