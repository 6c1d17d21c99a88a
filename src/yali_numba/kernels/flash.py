"""flash: each block reads the peers' arrays where they are, between two barriers.

Each rank reduces its share and writes it to every rank, which is safe in place because nobody else
touches that share. Out of place and up to `one_shot_limit`, it skips those writes and their
release, and reduces the whole message for itself. Tiles are dealt to the blocks in turn, so ranks
move through memory together.

Where a peer's array cannot be addressed, the blocks run the code of the plan's fallback instead.
That peer has launched the fallback itself.
"""

from typing import Any

from numba import cuda

from ..device import ptx
from ..device.barrier import entry_barrier, exit_barrier
from ..device.copy import copy_all, set_copy
from ..device.header import Header
from ..device.lifecycle import end_call
from ..device.ptx import device
from ..device.reduce import reduce_elements, reduce_tiles, set_source, set_target
from ..device.route import Share, contributes, delivers, receives, share_of, transposes
from ..protocol.call import RingCall
from ..protocol.layout import COPIES_OUT, LINE
from ..protocol.variant import Variant

# A larger call's arrays overflow the L2 cache, so keeping them there would only push out the rest.
CACHED_BYTES = 8 << 20
# Reducing an unaligned head apart costs a trip to memory, which a smaller call would not win back.
TILES_FOR_A_HEAD = 2048


@cuda.jit
def flash(variant: Variant, call: RingCall, run_fallback: Any) -> None:
    number, header, ok = entry_barrier(variant, call)
    if ok:
        # All ranks read the same headers, so all take the same path.
        no_peer = cuda.threadIdx.x >= variant.world
        if ptx.syncthreads_and(no_peer or (header.send != 0 and header.recv != 0)):
            ok = run_directly(variant, call, number, header)
        else:
            ok = run_fallback(variant, call, number)
    end_call(variant, call, number, ok, cuda.gridDim.x)


@device
def run_directly(variant: Variant, call: RingCall, number: int, header: Header) -> bool:
    if transposes(variant):
        return pull_parts(variant, call, number, header)
    rank = cuda.threadIdx.x
    one_shot = False
    if variant.is_allreduce and call.nbytes <= variant.one_shot_limit:
        one_shot = ptx.syncthreads_and(rank >= variant.world or header.send != header.recv)

    share = share_of(variant, call, call.rank, one_shot)
    head = head_bytes(variant, call, share)
    if rank < variant.world:
        if contributes(variant, call, rank, call.rank):
            set_source(variant, rank, header.send + share.send_offset + head)
        wanted = (rank == call.rank or delivers(variant, one_shot)) and receives(
            variant, call, rank
        )
        set_target(rank, header.recv + share.recv_offset + head if wanted else 0)
    # Every thread needs the addresses that the first few have just stored.
    cuda.syncthreads()

    evict_first = call.nbytes > CACHED_BYTES
    if head > 0 and cuda.blockIdx.x == 0:
        # The head lies just before the addresses that were stored.
        reduce_elements(variant, -head, 0, variant.tile_bytes, evict_first=False)
    reduce_tiles(variant, share.nbytes - head, cuda.blockIdx.x, cuda.gridDim.x, evict_first)

    # Nobody gives its arrays back to the caller while a peer still reads or writes them.
    return exit_barrier(variant, call, number, delivers(variant, one_shot))


@device
def pull_parts(variant: Variant, call: RingCall, number: int, header: Header) -> bool:
    """An alltoall: each block copies one stretch of our part of every rank's send, all at once."""
    tiles = (call.nbytes - 1) // (cuda.gridDim.x * variant.tile_bytes) + 1
    start = cuda.blockIdx.x * tiles * variant.tile_bytes
    rank, nbytes = cuda.threadIdx.x, max(0, min(tiles * variant.tile_bytes, call.nbytes - start))
    if rank < variant.world:
        source = header.send + call.rank * call.nbytes + start
        set_copy(COPIES_OUT, rank, source, call.recv + rank * call.nbytes + start, nbytes)
    # Every thread needs the addresses that the first few have just stored.
    cuda.syncthreads()
    copy_all(variant, COPIES_OUT, nbytes)
    return exit_barrier(variant, call, number, False)


@device
def head_bytes(variant: Variant, call: RingCall, share: Share) -> int:
    """What to reduce apart, so that the tiles start on a line of our recv.

    Arrays that are misaligned alike, as slices of equal tensors are, then move as vectors.
    """
    if call.nbytes < TILES_FOR_A_HEAD * variant.tile_bytes:
        return 0
    return -(call.recv + share.recv_offset) & (LINE - 1)
