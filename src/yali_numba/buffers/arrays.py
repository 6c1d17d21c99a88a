"""Reading any framework's array as an address and a length, without a copy.

A framework is looked for only among imported modules: its arrays cannot exist otherwise.
"""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..protocol.dtypes import Dtype, as_dtype
from ..util import torch_private as private

CPU = -1
UNKNOWN = -2  # the array does not say, so the driver is asked

# A stream's handle, and an object that keeps the stream alive, or None if nothing is known to.
Stream = tuple[int, Any]
LEGACY_STREAM: Stream = (0, True)
_STREAM_ENTRY = "stream"  # of the CUDA array interface, from its version 3


class Ordering(Enum):
    """How a call is ordered with an array's own stream, when it runs on another."""

    NONE = auto()  # The array names no stream, or its producer has been told the call's.
    TORCH = auto()  # As NAMED, but a stream that the caller gives counts as the current one.
    CUPY = auto()  # As NAMED, but its stream does not wait for one that the caller gives.
    NAMED = auto()  # The call waits for that stream, and that stream for the call.


class Consumer(NamedTuple):
    """The stream that a DLPack producer is to make wait for its work on an array."""

    handle: int = 1  # DLPack's name for the legacy stream
    captured: bool = False
    context: Callable[[], AbstractContextManager[Any]] = nullcontext


LEGACY_CONSUMER = Consumer()


@dataclass(slots=True)
class Buffer:
    address: int
    nbytes: int
    dtype: Dtype
    device: int
    writable: bool
    array: Any  # what keeps the memory alive, if anything must
    current_stream: Callable[["Buffer"], Stream]
    ordering: Ordering = Ordering.NONE

    @property
    def count(self) -> int:
        return self.nbytes // self.dtype.itemsize


# For each array of a collective's spec, the buffers of the ranks driven here.
Arrays = Sequence[Sequence[Buffer]]


class NotAnArray(TypeError):
    """As with every error from this file, the caller puts the argument's name before its text."""


def _not_contiguous(fix: str) -> ValueError:
    return ValueError(f"is not C-contiguous; pass a contiguous copy, as {fix} makes")


def _legacy_stream(buffer: Buffer) -> Stream:
    return LEGACY_STREAM


# Stands for an optional array that was left out.
ABSENT = Buffer(0, 0, as_dtype("uint8"), UNKNOWN, True, None, _legacy_stream)


def _torch_reader(torch: Any) -> Callable[[Any], Buffer]:
    dtypes: dict[Any, Dtype] = {}
    ordering = Ordering.TORCH

    def current_stream(buffer: Buffer) -> Stream:
        # The public torch.cuda.current_stream() takes longer than a launch.
        return private.cuda_getCurrentRawStream(buffer.device), torch  # It never destroys one.

    def read(tensor: Any) -> Buffer:
        try:
            address, nbytes = tensor.data_ptr(), tensor.nbytes
        except RuntimeError:
            raise TypeError("is a tensor without plain storage; pass a dense one") from None
        if not tensor.is_contiguous():
            raise _not_contiguous("x.contiguous()")
        device = tensor.get_device()  # CPU, for any tensor that is not on a GPU
        if device == CPU and not tensor.is_cpu:
            raise ValueError(f"is on device {tensor.device}; move it to the rank's device")
        if nbytes and not address:
            raise TypeError("is a tensor without plain storage; pass its local, dense data")
        if tensor.is_neg():
            raise ValueError("is a lazily negated view; pass x.resolve_neg()")
        dtype = dtypes.get(tensor.dtype)
        if dtype is None:
            if not tensor.is_complex():
                dtypes[tensor.dtype] = as_dtype(tensor.dtype)
            elif tensor.is_conj():
                raise ValueError("is a lazily conjugated view; pass x.resolve_conj()")
            dtype = as_dtype(tensor.dtype)
        return Buffer(address, nbytes, dtype, device, True, tensor, current_stream, ordering)

    return read


@cache
def _dtype_of(numpy_dtype: Any) -> Dtype:
    try:
        return as_dtype(numpy_dtype)
    except (TypeError, ValueError):
        raise TypeError(f"has dtype {numpy_dtype}; convert it to a numeric one") from None


def _read_numpy(array: Any) -> Buffer:
    if not array.flags.c_contiguous:
        raise _not_contiguous("np.ascontiguousarray(x)")
    dtype, writable = _dtype_of(array.dtype), array.flags.writeable
    return Buffer(array.ctypes.data, array.nbytes, dtype, CPU, writable, array, _legacy_stream)


def _cupy_stream(buffer: Buffer) -> Stream:
    stream = sys.modules["cupy"].cuda.get_current_stream(buffer.device)
    return stream.ptr, stream


