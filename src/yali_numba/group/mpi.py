"""Set-up bytes over an mpi4py communicator."""

import time
from typing import Any

from .join import never_came

# The highest tag that every MPI allows, to stay clear of the program's own messages.
_TAG = 32767
_MOST_BYTES = 4096
_NAP_SECONDS = 0.001


class MpiCarrier:
    def __init__(self, mpi_comm: Any) -> None:
        if not hasattr(mpi_comm, "Irecv"):
            raise TypeError(
                f"mpi_comm must be an mpi4py communicator, not a {type(mpi_comm).__name__}"
            )
        if not mpi_comm or mpi_comm.Is_inter():
            raise ValueError("mpi_comm must be an intracommunicator that this process belongs to")
        self.mpi_comm = mpi_comm
        self.rank: int = mpi_comm.Get_rank()
        self.size: int = mpi_comm.Get_size()

    def allgather(self, payload: bytes, timeout: float) -> list[bytes]:
        """Point to point, because a collective can neither be cancelled nor say who is missing."""
        if len(payload) > _MOST_BYTES - 2:
            raise ValueError(f"a set-up message of {len(payload)} bytes is too long")
        framed = len(payload).to_bytes(2) + payload
        inboxes = [bytearray(_MOST_BYTES) for _ in range(self.size)]
        receives = [self.mpi_comm.Irecv(box, peer, _TAG) for peer, box in enumerate(inboxes)]
        sends = [self.mpi_comm.Isend(framed, peer, _TAG) for peer in range(self.size)]
        deadline = time.monotonic() + timeout
        try:
            while waiting := [peer for peer, receive in enumerate(receives) if not receive.Test()]:
                if time.monotonic() > deadline:
                    raise never_came(waiting, timeout)
                time.sleep(_NAP_SECONDS)
            # A peer may need this process to make progress before its message can arrive.
            while not all(send.Test() for send in sends) and time.monotonic() < deadline:
                time.sleep(_NAP_SECONDS)
        finally:
            for receive in filter(None, receives):
                receive.Cancel()
                receive.Wait()
            for send in filter(None, sends):
                _unfinished.append((send, framed))
        return [bytes(box[2 : 2 + int.from_bytes(box[:2])]) for box in inboxes]


# Sends to ranks that never came. MPI may still read their buffers.
_unfinished: list[tuple[Any, bytes]] = []
