"""The primitives under the checker. The model hears of an access first, and stops a wild one."""

from ...protocol.layout import VECTOR
from ...protocol.variant import Variant
from ..primitives import Pair, Primitives
from .access import ASYNC, current_stack, locate
from .faults import BadAddress
from .model import Model
from .scheduler import CheckedScheduler


class CheckedPrimitives(Primitives):
    def __init__(self, scheduler: CheckedScheduler, model: Model) -> None:
        super().__init__(scheduler)
        self._model = model

    def _global_access(self, address: int, nbytes: int, writes: bool) -> None:
        self._model.plain(self._scheduler.thread, address, nbytes, writes)

    def _shared_access(self, offset: int, nbytes: int, writes: bool) -> None:
        self._model.shared(self._scheduler.thread, offset, nbytes, writes)

    def load(self, address: int, order: str, scope: str) -> int:
        self._scheduler.step()
        thread = self._scheduler.thread
        word = thread.watched[address] = self._model.load(thread, address, order, scope)
        return word

    def store(self, address: int, word: int, order: str, scope: str) -> None:
        self._scheduler.step()
        self._model.store(self._scheduler.thread, address, word, order, scope)
        self._scheduler.word_changed(address)

    def add(self, address: int, word: int, order: str, scope: str) -> None:
        self._scheduler.step()
        self._model.store(self._scheduler.thread, address, word, order, scope, adds=True)
        self._scheduler.word_changed(address)

    def load_pair(self, address: int, order: str, scope: str) -> Pair:
        self._check_pair(address)
        return super().load_pair(address, order, scope)

    def store_pair(self, address: int, pair: Pair, order: str, scope: str) -> None:
        self._check_pair(address)
        super().store_pair(address, pair, order, scope)

    def copy_async(self, variant: Variant, offset: int, address: int, evict_first: bool) -> None:
        self._model.plain(self._scheduler.thread, address, VECTOR, False, ASYNC)
        self._model.shared(self._scheduler.thread, offset, VECTOR, True, ASYNC)
        super().copy_async(variant, offset, address, evict_first)

    def commit_copies(self, variant: Variant) -> None:
        self._model.order.commit_copies(self._scheduler.thread)
        super().commit_copies(variant)

    def wait_for_copies(self, variant: Variant, pending: int) -> None:
        super().wait_for_copies(variant, pending)
        self._model.order.wait_for_copies(self._scheduler.thread, pending)

    def _check_pair(self, address: int) -> None:
        if address % VECTOR:
            where = locate(self._scheduler.thread, current_stack())
            raise BadAddress(f"a pair of words at {address:#x} is misaligned", [where])
