"""Waiting on the host without holding up the program's MPI messages.

MPI moves data only while a process is inside it. A peer may be in a `Send` to us, which it must
finish before it makes the call that we wait for.
"""

import sys
import time
from typing import Any

_RARE_TAG = 32_749


def let_mpi_progress() -> None:
    mpi: Any = sys.modules.get("mpi4py.MPI")
    # Another thread may still be importing it.
    if not hasattr(mpi, "COMM_WORLD") or not mpi.Is_initialized() or mpi.Is_finalized():
        return
    if mpi.Query_thread() == mpi.THREAD_MULTIPLE or mpi.Is_thread_main():
        # This takes no message. It drives those of every communicator, unless it finds one at once.
        mpi.COMM_WORLD.Iprobe(tag=_RARE_TAG)


def nap(seconds: float) -> None:
    let_mpi_progress()
    time.sleep(seconds)
