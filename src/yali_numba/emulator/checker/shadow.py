"""Who has touched each byte, and which values an atomic load may still return."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...protocol.layout import VECTOR
from ..memory import BYTES
from ..scheduler import Thread
from .access import ASYNC, PLAIN, Access
from .areas import Area
from .faults import BadAddress, Race
from .order import morally_strong

Key = tuple[Thread, int, str]  # thread, mask and order: only the last such access is kept
NO_CHAIN = "no chain of barriers, releases and acquires leads from the first to the second"


@dataclass(slots=True)
class Cell:
    """An aligned vector's worth of memory."""

    area: Area
    reads: dict[Key, Access] = field(default_factory=dict)
    writes: dict[Key, Access] = field(default_factory=dict)

    def record(self, access: Access, clock: int) -> Race | None:
        """Note an access by a thread with this clock, and give the race that it is in, if any."""
        mask, key, race = access.mask, (access.thread, access.mask, access.order), None
        for earlier in (self.writes, self.reads) if access.writes else (self.writes,):
            for other in earlier.values():
                unordered = other.mask & mask and not clock >> other.event & 1
                if unordered and not morally_strong(access, other):
                    race = self._race(other, access)
            if earlier and access.writes and access.order == PLAIN:
                # Whatever comes after this write comes after all that it covers.
                for covered in [key for key in earlier if not key[1] & ~mask]:
                    del earlier[covered]
        (self.writes if access.writes else self.reads)[key] = access
        return race

    def _race(self, first: Access, second: Access) -> Race:
        if first.scope and second.scope:
            cause = "both are atomic, but the scope of one leaves the other's thread out"
        elif first.order == ASYNC and first.thread is second.thread:
            cause = "the thread has not waited for its copy"
        else:
            cause = NO_CHAIN
        place = self.area.describe(max(first.address, second.address))
        return Race(f"two accesses to {place} are unordered: {cause}", (first, second))


def mask_of(address: int, nbytes: int) -> int:
    return ((1 << nbytes) - 1) << (address & (VECTOR - 1))


def check_address(access: Access, nbytes: int, area: Area | None) -> None:
    if area is None:
        raise BadAddress(f"address {access.address:#x} is in no array or workspace", [access])
    if access.address < area.start or access.address + nbytes > area.start + area.nbytes:
        problem = f"is out of bounds: that has {area.nbytes} bytes"
    elif access.address % nbytes:
        problem = "is misaligned"
    else:
        return
    place = area.describe(access.address)
    raise BadAddress(f"an access of {nbytes} bytes at {place} {problem}", [access])


class Version(NamedTuple):
    """One value that an atomic word has held."""

    value: int
    write: Access | None = None  # None for the value that every thread is sure to have seen
    passes_on: int = 0  # to an acquire that reads it
    fenced: int = (
        0  # all that came before the writes that led to it, for a fence after a read of it
    )
    follows: int = 0  # the writes that led to it through read-modify-writes
    change: Callable[[int], int] | None = None  # by which it came from the value before


class Versions:
    """Each word's atomic writes, in the order in which they land. A word has 4 or 8 bytes."""

    def __init__(self, chance: random.Random) -> None:
        self._words: defaultdict[int, list[Version]] = defaultdict(list)
        self._settled: dict[int, int] = {}
        self._used: dict[int, int] = {}  # the newest version that a thread's result rests on
        self._random = chance

    def __iter__(self) -> Iterator[list[Version]]:
        return iter(self._words.values())

    def latest(self, address: int, nbytes: int) -> Version:
        versions = self._words.get(address)
        return versions[-1] if versions else _in_memory(address, nbytes)

    def append(self, address: int, nbytes: int, version: Version) -> None:
        if address not in self._words:
            self._words[address].append(_in_memory(address, nbytes))
        self._words[address].append(version)
        BYTES[address : address + nbytes] = version.value.to_bytes(nbytes, "little")

    def pick(self, address: int, nbytes: int, clock: int) -> Version:
        """Any value may be read until a newer one happens before the read."""
        versions = self._words.get(address)
        return versions[self._draw(address, clock)] if versions else _in_memory(address, nbytes)

    def place(self, address: int, nbytes: int, clock: int, change: Callable[[int], int]) -> int:
        """The index of the version that a read-modify-write reads.

        It may overtake writes that do not happen before it, unless that would alter a value which
        some thread has been given already.
        """
        current = _in_memory(address, nbytes)
        if self.latest(address, nbytes).value != current.value:
            self.forget(address)  # A write of another width has overlapped it.
        versions = self._words.setdefault(address, [current])
        index = self._draw(address, clock)
        only_reads = change(versions[index].value) == versions[index].value
        return index if only_reads else max(index, self._used.get(address, 0))

    def at(self, address: int, index: int) -> Version:
        return self._words[address][index]

    def use(self, address: int, index: int) -> None:
        """No write may land before this version any more."""
        self._used[address] = max(index, self._used.get(address, 0))

    def insert(self, address: int, nbytes: int, index: int, version: Version) -> None:
        """The read-modify-writes that it has overtaken are made again, after it."""
        versions = self._words[address]
        overtaken = versions[index:]
        del versions[index:]
        self.append(address, nbytes, version)
        for later in overtaken:
            last = versions[-1]
            assert later.change and last.write
            fenced, follows = later.fenced | last.fenced, last.follows | 1 << last.write.event
            again = later._replace(value=later.change(last.value), fenced=fenced, follows=follows)
            self.append(address, nbytes, again)

    def _draw(self, address: int, clock: int) -> int:
        versions = self._words[address]
        index, oldest = len(versions) - 1, self._settled.get(address, 0)
        while index > oldest:
            write = versions[index].write
            if write is None or clock >> write.event & 1 or self._random.random() < 0.6:
                break
            index -= 1
        return index

    def forget(self, address: int) -> None:
        """A plain write has replaced the word."""
        if self._words.pop(address, None):
            self._settled.pop(address, None)
            self._used.pop(address, None)

    def settle(self) -> None:
        """Enough time has passed for every write to arrive. That orders nothing."""
        self._settled = {address: len(versions) - 1 for address, versions in self._words.items()}


def _in_memory(address: int, nbytes: int) -> Version:
    return Version(int.from_bytes(BYTES[address : address + nbytes], "little"))
