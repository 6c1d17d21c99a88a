"""A process group's barriers, on a gloo connection of their own.

Gloo pairs calls by their order. Another thread's collectives on CPU tensors, as those of an
asynchronous checkpoint, may come before a barrier on one rank and after it on another.
"""

import threading
from datetime import timedelta
from typing import Any

from .making import Parts, new_gloo
from .operations import c10d
from .work import Joined


class _Pending(threading.local):
    def __init__(self) -> None:
        self.works: list[Any] = []


class Barriers:
    def __init__(self, parts: Parts) -> None:
        self._options, store = parts.gloo.options, c10d.PrefixStore("barrier", parts.store)
        self.gloo = new_gloo(store, parts.gloo.rank(), parts.gloo.size(), self._options._timeout)
        self._pending = _Pending()
        self._last: Any = None  # barrier

    def follow(self, work: Any) -> None:
        """Have this thread's next barrier wait for a call on gloo, if it is an asynchronous one."""
        works = self._pending.works
        while works and works[0].is_completed():
            del works[0]
        if work is not None:
            works.append(work)

    def enter(self, timeout: timedelta) -> Any:
        works, self._pending.works = self._pending.works, []
        opts = c10d.BarrierOptions()
        # Unset, it is below 0. The group's own may have changed since this connection was made.
        opts.timeout = timeout if timeout > timedelta(0) else self._options._timeout
        last = self._last = self.gloo.barrier(opts)
        return Joined([*works, last], []) if works else last

    def close(self) -> None:
        """Gloo closes its connections only with its last reference, and this is the only one.

        Dropping that would first wait for a barrier under way, which may never end.
        """
        if self._last is None or self._last.is_completed():
            self.gloo = self._last = None
