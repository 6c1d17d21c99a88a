"""What the route needs from NCCL, or from what plays its part on "cpu"."""

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ..collectives import Collective

if TYPE_CHECKING:  # Each needs libraries that the other does not.
    from .gpu import Nccl
    from .stand_in import StandIn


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


# Each makes a call in order with our kernels' calls. If the group fails, its board says why.
Library: TypeAlias = "Nccl | StandIn"
