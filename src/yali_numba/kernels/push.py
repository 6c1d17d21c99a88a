"""push and push2: reductions of floats at full width, with no barrier and no fence.

push is one-shot. Each thread puts a vector in every peer's mailbox, takes theirs, and reduces.
push2 is two-shot. A vector goes only to the owner of its share, who reduces it and puts the result
in the second half of every mailbox. That is one more trip, for 2/N of the bytes. A reduce-scatter
is its first trip alone.

Any thread may handle any vector, so ranks need not have the same grid.
"""

from numba import cuda

from ..device import ptx
from ..device.chunks import read_own_share, read_shares, write_own_share, write_shares
from ..device.mailbox import (
    Vectors,
    empty_all,
    in_rank_order,
    mailbox_offset,
    put,
    put_all,
    take_all,
)
from ..device.ptx import device
from ..device.vector_exchange import push_as_fallback, push_call, span
from ..protocol.call import Call
from ..protocol.variant import Variant


@cuda.jit
def push(variant: Variant, call: Call) -> None:
    push_call(variant, call, exchange, one_shot=True)


@cuda.jit
def push2(variant: Variant, call: Call) -> None:
    push_call(variant, call, exchange, one_shot=variant.scatters)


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
        ptx.for_each_rank(variant, put, ptx.reread(call), mailbox_offset(number, offset), vectors)
        offset += stride
        if offset < end:
            vectors = read_shares(variant, call, offset, one_shot)

    offset = first
    while offset < end:
        call, mail_offset = ptx.reread(call), mailbox_offset(number, offset)
        theirs, ok = take_all(variant, call, mail_offset)
        if not ok:
            return False
        result = ptx.reduce(variant, ptx.for_each_rank(variant, in_rank_order, call, theirs, ours))
        if not one_shot:
            put_all(variant, call, mail_offset + second_half, result)
        write_own_share(variant, call, offset, one_shot, result)
        empty_all(variant, call, mail_offset)
        offset += stride
        if offset < end:
            ours = read_own_share(variant, call, offset, one_shot)

    offset = first
    while offset < end and not one_shot:
        call, mail_offset = ptx.reread(call), mailbox_offset(number, offset) + second_half
        theirs, ok = take_all(variant, call, mail_offset)
        if not ok:
            return False
        write_shares(variant, call, offset, theirs)
        empty_all(variant, call, mail_offset)
        offset += stride
    return True


@device
def run_push(variant: Variant, call: Call, number: int) -> bool:
    return push_as_fallback(variant, call, number, exchange, one_shot=True)


@device
def run_push2(variant: Variant, call: Call, number: int) -> bool:
    return push_as_fallback(variant, call, number, exchange, one_shot=variant.scatters)
