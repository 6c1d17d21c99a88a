"""Moving set-up bytes over a launcher's own channel, so that a failed attempt spoils no later one.

Ranks meet in numbered rounds. A rank that gives up calls its round off, and every other rank,
whenever it learns of that, goes on to the next. So all come to the same round, however many
attempts each has made, and nobody is handed the payload of a rank that has stopped waiting.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from enum import Enum, auto
from typing import Protocol

from ..errors import CommTimeout, YaliError
from ..util.waiting import nap
from .base import name_ranks


class Carrier(Protocol):
    """MPI or torch.distributed, as a way to move set-up bytes."""

    rank: int
    size: int

    def allgather(self, payload: bytes, timeout: float) -> list[bytes]:
        """Every rank's payload. Raises `never_came` at the timeout."""


def never_came(ranks: Collection[int], timeout: float) -> CommTimeout:
    return CommTimeout(
        f"{name_ranks(ranks) or 'a rank'} did not reach set-up within {timeout:g} s; "
        "every rank of the group must make the Comm",
        ranks=ranks,
    )


class Round(Enum):
    OPEN = auto()
    MET = auto()
    CALLED_OFF = auto()


class RoundCarrier(ABC):
    nap_seconds: float

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        # Asked while a round is open. An error ends the wait.
        self.alarm: Callable[[], YaliError | None] = lambda: None

    def allgather(self, payload: bytes, timeout: float) -> list[bytes]:
        deadline = time.monotonic() + timeout
        self._connect(deadline, timeout)
        unseen = set(range(self.size))
        while self._play_round(payload, deadline) is not Round.MET:
            # A rank that came to an earlier round, and gave up before we did, is not the cause.
            absent = self._absent()
            unseen &= absent
            if time.monotonic() > deadline:
                raise never_came(unseen or absent, timeout)
        return self._payloads()

    def _play_round(self, payload: bytes, deadline: float) -> Round:
        self._enter(payload)
        state = Round.OPEN
        try:
            while (state := self._look()) is Round.OPEN and time.monotonic() <= deadline:
                self._nap()
        finally:  # After Ctrl-C too.
            if state is Round.OPEN:
                state = self._call_off()
        return state

    def _nap(self) -> None:
        if error := self.alarm():
            raise error
        nap(self.nap_seconds)

    def _connect(self, deadline: float, timeout: float) -> None:  # noqa: B027
        """Make the channel, where that takes the other ranks."""

    @abstractmethod
    def _enter(self, payload: bytes) -> None:
        """Begin this rank's next round."""

    @abstractmethod
    def _look(self) -> Round:
        """How the round stands, without waiting."""

    @abstractmethod
    def _call_off(self) -> Round:
        """End the round, unless the ranks have met after all."""

    @abstractmethod
    def _absent(self) -> set[int]:
        """The ranks that have not entered the round."""

    @abstractmethod
    def _payloads(self) -> list[bytes]:
        """Of a round in which the ranks met."""
