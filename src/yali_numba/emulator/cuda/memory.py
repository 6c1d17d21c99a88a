"""What a user's kernel does to memory, as the scheduler and the checker must hear of it.

An element is passed as a NumPy array of no dimensions, which is a view of it, with its address.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...protocol.layout import VECTOR
from ..checker.access import current_stack, locate
from ..checker.areas import Area
from ..checker.causes import explain
from ..checker.faults import Race, Timeout
from ..memory import WORDS
from .scalars import bits_of
from .warps import GARBAGE, WarpScheduler

# How often all threads may poll in vain, with nothing written meanwhile, before it is a deadlock.
_PATIENCE = 100
# The model keeps all of these, each larger than the last, so endless ones would fill memory.
_MOST_ATOMIC_WRITES = 20_000
_MOST_FENCES = 50_000


class Memory:
    """Every access takes effect at once, and nothing is checked."""

    def __init__(self, scheduler: WarpScheduler) -> None:
        self.scheduler = scheduler
        # The checker notes this, and goes on. If the write comes later, their race explains more.
        self.first_read_of_garbage: Race | None = None
        self._polled: dict[int, Any] = {}  # elements, by address
        scheduler.timeouts_allowed = _PATIENCE
        scheduler.word_at = lambda address: self._polled[address][()]

    def allocate(self, name: str, shape: tuple[int, ...], dtype: Any, values: Any = None) -> Any:
        """An array with whole vectors to itself, since the checker keeps its records by those."""
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        raw = np.full(nbytes + 2 * VECTOR, GARBAGE, np.uint8)
        array = raw[-raw.ctypes.data % VECTOR :][:nbytes].view(dtype).reshape(shape)
        if values is not None:
            array[...] = values
        if nbytes:
            self.scheduler.model.areas.add(Area(array.ctypes.data, nbytes, name, shape=shape))
        return array

    def read(self, element: Any, address: int) -> Any:
        self.scheduler.step()
        self.scheduler.thread.watched.clear()  # It is at work, and not only polling.
        self._plain(element, address, writes=False)
        return element[()]

    def write(self, element: Any, address: int, value: Any) -> None:
        self.scheduler.step()
        self._plain(element, address, writes=True)
        element[()] = value
        self._changed(address)

    def update(
        self, element: Any, address: int, change: Callable[[Any], Any], result_is_used: bool
    ) -> Any:
        """An atomic. Gives the value that it found."""
        self.scheduler.step()
        old = self._update(element, address, change, result_is_used)
        if change(old).tobytes() != old.tobytes():
            self._changed(address)
        elif old.tobytes() == element.tobytes():  # After a stale value, poll again at once.
            self._polled[address] = element
            self._unchanged(address)
        return old

    def fence(self, scope: str) -> None:
        self.scheduler.step()

    def _unchanged(self, address: int) -> None:
        """A spin loop does not say that it is one. It shows by finding the same value twice, with
        only polls between. The thread then sleeps until a word that it polled changes.
        """
        watched, word = self.scheduler.thread.watched, WORDS[address >> 3]
        if watched.get(address) == word:
            self.scheduler.park()
        else:
            watched[address] = word

    def _changed(self, address: int) -> None:
        self.scheduler.thread.watched.clear()
        self.scheduler.word_changed(address)
        self.scheduler.timeouts_allowed = _PATIENCE

    # What the checker replaces.

    def _plain(self, element: Any, address: int, writes: bool) -> None:
        pass

    def _update(
        self, element: Any, address: int, change: Callable[[Any], Any], result_is_used: bool
    ) -> Any:
        old = element[()]
        element[()] = change(old)
        return old


class CheckedMemory(Memory):
    """Every access is put before the model, and each atomic has the scope given here."""

    def __init__(self, scheduler: WarpScheduler, atomic_scope: str) -> None:
        super().__init__(scheduler)
        self._model, self._scope = scheduler.model, atomic_scope
        self._unwritten: set[int] = set()  # the addresses of bytes
        self._atomic_writes = 0

    def allocate(self, name: str, shape: tuple[int, ...], dtype: Any, values: Any = None) -> Any:
        array = super().allocate(name, shape, dtype, values)
        if values is None:
            self._unwritten.update(range(array.ctypes.data, array.ctypes.data + array.nbytes))
        return array

    def fence(self, scope: str) -> None:
        super().fence(scope)
        self._model.order.fence(self.scheduler.thread, scope, current_stack())
        self._limit(len(self._model.order.fences), _MOST_FENCES, "fences")

    def _plain(self, element: Any, address: int, writes: bool) -> None:
        try:
            self._model.plain(self.scheduler.thread, address, element.itemsize, writes)
        except Race as race:
            raise explain(race, self._model) from None
        if writes:
            self._unwritten.difference_update(range(address, address + element.itemsize))
        else:
            self._check_written(element, address)

    def _update(
        self, element: Any, address: int, change: Callable[[Any], Any], result_is_used: bool
    ) -> Any:
        def value_of(word: int) -> Any:
            return np.frombuffer(word.to_bytes(element.itemsize, "little"), element.dtype)[0]

        def change_word(word: int) -> int:
            return bits_of(change(value_of(word)))

        self._check_written(element, address)
        thread, nbytes, scope = self.scheduler.thread, element.itemsize, self._scope
        try:
            word = self._model.update(thread, address, nbytes, change_word, scope, result_is_used)
        except Race as race:
            raise explain(race, self._model) from None
        self._atomic_writes += change_word(word) != word
        self._limit(self._atomic_writes, _MOST_ATOMIC_WRITES, "atomic writes")
        return value_of(word)

    def _limit(self, count: int, most: int, events: str) -> None:
        if count > most:
            raise Timeout(
                f"the kernel has made {most} {events}, which is all that the checker keeps; "
                "if it has no endless loop, give it less work",
                [locate(self.scheduler.thread, current_stack())],
            )

    def _check_written(self, element: Any, address: int) -> None:
        is_written = self._unwritten.isdisjoint(range(address, address + element.itemsize))
        if not is_written and self.first_read_of_garbage is None:
            area = self._model.areas.at_or_before(address)
            assert area is not None
            self.first_read_of_garbage = Race(
                f"{area.describe(address)} is read before anything has written it",
                [locate(self.scheduler.thread, current_stack())],
            )
