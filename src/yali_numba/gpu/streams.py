"""Streams: reading the caller's, and keeping a rank's calls in order across them."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from ..buffers.arguments import per_rank
from ..buffers.arrays import LEGACY_STREAM, Buffer, Stream, is_handle
from ..runtime.base import held_up
from ..util.waiting import nap
from .device import Gpu
from .driver import DriverCall, beside_any_capture, call_all, checked, cu, current_context
from .green import is_green_on
from .memory import in_context

SPIN_SECONDS = 0.002
NAP_SECONDS = 0.0002
_LEGACY_HANDLES = (0, 1)
_PER_THREAD_HANDLE = 2


def read_streams(given: Any, sends: Sequence[Buffer], ranks: Sequence[int]) -> list[Stream]:
    """Each rank's stream: the one given, or else the current one of its array's framework."""
    if given is None:
        return [send.current_stream(send) for send in sends]
    given = stream_entries(given, ranks)
    try:
        return [(entry.cuda_stream, entry) for entry in given]  # torch's, without the detours
    except AttributeError:
        return [
            send.current_stream(send) if entry is None else read_stream(entry, rank)
            for entry, send, rank in zip(given, sends, ranks, strict=True)
        ]


def stream_entries(given: Any, ranks: Sequence[int]) -> Sequence[Any]:
    """What the `stream` argument gives for each rank. One stream, or None, stands for all."""
    if not isinstance(given, list | tuple):
        return [given] * len(ranks)
    if len(given) != len(ranks):
        per_rank("stream", given, ranks, "stream")
    return given


def read_stream(given: Any, rank: int) -> Stream:
    if hasattr(given, "__cuda_stream__"):
        protocol = given.__cuda_stream__
        return int((protocol() if callable(protocol) else protocol)[1] or 0), given
    for name in ("cuda_stream", "ptr"):
        if hasattr(given, name):
            return int(getattr(given, name)), given
    if isinstance(given, cu.CUstream) or (type(given) is not bool and hasattr(given, "__index__")):
        handle = int(given)
        if handle in _LEGACY_HANDLES:
            return LEGACY_STREAM
        if is_handle(handle):
            return handle, None
        raise ValueError(f"stream of rank {rank} is {handle}, which is not a stream's handle")
    raise TypeError(
        f"stream of rank {rank} is a {type(given).__name__}; pass a handle, a framework's stream "
        "or an object with __cuda_stream__"
    )


def is_legacy(handle: int) -> bool:
    return handle in _LEGACY_HANDLES


def is_default(handle: int) -> bool:
    """Whether this is the legacy or per-thread stream, of which each context has its own."""
    return handle <= _PER_THREAD_HANDLE


def is_lasting(stream: Stream) -> bool:
    """Whether the handle will still name this stream at the next call, on whichever thread."""
    return stream[1] is not None and stream[0] != _PER_THREAD_HANDLE


def check_stream(name: str, rank: int, gpu: Gpu, handle: int) -> None:
    with gpu.current():
        status, context = cu.cuStreamGetCtx(handle)
    if status or not (int(context) == int(gpu.context) or is_green_on(gpu, context)):
        raise ValueError(
            f"{name} of rank {rank} does not belong to GPU {gpu.index}, where the rank runs; "
            "pass one made on that GPU"
        )


def green_context_meant(gpu: Gpu, handle: int) -> int:
    """The current context, if it is green and `handle` is a default stream. Otherwise 0."""
    current = current_context() if is_default(handle) else 0
    return current if current and current != int(gpu.context) and is_green_on(gpu, current) else 0


def identify(handles: Sequence[int]) -> list[tuple[Any, int]] | None:
    """Each stream with its ID which, unlike its handle, no later stream gets. None if unknown."""
    if _PER_THREAD_HANDLE in handles:
        return None
    streams = [cu.CUstream(handle) for handle in handles if not is_legacy(handle)]
    return [(each, checked(cu.cuStreamGetId(each), "looking at a stream")) for each in streams]


def are_unchanged(identified: Sequence[tuple[Any, int]]) -> bool:
    """Whether handles that are live now still name those streams, and none is being captured."""
    for stream, number in identified:
        # In this order, since asking for the ID may end a capture.
        if cu.cuStreamIsCapturing(stream)[1] or cu.cuStreamGetId(stream)[1] != number:
            return False
    return True


def new_stream(gpu: Gpu, undo: ExitStack) -> int:
    """Like `new_event`, this is called in the GPU's context."""
    flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
    stream = int(checked(cu.cuStreamCreate(flags), "making a stream"))
    undo.callback(in_context, gpu, cu.cuStreamDestroy, stream)
    return stream


def new_event(gpu: Gpu, undo: ExitStack) -> Any:
    event = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    undo.callback(in_context, gpu, cu.cuEventDestroy, event)
    return event


