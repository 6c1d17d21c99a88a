"""A group at work: make its calls, and report what became of them."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from ..buffers.own import own_buffer
from ..collectives import Collective, Message
from ..dispatch.overrides import from_arguments
from ..dispatch.plan import NCCL, Plan
from ..errors import CommClosed, YaliError
from ..group.base import barrier
from ..group.join import Membership
from ..protocol.dtypes import Dtype, as_dtype
from ..runtime.base import held_up
from ..util.log import logger
from ..util.waiting import ends_within
from .calls import Calls
from .options import Options, check_timeout
from .startup import Resources, start

_STOPPED = (1,)  # stands in for the board's words once they are gone

# What unclosed Engines leave behind. Releasing it waits for the GPU, which the garbage collector
# must not do: it may run between two ranks' launches, or inside a graph capture.
_orphans: list[Resources] = []
_open: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def log_unseen(failure: YaliError | None) -> None:
    if failure:
        logger.warning("a Comm was closed with a failure that nobody saw: %s", failure)


def _release_orphans() -> None:
    while _orphans:
        _orphans.pop().close()


def _unclosed() -> list[Resources]:
    return [*_orphans, *(engine._resources for engine in _open)]


@atexit.register
def _close_all() -> None:
    """A process that leaves without close() still finishes its calls, so its peers can too."""
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        # It is ending with a traceback, so spare its peers the wait for their timeout.
        for resources in _unclosed():
            resources.runtime.board.abort()
    for engine in list(_open):
        log_unseen(engine.close())
    _release_orphans()


@cache
def _close_with_worker(process: int) -> None:
    """Once per process. A worker of multiprocessing may skip atexit, and would seem killed."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _end_worker, exitpriority=0)


def _end_worker() -> None:
    """One that is seen to fail says no goodbye, so that its peers hear of it at once."""
    error = sys.exception()
    if error.code if isinstance(error, SystemExit) else error:
        for resources in _unclosed():
            resources.lifelines.close(in_good_order=False)
    else:
        _close_all()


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


class Engine:
    def __init__(self, members: Membership, devices: Sequence[Any], options: Options) -> None:
        if all(orphan.runtime.synchronous for orphan in _orphans):
            _release_orphans()  # These wait for no GPU, and may call MPI.
        elif not ends_within(check_timeout(options.timeout), _release_orphans):
            raise held_up(options.timeout)
        self._resources = start(members, devices, options)
        self._group, self.runtime, routes, self._nccl, _, self.why_table = self._resources
        self.calls = Calls(self._group.ranks, self.runtime, routes, self._nccl)
        self._alarm: Sequence[int] = self.runtime.board.words
        self._lock = threading.Lock()
        self._sharing_lock = threading.RLock()
        self._group.alarm = self.runtime.board.failure
        self._finalizer = weakref.finalize(self, _orphans.append, self._resources)
        self._finalizer.atexit = False
        _open.add(self)
        _close_with_worker(os.getpid())

    def call(self, *arguments: Any) -> None:
        """The hot path: `Calls.make`, unless the Comm has failed or is closed."""
        if self._alarm[0]:
            self.check()
        self.calls.make(*arguments)
        if self.runtime.synchronous and self._alarm[0]:
            self.check()

    def barrier(self, stream: Any) -> None:
        """An all-reduce of nothing: our kernels still swap headers. NCCL needs an element."""
        self.check()
        routes, runtime = self.calls.routes, self.runtime
        nothing = Message("allreduce", as_dtype("float32"), 0, self.calls.world)
        nbytes = nothing.dtype.itemsize if routes.plan(nothing, {}).kernel == NCCL else 0
        addresses = runtime.scratch.addresses(nbytes)
        words = [
            own_buffer(address, nbytes, nothing.dtype, device)
            for address, device in zip(addresses, runtime.devices, strict=True)
        ]
        launcher = self.calls.launcher(nothing._replace(nbytes=nbytes), "sum", 0, None)
        launcher((words, words), stream)
        if runtime.synchronous:
            self.check()

    def plan(self, message: Message, **overrides: object) -> Plan:
        self.check_open()
        return self.calls.routes.plan(message, from_arguments(**overrides))

    def warmup(self, specs: Iterable[Collective], dtypes: list[Dtype], ops: list[str]) -> None:
        self.check()
        variants, ops = [], ops or ["sum"]
        for spec in specs:
            for dtype, op in spec.pairs(dtypes, ops):
                message = Message(spec.name, dtype, 0, self.calls.world)
                variants += self.calls.routes.variants(message, op, forced=True)
        self.runtime.load(variants)

    def share(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """Collective: one of the steps in `runtime.registration`."""
        board = self.runtime.board
        with self._sharing_lock:
            self.check_open()
            try:
                # A failure that comes after this look is found by the step's own exchange.
                if board.alarmed:
                    if board.unseen_failure:
                        # If a peer gave up at this very step, its words say more than the board.
                        barrier(self._group, step.__name__)
                    self.check()
                return step(self._group, self.runtime, *arguments)
            except BaseException as error:
                # A refusal leaves the ranks in step. After anything else, the Comm has failed.
                if self._group.broken or not isinstance(error, Exception):
                    self._group.fail(error)
                    if self._group.departed is not None:
                        board.lose(self._group.departed)  # Or our abort would take the blame.
                    if isinstance(error, YaliError):
                        board.fail(error)
                        with suppress(YaliError):
                            board.check()  # The caller is about to see it.
                    board.abort()
                raise

    def check_open(self) -> None:
        if self._alarm is _STOPPED:
            raise CommClosed

    def check(self) -> None:
        with self._lock:
            self.check_open()
            self.runtime.board.check()

    def sync(self) -> None:
        self.check_open()
        try:
            self._nccl.wait()
            self.runtime.sync()
        except KeyboardInterrupt:
            self.abort()
            raise
        self.check()

    def abort(self) -> None:
        # No lock: this is called from other threads and from signal handlers. It also works while
        # close() waits, to cut that short. NCCL's watchdog watches the same alarm.
        self.runtime.board.abort()

    def close(self) -> YaliError | None:
        """Gives a failure that nobody has seen, if there is one."""
        with self._lock:
            if self._alarm is _STOPPED:
                return None
            self._alarm = _STOPPED
        self._finalizer.detach()
        self.calls.forget()
        with self._sharing_lock:
            self._resources.close()
        failure = self.runtime.board.unseen_failure
        self.runtime.board.release()
        return failure
