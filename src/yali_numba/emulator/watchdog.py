"""A limit on time, for a kernel that loops without ever handing control to the scheduler."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Expired(BaseException):
    """Raised wherever the thread happens to be, as Ctrl-C is."""


@contextmanager
def watchdog(seconds: float) -> Iterator[None]:
    """Unlike a signal, this works in any thread, and leaves a test runner's own alarm alone."""
    watched, turn = ctypes.c_ulong(threading.get_ident()), threading.Lock()

    def expire() -> None:
        if turn.acquire(blocking=False):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(watched, ctypes.py_object(Expired))

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), expire)
    timer.start()
    try:
        yield
    finally:
        turn.acquire(blocking=False)
        timer.cancel()
        timer.join()  # If the timer fired, Expired is raised here, and not later in the caller.
