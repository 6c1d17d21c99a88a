"""What packet, push and push2 share: each thread sends its vectors, and then takes its peers'.

A kernel gives `exchange(variant, call, number, first, workers, vectors, one_shot)`. That is the
work of a thread whose first offset is `first`, and whose `vectors` there have been read.
"""

from typing import Any

from numba import cuda

from ..protocol.call import Call
from ..protocol.layout import VECTOR
from ..protocol.variant import Variant
from . import ptx
from .barrier import meet_peer
from .chunks import read_shares
from .lifecycle import NO_CALL, admit_next_call, call_number, end_call, explain_no_call
from .mailbox import repeat
from .ptx import device


@device
def push_call(variant: Variant, call: Call, exchange: Any, one_shot: bool) -> None:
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
def push_as_fallback(
    variant: Variant, call: Call, number: int, exchange: Any, one_shot: bool
) -> bool:
    """For a kernel that has swapped headers itself, so that all of its blocks are workers."""
    first = cuda.blockIdx.x * variant.tile_bytes + cuda.threadIdx.x * VECTOR
    if first >= span(call, one_shot):
        return True
    vectors = read_shares(variant, call, first, one_shot)
    return exchange(variant, call, number, first, cuda.gridDim.x, vectors, one_shot)


@device
def span(call: Call, one_shot: bool) -> int:
    """The bytes that go to each peer in a trip."""
    return call.nbytes if one_shot else call.share_bytes
