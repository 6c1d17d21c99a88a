"""staged: large calls on arrays that peers cannot address, by way of memory that they can.

Each block is a lane, with a slot for each rank in its own workspace, and works in rounds. It copies
a piece of every peer's share in. After a barrier it reduces its own piece straight from the peers'
slots, into its recv and its own slot. After another it copies the peers' results out of theirs.

Each barrier also frees what the other guards, so there are no credits. Rounds reuse the slots,
which keeps them in the L2 cache.
"""

from numba import cuda

from ..device import ptx
from ..device.barrier import entry_barrier
from ..device.copy import copy_all, set_copy
from ..device.header import workspace_of
from ..device.lifecycle import end_call
from ..device.ptx import device
from ..device.reduce import reduce_tiles, set_source, set_target
from ..device.ring import load_origin, publish, store_origin, wait_for_slot
from ..device.route import Share, contributes, delivers, next_rank, share_of, transposes
from ..protocol.call import RingCall
from ..protocol.layout import COPIES_IN, COPIES_OUT, RINGS
from ..protocol.variant import Variant


@cuda.jit
def staged(variant: Variant, call: RingCall) -> None:
    number, _, ok = entry_barrier(variant, call)
    if ok:
        ok = run_rounds(variant, call, number)
    end_call(variant, call, number, ok, cuda.gridDim.x)


@device
def run_rounds(variant: Variant, call: RingCall, number: int) -> bool:
    """This block's part of the call. Every rank must have entered it."""
    start, stride = cuda.blockIdx.x * call.slot_bytes, call.ring_lanes * call.slot_bytes
    if cuda.blockIdx.x >= call.ring_lanes:
        return True
    barriers, copies_out = load_origin(call), delivers(variant, False) or transposes(variant)
    while start < call.share_bytes:
        call = ptx.reread(call)
        longest = min(call.slot_bytes, call.share_bytes - start)
        set_round(variant, call, start)
        # Every thread needs the addresses that the first few have just stored.
        cuda.syncthreads()
        if variant.reduces:
            copy_all(variant, COPIES_IN, longest)
        # The peers' inputs are in place, and they have copied the last round's result out.
        if variant.reduces or start >= stride:
            if not lane_barrier(variant, call, barriers):
                return False
            barriers += 1
        if transposes(variant):  # Peers copy these out, so they take the turn of a result.
            copy_all(variant, COPIES_IN, longest)
        ours = piece_at(variant, call, call.rank, start)
        reduce_tiles(variant, ours.nbytes, first=0, step=1, evict_first=False)
        start += stride
        # The peers' results are in place, and they have read this round's inputs.
        if copies_out or start < call.share_bytes:
            if not lane_barrier(variant, call, barriers):
                return False
            barriers += 1
        if copies_out:
            copy_all(variant, COPIES_OUT, longest)
            # No thread may still need this round's addresses when the next are stored.
            cuda.syncthreads()
    store_origin(call, barriers)
    return True


@device
def lane_barrier(variant: Variant, call: RingCall, passed: int) -> bool:
    """Between this block and the same one of every peer, on the counters of the lane's rings."""
    # One thread publishes for the whole block, so all must be done first.
    cuda.syncthreads()
    publish(variant, call, passed, 1, 1)
    return ptx.syncthreads_and(wait_for_slot(variant, call, passed, 0))


@device
def piece_at(variant: Variant, call: RingCall, owner: int, start: int) -> Share:
    share = share_of(variant, call, owner, False)
    nbytes = max(0, min(call.slot_bytes, share.nbytes - start))
    return Share(share.send_offset + start, share.recv_offset + start, nbytes)


@device
def slot_for(variant: Variant, call: RingCall, owner: int, rank: int) -> int:
    """In the rank's workspace: its input to the owner's piece or, if it owns that, the result."""
    index = ptx.reread_block() * variant.world + owner
    return workspace_of(call, rank) + RINGS + index * call.slot_bytes


@device
def set_round(variant: Variant, call: RingCall, start: int) -> None:
    """Thread r says what this round moves to and from rank r."""
    rank, us = ptx.reread_thread(), call.rank
    if rank >= variant.world:
        return
    piece = piece_at(variant, call, rank, start)
    send, recv = call.send + piece.send_offset, call.recv + piece.recv_offset
    copied = piece.nbytes if rank != us else 0
    set_copy(COPIES_IN, rank, send, slot_for(variant, call, rank, us), copied)
    theirs = slot_for(variant, call, us if transposes(variant) else rank, rank)
    set_copy(COPIES_OUT, rank, theirs, recv, copied)
    if contributes(variant, call, rank, us):
        set_source(variant, rank, send if rank == us else slot_for(variant, call, us, rank))
    # One slot serves all peers, so it is the target of only one of them.
    serves = rank == next_rank(variant, us) and delivers(variant, False)
    set_target(rank, recv if rank == us else slot_for(variant, call, us, us) if serves else 0)
