"""Claims on entries of the cache, so that processes which want one kernel compile it only once.

A claim is a lock on a file beside the entry, which the system drops when its holder dies. It only
saves work, so where no lock can be had, every claim succeeds.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

# Far longer than a compilation: a holder that takes this long has been stopped.
PATIENCE_SECONDS = 60.0
_NAP_SECONDS = 0.02


class Claim:
    """Leaving its `with` block gives it up."""

    def __init__(self, entry: Path) -> None:
        self._path = entry.absolute().with_suffix(".lock")  # A worker runs in another folder.
        self.descriptors: list[int] = []  # the one that holds the lock, if any

    def take(self) -> bool:
        """Returns False if another process or thread has it."""
        try:
            import fcntl

            self._path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except (ImportError, OSError):
            return True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        except OSError:  # This file system has no locks.
            pass
        self.descriptors.append(descriptor)
        return True

    def wait(self) -> None:
        """Take it, or give up on its holder."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.take() and time.monotonic() < deadline:
            time.sleep(_NAP_SECONDS)

    def hand_over(self) -> None:
        """Leave the lock to a child process that has inherited `descriptors`."""
        while self.descriptors:
            os.close(self.descriptors.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.descriptors:
            with suppress(OSError):
                self._path.unlink()
        self.hand_over()
