"""GPU memory and mapped host memory. Each function hands its clean-up to the caller's ExitStack.

GPU memory that peers address is made with cuMemCreate. An importer keeps such memory alive, so a
rank may still write to a peer that has died.
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from ..group.base import Group, Note, is_local
from ..group.pages import Pages
from .device import Gpu
from .driver import checked, cu


def _location(gpu: Gpu) -> Any:
    location = cu.CUmemLocation()
    location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, gpu.index
    return location


def _descriptor_type() -> Any:
    return cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _create(gpu: Gpu, nbytes: int, exportable: bool, undo: ExitStack) -> Any:
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location = _location(gpu)
    if exportable:
        properties.requestedHandleTypes = _descriptor_type()
    doing = f"allocating {nbytes} bytes on GPU {gpu.index}"
    handle = checked(cu.cuMemCreate(nbytes, properties, 0), doing)
    undo.callback(cu.cuMemRelease, handle)
    return handle


def _swap_handles(group: Group, step: str, ours: Any, undo: ExitStack) -> list[Any]:
    exported = cu.cuMemExportToShareableHandle(ours, _descriptor_type(), 0)
    descriptor = int(checked(exported, "exporting GPU memory"))
    with ExitStack() as descriptors:
        descriptors.callback(os.close, descriptor)
        notes = group.exchange(step, [Note(None, (descriptor,))])
        theirs = {r: note.descriptors[0] for r, note in enumerate(notes) if r not in group.ranks}
        for received in theirs.values():
            descriptors.callback(os.close, received)
        handles = [ours] * group.world_size
        for rank, received in theirs.items():
            imported = cu.cuMemImportFromShareableHandle(received, _descriptor_type())
            handles[rank] = checked(imported, f"importing the memory of rank {rank}")
            undo.callback(cu.cuMemRelease, handles[rank])
    return handles


def side_by_side(group: Group, step: str, gpus: Sequence[Gpu], nbytes: int, undo: ExitStack) -> int:
    """Collective: `nbytes` on each rank's GPU, mapped in rank order from the returned address.

    `nbytes` is a multiple of 2 MiB. The memory is not zeroed.
    """
    with gpus[0].current():
        handles = [_create(gpu, nbytes, not is_local(group), undo) for gpu in gpus]
        if not is_local(group):
            handles = _swap_handles(group, step, handles[0], undo)
        total = nbytes * len(handles)
        base = int(checked(cu.cuMemAddressReserve(total, 0, 0, 0), "reserving addresses"))
        undo.callback(cu.cuMemAddressFree, base, total)
        for rank, handle in enumerate(handles):
            checked(cu.cuMemMap(base + rank * nbytes, nbytes, 0, handle, 0), "mapping GPU memory")
            undo.callback(cu.cuMemUnmap, base + rank * nbytes, nbytes)
        readers = []
        for gpu in dict.fromkeys(gpus):
            readers.append(cu.CUmemAccessDesc())
            readers[-1].location = _location(gpu)
            readers[-1].flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        checked(cu.cuMemSetAccess(base, total, readers, len(readers)), "opening memory to peers")
    return base


def allocate(gpu: Gpu, nbytes: int, undo: ExitStack) -> int:
    """Memory for this GPU alone."""
    with gpu.current():
        address = int(
            checked(cu.cuMemAlloc(nbytes), f"allocating {nbytes} bytes on GPU {gpu.index}")
        )
    undo.callback(in_context, gpu, cu.cuMemFree, address)
    return address


def map_pages(pages: Pages, gpus: Sequence[Gpu], undo: ExitStack) -> list[int]:
    """Pin host pages, and give each GPU's address for them."""
    flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
    with gpus[0].current():
        checked(cu.cuMemHostRegister(pages.address, pages.nbytes, flags), "pinning host memory")
    undo.callback(lambda: in_context(gpus[0], cu.cuMemHostUnregister, pages.address))
    addresses = []
    for gpu in gpus:
        with gpu.current():
            addresses.append(int(checked(cu.cuMemHostGetDevicePointer(pages.address, 0))))
    return addresses


def zero(gpu: Gpu, address: int, nbytes: int, stream: int) -> None:
    """Zero memory and wait for that, on a stream of ours: others may hold kernels that wait."""
    with gpu.current():
        checked(cu.cuMemsetD8Async(address, 0, nbytes, stream))
        checked(cu.cuStreamSynchronize(stream))


def in_context(gpu: Gpu, release: Any, *arguments: Any) -> None:
    """Release something. Errors are dropped: the rest must still go, and nothing can be mended."""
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
