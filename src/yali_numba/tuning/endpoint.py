"""What measuring needs from a rank's device, and the emulator's side of it."""

import ctypes
import os
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from ..protocol.dtypes import Dtype

if TYPE_CHECKING:  # It needs the CUDA bindings.
    from .gpu_endpoint import GpuEndpoint

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
ALIGNMENT = 256
# One rank's device and a stream on it. Memory goes by address.
Endpoint: TypeAlias = "CpuEndpoint | GpuEndpoint"


def host_bytes(address: int, nbytes: int) -> Bytes:
    return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(address)), np.uint8)


class CpuEndpoint:
    """An emulated call is over when it returns, so there is no stream and nothing to wait for."""

    stream = None  # as a Comm takes it
    identity = "cpu"  # the same for endpoints that share a device, in whichever process

    def __init__(self) -> None:
        self.hardware: dict[str, Any] = {"name": "CPU emulator"}

    def free_bytes(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def allocate(self, nbytes: int, undo: ExitStack) -> int:
        held = [np.empty(nbytes + ALIGNMENT, np.uint8)]
        undo.callback(held.clear)
        return int(held[0].ctypes.data + -held[0].ctypes.data % ALIGNMENT)

    def array(self, address: int, count: int, dtype: Dtype) -> Any:
        return host_bytes(address, count * dtype.itemsize).view(dtype.numpy)

    def write(self, address: int, data: Bytes) -> None:
        host_bytes(address, data.size)[:] = data

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        ctypes.memset(address, byte, nbytes)

    def read(self, address: int, nbytes: int) -> AbstractContextManager[Bytes]:
        """Lend the bytes as the stream leaves them. Several threads may read at once."""
        return nullcontext(host_bytes(address, nbytes))

    def wait(self) -> None:
        pass

    def mark_time(self, undo: ExitStack) -> float:
        return time.perf_counter()

    def seconds_between(self, start: float, end: float) -> float:
        return end - start

    def begin_capture(self, undo: ExitStack) -> NoReturn:
        raise ValueError("the emulator has no CUDA graphs; time plain calls")

    end_capture = begin_capture
