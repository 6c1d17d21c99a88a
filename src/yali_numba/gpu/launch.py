"""Launching one call on every rank driven here."""

import ctypes
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from ..arrays import Buffer, Stream
from ..board import Board
from ..errors import CommClosed
from ..kernels.layout import WORD, Call
from ..kernels.variant import Variant
from . import modules
from .device import Gpu
from .driver import LAUNCH_LOCK, checked, cu
from .profile import Profiler
from .streams import CallOrder, is_done, is_lasting, is_legacy, read_streams

_OVERLAP_ARCH = 90
_OVERLAP_DRIVER = 12030  # the first that captures overlapping launches into graphs
_SPIN_SECONDS = 0.002
_NAP_SECONDS = 0.0002


class PackedLaunch:
    """One rank's launch, packed once. A call changes only the arrays and the stream."""

    __slots__ = ("_keep", "config", "context", "function", "parameters", "stream", "words")

    def __init__(self, gpu: Gpu, variant: Variant, blocks: int, call: Call) -> None:
        self.context = int(gpu.context)
        self.function = modules.function(gpu, variant)
        values = (ctypes.c_int64 * len(call))(*call)
        first = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * len(call))(*range(first, first + len(call) * WORD, WORD))
        self.words = memoryview(values).cast("B").cast("q")
        self.parameters = ctypes.addressof(pointers)
        self._keep = pointers

        config = self.config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = variant.threads, 1, 1
        config.sharedMemBytes = variant.shared_bytes
        config.hStream = self.stream = 0
        if gpu.arch >= _OVERLAP_ARCH and checked(cu.cuDriverGetVersion()) >= _OVERLAP_DRIVER:
            overlap = cu.CUlaunchAttribute()
            overlap.id = (
                cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1


class Queues:
    """The streams and call order of all ranks driven here."""

    def __init__(
        self, ranks: Sequence[int], gpus: Sequence[Gpu], board: Board, undo: ExitStack
    ) -> None:
        self.orders = [CallOrder(gpu, undo) for gpu in gpus]
        self.profiler: Profiler | None = None
        self.closed = False
        self._ranks, self._gpus, self._board = ranks, gpus, board
        # The last call's handles, if a call on the same ones needs nothing but its launches.
        self._settled: list[int] | None = None

    def launch(
        self,
        packed: Sequence[PackedLaunch],
        region_of: Callable[[Buffer], int] | None,
        label: Any,
        sends: Sequence[Buffer],
        recvs: Sequence[Buffer],
        stream: Any,
    ) -> None:
        streams = read_streams(stream, sends, self._ranks)
        handles = [entry[0] for entry in streams]
        with LAUNCH_LOCK:
            if self.closed:
                raise CommClosed("this Comm is closed; make a new one")
            for one, send, recv in zip(packed, sends, recvs):  # noqa: B905 - strict= costs 0.2 us
                words = one.words
                words[0], words[1] = send.address, recv.address
                if region_of is not None:
                    words[2], words[3] = region_of(send), region_of(recv)
            if handles == self._settled:
                self._launch_all(packed, handles)
            else:
                self._launch_in_order(packed, streams, label)

    def _launch_all(self, packed: Sequence[PackedLaunch], handles: Sequence[int]) -> None:
        callers = current = int(cu.cuCtxGetCurrent()[1])
        try:
            for one, handle in zip(packed, handles):  # noqa: B905
                if one.context != current:
                    current = one.context
                    checked(cu.cuCtxSetCurrent(current))
                if one.stream != handle:
                    one.config.hStream = one.stream = handle
                returned = cu.cuLaunchKernelEx(one.config, one.function, one.parameters, 0)
                if returned[0]:
                    checked(returned, "launching a kernel")
        except BaseException:
            self._board.abort()  # The ranks already launched must not wait for the rest.
            raise
        finally:
            if current != callers:
                cu.cuCtxSetCurrent(callers)

    def _launch_in_order(
        self, packed: Sequence[PackedLaunch], callers: list[Stream], label: Any
    ) -> None:
        self._settled = None
        for rank, gpu, (handle, _) in zip(self._ranks, self._gpus, callers, strict=True):
            _check_stream(rank, gpu, handle)
        forks = self._must_fork([handle for handle, _ in callers])
        streams = [(order.private, order) for order in self.orders] if forks else callers
        ranks = list(zip(self.orders, callers, streams, strict=True))

        plain = []
        for order, caller, stream in ranks:
            with order.gpu.current():
                if forks:
                    order.link(caller[0], stream[0])
                plain.append(order.before_launch(stream))
        handles = [handle for handle, _ in streams]
        if self.profiler is not None and all(plain):
            with self.profiler.timing(label, handles):
                self._launch_all(packed, handles)
        else:
            self._launch_all(packed, handles)
        for (order, caller, stream), is_plain in zip(ranks, plain, strict=True):
            with order.gpu.current():
                if is_plain:
                    order.after_plain_launch(stream)
                if forks:
                    order.link(stream[0], caller[0])
        if not forks and all(plain) and all(map(is_lasting, streams)) and self.profiler is None:
            self._settled = handles

    def _must_fork(self, handles: Sequence[int]) -> bool:
        """Whether ranks on one GPU would run in turn, each waiting for the next."""
        places = list(zip(self._gpus, handles, strict=True))
        # The legacy stream also takes turns with every blocking stream.
        return len(set(places)) < len(places) or any(
            is_legacy(handle) and self._gpus.count(gpu) > 1 for gpu, handle in places
        )

    def wait(self) -> None:
        """Poll rather than block in the driver, where Ctrl-C is not heard."""
        events, start = [], time.monotonic()
        with LAUNCH_LOCK:
            for order in () if self.closed else self.orders:
                with order.gpu.current():
                    events.append(order.mark())
        while events:
            with LAUNCH_LOCK:  # Another thread may close the Comm, which destroys the events.
                if self.closed:
                    return
                if is_done(events[-1]):
                    events.pop()
                    continue
            if time.monotonic() - start > _SPIN_SECONDS:
                time.sleep(_NAP_SECONDS)
        if self.profiler is not None:
            with LAUNCH_LOCK:
                self.profiler.report()


def _check_stream(rank: int, gpu: Gpu, handle: int) -> None:
    with gpu.current():
        status, context = cu.cuStreamGetCtx(handle)
    if status or int(context) != int(gpu.context):
        raise ValueError(
            f"stream of rank {rank} does not belong to GPU {gpu.index}, where the rank runs; "
            "pass one made on that GPU"
        )
