"""The interface of a group, and the group whose ranks all live in this process."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from ..errors import RankMismatch, YaliError

Result = TypeVar("Result")

_REFUSALS = {"TypeError": TypeError, "ValueError": ValueError}


class Note(NamedTuple):
    """What one rank tells all ranks."""

    value: Any = None  # anything that JSON carries
    descriptors: tuple[int, ...] = ()  # the sender closes its own, and each receiver its copies


class Group(Protocol):
    world_size: int
    ranks: tuple[int, ...]  # those that this process drives
    broken: bool  # an exchange has failed, so the ranks are out of step for good
    alarm: Callable[[], YaliError | None]  # asked while an exchange waits; an error ends it

    def exchange(self, step: str, notes: Sequence[Note]) -> list[Note]:
        """Give a note for each rank driven here, and get every rank's, our own as they were given.

        This is also a barrier. It raises within the timeout if a rank is absent, has failed, or is
        at a step of another name.
        """

    def fail(self, error: BaseException) -> None:
        """Make the other ranks' next exchange raise, naming this rank and the error."""

    def close(self) -> None: ...


class LocalGroup:
    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.ranks = tuple(range(world_size))
        self.broken = False
        self.alarm: Callable[[], YaliError | None] = lambda: None

    def exchange(self, step: str, notes: Sequence[Note]) -> list[Note]:
        return list(notes)

    def fail(self, error: BaseException) -> None:
        """The caller's exception already reaches every rank."""

    def close(self) -> None:
        """There is nothing to release."""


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
    for rank, refusal in enumerate(gather(group, step, [None])):
        if refusal:
            raise _REFUSALS.get(refusal[0], YaliError)(f"rank {rank} failed: {refusal[1]}")
    return result


def agree(group: Group, step: str, settings: Mapping[str, Any]) -> None:
    """Raise on every rank unless all give the same settings."""
    everyone = gather(group, step, [dict(settings)] * len(group.ranks))
    for rank, theirs in enumerate(everyone):
        for name, first in everyone[0].items():
            if theirs.get(name) != first:
                raise RankMismatch(
                    f"{name} is {theirs.get(name)} on rank {rank} and {first} on rank 0; "
                    "it must be the same on every rank"
                )
