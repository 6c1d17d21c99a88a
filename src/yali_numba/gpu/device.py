"""One GPU: what it is, and its context."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import YaliError
from ..util import torch_private as private
from .blocks import Capacity
from .driver import DriverCall, checked, cu, device_count

OLDEST_ARCH = 75


class Gpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self.handle = checked(cu.cuDeviceGet(index))
        self.name = checked(cu.cuDeviceGetName(256, self.handle)).split(b"\0")[0].decode()
        self.uuid = bytes(checked(cu.cuDeviceGetUuid(self.handle)).bytes).hex()
        self.arch = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR")
        self.arch += self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.capacity = Capacity(
            multiprocessors=self.attribute("MULTIPROCESSOR_COUNT"),
            threads=self.attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
            blocks=self.attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
            registers=self.attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
            shared_bytes=self.attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        )
        self._context: Any = None

    def attribute(self, name: str) -> int:
        which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(cu.cuDeviceGetAttribute(which, self.handle)))

    @property
    def context(self) -> Any:
        """The primary context, which the frameworks use too. Like them, we keep it until exit."""
        if self._context is None:
            retained = cu.cuDevicePrimaryCtxRetain(self.handle)
            self._context = checked(retained, f"making a context on GPU {self.index}")
        return self._context

    @contextmanager
    def current(self) -> Iterator[None]:
        """Work in this GPU's context, and leave the caller's as it was."""
        checked(cu.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def call(self, function: Callable[..., Any], *arguments: Any, doing: str = "") -> Any:
        """Call the driver in this GPU's context. An error says what we were `doing`."""
        with self.current():
            return checked(function(*arguments), doing or function.__name__)

    def later(self, function: Callable[..., Any], *arguments: Any) -> DriverCall:
        """A call in this GPU's context, for `call_all` to make."""
        return int(self.context), function, arguments


_opened: dict[int, Gpu] = {}


def open_gpu(index: int) -> Gpu:
    """One object per GPU, even if threads ask at once, since it is used as a dictionary key."""
    return _opened.get(index) or _opened.setdefault(index, _usable_gpu(index))


def _usable_gpu(index: int) -> Gpu:
    count = device_count()
    if index >= count:
        raise ValueError(
            f"there is no GPU {index}: this process sees {count}; "
            "ranks may share one, as in Comm([0, 0])"
        )
    gpu = Gpu(index)
    if gpu.arch < OLDEST_ARCH:
        raise YaliError(
            f"GPU {index} ({gpu.name}) is sm_{gpu.arch}; the kernels need sm_75 or later"
        )
    return gpu


def visible_gpus() -> list[Gpu]:
    """Every GPU that this process sees, usable or not. No context is made."""
    return [Gpu(index) for index in range(device_count())]


def current_gpu() -> int | None:
    """The GPU that this thread has chosen through any framework, if it has."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():  # It makes a context only when it must.
        index = int(torch.cuda.current_device())
        # It also answers 0 if nothing was chosen. Choosing or using GPU 0 leaves a context there.
        return index if index or private.cuda_hasPrimaryContext(0) else None
    status, device = cu.cuCtxGetDevice()
    return None if status else int(device)
