"""Taking a call's arrays over from their libraries, and handing them back, in stream order."""

from collections.abc import Sequence
from typing import Any

from ..buffers.arrays import ABSENT, LEGACY_STREAM, Arrays, Buffer, Consumer, Ordering
from ..buffers.tensor_keys import SameTensors, listed
from ..collectives import Collective
from ..runtime.launch import Launcher
from .driver import LAUNCH_LOCK, DriverCall, call_all
from .queues import Queues
from .streams import (
    capture_of,
    check_stream,
    green_context_meant,
    is_default,
    is_legacy,
    read_stream,
    stream_entries,
)

_ALIKE = Ordering.NONE, Ordering.TORCH


class Handover:
    """Goes around a whole call, whether our kernels make it, NCCL does, or both in stages."""

    def __init__(self, ranks: Sequence[int], queues: Queues) -> None:
        self._ranks, self._queues, self._keeper = ranks, queues, queues.keeper

    def consumer(self, stream: Any, arrays: Arrays, index: int) -> Consumer:
        """The stream that a rank's call will run on. `arrays` are those read so far."""
        entry = stream_entries(stream, self._ranks)[index]
        handle, capture = self._stream_of(index, entry, arrays[0][index] if arrays else None)
        # Not all producers take the per-thread stream, but it waits for the legacy one.
        told = 1 if is_default(handle) else handle
        return Consumer(told, capture is not None, self._queues.orders[index].gpu.current)

    def _stream_of(self, index: int, entry: Any, send: Buffer | None) -> tuple[int, int | None]:
        """The handle of a rank's stream, and the capture that it is in."""
        if entry is not None:
            handle, _ = read_stream(entry, self._ranks[index])
        else:
            handle, _ = send.current_stream(send) if send else LEGACY_STREAM
        return handle, self._capture_of("stream", index, handle)

    def _capture_of(self, name: str, index: int, handle: int) -> int | None:
        gpu = self._queues.orders[index].gpu
        check_stream(name, self._ranks[index], gpu, handle)
        with gpu.current():
            return capture_of(handle)

    def run(self, spec: Collective, launcher: Launcher, arrays: Arrays, stream: Any) -> None:
        objects = [[buffer.array for buffer in buffers] for buffers in arrays]
        with LAUNCH_LOCK:
            before, after = self._links(spec, arrays, stream) if _have_streams(arrays) else ((), ())
            if before:
                call_all(before)
            launcher(arrays, stream)
            # Only after every launch: a stream that waits for one rank may be another's own.
            if after:
                call_all(after)
            done = self._keeper.keep(arrays, objects, self._queues.streams, None)
        done.clear()

    def run_on_tensors(
        self,
        launcher: Launcher,
        arrays: Arrays,
        stream: Any,
        given: Sequence[Any],
        same: SameTensors | None,
    ) -> None:
        """The hot path, for a remembered call. Torch tensors have one current stream among them."""
        with LAUNCH_LOCK:
            launcher(arrays, stream)
            streams, settled = self._queues.streams, self._keeper.settled
            if settled and settled[0] is streams and settled[1] is same:
                return
            done = self._keeper.keep(arrays, listed(given), streams, same and (streams, same))
        done.clear()

    def _links(
        self, spec: Collective, arrays: Arrays, stream: Any
    ) -> tuple[list[DriverCall], list[DriverCall]]:
        """What makes the call wait for its arrays' own streams, and those wait for the call."""
        before: list[DriverCall] = []
        after: list[DriverCall] = []
        for index, entry in enumerate(stream_entries(stream, self._ranks)):
            send, order = arrays[0][index], self._queues.orders[index]
            for array, buffers in zip(spec.arrays, arrays):  # noqa: B905 - strict= costs 0.2 us
                buffer = buffers[index]
                if not _may_differ(buffer, send, entry) or (buffer is send and array.written):
                    continue
                theirs, _ = buffer.current_stream(buffer)
                ours, capture = self._stream_of(index, entry, send)
                if theirs == ours or (is_legacy(theirs) and is_legacy(ours)):
                    continue
                # No event can cross the edge of a capture. The caller orders a graph's replays.
                if self._capture_of(f"the stream of {array}", index, theirs) == capture:
                    green = green_context_meant(order.gpu, theirs)
                    before += order.link(theirs, [ours], source=green)
                    if entry is None or buffer.ordering is Ordering.NAMED:
                        after += order.link(ours, [theirs], target=green)
        return before, after


def _have_streams(arrays: Arrays) -> bool:
    """False where all are torch tensors, or none has a stream of its own."""
    first = arrays[0][0].ordering
    for buffers in arrays:
        for buffer in buffers:
            if buffer.ordering is not first and buffer is not ABSENT:
                return True
    return first not in _ALIKE


def _may_differ(buffer: Buffer, send: Buffer, entry: Any) -> bool:
    """Whether the array may have a stream to follow, other than the call's."""
    if buffer.ordering is Ordering.NONE:
        return False
    if entry is None:
        return buffer.current_stream is not send.current_stream
    return buffer.ordering is not Ordering.TORCH
