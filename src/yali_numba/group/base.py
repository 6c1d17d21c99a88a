"""The interface of a group, and the group whose ranks all live in this process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ..errors import RankMismatch, YaliError

Result = TypeVar("Result")

_REFUSALS = {"TypeError": TypeError, "ValueError": ValueError}


class Note(NamedTuple):
    """What one rank tells all ranks."""

    value: Any = None  # anything that JSON carries
    descriptors: tuple[int, ...] = ()  # the sender closes its own, and each receiver its copies


class Group(ABC):
    """Ranks go by their numbers in the user's whole group. A local rank indexes `members`."""

    def __init__(self, members: Iterable[int], ranks: Iterable[int]) -> None:
        self.members = tuple(members)
        self.world_size = len(self.members)
        self.ranks = tuple(ranks)  # those that this process drives
        self.local_ranks = tuple(map(self.members.index, self.ranks))
        self.broken = False  # an exchange has failed, so the ranks are out of step for good
        self.departed: int | None = None  # a rank that an exchange has found gone
        # Asked while an exchange waits. An error ends the wait.
        self.alarm: Callable[[], YaliError | None] = lambda: None

    @abstractmethod
    def exchange(self, step: str, notes: Sequence[Note]) -> list[Note]:
        """Give a note for each rank driven here, and get every rank's, our own as they were given.

        This is also a barrier. It raises within the timeout if a rank is absent, has failed, or is
        at a step of another name.
        """

    def fail(self, error: BaseException) -> None:  # noqa: B027
        """Make the others' next exchange raise this, if the group can tell them unasked."""

    def close(self) -> None:  # noqa: B027
        """Release what the group itself opened."""


class LocalGroup(Group):
    def __init__(self, ranks: Sequence[int]) -> None:
        super().__init__(ranks, ranks)

    def exchange(self, step: str, notes: Sequence[Note]) -> list[Note]:
        return list(notes)


def is_local(group: Group) -> bool:
    return len(group.ranks) == group.world_size


def name_ranks(ranks: Iterable[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in sorted(ranks))


def gather(group: Group, step: str, values: Sequence[Any]) -> list[Any]:
    """Every rank's value, given one for each rank driven here."""
    return [note.value for note in group.exchange(step, [Note(value) for value in values])]


def barrier(group: Group, step: str) -> None:
    gather(group, step, [None] * len(group.ranks))


def together(group: Group, step: str, action: Callable[[], Result]) -> Result:
    """Do something here, and raise on every rank if it raised on any. The ranks stay in step."""
    if is_local(group):
        return action()
    try:
        result = action()
    except Exception as error:
        gather(group, step, [(type(error).__name__, str(error)[:2000])])
        raise
    for rank, refusal in zip(group.members, gather(group, step, [None]), strict=True):
        if refusal:
            kind, message = _REFUSALS.get(refusal[0]), f"rank {rank} failed: {refusal[1]}"
            raise kind(message) if kind else YaliError(message, ranks=[rank])
    return result


def agree(group: Group, step: str, settings: Mapping[str, Any]) -> None:
    """Raise on every rank unless all give the same settings."""
    everyone = gather(group, step, [dict(settings)] * len(group.ranks))
    for rank, theirs in zip(group.members, everyone, strict=True):
        for name, first in everyone[0].items():
            if theirs.get(name) != first:
                raise RankMismatch(
                    f"{name} is {theirs.get(name)} on rank {rank} and {first} on rank "
                    f"{group.members[0]}; it must be the same on every rank",
                    ranks=[group.members[0], rank],
                )
