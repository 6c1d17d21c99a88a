"""Set-up bytes over a private duplicate of an mpi4py communicator.

On the program's own communicator, a receive from any source and with any tag would take them.
"""

import hashlib
import sys
import time
from contextlib import suppress
from functools import cache
from typing import Any

from .carrier import Round, RoundCarrier, never_came

_PAYLOAD, _READY, _CALLED_OFF = range(3)  # tags
_NUMBER_BYTES = 8  # Each message starts with the number of its round.
_ROLL_CALL_SECONDS = 10.0  # A shorter wait is ordinary, and leaves MPI's name service alone.


def _mpi() -> Any:
    return sys.modules["mpi4py.MPI"]


def _world_ranks(mpi_comm: Any) -> list[int]:
    ours, world = mpi_comm.Get_group(), _mpi().COMM_WORLD.Get_group()
    try:
        return list(ours.Translate_ranks(None, world))
    finally:
        ours.Free()
        world.Free()


class _RollCall:
    """Signs this rank in with MPI's name service: a stuck collective does not say who came."""

    def __init__(self, mpi_comm: Any) -> None:
        members = _world_ranks(mpi_comm)
        group = hashlib.sha256(str(members).encode()).hexdigest()[:16]
        self._names = [f"yali-{group}-{rank}" for rank in range(len(members))]
        self._rank: int = mpi_comm.Get_rank()
        with suppress(_mpi().Exception):
            _mpi().Publish_name(self._names[self._rank], "here")

    def leave(self) -> None:
        with suppress(_mpi().Exception):
            _mpi().Unpublish_name(self._names[self._rank], "here")

    def absent(self) -> list[int]:
        """Nobody, where the launcher has no name service and there are several to choose from."""
        others = [rank for rank in range(len(self._names)) if rank != self._rank]
        if len(others) == 1:
            return others
        return [rank for rank in others if not self._came(rank)] if self._came(self._rank) else []

    def _came(self, rank: int) -> bool:
        try:
            return bool(_mpi().Lookup_name(self._names[rank]))
        except _mpi().Exception:
            return False


class _Channel:
    """A private communicator and its rounds. It outlives the attempts that fail."""

    def __init__(self, private: Any = None) -> None:
        self.private = private
        # What making `private` waits for. A collective cannot be cancelled, so a retry resumes it.
        self.request: Any = None
        self.roll: _RollCall | None = None
        self.round = 0
        self.in_step = True  # The last round met, so no message is on its way.
        self.inbox: dict[tuple[int, int], dict[int, bytes]] = {}  # by round and tag, then sender
        self.sends: list[tuple[Any, bytes]] = []  # MPI reads a buffer until its send is done.

    def is_made(self, mpi_comm: Any) -> bool:
        """Take the next step towards `private`, without waiting."""
        if self.private is None:
            # A barrier first: an unfinished duplication would hold up other communicators' too.
            if self.request is None:
                self.request = mpi_comm.Ibarrier()
            if not self.request.Test():
                return False
            self.private, self.request = mpi_comm.Idup()
        return self.request is None or bool(self.request.Test())

    def tell_all(self, tag: int, body: bytes = b"") -> None:
        raw = self.round.to_bytes(_NUMBER_BYTES) + body
        for peer in range(self.private.Get_size()):
            self.sends.append((self.private.Isend(raw, peer, tag), raw))

    def heard(self, tag: int) -> dict[int, bytes]:
        return self.inbox.get((self.round, tag), {})

    def receive(self) -> None:
        status = _mpi().Status()
        while message := self.private.Improbe(status=status):
            raw = bytearray(status.Get_count())
            message.Recv(raw)
            key = int.from_bytes(raw[:_NUMBER_BYTES]), status.Get_tag()
            self.inbox.setdefault(key, {})[status.Get_source()] = bytes(raw[_NUMBER_BYTES:])
        self.sends = [(send, raw) for send, raw in self.sends if not send.Test()]

    def free(self) -> None:
        if self.in_step and self.private is not None and not self.request:
            self.private.free()  # Unlike Free, this does nothing once MPI has been finalized.
        else:
            _unfinished.append(self)


# Never freed: MPI may still read their buffers, or give their messages to a later communicator.
_unfinished: list[_Channel] = []


@cache
def _channel_key() -> int:
    """Of the attribute by which a communicator keeps its channel, and frees it with itself."""
    return int(_mpi().Comm.Create_keyval(delete_fn=lambda comm, key, channel: channel.free()))


class MpiCarrier(RoundCarrier):
    """Each rank sends all its payload and, once it has theirs, word that it is still there."""

    nap_seconds = 0.0002

    def __init__(self, mpi_comm: Any, channel: _Channel | None = None) -> None:
        if not hasattr(mpi_comm, "Improbe"):
            raise TypeError(
                f"mpi_comm must be an mpi4py communicator, not a {type(mpi_comm).__name__}"
            )
        if not mpi_comm or mpi_comm.Is_inter():
            raise ValueError("mpi_comm must be an intracommunicator that this process belongs to")
        super().__init__(mpi_comm.Get_rank(), mpi_comm.Get_size())
        if channel is None and mpi_comm.Get_attr(_channel_key()) is None:
            mpi_comm.Set_attr(_channel_key(), _Channel())
        self._mpi_comm = mpi_comm
        self._channel: _Channel = channel or mpi_comm.Get_attr(_channel_key())
        self._ready = False

    @property
    def job_ranks(self) -> tuple[str, list[int]]:
        return "MPI", _world_ranks(self._mpi_comm)

    def duplicate(self) -> "MpiCarrier":
        """Collective, after an allgather and with no deadline: a carrier for others to `close`."""
        private = self._channel.private.Dup()
        return MpiCarrier(private, _Channel(private))

    def close(self) -> None:
        self._channel.free()

    def _connect(self, deadline: float, timeout: float) -> None:
        channel = self._channel
        overdue = time.monotonic() + min(_ROLL_CALL_SECONDS, timeout / 4)
        while not channel.is_made(self._mpi_comm):
            if time.monotonic() > overdue:
                channel.roll = channel.roll or _RollCall(self._mpi_comm)
                if time.monotonic() > deadline:
                    # We stay on the roll, or ranks that give up after us would blame us.
                    raise never_came(channel.roll.absent(), timeout)
            self._nap()
        if channel.roll:
            channel.roll.leave()
            channel.roll = None

    def _enter(self, payload: bytes) -> None:
        channel = self._channel
        channel.round += 1
        channel.inbox = {key: old for key, old in channel.inbox.items() if key[0] >= channel.round}
        channel.in_step = self._ready = False
        channel.tell_all(_PAYLOAD, payload)

    def _look(self) -> Round:
        channel = self._channel
        channel.receive()
        if not self._ready and not self._absent() and not channel.heard(_CALLED_OFF):
            self._ready = True
            channel.tell_all(_READY)
            channel.receive()
        if len(channel.heard(_READY)) == self.size:
            # A peer may need this process to make progress before our last message can arrive.
            channel.in_step = not channel.sends
            return Round.MET if channel.in_step else Round.OPEN
        return Round.CALLED_OFF if channel.heard(_CALLED_OFF) else Round.OPEN

    def _call_off(self) -> Round:
        self._channel.tell_all(_CALLED_OFF)
        return Round.CALLED_OFF

    def _absent(self) -> set[int]:
        return set(range(self.size)) - self._channel.heard(_PAYLOAD).keys()

    def _payloads(self) -> list[bytes]:
        return [self._channel.heard(_PAYLOAD)[rank] for rank in range(self.size)]
