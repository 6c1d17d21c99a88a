"""What a Comm needs from the GPU runtime or the emulator."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from .arrays import Buffer
from .board import Board
from .dispatch.chooser import rank_bytes
from .dispatch.fit import ring_lanes
from .dispatch.plan import Plan
from .dispatch.table import Message
from .kernels.layout import PRIVATE, Call
from .kernels.signature import Signature, signed_name
from .kernels.variant import Variant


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

    def call(self, *, rank: int, workspaces: int, state: int, board: int, timeout_ns: int) -> Call:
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
            rank=rank,
            workspaces=workspaces,
            state=state,
            board=board,
            timeout_ns=timeout_ns,
        )


# Takes the send and recv buffers of the ranks driven here, and the caller's `stream` argument.
Launcher = Callable[[Sequence[Buffer], Sequence[Buffer], Any], None]


class Runtime(Protocol):
    board: Board
    devices: tuple[int, ...]  # of the ranks driven here: a GPU's index, or CPU
    transport: str
    synchronous: bool  # whether a call is over when its launcher returns
    default_table: str
    most_blocks: dict[str, int]  # per rank, by kernel; the same on every rank

    def locate(self, buffer: Buffer) -> int:
        """The device of an array whose framework does not say."""

    def load(self, launches: Iterable[Launch]) -> None:
        """Compile and load these launches' kernels, unless that is done."""

    def prepare(self, launch: Launch) -> Launcher:
        """Do once all that does not depend on the arrays or the stream."""

    def sync(self) -> None:
        """Wait for the calls made so far. Ctrl-C interrupts this."""

    def close(self) -> None:
        """Wait for the calls made so far, and release everything."""
