"""A rank's own GPU memory and mapped host memory. Clean-up goes on the caller's ExitStack."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from ..group.pages import Pages
from .device import Gpu
from .driver import checked, cu


def allocate(gpu: Gpu, nbytes: int, undo: ExitStack) -> int:
    """Memory for this GPU alone."""
    doing = f"allocating {nbytes} bytes on GPU {gpu.index}"
    address = int(gpu.call(cu.cuMemAlloc, nbytes, doing=doing))
    undo.callback(in_context, gpu, cu.cuMemFree, address)
    return address


def map_pages(pages: Pages, gpus: Sequence[Gpu], undo: ExitStack) -> list[int]:
    """Pin host pages, and give each GPU's address for them."""
    flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
    doing = "pinning host memory"
    gpus[0].call(cu.cuMemHostRegister, pages.address, pages.nbytes, flags, doing=doing)
    # The lambda holds `pages`, so that they stay mapped for as long as they are pinned.
    undo.callback(lambda: in_context(gpus[0], cu.cuMemHostUnregister, pages.address))
    return [int(gpu.call(cu.cuMemHostGetDevicePointer, pages.address, 0)) for gpu in gpus]


def zero(gpu: Gpu, address: int, nbytes: int, stream: int) -> None:
    gpu.call(cu.cuMemsetD8Async, address, 0, nbytes, stream)


def upload(gpu: Gpu, address: int, raw: bytes, stream: int) -> None:
    source = ctypes.create_string_buffer(raw, len(raw))
    with gpu.current():
        checked(cu.cuMemcpyHtoDAsync(address, ctypes.addressof(source), len(raw), stream))
        checked(cu.cuStreamSynchronize(stream))


def download(gpu: Gpu, address: int, nbytes: int, stream: int) -> bytes:
    target = ctypes.create_string_buffer(nbytes)
    with gpu.current():
        checked(cu.cuMemcpyDtoHAsync(ctypes.addressof(target), address, nbytes, stream))
        checked(cu.cuStreamSynchronize(stream))
    return target.raw


def export_allocation(gpu: Gpu, base: int) -> bytes:
    """What another process needs to open a plain allocation, by CUDA's legacy IPC."""
    handle = gpu.call(cu.cuIpcGetMemHandle, base, doing="exporting an array")
    return ctypes.string_at(handle.getPtr(), cu.CU_IPC_HANDLE_SIZE)


def open_allocation(gpu: Gpu, exported: bytes, owner: int, undo: ExitStack) -> int:
    """Map a peer's allocation here. The driver counts the opens, so it may be opened twice."""
    handle = cu.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), exported, cu.CU_IPC_HANDLE_SIZE)
    flags = cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
    doing = f"opening the array of rank {owner}"
    base = int(gpu.call(cu.cuIpcOpenMemHandle, handle, flags, doing=doing))
    undo.callback(in_context, gpu, cu.cuIpcCloseMemHandle, base)
    return base


def in_context(gpu: Gpu, release: Any, *arguments: Any) -> None:
    """Release something. Errors are dropped: the rest must still go, and nothing can be fixed."""
    with gpu.current():
        release(*arguments)


def device_of(address: int) -> int | None:
    """The GPU that holds an address, or None if the driver does not know it."""
    status, index = cu.cuPointerGetAttribute(
        cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
    )
    return None if status else int(index)


def is_plain_allocation(address: int) -> bool:
    """Whether cudaMalloc made this. Peer access does not extend to pools or mapped segments."""
    status, plain = cu.cuPointerGetAttribute(
        cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, address
    )
    return not status and bool(plain)
