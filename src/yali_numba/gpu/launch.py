"""A call's launches, packed once, so that making it costs little beyond the driver's work."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from ..arrays import Buffer
from ..kernels.layout import WORD, Call
from ..kernels.variant import Variant
from ..runtime import Launch
from . import modules
from .blocks import block_threads
from .device import Gpu
from .driver import DriverCall, checked, cu

_OVERLAP_ARCH = 90
_OVERLAP_DRIVER = 12030  # the first that captures overlapping launches into graphs


def variant_of(launch: Launch) -> Variant:
    return launch.variant(block_threads(launch.plan.kernel, launch.message.world))


class PackedLaunch:
    """For every rank driven here. Only the arrays and the streams change from call to call."""

    def __init__(
        self,
        launch: Launch,
        gpus: Sequence[Gpu],
        calls: Sequence[Call],
        reach_of: Callable[[Buffer], int] | None,
    ) -> None:
        """Without `reach_of`, the regions that `calls` give hold for any array."""
        variant = variant_of(launch)
        self.launch, self._reach_of = launch, reach_of
        self._configs = [_config(gpu, variant, launch.blocks) for gpu in gpus]
        self._streams: Sequence[int] = ()
        self._words: list[tuple[int, memoryview]] = []
        self._pointers: list[Any] = []  # The driver calls hold only their addresses.
        self._driver_calls: list[DriverCall] = []
        for index, (gpu, call, config) in enumerate(zip(gpus, calls, self._configs, strict=True)):
            words = (ctypes.c_int64 * len(call))(*call)
            first = ctypes.addressof(words)
            pointers = (ctypes.c_void_p * len(call))(*range(first, first + len(call) * WORD, WORD))
            self._words.append((index, memoryview(words).cast("B").cast("q")))
            self._pointers.append(pointers)
            arguments = config, modules.function(gpu, variant), ctypes.addressof(pointers), 0
            self._driver_calls.append(gpu.later(cu.cuLaunchKernelEx, *arguments))

    def aim(
        self, sends: Sequence[Buffer], recvs: Sequence[Buffer], streams: Sequence[int]
    ) -> Sequence[DriverCall]:
        """The launches for these arrays and streams. They hold until the next `aim`."""
        reach_of = self._reach_of
        for index, words in self._words:  # zip() would take longer than the loop's body.
            words[0] = sends[index].address
            words[1] = recvs[index].address
            if reach_of is not None:
                words[2], words[3] = reach_of(sends[index]), reach_of(recvs[index])
        if streams is not self._streams:
            self._streams = ()  # Ctrl-C may come between two ranks.
            for config, stream in zip(self._configs, streams, strict=True):
                config.hStream = stream
            self._streams = streams
        return self._driver_calls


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
