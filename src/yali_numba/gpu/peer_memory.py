"""GPU memory that peers address: the workspace, and the arrays of `empty` and `register`.

What we allocate is made with cuMemCreate. An importer keeps such memory alive, so a rank may still
write to a peer that has died. The caller's own arrays can only go by legacy IPC, which does not.
"""

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from ..buffers.arrays import Buffer
from ..buffers.exported import GpuArray
from ..group.base import Group, Note, gather, is_local, together
from ..protocol.dtypes import Dtype
from ..runtime.base import learn_shifts
from ..util.sizes import MiB, round_up
from .device import Gpu
from .driver import LAUNCH_LOCK, checked, cu
from .memory import export_allocation, in_context, is_plain_allocation, open_allocation

GRANULE = 2 * MiB
_AS_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

# The memory of arrays that nobody holds any more. Queued kernels may still use it, and the garbage
# collector must not wait for them: it may run between two ranks' launches, or in a graph capture.
_dropped: list[tuple[Sequence[Gpu], ExitStack]] = []
# Arrays whose borrower holds only their address, each with a function that says if it is done.
_lent: list[tuple[Any, Callable[[], bool]]] = []


def lend(array: Any, is_back: Callable[[], bool]) -> None:
    """Keep an array alive until `collect` finds that its borrower is done with it."""
    with LAUNCH_LOCK:
        _lent.append((array, is_back))


def has_dropped() -> bool:
    return bool(_dropped or _lent)


def collect() -> None:
    with LAUNCH_LOCK:
        _lent[:] = [loan for loan in _lent if not loan[1]()]
        while _dropped:
            release(*_dropped.pop())


def release(gpus: Sequence[Gpu], undo: ExitStack) -> None:
    """Close `undo` once the GPUs are idle: a graph may be using the memory on any stream."""
    with LAUNCH_LOCK:
        for gpu in dict.fromkeys(gpus):
            in_context(gpu, cu.cuCtxSynchronize)
        undo.close()


def side_by_side(group: Group, gpus: Sequence[Gpu], nbytes: int, undo: ExitStack) -> int:
    """Collective: `nbytes` on each rank's GPU, mapped in rank order from the returned address.

    Closing `undo` waits for no kernel, so the caller must.
    """

    def create() -> list[Any]:
        return [_create(gpu, nbytes, not is_local(group), undo) for gpu in gpus]

    handles = together(group, "workspace", create)
    if is_local(group):
        return _map(handles, nbytes, gpus, undo)
    return _map_everyones(group, gpus[0], handles[0], nbytes, undo)


def allocate(
    group: Group,
    gpus: Sequence[Gpu],
    shape: tuple[int, ...],
    dtype: Dtype,
    shares: bool,
    undo: ExitStack,
) -> tuple[list[GpuArray], list[int] | None]:
    """Collective. `undo` unmaps the peers' arrays. Ours stays mapped until it is dropped."""
    exports = shares and not is_local(group)
    nbytes = round_up(max(1, GpuArray(0, shape, dtype, 0).nbytes), GRANULE)
    handles, arrays = [], []

    def create() -> None:
        for gpu in gpus:
            readers = gpus if shares else [gpu]
            with ExitStack() as own:
                handles.append(_create(gpu, nbytes, exports, own))
                address = _map(handles[-1:], nbytes, readers, own)
                arrays.append(GpuArray(address, shape, dtype, gpu.index))
                weakref.finalize(
                    arrays[-1], _dropped.append, (readers, own.pop_all())
                ).atexit = False

    try:
        together(group, "array", create)
        if not exports:
            return arrays, [0] * group.world_size if shares else None
        base = _map_everyones(group, gpus[0], handles[0], nbytes, undo)
        addresses = [base + rank * nbytes for rank in range(group.world_size)]
        addresses[group.local_ranks[0]] = arrays[0].__cuda_array_interface__["data"][0]
        return arrays, learn_shifts(group, addresses)
    except BaseException:
        arrays.clear()  # Out of memory is when the caller most needs it back.
        collect()
        raise