def _read_cupy(array: Any) -> Buffer:
    if not array.flags.c_contiguous:
        raise _not_contiguous("cupy.ascontiguousarray(x)")
    data = array.data
    device = data.device_id if array.nbytes else UNKNOWN
    dtype = _dtype_of(array.dtype)
    return Buffer(data.ptr, array.nbytes, dtype, device, True, array, _cupy_stream, Ordering.CUPY)


def _check_strides(shape: Sequence[int], strides: Sequence[int] | None, itemsize: int) -> None:
    if strides is None or 0 in shape:
        return
    expected = itemsize
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != expected:
            raise _not_contiguous("its framework")
        expected *= length


def _read_dlpack(array: Any, consumer: Consumer) -> Buffer:
    # JAX's arrays are immutable, but its capsules are of a version that cannot say so.
    is_jax = isinstance(array, getattr(sys.modules.get("jax"), "Array", ()))
    if array.__dlpack_device__()[0] == 1:  # kDLCPU
        return _read_numpy(np.asarray(array) if is_jax else np.from_dlpack(array))
    from cuda.core.utils import StridedMemoryView

    # A capture cannot wait for JAX's own streams. Told of no stream, JAX finishes the array first.
    handle = 0 if is_jax and consumer.captured else consumer.handle
    with consumer.context():
        view = StridedMemoryView.from_dlpack(array, stream_ptr=handle)
    dtype = _dtype_of(array.dtype if is_jax else view.dtype)
    _check_strides(view.shape, view.strides, 1)
    nbytes, writable = math.prod(view.shape) * dtype.itemsize, not (view.readonly or is_jax)
    return Buffer(view.ptr, nbytes, dtype, view.device_id, writable, view, _legacy_stream)


def _read_interface(array: Any, interface: dict[str, Any]) -> Buffer:
    named = getattr(array, "dtype", None) if _is_nameless(interface) else None
    dtype = _dtype_of(named or np.dtype(interface["typestr"]))
    _check_strides(interface["shape"], interface.get("strides"), dtype.itemsize)
    nbytes = math.prod(interface["shape"]) * dtype.itemsize
    return Buffer(interface["data"][0] or 0, nbytes, dtype, UNKNOWN, True, array, _legacy_stream)


def _is_nameless(interface: dict[str, Any]) -> bool:
    """The interface has no name for bfloat16, and shows it as two raw bytes."""
    return "V" in interface["typestr"]


def is_handle(number: int) -> bool:
    """The driver would follow any other small number as a pointer, and crash."""
    return 0 <= number <= 2 or 1 << 16 <= number < 1 << 64


def read_exchanged(array: Any, consumer: Consumer = LEGACY_CONSUMER) -> Buffer:
    """An array that is known only through DLPack or the CUDA array interface."""
    try:
        interface = array.__cuda_array_interface__
    except (AttributeError, RuntimeError, TypeError):
        interface = None
    if interface is not None and interface.get("mask") is not None:
        raise ValueError("is masked; pass its data")
    # An interface with no word on streams, as JAX's is, may show an array still being computed.
    if hasattr(array, "__dlpack__") and (
        interface is None or _STREAM_ENTRY not in interface or _is_nameless(interface)
    ):
        try:
            buffer = _read_dlpack(array, consumer)
        except (BufferError, RuntimeError) as error:
            raise ValueError(f"cannot be read through DLPack ({error}); pass a copy") from None
    elif interface is not None:
        buffer = _read_interface(array, interface)
    else:
        raise NotAnArray(
            f"is a {type(array).__name__}, not an array; pass a PyTorch, CuPy, Numba or NumPy array"
        )
    if interface is not None:
        buffer.writable &= not interface["data"][1]
        if (handle := interface.get(_STREAM_ENTRY)) is not None:
            if not is_handle(int(handle)):
                raise ValueError(f"names the stream {handle}, which is not a stream's handle")
            # By that interface's rules, an array keeps the stream that it names alive.
            stream = int(handle), array
            buffer.current_stream, buffer.ordering = lambda _: stream, Ordering.NAMED
    return buffer


class _Readers(dict[type, Callable[[Any], Buffer]]):
    def __missing__(self, kind: type) -> Callable[[Any], Buffer]:
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if issubclass(kind, np.ndarray):
            self[kind] = _read_numpy
        elif torch is not None and issubclass(kind, torch.Tensor):
            self[kind] = _torch_reader(torch)
            if hasattr(kind, "trigger_wait"):  # A functional collective's result wraps its tensor.
                self[kind] = lambda result: describe(result.trigger_wait())
        elif cupy is not None and issubclass(kind, cupy.ndarray):
            self[kind] = _read_cupy
        else:
            self[kind] = read_exchanged
        return self[kind]


READERS = _Readers()


def describe(array: Any) -> Buffer:
    return READERS[type(array)](array)
