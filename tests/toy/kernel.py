"""toy: each rank copies its message into every rank's workspace, and reduces after a barrier."""

from numba import cuda

from yali_numba.device import ptx
from yali_numba.device.barrier import entry_barrier, exit_barrier
from yali_numba.device.header import workspace_of
from yali_numba.device.lifecycle import end_call
from yali_numba.device.vectors import read_vector, write_vector
from yali_numba.protocol.layout import RINGS, VECTOR


@cuda.jit
def toy(variant, call):
    number, _, ok = entry_barrier(variant, call)
    first = cuda.blockIdx.x * variant.tile_bytes + cuda.threadIdx.x * VECTOR
    stride = cuda.gridDim.x * variant.tile_bytes
    if ok:
        for offset in range(first, call.nbytes, stride):
            vector = read_vector(variant, call.send + offset, call.nbytes - offset)
            for peer in range(variant.world):
                ptx.store_vector(inbox(call, call.rank, peer) + offset, vector)
        ok = ptx.syncthreads_and(exit_barrier(variant, call, number, True))
    if ok:
        for offset in range(first, call.nbytes, stride):
            reduce_inboxes(variant, call, offset)
    end_call(variant, call, number, ok, cuda.gridDim.x)


@ptx.device
def inbox(call, sender, receiver):
    return workspace_of(call, receiver) + RINGS + sender * call.inbox_bytes


@ptx.device
def reduce_inboxes(variant, call, offset):
    room = call.nbytes - offset
    total = ptx.widen(variant, ptx.load_vector(inbox(call, 0, call.rank) + offset))
    for sender in range(1, variant.world):
        vector = ptx.load_vector(inbox(call, sender, call.rank) + offset)
        total = ptx.combine(variant, total, ptx.widen(variant, vector))
    if call.bias != 0:
        bias = read_vector(variant, call.bias + offset, room)
        total = ptx.combine(variant, total, ptx.widen(variant, bias))
    write_vector(variant, call.recv + offset, room, ptx.narrow(variant, total))
