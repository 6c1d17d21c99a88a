"""What a user's kernel does to memory, as the scheduler and the checker must hear of it.

An element is passed as a NumPy array of no dimensions, which is a view of it, with its address.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...protocol.layout import VECTOR
from ..checker.access import current_stack, locate
from ..checker.areas import Area
from ..checker.faults import Race, Timeout
from ..checker.model import Model
from ..checker.scheduler import CheckedScheduler
from ..memory import WORDS

# How often all threads may poll in vain, with nothing written meanwhile, before it is a deadlock.
_PATIENCE = 100
# The model keeps every atomic write, each larger than the last, so endless ones would fill memory.
_MOST_ATOMIC_WRITES = 20_000
_GARBAGE = 0xFF  # NaN, or -1


class Memory:
    """Every access takes effect at once, and nothing is checked."""

    def __init__(self, scheduler: CheckedScheduler) -> None:
        self.scheduler = scheduler
        # The checker notes this, and goes on. If the write comes later, their race explains more.
        self.first_read_of_garbage: Race | None = None
        scheduler.timeouts_allowed = _PATIENCE

    def allocate(self, name: str, shape: tuple[int, ...], dtype: Any, values: Any = None) -> Any:
        """An array with whole vectors to itself, since the checker keeps its records by those."""
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        raw = np.full(nbytes + 2 * VECTOR, _GARBAGE, np.uint8)
        array = raw[-raw.ctypes.data % VECTOR :][:nbytes].view(dtype).reshape(shape)
        if values is not None:
            array[...] = values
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

    def poll(self, element: Any, address: int) -> Any:
        """An atomic that would leave any value as it is, which is how Numba spells a load."""
        self.scheduler.step()
        value = self._load(element, address)
        if value.tobytes() == element.tobytes():  # After a stale value, poll again at once.
            self._unchanged(address)
        return value

    def update(self, element: Any, address: int, change: Callable[[Any], Any]) -> Any:
        """Any other atomic. Gives the value that it found."""
        self.scheduler.step()
        old = element[()]
        new = change(old)
        self._replace(element, address, new)
        if new.tobytes() == old.tobytes():
            self._unchanged(address)
        else:
            self._changed(address)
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

    def _load(self, element: Any, address: int) -> Any:
        return element[()]

    def _replace(self, element: Any, address: int, value: Any) -> None:
        element[()] = value


class CheckedMemory(Memory):
    """Every access is put before the model, and each atomic has the scope given here."""

    def __init__(self, scheduler: CheckedScheduler, model: Model, atomic_scope: str) -> None:
        super().__init__(scheduler)
        self._model, self._scope = model, atomic_scope
        self._unwritten: set[int] = set()
        self._atomic_writes = 0

    def allocate(self, name: str, shape: tuple[int, ...], dtype: Any, values: Any = None) -> Any:
        array = super().allocate(name, shape, dtype, values)
        if array.size:
            start = array.ctypes.data
            self._model.areas.add(Area(start, array.nbytes, name, shape=shape))
            if values is None:
                self._unwritten.update(range(start, start + array.nbytes, array.itemsize))
        return array

    def fence(self, scope: str) -> None:
        super().fence(scope)
        self._model.order.fence(self.scheduler.thread, scope)

    def _plain(self, element: Any, address: int, writes: bool) -> None:
        self._model.plain(self.scheduler.thread, address, element.itemsize, writes)
        if writes:
            self._unwritten.discard(address)
        else:
            self._check_written(address)

    def _load(self, element: Any, address: int) -> Any:
        self._check_written(address)
        thread, nbytes = self.scheduler.thread, element.itemsize
        word = self._model.load(thread, address, "relaxed", self._scope, nbytes)
        return np.frombuffer(word.to_bytes(nbytes, "little"), element.dtype)[0]

    def _replace(self, element: Any, address: int, value: Any) -> None:
        self._check_written(address)
        self._atomic_writes += value.tobytes() != element.tobytes()
        if self._atomic_writes > _MOST_ATOMIC_WRITES:
            raise Timeout(
                f"the kernel has made {_MOST_ATOMIC_WRITES} atomic writes, which is all that the "
                "checker keeps; if it has no endless loop, give it less work",
                [locate(self.scheduler.thread, current_stack())],
            )
        word = int.from_bytes(value.tobytes(), "little")
        self._model.update(self.scheduler.thread, address, word, self._scope, element.itemsize)

    def _check_written(self, address: int) -> None:
        if address in self._unwritten and self.first_read_of_garbage is None:
            area = self._model.areas.at_or_before(address)
            assert area is not None
            self.first_read_of_garbage = Race(
                f"{area.describe(address)} is read before anything has written it",
                [locate(self.scheduler.thread, current_stack())],
            )