def check_shareable(rank: int, gpu: Gpu, buffer: Buffer) -> None:
    with gpu.current():
        if not is_plain_allocation(buffer.address):
            raise ValueError(
                f"array of rank {rank} cannot be shared, as cudaMalloc did not make it (a pool or "
                "an expandable segment did); use comm.empty, or pass it without registering it"
            )


def expose(group: Group, gpu: Gpu, buffer: Buffer, undo: ExitStack) -> list[int]:
    """Collective, between processes. A handle names a whole allocation, so an offset goes too."""
    (rank,) = group.ranks

    def export() -> tuple[str, int]:
        check_shareable(rank, gpu, buffer)
        base, _ = gpu.call(cu.cuMemGetAddressRange, buffer.address, doing="finding an allocation")
        return export_allocation(gpu, int(base)).hex(), buffer.address - int(base)

    def open_all() -> list[int]:
        addresses = dict.fromkeys(group.members, buffer.address)
        for peer, (handle, offset) in zip(group.members, everyone, strict=True):
            if peer != rank:
                addresses[peer] = open_allocation(gpu, bytes.fromhex(handle), peer, undo) + offset
        return list(addresses.values())

    everyone = gather(group, "handles", [together(group, "export", export)])
    return learn_shifts(group, together(group, "import", open_all))


def _location(gpu: Gpu) -> Any:
    location = cu.CUmemLocation()
    location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, gpu.index
    return location


def _create(gpu: Gpu, nbytes: int, exportable: bool, undo: ExitStack) -> Any:
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location = _location(gpu)
    if exportable:
        properties.requestedHandleTypes = _AS_DESCRIPTOR
    doing = f"allocating {nbytes} bytes on GPU {gpu.index}"
    handle = gpu.call(cu.cuMemCreate, nbytes, properties, 0, doing=doing)
    undo.callback(in_context, gpu, cu.cuMemRelease, handle)
    return handle


def _map(handles: Sequence[Any], nbytes: int, readers: Sequence[Gpu], undo: ExitStack) -> int:
    """Map allocations of one size side by side, and open them to these GPUs."""
    gpu, total = readers[0], nbytes * len(handles)
    with gpu.current():
        base = int(checked(cu.cuMemAddressReserve(total, 0, 0, 0), "reserving addresses"))
        undo.callback(in_context, gpu, cu.cuMemAddressFree, base, total)
        for address, handle in zip(range(base, base + total, nbytes), handles, strict=True):
            checked(cu.cuMemMap(address, nbytes, 0, handle, 0), "mapping GPU memory")
            undo.callback(in_context, gpu, cu.cuMemUnmap, address, nbytes)
        rights = []
        for reader in dict.fromkeys(readers):
            rights.append(cu.CUmemAccessDesc())
            rights[-1].location = _location(reader)
            rights[-1].flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        checked(cu.cuMemSetAccess(base, total, rights, len(rights)), "opening memory to peers")
    return base


def _map_everyones(group: Group, gpu: Gpu, ours: Any, nbytes: int, undo: ExitStack) -> int:
    """Collective, between processes: swap handles as descriptors, and map them in rank order."""

    def export_ours() -> int:
        export = cu.cuMemExportToShareableHandle
        descriptor = int(gpu.call(export, ours, _AS_DESCRIPTOR, 0, doing="exporting GPU memory"))
        descriptors.callback(os.close, descriptor)
        return descriptor

    def import_all() -> int:
        handles = [ours] * group.world_size
        for local_rank, descriptor in theirs.items():
            doing = f"importing memory of rank {group.members[local_rank]}"
            handles[local_rank] = gpu.call(
                cu.cuMemImportFromShareableHandle, descriptor, _AS_DESCRIPTOR, doing=doing
            )
            undo.callback(in_context, gpu, cu.cuMemRelease, handles[local_rank])
        return _map(handles, nbytes, [gpu], undo)

    with ExitStack() as descriptors:
        notes = group.exchange("handles", [Note(None, (together(group, "export", export_ours),))])
        theirs = {
            r: note.descriptors[0] for r, note in enumerate(notes) if r not in group.local_ranks
        }
        for received in theirs.values():
            descriptors.callback(os.close, received)
        return together(group, "import", import_all)
