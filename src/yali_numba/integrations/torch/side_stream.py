"""The stream on which a process group's asynchronous collectives run, beside the caller's.

As with NCCL they all share one, whichever route they take, so they run in the order of the calls.
A job may count on that, and wait for the last alone.
"""

from collections.abc import Callable
from typing import Any

import torch

# torch's public stream functions take microseconds each, which adds up to more than a launch.
from ...util import torch_private as private


class SideStream:
    def __init__(self, index: int) -> None:
        self.index = index
        self.stream: Any = torch.cuda.Stream(index, priority=-1)  # type: ignore[no-untyped-call]
        self._ours = _naming(self.stream)
        self._known: dict[int, tuple[Any, dict[str, int]]] = {}  # the callers' streams, by handle
        self._is_ahead = False  # whether a synchronous call must first wait for this stream

    def _current(self) -> tuple[Any, dict[str, int]]:
        handle = private.cuda_getCurrentRawStream(self.index)
        known = self._known.get(handle)
        if known is None:
            stream = torch.cuda.current_stream(self.index)
            known = self._known[handle] = stream, _naming(stream)
        return known

    def run(self, body: Callable[..., None], *arguments: Any) -> Any:
        """Queue `body` here, after what the current stream holds. Returns an event for its end."""
        current, theirs = self._current()
        event = private.CudaEventBase()
        event.record(current)
        event.wait(self.stream)
        self._is_ahead = True
        device = private.cuda_exchangeDevice(self.index)  # Setting a stream also sets the device.
        try:
            private.cuda_setStream(**self._ours)
            body(*arguments)
        finally:
            private.cuda_setStream(**theirs)
            private.cuda_maybeExchangeDevice(device)
        event.record(self.stream)
        return event

    def wait(self, event: Any) -> None:
        """Make the current stream wait for an event."""
        event.wait(self._current()[0])

    def before_other_call(self) -> None:
        """Make the current stream wait for this one, copies included, before a call runs there."""
        if not self._is_ahead:
            return
        with torch.cuda.device(self.index):
            is_captured = torch.cuda.is_current_stream_capturing()
            with torch.cuda.stream(self.stream):
                if torch.cuda.is_current_stream_capturing() != is_captured:
                    return  # No wait can cross the edge of a graph's capture.
        self._current()[0].wait_stream(self.stream)
        self._is_ahead = False


def _naming(stream: Any) -> dict[str, int]:
    return {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
