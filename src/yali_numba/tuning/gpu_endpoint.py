"""An endpoint on a GPU, on the driver alone: no array framework is needed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from queue import SimpleQueue
from typing import Any

from ..buffers.arrays import READERS
from ..buffers.exported import GpuArray
from ..gpu import memory, streams
from ..gpu.device import Gpu, open_gpu
from ..gpu.driver import cu, driver_version
from ..protocol.dtypes import Dtype
from .endpoint import Bytes, host_bytes
from .patterns import CHUNK_BYTES, READING_THREADS


class DeviceArray(GpuArray):
    """A view of an arena. It is described once, since that costs more than the launch we time."""

    def __init__(self, address: int, count: int, dtype: Dtype, device: int) -> None:
        super().__init__(address, (count,), dtype, device)
        self.buffer = replace(self._read(), array=None)  # It owns no memory to keep alive.


READERS[DeviceArray] = attrgetter("buffer")


class GpuEndpoint:
    def __init__(self, index: int, undo: ExitStack, *, beside: "GpuEndpoint | None" = None) -> None:
        """Endpoints of one process read in turn, so one `beside` another borrows its buffers."""
        self.gpu: Gpu = open_gpu(index)
        self.identity = self.gpu.uuid
        self.hardware: dict[str, Any] = {
            "name": self.gpu.name,
            "arch": f"sm_{self.gpu.arch}",
            "multiprocessors": self.gpu.capacity.multiprocessors,
            "driver": driver_version(),
        }
        with self.gpu.current():
            self.cuda_stream = streams.new_stream(self.gpu, undo)
        self.stream = self  # A Comm takes any object with a `cuda_stream`.
        self._capturing = False
        self._staging: SimpleQueue[int] = beside._staging if beside else SimpleQueue()

    def prepare_to_read(self, undo: ExitStack) -> None:
        pinned = self.allocate_pinned(READING_THREADS * CHUNK_BYTES, undo)
        for thread in range(READING_THREADS):
            self._staging.put(pinned + thread * CHUNK_BYTES)

    def free_bytes(self) -> int:
        return int(self.gpu.call(cu.cuMemGetInfo)[0])

    def allocate(self, nbytes: int, undo: ExitStack) -> int:
        return memory.allocate(self.gpu, nbytes, undo)

    def allocate_pinned(self, nbytes: int, undo: ExitStack) -> int:
        address = int(self.gpu.call(cu.cuMemHostAlloc, nbytes, cu.CU_MEMHOSTALLOC_PORTABLE))
        undo.callback(memory.in_context, self.gpu, cu.cuMemFreeHost, address)
        return address

    def array(self, address: int, count: int, dtype: Dtype) -> Any:
        return DeviceArray(address, count, dtype, self.gpu.index)

    def write(self, address: int, data: Bytes) -> None:
        # From pageable memory the driver takes its own copy before it returns.
        self.gpu.call(cu.cuMemcpyHtoDAsync, address, data.ctypes.data, data.size, self.cuda_stream)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self.gpu.call(cu.cuMemcpyAsync, target, source, nbytes, self.cuda_stream)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self.gpu.call(cu.cuMemsetD8Async, address, byte, nbytes, self.cuda_stream)

    @contextmanager
    def read(self, address: int, nbytes: int) -> Iterator[Bytes]:
        pinned = self._staging.get()
        try:
            self.copy(pinned, address, nbytes)
            self.wait()
            yield host_bytes(pinned, nbytes)
        finally:
            self._staging.put(pinned)

    def wait(self) -> None:
        self.gpu.call(cu.cuStreamSynchronize, self.cuda_stream)

    def mark_time(self, undo: ExitStack) -> Any:
        return streams.mark_time(self.gpu, self.cuda_stream, undo)

    def seconds_between(self, start: Any, end: Any) -> float:
        return float(self.gpu.call(cu.cuEventElapsedTime, start, end)) / 1e3

    def begin_capture(self, undo: ExitStack) -> None:
        # Relaxed, because every rank's stream is captured at once, from this one thread.
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        undo.callback(self._abandon_capture)
        self.gpu.call(cu.cuStreamBeginCapture, self.cuda_stream, relaxed)
        self._capturing = True

    def end_capture(self, undo: ExitStack) -> Callable[[], object]:
        self._capturing = False
        graph = self.gpu.call(cu.cuStreamEndCapture, self.cuda_stream)
        undo.callback(memory.in_context, self.gpu, cu.cuGraphDestroy, graph)
        executable = self.gpu.call(cu.cuGraphInstantiate, graph, 0)
        undo.callback(memory.in_context, self.gpu, cu.cuGraphExecDestroy, executable)
        # Left to the first replay, this might block while another rank's kernels wait for ours.
        self.gpu.call(cu.cuGraphUpload, executable, self.cuda_stream)
        return partial(self.gpu.call, cu.cuGraphLaunch, executable, self.cuda_stream)

    def _abandon_capture(self) -> None:
        if self._capturing:
            self._capturing = False
            memory.in_context(self.gpu, cu.cuStreamEndCapture, self.cuda_stream)
