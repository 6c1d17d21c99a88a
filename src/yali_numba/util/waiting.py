"""Waiting on the host without holding up the program's MPI messages.

MPI moves data only while a process is inside it. A peer may be in a `Send` to us, which it must
finish before it makes the call that we wait for.
"""

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

_RARE_TAG = 32_749
_NAP_SECONDS = 0.002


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


def in_thread(work: Callable[[], Any]) -> Future[Any]:
    """For a call into the driver or a library that waits with no deadline of its own."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="yali-waiting", daemon=True).start()
    except RuntimeError as error:  # Python 3.12 starts no thread once it is exiting.
        future.set_exception(error)
    return future


def ends_within(seconds: float, work: Callable[[], Any]) -> bool:
    """If it does not, it goes on by itself."""
    future, deadline = in_thread(work), time.monotonic() + seconds
    while not wait([future], _NAP_SECONDS).done:
        let_mpi_progress()
        if time.monotonic() > deadline:
            return False
    future.result()
    return True
