"""Keeping arrays' memory from being reused while a queued call still needs it."""

import itertools
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from ..buffers.arrays import Arrays, Buffer, Ordering, Stream
from ..util.sizes import MiB
from .device import Gpu
from .driver import LAUNCH_LOCK, beside_any_capture, checked, cu
from .streams import capture_of, is_done, is_legacy, new_event

# Events cost as much as launches, so small arrays share theirs, up to these limits.
MOST_UNMARKED_BYTES = MiB
MOST_UNMARKED_ARRAYS = 64
_TORCH = Ordering.TORCH


class _Batch(NamedTuple):
    number: int
    events: list[Any]  # one for each rank, recorded after the last call that used these
    owners: dict[int, Any]


class Keeper:
    """Torch's allocator is told which stream uses a tensor. Any other memory is held by its owner.

    A Comm's calls run in order, so an event after one call stands for all before it. `keep` and
    `so_far` are called under LAUNCH_LOCK.
    """

    def __init__(self, gpus: Sequence[Gpu], undo: ExitStack) -> None:
        self._gpus, self._undo = gpus, undo
        self._torch = _TorchAllocator()
        self._unmarked: dict[int, Any] = {}  # by id: the owners that no event stands for yet
        self._unmarked_bytes = 0
        self._last_marked: set[int] = set()
        self._batches: deque[_Batch] = deque()
        self._numbers = itertools.count()
        self._spare_events: list[list[Any]] = []
        # The `name` last given to `keep`, for as long as repeating that call would change nothing.
        self.settled: Any = None
        undo.callback(self._clear)

    def keep(
        self, arrays: Arrays, objects: Sequence[Sequence[Any]], streams: Sequence[Stream], name: Any
    ) -> list[_Batch]:
        """For the call just made, with an object for each buffer. Returns what it has let go.

        The caller drops that outside the lock, since freeing memory may wait for the GPU.
        """
        used, last, unmarked = set(), None, self._unmarked
        for which, buffers in enumerate(arrays):
            if buffers is last:  # in place
                continue
            last = buffers
            for index, owner in enumerate(objects[which]):
                buffer = buffers[index]
                if owner is None or not buffer.nbytes:
                    continue
                if is_tensor := buffer.ordering is _TORCH:
                    # The storage, as `x.data = y` would take the memory from the tensor itself.
                    tensor, owner = owner, owner.untyped_storage()
                    # Memory that torch cannot resize is another library's, which it has adopted.
                    if owner.resizable() and self._torch.record(tensor, buffer, streams[index]):
                        continue
                used.add(key := id(owner))
                if key not in unmarked:
                    unmarked[key] = owner
                    self._unmarked_bytes += owner.nbytes() if is_tensor else buffer.nbytes
        due, done = bool(unmarked) and self._is_due(used), []
        self.settled = None
        if not (due or self._batches):
            self.settled = name
        # Under capture, an event would say nothing, and freeing memory would end the capture.
        elif all(map(self._is_plain, self._gpus, streams)):
            done = self._take_done()
            if due:
                self._mark(streams)
        return done

    def _is_due(self, used: set[int]) -> bool:
        if (
            self._unmarked_bytes <= MOST_UNMARKED_BYTES
            and len(self._unmarked) <= MOST_UNMARKED_ARRAYS
        ):
            return False
        # Arrays that come back call after call are the caller's still, so they need no more events.
        return len(used) < len(self._unmarked) or not used <= self._last_marked

    @staticmethod
    def _is_plain(gpu: Gpu, stream: Stream) -> bool:
        with gpu.current():
            return capture_of(stream[0]) is None

    def _mark(self, streams: Sequence[Stream]) -> None:
        events = self._spare_events.pop() if self._spare_events else []
        for index, (gpu, (handle, _)) in enumerate(zip(self._gpus, streams, strict=True)):
            with gpu.current():
                if index == len(events):
                    events.append(new_event(gpu, self._undo))
                checked(cu.cuEventRecord(events[index], handle), "recording an event")
        self._last_marked = set(self._unmarked)
        self._close_batch(events)

    def _close_batch(self, events: list[Any]) -> None:
        self._batches.append(_Batch(next(self._numbers), events, self._unmarked))
        self._unmarked, self._unmarked_bytes = {}, 0

    def _take_done(self) -> list[_Batch]:
        last = -1
        with beside_any_capture():
            for batch in self._batches:
                if batch.events:
                    if not all(map(is_done, batch.events)):
                        break
                    last = batch.number
        return self._take(last)

    def _take(self, last: int) -> list[_Batch]:
        taken = []
        while self._batches and self._batches[0].number <= last:
            taken.append(self._batches.popleft())
            if taken[-1].events:
                self._spare_events.append(taken[-1].events)
        return taken

    def so_far(self) -> int:
        """What to give `release`, once the calls made so far are done."""
        self.settled = None
        self._close_batch([])
        return self._batches[-1].number

    def release(self, last: int) -> None:
        with LAUNCH_LOCK:
            taken = self._take(last)
        taken.clear()

    def _clear(self) -> None:
        self._batches.clear()
        self._unmarked.clear()


class _TorchAllocator:
    """It reuses memory at once on the stream that it was made on, which holding would prevent."""

    def __init__(self) -> None:
        self._streams: dict[tuple[int, int], Any] = {}  # torch's own, which it never destroys
        self._is_native: bool | None = None

    def record(self, tensor: Any, buffer: Buffer, stream: Stream) -> bool:
        """Returns whether the allocator will now keep the memory for that stream."""
        ours = self._streams.get((buffer.device, stream[0]))
        if ours is None and (ours := self._find(buffer, stream)) is None:
            return False
        tensor.record_stream(ours)
        return True

    def _find(self, buffer: Buffer, stream: Stream) -> Any:
        cuda, (handle, given) = sys.modules["torch"].cuda, stream
        if self._is_native is None:  # The others may ignore `record_stream`, or warn of it.
            self._is_native = cuda.get_allocator_backend() == "native"
        if not self._is_native:
            return None
        if is_legacy(handle):
            found = cuda.default_stream(buffer.device)
        elif isinstance(given, cuda.Stream):
            found = given
        elif buffer.current_stream(buffer)[0] == handle:
            found = cuda.current_stream(buffer.device)
        else:
            return None
        # A stream that torch only wraps has its handle for an ID. The allocator would use it when
        # the tensor is freed, by when it may have been destroyed.
        if found.stream_id == handle and not is_legacy(handle):
            return None
        self._streams[buffer.device, handle] = found
        return found
