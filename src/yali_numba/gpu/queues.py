"""Putting a call on the streams of every rank driven here, in order with the calls before it."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from ..buffers.arrays import Arrays, Stream
from ..errors import CommClosed
from ..runtime.launch import Launcher
from ..util.waiting import nap
from .device import Gpu
from .driver import LAUNCH_LOCK, DriverCall, call_all, current_context
from .green import rooms_of
from .keeper import Keeper
from .launch import PackedLaunch, Placement
from .profile import Profiler
from .streams import (
    NAP_SECONDS,
    SPIN_SECONDS,
    CallOrder,
    are_unchanged,
    check_stream,
    green_context_meant,
    identify,
    is_default,
    is_done,
    is_lasting,
    is_legacy,
    read_streams,
)

MARKED_CALLS = 64  # in a row on the same streams, at first
_GROWTH = 16


class Queues:
    """The streams and call order of all ranks driven here.

    A call on another stream waits for an event that is recorded after the last call, which "marks"
    it. Marking every call costs the host and the GPU time, and most programs keep to one stream. So
    marking stops after a row of calls on the same streams. If the stream changes after that, the
    call must wait for everything on the old stream, and the next row is made longer.

    A "plain" call is one that is not being captured into a graph.
    """

    def __init__(self, ranks: Sequence[int], gpus: Sequence[Gpu], undo: ExitStack) -> None:
        self.orders = [CallOrder(gpu, undo) for gpu in gpus]
        self.keeper = Keeper(gpus, undo)
        self.profiler: Profiler | None = None
        # The last call's streams: the same list object for as long as they do not change. A stream
        # may hold an array alive, so `wait` drops the list.
        self.streams: Sequence[Stream] = []
        self._closed = False
        self._ranks = ranks
        # Where the last call launched, if the next plain call may reuse that as it is.
        self._placement: Placement | None = None
        # The IDs of that placement's streams, if its driver calls include the marking.
        self._identified: list[tuple[Any, int]] | None = None
        # If not: whether each CallOrder knows the unmarked call's stream. `wait` clears this.
        self._noted = False
        # A `stream` argument that is known to give that placement's handles.
        self._same_streams: list[Any] | int | None = None
        # The last call's context if it used a default stream, since each context has its own.
        self._context: int | None = None
        self._row_handles: list[int] = []  # those of the last plain call
        self._row_length = self._marks_left = MARKED_CALLS
        self._orders_replays = False
        self._labels = itertools.count(2, 2)

    def order_replays(self) -> None:
        """Make graphs captured from now on wait, at each replay, for the plain calls before it."""
        self._orders_replays = True
        for order in self.orders:
            order.orders_replays = True

    def launcher(self, packed: PackedLaunch) -> Launcher:
        def launch(arrays: Arrays, stream: Any) -> None:
            with LAUNCH_LOCK:
                placement, same = self._placement, self._same_streams
                if (
                    placement is None
                    or same is None
                    or type(stream) is not type(same)
                    or stream != same
                    or (self._identified and not are_unchanged(self._identified))
                ):
                    if self._closed:
                        raise CommClosed
                    streams = read_streams(stream, arrays[0], self._ranks)
                    if placement is None or not self._needs_no_ordering(placement, streams):
                        self._launch_in_order(packed, arrays, streams)
                        return
                    if stream is not None and self._context is None:
                        self._note_argument(stream)
                packed.run(arrays, placement)
                if self._marks_left:
                    self._count_marked_call()

        return launch

    def _note_argument(self, stream: Any) -> None:
        if type(stream) is int:
            self._same_streams = stream
        elif type(stream) is list and not any(entry is None for entry in stream):
            self._same_streams = stream.copy()

    def _count_marked_call(self) -> None:
        self._marks_left -= 1
        if not self._marks_left:
            self._same_streams = None  # The next call then looks for a placement without marks.

    def _must_mark(self, streams: Sequence[Stream]) -> bool:
        return self._marks_left > 0 or self._orders_replays or not all(map(is_lasting, streams))

    def _needs_no_ordering(self, placement: Placement, streams: list[Stream]) -> bool:
        """Whether a call on these streams needs nothing but that placement's driver calls."""
        if [handle for handle, _ in streams] != placement.callers:
            return False
        if self._context is not None and self._context != current_context():
            return False
        if self._identified is not None:
            self.streams = self.streams or streams
            return self._must_mark(streams) and are_unchanged(self._identified)
        if not self._noted and not self._must_mark(streams):
            for order, stream in zip(self.orders, streams, strict=True):
                order.after_plain_launch(stream, marks=False)
            self.streams, self._noted = streams, True
        return self._noted

    def _launch_in_order(self, packed: PackedLaunch, arrays: Arrays, streams: list[Stream]) -> None:
        handles = [handle for handle, _ in streams]
        with self.in_order(streams) as plain:
            placement = self.find_placement(handles)
            profiler = self.profiler if plain else None
            # Plain calls take turns, so they can all have one label.
            with (
                profiler.timing(packed.launch, handles) if profiler else nullcontext(),
                nullcontext() if plain else packed.labelled(next(self._labels)),
            ):
                packed.run(arrays, placement)
        if not plain or self.profiler is not None or self._bridges(handles)[0]:
            return
        self._context = current_context() if any(map(is_default, handles)) else None
        if not self._must_mark(streams):
            self._placement, self._noted = placement, True
        elif (identified := identify(handles)) is not None:
            marks = list(map(CallOrder.marking, self.orders, handles))
            self._identified = identified
            self._placement = placement._replace(joins=placement.joins + marks)

    @contextmanager
    def in_order(self, streams: Sequence[Stream]) -> Iterator[bool]:
        """Make what is queued on `streams` the ranks' next call. Yields False under capture."""
        self._placement = self._identified = self._same_streams = None
        self.streams, self._noted = streams, False
        handles, plain = [handle for handle, _ in streams], []
        for rank, order, handle in zip(self._ranks, self.orders, handles, strict=True):
            check_stream("stream", rank, order.gpu, handle)
        into_primary, back = self._bridges(handles)
        if into_primary:
            call_all(into_primary)
        waits_for_more = any(
            order.is_unmarked_beside(handle)
            for order, handle in zip(self.orders, handles, strict=True)
        )
        for order, stream in zip(self.orders, streams, strict=True):
            with order.gpu.current():
                plain.append(order.before_launch(stream))
        if all(plain) and handles != self._row_handles:
            self._row_length *= _GROWTH if waits_for_more else 1
            self._row_handles, self._marks_left = handles, self._row_length
        elif self._marks_left:
            self._count_marked_call()
        try:
            yield all(plain)
        finally:  # Even after Ctrl-C, the next call must wait for this one.
            marks = self._must_mark(streams)
            for order, stream, is_plain in zip(self.orders, streams, plain, strict=True):
                if is_plain:
                    order.after_plain_launch(stream, marks)
            if back:
                call_all(back)

    def _bridges(self, handles: Sequence[int]) -> tuple[list[DriverCall], list[DriverCall]]:
        """Waits, before and after a call, between a green context's default stream and ours."""
        into_primary, back = [], []
        for order, handle in zip(self.orders, handles, strict=True):
            if green := green_context_meant(order.gpu, handle):
                into_primary += order.link(handle, [handle], source=green)
                back += order.link(handle, [handle], target=green)
        return into_primary, back

    def find_placement(self, callers: list[int]) -> Placement:
        """Ranks keep the caller's streams unless those on one GPU would then run in turn.

        If so, all of them fork. One left on a shared stream could hold up another thread's copy,
        and that copy, inside the driver, the next rank's launch.
        """
        placement = Placement(callers, [], [], [], [])
        ranks = list(zip(self.orders, callers, strict=True))
        forking: dict[tuple[Gpu, int], list[CallOrder]] = {}
        for order, handle in ranks:
            here = [theirs for other, theirs in ranks if other.gpu is order.gpu]
            # The legacy stream takes turns with every blocking stream, and with itself.
            forks = len(here) > 1 and (len(set(here)) < len(here) or any(map(is_legacy, here)))
            if forks:
                forking.setdefault((order.gpu, handle), []).append(order)
                placement.joins.extend(order.link(order.private, [handle]))
            placement.launch_on.append(order.private if forks else handle)
        for (_, handle), orders in forking.items():
            placement.forks.extend(orders[0].link(handle, [order.private for order in orders]))
        placement.rooms.extend(rooms_of([order.gpu for order in self.orders], placement.launch_on))
        return placement

    def wait(self, gives_up: Callable[[float], bool] = lambda seconds: False) -> None:
        """Poll rather than block in the driver, where Ctrl-C is not heard."""
        events, start = [], time.monotonic()
        with LAUNCH_LOCK:
            self.streams, self._noted, self._same_streams = [], False, None
            for order in () if self._closed else self.orders:
                with order.gpu.current():
                    events.append(order.mark())
            held = self.keeper.so_far()
        while events:
            with LAUNCH_LOCK:  # Another thread may close the Comm, which destroys the events.
                if self._closed:
                    return
                if is_done(events[-1]):
                    events.pop()
                    continue
            waited = time.monotonic() - start
            if gives_up(waited):
                return
            if waited > SPIN_SECONDS:
                nap(NAP_SECONDS)
        self.keeper.release(held)
        if self.profiler is not None:
            with LAUNCH_LOCK:
                self.profiler.report()

    def close(self) -> None:
        """Refuse every later call. The caller holds LAUNCH_LOCK."""
        self._closed, self._placement = True, None
