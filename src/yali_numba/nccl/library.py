"""What the route needs from NCCL, or from what plays its part on "cpu"."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ..buffers.arrays import Buffer
from ..collectives import Collective


class Team(NamedTuple):
    """Ranks that the library connects, by their numbers in the whole group."""

    name: str
    members: tuple[int, ...]


class TeamCall(NamedTuple):
    """One collective of the library's."""

    team: Team
    collective: Collective
    op: str | None
    root: int


class Library(Protocol):
    def run(
        self, call: TeamCall, sends: Sequence[Buffer], recvs: Sequence[Buffer], stream: Any
    ) -> None:
        """Make the call for the ranks driven here, in order with our kernels' calls.

        If the group fails, this returns, and the board says why.
        """

    def wait(self) -> None:
        """Return once the calls made so far are done or have failed, at most a timeout from now."""

    def close(self) -> None: ...
