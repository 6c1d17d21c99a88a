"""One machine's ranks at work: check a call, plan it, launch it, and report what became of it."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from . import sharing
from .caller import Caller
from .dispatch.overrides import from_arguments
from .dispatch.plan import Plan
from .dispatch.table import Message
from .dtypes import Dtype, check_reducible
from .errors import CommClosed, YaliError
from .group.base import Group, barrier
from .kernels.variant import KERNELS, REDUCING
from .log import logger
from .runtime import Launch, Launcher, Runtime
from .startup import Options, start

_STOPPED = (1,)  # stands in for the board's words once they are gone

# What unclosed Engines leave behind. Releasing it waits for the GPU, which the garbage collector
# must not do: it may run between two ranks' launches, or inside a graph capture.
_orphans: list[tuple[Runtime, Group]] = []
_open: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def _release(runtime: Runtime, group: Group) -> None:
    try:
        runtime.close()
    finally:
        group.close()


def _release_orphans() -> None:
    while _orphans:
        _release(*_orphans.pop())


def program_crashed() -> bool:
    """At exit: whether the program is ending with a traceback."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


@atexit.register
def _close_all() -> None:
    """A process that leaves without close() still finishes its calls, so its peers can too."""
    if program_crashed():  # Spare its peers the wait for their timeout.
        for runtime in [orphan[0] for orphan in _orphans] + [engine.runtime for engine in _open]:
            runtime.board.abort()
    for engine in list(_open):
        engine.close()
    _release_orphans()


def _disown() -> None:
    """A forked child must not use, fail, close or wait for what its parent still uses."""
    for engine in _open:
        engine._finalizer.detach()
        engine._alarm, engine._lock = _STOPPED, threading.Lock()
        engine.runtime.board.release()
    _open.clear()
    _orphans.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


class Engine(Caller):
    def __init__(self, group: Group, devices: Sequence[Any], options: Options) -> None:
        _release_orphans()
        self.group = group
        runtime, self.chooser = start(group, devices, options)
        super().__init__(group.ranks, group.world_size, runtime)
        self._alarm: Sequence[int] = self.runtime.board.words
        self._failure: YaliError | None = None
        self._lock = threading.Lock()
        self._sharing_lock = threading.RLock()
        group.alarm = self.runtime.board.failure
        self._finalizer = weakref.finalize(self, _orphans.append, (self.runtime, group))
        self._finalizer.atexit = False
        _open.add(self)

    def call(
        self, collective: str, send: Any, recv: Any, op: Any, root: Any, stream: Any, plan: Any
    ) -> None:
        """The hot path. `recv` is `send` itself when in place."""
        if self._alarm[0]:
            self.check()
        launcher, sends, recvs = self._resolve(collective, send, recv, op, root, plan)
        launcher(sends, recvs, stream)
        if self.runtime.synchronous and self._alarm[0]:
            self.check()

    def _prepare(self, launch: Launch) -> Launcher:
        return self.runtime.prepare(launch)

    def plan(self, message: Message, **overrides: object) -> Plan:
        self.check_open()
        if message.collective in REDUCING:
            check_reducible(message.dtype)
        return self.chooser.choose(message, from_arguments(**overrides))

    def warmup(self, collectives: Iterable[str], dtypes: list[Dtype], ops: list[str]) -> None:
        self.check()
        launches = []
        for collective in collectives:
            for dtype in dtypes:
                message = Message(collective, dtype, 0, self.world)
                for kernel in KERNELS:
                    plan = self.plan(message, kernel=kernel, lanes=1, ctas_per_lane=1)
                    for op in ops if collective in REDUCING else [None]:
                        launches.append(Launch(message, op, 0, plan))
        self.runtime.load(launches)

    def empty(self, shape: Any, dtype: Any) -> Any:
        return self._share(sharing.empty, shape, dtype)

    def register(self, array: Any) -> None:
        self._share(sharing.register, array)

    def unregister(self, array: Any) -> None:
        self._share(sharing.unregister, array)

    def _share(self, step: Callable[..., Any], *arguments: Any) -> Any:
        with self._sharing_lock:
            self.check_open()
            try:
                if self._alarm[0] and self._failure is None:
                    # If a peer gave up at this very step, its own words say more than the board.
                    barrier(self.group, step.__name__)
                self.check()
                return step(self.group, self.runtime, *arguments)
            except BaseException as error:
                # A refusal leaves the ranks in step. After anything else, the Comm has failed.
                if self.group.broken or not isinstance(error, Exception):
                    if isinstance(error, YaliError) and self._failure is None:
                        self._failure = type(error)(*error.args)
                    self.group.fail(error)
                    self.abort()
                raise

    def check_open(self) -> None:
        if self._alarm is _STOPPED:
            raise CommClosed

    def check(self) -> None:
        with self._lock:
            self.check_open()
            if self._failure is None and self._alarm[0]:
                self._failure = self.runtime.board.diagnose()
        if self._failure is not None:
            raise type(self._failure)(*self._failure.args)

    def sync(self) -> None:
        self.check_open()
        try:
            self.runtime.sync()
        except KeyboardInterrupt:
            self.abort()
            raise
        self.check()

    def abort(self) -> None:
        # No lock: this is called from other threads and from signal handlers. It also works while
        # close() waits, to cut that short.
        self.runtime.board.abort()

    def close(self) -> None:
        with self._lock:
            if self._alarm is _STOPPED:
                return
            self._alarm = _STOPPED
        self._finalizer.detach()
        self._forget_calls()
        with self._sharing_lock:
            _release(self.runtime, self.group)
        board = self.runtime.board
        if board.alarmed and self._failure is None and not board.aborted_here:
            logger.warning("a Comm was closed with a failure that nobody saw: %s", board.diagnose())
        board.release()
