"""Launching one call on every rank driven here."""

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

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
_NOTHING = object()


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


class Placement(NamedTuple):
    """Where each rank launches, given the caller's streams."""

    callers: list[int]
    launch_on: list[int]
    forks: list[tuple[CallOrder, int]]  # ranks on their private streams, with the caller's


class Queues:
    """The streams and call order of all ranks driven here."""

    def __init__(
        self, ranks: Sequence[int], gpus: Sequence[Gpu], board: Board, undo: ExitStack
    ) -> None:
        self.orders = [CallOrder(gpu, undo) for gpu in gpus]
        self.profiler: Profiler | None = None
        self.closed = False
        self._ranks, self._board = ranks, board
        # The last call's, if it was a plain one on streams that last.
        self._placement: Placement | None = None
        # Whether a call on that placement is in order with nothing noted, as it is until a wait,
        self._settled = False
        # and the last `stream` argument, if that says all there is to say about the streams.
        self._settled_argument: Any = _NOTHING

    def launch(
        self,
        packed: Sequence[PackedLaunch],
        region_of: Callable[[Buffer], int] | None,
        label: Any,
        sends: Sequence[Buffer],
        recvs: Sequence[Buffer],
        stream: Any,
    ) -> None:
        with LAUNCH_LOCK:
            if self.closed:
                raise CommClosed
            placement = self._placement
            if placement is None or type(stream) is not list or stream != self._settled_argument:
                streams = read_streams(stream, sends, self._ranks)
                if placement is None or not self._goes_on(placement, streams):
                    launch_all = partial(self._launch_all, packed, region_of, sends, recvs)
                    self._launch_in_order(launch_all, streams, label)
                    return
                if type(stream) is list and not any(entry is None for entry in stream):
                    self._settled_argument = stream.copy()
            self._launch_all(packed, region_of, sends, recvs, placement)

    def _goes_on(self, placement: Placement, streams: list[Stream]) -> bool:
        """Whether a call on these streams needs nothing but its launches."""
        if [handle for handle, _ in streams] != placement.callers:
            return False
        if not self._settled and all(map(is_lasting, streams)):
            for order, stream in zip(self.orders, streams, strict=True):
                order.after_plain_launch(stream)
            self._settled = True
        return self._settled

    def _launch_all(
        self,
        packed: Sequence[PackedLaunch],
        region_of: Callable[[Buffer], int] | None,
        sends: Sequence[Buffer],
        recvs: Sequence[Buffer],
        placement: Placement,
    ) -> None:
        _, launch_on, forks = placement
        for order, caller in forks:
            order.fork(caller)
        callers = current = int(cu.cuCtxGetCurrent()[1])
        try:
            # Not strict, which would cost 0.2 us.
            for one, send, recv, handle in zip(packed, sends, recvs, launch_on):  # noqa: B905
                words = one.words
                words[0] = send.address
                words[1] = recv.address
                if one.context != current:
                    current = one.context
                    checked(cu.cuCtxSetCurrent(current))
                if region_of is not None:
                    words[2], words[3] = region_of(send), region_of(recv)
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
            for order, caller in forks:
                order.join(caller)

    def _launch_in_order(
        self, launch_all: Callable[[Placement], None], streams: list[Stream], label: Any
    ) -> None:
        placement = self._find_placement([handle for handle, _ in streams])
        with self.in_order(streams) as plain:
            profiler = self.profiler if plain else None
            with profiler.timing(label, placement.callers) if profiler else nullcontext():
                launch_all(placement)
        if plain and all(map(is_lasting, streams)) and self.profiler is None:
            self._placement, self._settled = placement, True

    @contextmanager
    def in_order(self, streams: Sequence[Stream]) -> Iterator[bool]:
        """Make what is queued on `streams` the ranks' next call. Yields False under capture."""
        self._placement, self._settled, self._settled_argument = None, False, _NOTHING
        for rank, order, (handle, _) in zip(self._ranks, self.orders, streams, strict=True):
            _check_stream(rank, order.gpu, handle)
        plain = []
        for order, stream in zip(self.orders, streams, strict=True):
            with order.gpu.current():
                plain.append(order.before_launch(stream))
        try:
            yield all(plain)
        finally:  # Even after Ctrl-C, the next call must wait for this one.
            for order, stream, is_plain in zip(self.orders, streams, plain, strict=True):
                if is_plain:
                    order.after_plain_launch(stream)

    def _find_placement(self, callers: list[int]) -> Placement:
        """Ranks keep the caller's streams unless those on one GPU would then run in turn.

        If so, all of them fork. One left on a shared stream could hold up another thread's copy,
        and that copy, inside the driver, the next rank's launch.
        """
        placement = Placement(callers, [], [])
        ranks = list(zip(self.orders, callers, strict=True))
        for order, handle in ranks:
            here = [theirs for other, theirs in ranks if other.gpu is order.gpu]
            # The legacy stream takes turns with every blocking stream, and with itself.
            forks = len(here) > 1 and (len(set(here)) < len(here) or any(map(is_legacy, here)))
            if forks:
                placement.forks.append((order, handle))
            placement.launch_on.append(order.private if forks else handle)
        return placement

    def wait(self, gives_up: Callable[[float], bool] = lambda seconds: False) -> None:
        """Poll rather than block in the driver, where Ctrl-C is not heard."""
        events, start = [], time.monotonic()
        with LAUNCH_LOCK:
            self._settled, self._settled_argument = False, _NOTHING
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
            waited = time.monotonic() - start
            if gives_up(waited):
                return
            if waited > _SPIN_SECONDS:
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
