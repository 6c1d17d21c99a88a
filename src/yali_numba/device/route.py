"""Who sends what to whom. The collectives differ only in this.

The result is cut into one share per rank. A share's owner collects it from the ranks that
contribute, reduces it, and delivers it to the ranks that want it:

    collective       contributors   delivered to
    allreduce        all            all
    reduce_scatter   all            the owner
    allgather        the owner      all
    broadcast        the root       all but the root

An alltoall has a part for each pair of ranks, and reduces none. Only the part that a rank sends to
itself goes the way of a share. The others go straight from their senders to their receivers.
"""

from typing import NamedTuple

from ..protocol.call import Call
from ..protocol.variant import Variant
from .ptx import device


class Share(NamedTuple):
    send_offset: int
    recv_offset: int
    nbytes: int


@device
def share_of(variant: Variant, call: Call, owner: int, one_shot: bool) -> Share:
    """With `one_shot`, an allreduce is not cut up: each rank reduces all of it for itself."""
    if variant.scatters or variant.gathers:
        part = owner * call.nbytes
        return Share(part if variant.scatters else 0, part if variant.gathers else 0, call.nbytes)
    if one_shot:
        return Share(0, 0, call.nbytes)
    start = owner * call.share_bytes
    return Share(start, start, max(0, min(call.share_bytes, call.nbytes - start)))


@device
def contributes(variant: Variant, call: Call, rank: int, owner: int) -> bool:
    """Whether the owner's share needs the rank's send."""
    if variant.gathers:
        return rank == owner
    return rank == call.root or not variant.rooted


@device
def receives(variant: Variant, call: Call, rank: int) -> bool:
    """Whether the rank gets any result."""
    return rank != call.root or not variant.rooted


@device
def delivers(variant: Variant, one_shot: bool) -> bool:
    """Whether owners pass their shares on to other ranks."""
    return not (one_shot or variant.scatters)


@device
def transposes(variant: Variant) -> bool:
    """Whether it is an alltoall."""
    return variant.scatters and variant.gathers


@device
def next_rank(variant: Variant, rank: int) -> int:
    return rank + 1 if rank + 1 < variant.world else 0
