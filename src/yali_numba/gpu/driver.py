"""Calling the CUDA driver, with its status codes turned into exceptions."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from ..errors import YaliError

cu = driver

# Loading a module or freeing memory blocks until running kernels end. Between the launches of two
# ranks that would be a deadlock, so the whole process does one or the other under this lock.
LAUNCH_LOCK = threading.RLock()

# Made ready once and made many times: a context, a function of the driver's, and its arguments.
DriverCall = tuple[int, Callable[..., Any], tuple[Any, ...]]


class DriverError(YaliError):
    """The driver refused a call."""


class OutOfMemory(DriverError):
    """The driver had no memory to give."""


def checked(returned: tuple[Any, ...], doing: str = "a driver call") -> Any:
    """The value that a driver call gave beside its status: None, the value, or a tuple of them."""
    status, *values = returned
    if status:
        kind = OutOfMemory if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DriverError
        raise kind(f"{doing} failed with {status.name}")
    return values[0] if len(values) == 1 else tuple(values) or None


def current_context() -> int:
    return int(cu.cuCtxGetCurrent()[1])


def call_all(calls: Iterable[DriverCall]) -> None:
    """Make each call in its context, and leave the caller's as it was."""
    callers = current = int(cu.cuCtxGetCurrent()[1])
    try:
        for context, function, arguments in calls:
            if context != current:
                current = context
                checked(cu.cuCtxSetCurrent(current))
            returned = function(*arguments)
            if returned[0]:
                checked(returned, function.__name__)
    finally:
        if current != callers:
            cu.cuCtxSetCurrent(callers)


@contextmanager
def beside_any_capture() -> Iterator[None]:
    """By default, to query, allocate or load ends any capture under way, on whichever thread."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = checked(cu.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)


def function_address(name: str) -> int:
    """Of a driver function as CUDA 12 has it, for compiled code to call."""
    return int(checked(cu.cuGetProcAddress(name.encode(), 12000, 0), f"finding {name}")[0])


def driver_version() -> str:
    """The newest CUDA that the driver runs."""
    number = checked(cu.cuDriverGetVersion())
    return f"CUDA {number // 1000}.{number % 1000 // 10}"


def device_count() -> int:
    """Start the driver and count the GPUs. Raises if there is no driver or no GPU."""
    try:
        checked(cu.cuInit(0), "starting CUDA")
    except (RuntimeError, OSError) as error:
        cause = str(error) if isinstance(error, DriverError) else "no NVIDIA driver was found"
        raise YaliError(
            f'no usable GPU: {cause}; check nvidia-smi, or use "cpu" devices for the emulator'
        ) from None
    return int(checked(cu.cuDeviceGetCount()))


def refuse_blocking_launches(ranks: int) -> None:
    """For a process that launches this many ranks, which wait for each other."""
    if ranks > 1 and os.environ.get("CUDA_LAUNCH_BLOCKING", "").strip() not in ("", "0"):
        raise YaliError(
            "with CUDA_LAUNCH_BLOCKING set, the first rank's launch would wait for a rank that "
            "this process has yet to launch; unset it, or run one process per rank"
        )