def mark_time(gpu: Gpu, stream: int, undo: ExitStack) -> Any:
    """An event that notes the time at which the stream gets this far."""
    with gpu.current():
        event = checked(cu.cuEventCreate(0), "making an event")
        undo.callback(in_context, gpu, cu.cuEventDestroy, event)
        checked(cu.cuEventRecord(event, stream), "recording an event")
    return event


def is_done(event: Any) -> bool:
    with beside_any_capture():
        returned = cu.cuEventQuery(event)
    if returned[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
        return False
    checked(returned, "waiting for the GPU")
    return True


def finish(gpu: Gpu, stream: int, seconds: float) -> None:
    """Wait for a stream of set-up's own. Another library's kernel may keep it from running."""
    with ExitStack() as undo:
        event, start = mark_time(gpu, stream, undo), time.monotonic()
        while not is_done(event):
            if (waited := time.monotonic() - start) > seconds:
                raise held_up(seconds)
            if waited > SPIN_SECONDS:
                nap(NAP_SECONDS)


def capture_of(handle: int) -> int | None:
    """The number of the graph capture that a stream is in, if any."""
    if is_legacy(handle):
        return None
    status, number = checked(cu.cuStreamGetCaptureInfo(handle), "looking at a stream")[:2]
    return int(number) if status else None


class CallOrder:
    """Makes each of one rank's calls wait for the one before, when the stream changes.

    An event marks the last call. Unless it is recorded at once, that waits until it is needed, and
    it then stands for all that the stream was given meanwhile. `before_launch` and `mark` are
    called in the context of the rank's GPU.
    """

    def __init__(self, gpu: Gpu, undo: ExitStack) -> None:
        self.gpu = gpu
        self.orders_replays = False  # whether a captured call waits for the last plain one
        with gpu.current():
            self.private = new_stream(gpu, undo)
            self._last_call, self._link_event = new_event(gpu, undo), new_event(gpu, undo)
        self._unmarked: Stream | None = None  # the last plain call's, until its event is recorded
        self._captured: tuple[int, int] | None = None  # the last captured call's capture and stream

    def is_unmarked_beside(self, handle: int) -> bool:
        """Whether a call on this stream must wait for all of another, and not for one call."""
        return self._unmarked is not None and self._unmarked[0] != handle

    def link(
        self, earlier: int, later: Sequence[int], source: int = 0, target: int = 0
    ) -> list[DriverCall]:
        """What makes the `later` streams wait for all that the `earlier` one then holds.

        `source` and `target` are their contexts, where those are not the primary one.
        """
        event, primary = self._link_event, int(self.gpu.context)
        record = source or primary, cu.cuEventRecord, (event, cu.CUstream(earlier))
        waits = [(cu.CUstream(each), event, 0) for each in later]
        return [record, *((target or primary, cu.cuStreamWaitEvent, wait) for wait in waits)]

    def before_launch(self, stream: Stream) -> bool:
        """Returns whether the call is a plain one, and not being captured."""
        handle = stream[0]
        capture = capture_of(handle)
        other = self._unmarked[0] if self._unmarked and self._unmarked[0] != handle else None
        if capture is None:
            self._captured = None
            if other is not None or self._unmarked is None:
                checked(cu.cuStreamWaitEvent(handle, self.mark(), 0), "waiting for the last call")
            return True
        # The calls within a capture keep their order, whichever streams they use.
        if other is not None and capture_of(other) == capture:
            call_all(self.link(other, [handle]))
        if self._captured and self._captured[0] == capture:
            if self._captured[1] != handle:
                call_all(self.link(self._captured[1], [handle]))
        elif self.orders_replays:  # This becomes a node, which looks at the event at each replay.
            external = cu.CUevent_wait_flags.CU_EVENT_WAIT_EXTERNAL
            checked(cu.cuStreamWaitEvent(handle, self._last_call, external), "capturing a wait")
        self._captured = capture, handle
        return False

    def after_plain_launch(self, stream: Stream, marks: bool) -> None:
        self._unmarked = stream
        if marks:
            with self.gpu.current():
                self.mark()

    def marking(self, handle: int) -> DriverCall:
        """The driver call that records the last call's event on this stream."""
        return self.gpu.later(cu.cuEventRecord, self._last_call, cu.CUstream(handle))

    def mark(self) -> Any:
        """An event that is done once the last plain call is. Its stream is not used after this."""
        if self._unmarked is not None:
            if capture_of(self._unmarked[0]) is not None:
                raise ValueError(
                    "the last call's stream is being captured, so nothing outside the graph can "
                    "wait for that call; call comm.sync() before the capture begins"
                )
            checked(cu.cuEventRecord(self._last_call, self._unmarked[0]), "recording an event")
            self._unmarked = None
        return self._last_call
