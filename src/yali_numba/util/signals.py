"""Putting off Ctrl-C for a step that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def interrupts_put_off() -> Iterator[None]:
    """Blocking the signals would not do: a process started meanwhile would keep them blocked."""
    caught: list[int] = []
    try:
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():  # No other runs handlers.
                for number in signal.SIGINT, signal.SIGTERM:
                    if callable(handler := signal.getsignal(number)):
                        undo.callback(signal.signal, number, handler)
                        signal.signal(number, lambda number, frame: caught.append(number))
            yield
    finally:
        for each in caught:
            signal.raise_signal(each)
