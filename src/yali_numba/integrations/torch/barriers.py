"""A process group's barriers, on a gloo connection of their own.

Gloo pairs calls by their order. Another thread's collectives on CPU tensors, as those of an
asynchronous checkpoint, may come before a barrier on one rank and after it on another.
"""

import threading
from datetime import timedelta
from typing import Any

from ...util import torch_private as private
from .making import Parts, new_gloo
from .operations import c10d
from .work import Joined


class _Pending(threading.local):
    def __init__(self) -> None:
        self.works: list[Any] = []


class Barriers:
    def __init__(self, parts: Parts) -> None:
        gloo, store = parts.gloo, c10d.PrefixStore("barrier", parts.store)
        self._options = gloo.options
        self.gloo = new_gloo(store, gloo.rank(), gloo.size(), private.timeout_of(gloo.options))
        self._pending = _Pending()
        self._last: Any = None  # the latest barrier's work
        # Or a rank that destroys the group at once could cut off one that is still connecting.
        self.enter(timedelta(0)).wait()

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
        # A negative timeout means none was given. The group's may have changed since set-up.
        opts.timeout = timeout if timeout > timedelta(0) else private.timeout_of(self._options)
        last = self._last = self.gloo.barrier(opts)
        return Joined([*works, last], []) if works else last

    def close(self) -> None:
        """Gloo closes its connections only with its last reference, and this is the only one.

        Dropping that would first wait for a barrier under way, which may never end.
        """
        if self._last is None or self._last.is_completed():
            self.gloo = self._last = None
