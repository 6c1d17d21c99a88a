"""A call's launches, packed once, so that making it costs little beyond the driver's work."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..arrays import Buffer
from ..board import Board
from ..kernels.layout import WORD, Call
from ..kernels.variant import Variant
from ..runtime import Launch
from . import modules
from .blocks import block_threads
from .device import Gpu
from .driver import DriverCall, DriverError, call_all, checked, cu

_OVERLAP_ARCH = 90
_OVERLAP_DRIVER = 12030  # the first that captures overlapping launches into graphs


def variant_of(launch: Launch) -> Variant:
    return launch.variant(block_threads(launch.plan.kernel, launch.message.world))


class Placement(NamedTuple):
    """Where each rank launches, given the caller's streams."""

    callers: list[int]
    launch_on: list[int]
    forks: list[DriverCall]  # from the caller's streams to private ones
    joins: list[DriverCall]  # and back


class PackedLaunch:
    """For every rank driven here. Only the arrays and the streams change from call to call."""

    def __init__(
        self,
        launch: Launch,
        gpus: Sequence[Gpu],
        calls: Sequence[Call],
        reach_of: Callable[[Buffer], int] | None,
        board: Board,
    ) -> None:
        """Without `reach_of`, the regions that `calls` give hold for any array."""
        variant = variant_of(launch)
        self.launch, self._reach_of, self._board = launch, reach_of, board
        self._configs = [_config(gpu, variant, launch.blocks) for gpu in gpus]
        self._words: list[memoryview] = []
        self._pointers: list[Any] = []  # The launches hold only their addresses.
        self._launches: list[DriverCall] = []
        for gpu, call, config in zip(gpus, calls, self._configs, strict=True):
            words = (ctypes.c_int64 * len(call))(*call)
            first = ctypes.addressof(words)
            pointers = (ctypes.c_void_p * len(call))(*range(first, first + len(call) * WORD, WORD))
            self._words.append(memoryview(words).cast("B").cast("q"))
            self._pointers.append(pointers)
            arguments = config, modules.function(gpu, variant), ctypes.addressof(pointers), 0
            self._launches.append(gpu.later(cu.cuLaunchKernelEx, *arguments))
        # What the words and the configs hold now, where that is known.
        self._sends: Sequence[Buffer] | None = None
        self._recvs: Sequence[Buffer] | None = None
        self._placement: Placement | None = None
        self._driver_calls: list[DriverCall] = []

    def run(self, sends: Sequence[Buffer], recvs: Sequence[Buffer], placement: Placement) -> None:
        if sends is not self._sends or recvs is not self._recvs:
            self._write_arrays(sends, recvs)
        if placement is not self._placement:
            self._write_streams(placement)
        try:
            call_all(self._driver_calls)
        except BaseException:
            self._board.abort()  # The ranks already launched must not wait for the rest.
            with suppress(DriverError):
                call_all(placement.joins)
            raise

    def _write_arrays(self, sends: Sequence[Buffer], recvs: Sequence[Buffer]) -> None:
        self._sends, reach_of = None, self._reach_of
        for index, words in enumerate(self._words):
            send, recv = sends[index], recvs[index]
            words[0], words[1] = send.address, recv.address
            if reach_of is not None:
                words[2], words[3] = reach_of(send), reach_of(recv)
        # A remembered call's buffers come again, and keep no array alive.
        if reach_of is None and send.array is None and recv.array is None:
            self._recvs, self._sends = recvs, sends

    def _write_streams(self, placement: Placement) -> None:
        self._placement = None
        for config, stream in zip(self._configs, placement.launch_on, strict=True):
            config.hStream = stream
        self._driver_calls = placement.forks + self._launches + placement.joins
        self._placement = placement


def _config(gpu: Gpu, variant: Variant, blocks: int) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = variant.threads, 1, 1
    config.sharedMemBytes = variant.shared_bytes
    if gpu.arch >= _OVERLAP_ARCH and checked(cu.cuDriverGetVersion()) >= _OVERLAP_DRIVER:
        overlap = cu.CUlaunchAttribute()
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [overlap], 1
    return config
