"""Trying the links before relying on them. Some drivers claim peer access, and then lose writes.

Patterns go through the whole of every workspace twice, and each byte is compared. The kernel's
deadline is short and decides nothing: a flag that missed it is looked for again once every rank's
kernel has ended. So a dead link is soon found, and a host that stalls is not taken for one.
"""

import ctypes
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from itertools import product
from typing import Any

from ..errors import YaliError
from ..group.base import Group, barrier, gather, together
from ..kernels.link_check_spec import LINK_CHECK, PAGE, LinkCall
from ..protocol import layout
from ..protocol.layout import FLAG_LATE, MISREAD, MISWRITTEN, WORD, WORKSPACE_BYTES
from ..runtime.board import Board
from . import modules
from .driver import LAUNCH_LOCK, cu
from .streams import CallOrder, finish, mark_time

FLAG_SECONDS = 1.0
BLOCKS = 32
STEP = PAGE
_LAPS = 3
# In the order of blame: a write that went wrong also reads back wrong.
_COMPLAINTS = {
    FLAG_LATE: "writes from rank {peer} to rank {rank} did not arrive",
    MISWRITTEN: "writes from rank {peer} to rank {rank} arrived wrong, or after their flag",
    MISREAD: "rank {rank} read wrong data from rank {peer}",
}

Fault = tuple[int, int, int]  # its kind, the local rank that saw it, and that of the peer


class LinkFault(YaliError):
    """Data did not get from one rank to another as it was sent."""


@dataclass
class Links:
    """The workspaces of one transport, and how each rank driven here reaches them."""

    group: Group
    board: Board
    orders: Sequence[CallOrder]
    boards: Sequence[int]
    workspaces: Sequence[int]
    transport: str

    def verify(self) -> float:
        """Collective: the bytes a second that the slowest rank writes while all write.

        It raises LinkFault on every rank, or on none. The workspaces are left full of patterns.
        """
        # New each time, since memory that comes back from the driver may hold the last patterns.
        seed = gather(self.group, "links: seed", [secrets.randbits(63)] * len(self.orders))[0]
        last = WORKSPACE_BYTES - PAGE
        first = LinkCall(
            *(0, self.group.world_size, 0, 0, int(FLAG_SECONDS * 1e9), seed),
            **{"turn": 0, "flags": 0, "start": PAGE, "end": WORKSPACE_BYTES, "step": STEP},
        )
        # The flags move, so that their page is tried too. Through host memory, all have read.
        second = replace(first, turn=1, flags=last, start=0, end=last)
        for call in first, replace(second, reads_back=self.transport == "peer"):
            faults, _ = self._run(call)
            if any(kind == FLAG_LATE for kind, _, _ in faults):
                faults = [fault for fault in faults if fault[0] != FLAG_LATE]
                faults += self._run(replace(call, writes=0, timeout_ns=0))[0]
            if faults:
                raise self._error(min(faults))
        # Each rank's best, since a pause of its host or another kernel only adds time.
        laps = [self._run(replace(first, compares=0))[1] for _ in range(_LAPS)]
        return WORKSPACE_BYTES / float(max(map(min, zip(*laps, strict=True))))

    def _error(self, fault: Fault) -> LinkFault:
        rank, peer = (self.group.members[local_rank] for local_rank in fault[1:])
        complaint = _COMPLAINTS[fault[0]].format(rank=rank, peer=peer)
        return LinkFault(f'over transport "{self.transport}", {complaint}', ranks={rank, peer})

    def _run(self, call: LinkCall) -> tuple[list[Fault], list[float]]:
        """One launch on every rank: what all of them saw, and the seconds that each took."""
        barrier(self.group, "links: ready")
        ours = together(self.group, "links: run", lambda: self._run_here(call))
        everyone = gather(self.group, "links: found", ours)
        faults = [tuple(fault) for found, _ in everyone for fault in found]
        return faults, [seconds for _, seconds in everyone]

    def _run_here(self, call: LinkCall) -> list[tuple[list[Fault], float]]:
        with ExitStack() as undo:
            with LAUNCH_LOCK:
                laps = [self._launch(index, call, undo) for index in range(len(self.orders))]
            for order in self.orders:
                finish(order.gpu, order.private, self.board.timeout + FLAG_SECONDS)
            return [
                (self._take_faults(local_rank), order.gpu.call(cu.cuEventElapsedTime, *lap) / 1e3)
                for local_rank, order, lap in zip(
                    self.group.local_ranks, self.orders, laps, strict=True
                )
            ]

    def _launch(self, index: int, call: LinkCall, undo: ExitStack) -> tuple[Any, Any]:
        gpu, stream = self.orders[index].gpu, self.orders[index].private
        rank, workspaces = self.group.local_ranks[index], self.workspaces[index]
        reports = self.boards[index] + layout.report_offset(rank, 0)
        own = replace(call, rank=rank, workspaces=workspaces, reports=reports)
        words = [ctypes.c_int64(word) for word in astuple(own)]
        pointers = (ctypes.c_void_p * len(words))(*map(ctypes.addressof, words))
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = BLOCKS, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = LINK_CHECK.threads, 1, 1
        config.hStream, function = stream, modules.function(gpu, LINK_CHECK)
        start = mark_time(gpu, stream, undo)
        gpu.call(cu.cuLaunchKernelEx, config, function, ctypes.addressof(pointers), 0)
        return start, mark_time(gpu, stream, undo)

    def _take_faults(self, rank: int) -> list[Fault]:
        faults, words = [], self.board.words
        for kind, peer in product(_COMPLAINTS, range(self.group.world_size)):
            word = (layout.report_offset(rank, peer) + kind) // WORD
            if words[word]:
                faults.append((kind, rank, peer))
                words[word] = 0
        return faults
