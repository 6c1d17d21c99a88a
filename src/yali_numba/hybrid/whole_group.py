"""The ranks of all machines as one Group, for setting up."""

import json
from collections.abc import Callable, Sequence

from ..errors import YaliError
from ..group.base import Note
from ..group.join import Carrier


class WholeGroup:
    """It carries values, but no descriptors."""

    def __init__(self, carrier: Carrier, timeout: float) -> None:
        self.world_size = carrier.size
        self.ranks: tuple[int, ...] = (carrier.rank,)
        self.broken = False
        self.alarm: Callable[[], YaliError | None] = lambda: None
        self._carrier, self._timeout = carrier, timeout

    def exchange(self, step: str, notes: Sequence[Note]) -> list[Note]:
        heard = self._carrier.allgather(json.dumps(notes[0].value).encode(), self._timeout)
        return [Note(json.loads(raw)) for raw in heard]

    def fail(self, error: BaseException) -> None:
        """A carrier has no way to speak out of turn; `together` carries failures instead."""

    def close(self) -> None:
        """The carrier is the caller's."""
