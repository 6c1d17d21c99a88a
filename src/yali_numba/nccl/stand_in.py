"""NCCL's part on "cpu". The group's own MPI or gloo carries the bytes, and NumPy reduces them.

Neither knows bfloat16 everywhere, or propagates NaN through min and max, so they do no arithmetic.
"""

import ctypes
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, cast

import numpy as np

from ..buffers.arguments import refuse_streams
from ..buffers.arrays import Buffer
from ..errors import CommTimeout, RankMismatch, YaliError
from ..group.base import barrier, is_local, name_ranks
from ..group.join import Membership
from ..group.lifelines import Lifelines
from ..group.mpi import MpiCarrier
from ..runtime.board import Board
from ..util.waiting import nap
from .library import TeamCall

_NAP_SECONDS = 0.0002
_NEWS_SECONDS = 1.0  # for a dead rank's name to follow gloo's word that a connection has closed

# gloo cannot cancel a call, and dropping its group would wait for that call to end.
_abandoned: list[tuple[Any, Any]] = []


class GlooCarrier:
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        dist: Any = sys.modules["torch.distributed"]

        self.rank, self.size = rank, size
        self.alarm: Callable[[], YaliError | None] = lambda: None
        _abandoned[:] = [(gloo, work) for gloo, work in _abandoned if not work.is_completed()]
        turn = store.add(f"yali/gloo/turns/{rank}", 1)
        ours = dist.PrefixStore(f"yali/gloo/{turn}", store)
        self._gloo = dist.ProcessGroupGloo(ours, rank, size, timedelta(seconds=min(timeout, 1e6)))

    def allgather(self, payload: bytes, timeout: float) -> list[bytes]:
        """The sizes go first, because gloo ends the process if they differ."""
        sizes = [int.from_bytes(raw) for raw in self._equal_parts(len(payload).to_bytes(8))]
        padded = self._equal_parts(payload.ljust(max(sizes)))
        return [raw[:size] for raw, size in zip(padded, sizes, strict=True)]

    def _equal_parts(self, payload: bytes) -> list[bytes]:
        import torch

        ours = torch.frombuffer(bytearray(payload), dtype=torch.uint8)
        parts = [torch.empty_like(ours) for _ in range(self.size)]
        work = self._gloo.allgather([parts], [ours])
        while not work.is_completed():
            if error := self.alarm():
                _abandoned.append((self._gloo, work))
                raise error
            nap(_NAP_SECONDS)
        work.wait()
        return [part.numpy().tobytes() for part in parts]


class StandIn:
    def __init__(self, members: Membership, board: Board) -> None:
        group, carrier = members.everyone, cast(Any, members.carrier)
        self._ranks, self._board = group.ranks, board
        self._death = (members.lifelines or Lifelines()).failure
        # A channel of our own, so that calls cannot be mixed up with the program's messages.
        self._wire: MpiCarrier | GlooCarrier | None = None
        if not is_local(group):
            barrier(group, "stand-in")  # Neither way of making one says who is missing.
            if isinstance(carrier, MpiCarrier):
                self._wire = carrier.duplicate()
            else:
                self._wire = GlooCarrier(carrier.store, carrier.rank, carrier.size, board.timeout)
            self._wire.alarm = self._death

    def run(
        self, call: TeamCall, sends: Sequence[Buffer], recvs: Sequence[Buffer], stream: Any
    ) -> None:
        refuse_streams(stream)
        payloads = [ctypes.string_at(send.address, send.nbytes) for send in sends]
        try:
            everyones = self._exchange(call, sends[0], payloads)
        except YaliError as error:
            if death := self._death():
                self._board.lose(*death.ranks)
            else:
                self._board.fail(error)
            return
        spec, members = call.collective, call.team.members
        dtype = sends[0].dtype.numpy if call.op else np.uint8  # Bytes serve for every dtype.
        rows = np.stack([np.frombuffer(everyones[rank], dtype) for rank in members])
        for rank, recv in zip(self._ranks, recvs, strict=True):
            if spec.writes(spec.arrays[1], rank, call.root):
                result = spec.reference(rows, members.index(rank), call.op, call.root)
                ctypes.memmove(recv.address, result.tobytes(), recv.nbytes)

    def _exchange(self, call: TeamCall, send: Buffer, payloads: list[bytes]) -> list[bytes]:
        """Every rank's send. All teams make their calls together, so one exchange serves all."""
        if self._wire is None:
            return payloads
        detail = f"root {call.root}" if "root" in call.collective.parameters else call.op or "copy"
        shared = " as its share" * (call.team.name == "rail")
        ours = f"{send.count} {send.dtype} elements{shared} to {call.collective.name} ({detail})"
        start = time.monotonic()
        try:
            heard = self._wire.allgather(f"{ours}\n".encode() + payloads[0], self._board.timeout)
        except RuntimeError as error:
            absent = error.ranks if isinstance(error, CommTimeout) else ()
            failed = time.monotonic()
            while not (absent or self._death() or time.monotonic() > failed + _NEWS_SECONDS):
                nap(_NAP_SECONDS)
            raise CommTimeout(
                f"{name_ranks(absent) or 'a rank'} left, or did not make its call, after "
                f"{failed - start:.1f} s; check that every rank is alive and makes the "
                "same calls",
                ranks=absent,
            ) from error
        calls, _, data = zip(*(raw.partition(b"\n") for raw in heard), strict=True)
        for rank, theirs in enumerate(calls):
            if theirs != calls[0]:
                raise RankMismatch(
                    f"rank {rank} passed {theirs.decode()} and rank 0 passed {calls[0].decode()}; "
                    "every rank must make the same call",
                    ranks=[0, rank],
                )
        return list(data)

    def wait(self) -> None:
        """A call is over when it returns."""

    def close(self) -> None:
        wire, self._wire = self._wire, None
        if isinstance(wire, MpiCarrier):
            wire.close()
