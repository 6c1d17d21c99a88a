"""One thread's vector of every rank's share, between the caller's arrays and registers."""

from ..protocol.call import Call
from ..protocol.layout import VECTOR
from ..protocol.variant import Variant
from . import ptx
from .mailbox import Vectors, rank_at, repeat
from .ptx import device
from .route import share_of
from .vectors import Vector, aligned, read_vector, write_vector


@device
def all_whole(variant: Variant, call: Call, array: int, offset: int) -> bool:
    """Whether every share has an aligned vector here: one test, to keep the usual path short."""
    shortest = share_of(variant, call, variant.world - 1, False).nbytes
    return aligned(array | call.share_bytes) & (offset + VECTOR <= shortest)


@device
def read_share(variant: Variant, index: int, call: Call, offset: int, whole: bool) -> Vector:
    share = share_of(variant, call, rank_at(variant, call, index), False)
    address = call.send + share.send_offset + offset
    return (
        ptx.load_vector(address) if whole else read_vector(variant, address, share.nbytes - offset)
    )


@device
def read_own_share(variant: Variant, call: Call, offset: int, one_shot: bool) -> Vector:
    share = share_of(variant, call, call.rank, one_shot)
    return read_vector(variant, call.send + share.send_offset + offset, share.nbytes - offset)


@device
def read_shares(variant: Variant, call: Call, offset: int, one_shot: bool) -> Vectors:
    """What this rank contributes to each rank's share, by the index of its mailbox."""
    if one_shot and not variant.scatters:
        return ptx.for_each_rank(variant, repeat, read_own_share(variant, call, offset, one_shot))
    if all_whole(variant, call, call.send, offset):
        return ptx.for_each_rank(variant, read_share, call, offset, True)
    return ptx.for_each_rank(variant, read_share, call, offset, False)


@device
def write_own_share(
    variant: Variant, call: Call, offset: int, one_shot: bool, vector: Vector
) -> None:
    share = share_of(variant, call, call.rank, one_shot)
    write_vector(variant, call.recv + share.recv_offset + offset, share.nbytes - offset, vector)


@device
def write_share(
    variant: Variant, index: int, call: Call, offset: int, vectors: Vectors, whole: bool
) -> None:
    share = share_of(variant, call, rank_at(variant, call, index), False)
    address = call.recv + share.recv_offset + offset
    if index < variant.world - 1 and whole:
        ptx.store_vector(address, vectors[index])
    elif index < variant.world - 1:
        write_vector(variant, address, share.nbytes - offset, vectors[index])


@device
def write_shares(variant: Variant, call: Call, offset: int, vectors: Vectors) -> None:
    """The peers' shares of the result."""
    if all_whole(variant, call, call.recv, offset):
        ptx.for_each_rank(variant, write_share, call, offset, vectors, True)
    else:
        ptx.for_each_rank(variant, write_share, call, offset, vectors, False)
