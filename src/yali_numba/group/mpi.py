"""Set-up bytes over an mpi4py communicator."""

import sys
import time
from typing import Any

from .join import never_came

# The highest tag that every MPI allows, to stay clear of the program's own messages.
_TAG = 32767
_NAP_SECONDS = 0.0002


class MpiCarrier:
    def __init__(self, mpi_comm: Any) -> None:
        if not hasattr(mpi_comm, "Improbe"):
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
        mpi_comm, status = self.mpi_comm, sys.modules["mpi4py.MPI"].Status()
        sends = [mpi_comm.Isend(payload, peer, _TAG) for peer in range(self.size)]
        heard: dict[int, bytearray] = {}
        deadline = time.monotonic() + timeout
        try:
            while True:
                for peer in range(self.size):
                    if peer not in heard and (message := mpi_comm.Improbe(peer, _TAG, status)):
                        heard[peer] = bytearray(status.Get_count())
                        message.Recv(heard[peer])
                absent = [peer for peer in range(self.size) if peer not in heard]
                late = time.monotonic() > deadline
                # A peer may need this process to make progress before our message can arrive.
                if not absent and (late or all(send.Test() for send in sends)):
                    return [bytes(heard[peer]) for peer in range(self.size)]
                if late:
                    raise never_came(absent, timeout)
                time.sleep(_NAP_SECONDS)
        finally:
            _unfinished.extend((send, payload) for send in sends if send)


# Sends to ranks that never came. MPI may still read their buffers.
_unfinished: list[tuple[Any, bytes]] = []
