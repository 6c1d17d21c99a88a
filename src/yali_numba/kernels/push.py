"""push and push2: reductions of floats at full width, with no barrier and no fence.

push is one-shot. Each thread puts a vector in every peer's mailbox, takes theirs, and reduces.
push2 is two-shot. A vector goes only to the owner of its share, who reduces it and puts the result
in the second half of every mailbox. That is one more trip, for 2/N of the bytes. A reduce-scatter
is its first trip alone.

Any thread may handle any vector, so ranks need not have the same grid.
"""

from numba import cuda

from ..device import ptx
from ..device.barrier import meet_peer
from ..device.chunks import read_own_share, read_shares, write_own_share, write_shares
from ..device.lifecycle import NO_CALL, admit_next_call, call_number, end_call, explain_no_call
from ..device.mailbox import (
    Vectors,
    empty_all,
    in_rank_order,
    place_of,
    put,
    put_all,
    repeat,
    take_all,
)
from ..device.ptx import device
from ..protocol.call import Call
from ..protocol.layout import VECTOR
from ..protocol.variant import Variant


@cuda.jit
def push(variant: Variant, call: Call) -> None:
    push_call(variant, call, one_shot=True)


@cuda.jit
def push2(variant: Variant, call: Call) -> None:
    push_call(variant, call, one_shot=variant.is_reduce_scatter)


@device
def push_call(variant: Variant, call: Call, one_shot: bool) -> None:
    workers = cuda.gridDim.x - 1
    first = cuda.blockIdx.x * variant.tile_bytes + cuda.threadIdx.x * VECTOR
    works = cuda.blockIdx.x < workers and first < span(call, one_shot)
    ptx.wait_for_last_kernel(variant)
    vectors = ptx.for_each_rank(variant, repeat, (0, 0))
    if works:  # Before the call's number is read, so that the two loads overlap.
        vectors = read_shares(variant, call, first, one_shot)
    number = call_number(call)
    explain_no_call(call, number)
    ok = number != NO_CALL
    if cuda.blockIdx.x == workers:
        # One extra block swaps headers, so that the data does not wait for them. If they differ,
        # it fails the call and overwrites whatever the others have made of the peers' data.
        ok = meet_peer(variant, call, number, True).agreed
    else:
        # Safe this early: the next launch also waits for the block that swaps headers.
        admit_next_call(variant, call)
        if ok and works:
            ok = exchange(variant, call, number, first, workers, vectors, one_shot)
    end_call(variant, call, number, ok, workers)


@device
def span(call: Call, one_shot: bool) -> int:
    """The bytes that go to each peer in a trip."""
    return call.nbytes if one_shot else call.share_bytes


@device
def exchange(
    variant: Variant,
    call: Call,
    number: int,
    first: int,
    workers: int,
    vectors: Vectors,
    one_shot: bool,
) -> bool:
    """A thread's part, given its first vectors. It sends all before it waits for any."""
    stride, end = workers * variant.tile_bytes, span(call, one_shot)
    ours, second_half = vectors[variant.world - 1], variant.mailbox_bytes >> 1
    offset = first
    while offset < end:
        ptx.for_each_rank(variant, put, ptx.reread(call), place_of(number, offset), vectors)
        offset += stride
        if offset < end:
            vectors = read_shares(variant, call, offset, one_shot)

    offset = first
    while offset < end:
        call, place = ptx.reread(call), place_of(number, offset)
        theirs, ok = take_all(variant, call, place)
        if not ok:
            return False
        result = ptx.reduce(variant, ptx.for_each_rank(variant, in_rank_order, call, theirs, ours))
        if not one_shot:
            put_all(variant, call, place + second_half, result)
        write_own_share(variant, call, offset, one_shot, result)
        empty_all(variant, call, place)
        offset += stride
        if offset < end:
            ours = read_own_share(variant, call, offset, one_shot)

    offset = first
    while offset < end and not one_shot:
        call, place = ptx.reread(call), place_of(number, offset) + second_half
        theirs, ok = take_all(variant, call, place)
        if not ok:
            return False
        write_shares(variant, call, offset, theirs)
        empty_all(variant, call, place)
        offset += stride
    return True


@device
def run_with_all_blocks(variant: Variant, call: Call, number: int, one_shot: bool) -> bool:
    """For a kernel that has swapped headers itself, and falls back on one of these."""
    first = cuda.blockIdx.x * variant.tile_bytes + cuda.threadIdx.x * VECTOR
    if first >= span(call, one_shot):
        return True
    vectors = read_shares(variant, call, first, one_shot)
    return exchange(variant, call, number, first, cuda.gridDim.x, vectors, one_shot)


@device
def run_push(variant: Variant, call: Call, number: int) -> bool:
    return run_with_all_blocks(variant, call, number, one_shot=True)


@device
def run_push2(variant: Variant, call: Call, number: int) -> bool:
    return run_with_all_blocks(variant, call, number, one_shot=variant.is_reduce_scatter)
