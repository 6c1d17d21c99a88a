"""Mailboxes: vectors that are their own flags, so that a push needs no tag and no fence.

A rank has a mailbox for each peer. An empty place holds zeros, and no word that is sent is zero.
A word arrives whole, so a receiver polls until none is zero, and empties the place after reading.

Calls alternate between two buffers, and a call that succeeds leaves its buffer empty. A rank cannot
start call n + 2 until it has every header of n + 1, which a peer sends only after finishing n.

Peers go by `index`: the ranks less our own, in order. That keeps our rank out of the polling loop.
Each poll is a trip to the L2 cache, so a thread waits for a whole batch of vectors in one loop.
"""

from typing import Any, NamedTuple

from ..protocol.call import Call
from ..protocol.layout import MAILBOX_BUFFER_BYTES, MAILBOXES, WORKSPACE_BYTES
from ..protocol.variant import Variant
from . import ptx
from .header import workspace_of
from .ptx import device
from .vectors import Batch, Vector
from .wait import keep_waiting, start_wait

Vectors = Any  # a tuple with one for each rank; by index, the last is ours


class Mail(NamedTuple):
    """How one vector of a batch travels: at one offset in the mailboxes, to or from some peers."""

    offset: int
    first: int  # the index of the first peer; the others follow it
    peers: int


@device
def rank_at(variant: Variant, call: Call, index: int) -> int:
    if index == variant.world - 1:
        return call.rank
    return index + 1 if index >= call.rank else index


@device
def mailbox_offset(number: int, offset: int) -> int:
    """From the start of a workspace, to `offset` in the first mailbox of this call's buffer."""
    return MAILBOXES + (number & 1) * MAILBOX_BUFFER_BYTES + offset


@device
def outbox(variant: Variant, call: Call, index: int) -> int:
    """Our mailbox in a peer's workspace. It has none for itself, so ours may come one earlier."""
    above = workspace_of(call, 1) + call.rank * variant.mailbox_bytes
    below = workspace_of(call, 0) + (call.rank - 1) * variant.mailbox_bytes
    return (above if index >= call.rank else below) + index * WORKSPACE_BYTES


@device
def inbox(variant: Variant, call: Call, mail: Mail, peer: int) -> int:
    index = mail.first + peer
    return workspace_of(call, call.rank) + index * variant.mailbox_bytes + mail.offset


@device
def encode(vector: Vector) -> Vector:
    """Words travel inverted. All ones, a NaN in every float type, goes as another NaN."""
    return ptx.at_least_one(~vector[0]), ptx.at_least_one(~vector[1])


@device
def store_words(address: int, words: Vector) -> None:
    ptx.store_pair(address, words, "relaxed", "sys")


@device
def put(variant: Variant, index: int, call: Call, offset: int, vectors: Vectors) -> None:
    if index < variant.world - 1:
        store_words(outbox(variant, call, index) + offset, encode(vectors[index]))


@device
def put_batch(variant: Variant, call: Call, mail: Batch, batch: Batch) -> None:
    for index in range(variant.batch):
        (offset, first, peers), words = mail[index], encode(batch[index])
        for peer in range(variant.world - 1):
            address = outbox(variant, call, first + peer) + offset
            ptx.store_pair_if(peer < peers, address, words, "relaxed", "sys")


@device
def repeat(variant: Variant, index: int, vector: Vector) -> Vector:
    return vector


@device
def put_all(variant: Variant, call: Call, offset: int, vector: Vector) -> None:
    ptx.for_each_rank(variant, put, call, offset, ptx.for_each_rank(variant, repeat, vector))


@device
def look(variant: Variant, peer: int, call: Call, mail: Mail) -> Vector:
    words: Vector = (-1, -1)
    if peer < mail.peers:
        words = ptx.load_pair(inbox(variant, call, mail, peer), "relaxed", "sys")
    return words


@device
def look_at_all(variant: Variant, index: int, call: Call, mail: Batch) -> Vectors:
    return ptx.for_each_rank(variant, look, call, mail[index])


@device
def decode(variant: Variant, peer: int, words: Vectors) -> Vector:
    return ~words[peer][0], ~words[peer][1]


@device
def decode_all(variant: Variant, index: int, words: Batch) -> Vectors:
    return ptx.for_each_rank(variant, decode, words[index])


@device
def poll_mail(variant: Variant, call: Call, mail: Batch) -> tuple[Batch, bool]:
    """Gives the peers' vectors for each `Mail`, by index, and whether all came in time."""
    wait = start_wait()
    while True:
        words = ptx.for_each_in_batch(variant, look_at_all, call, mail)
        # `arrived` does not depend on `late`, so only a wait that goes on pays for finding that.
        arrived, late = True, 0
        for index in range(variant.batch):
            for peer in range(variant.world - 1):
                low, high = words[index][peer]
                here = (low != 0) & (high != 0)
                arrived, late = arrived & here, late if here else mail[index].first + peer
        if arrived:
            break
        wait = keep_waiting(ptx.reread(call), rank_at(variant, call, late), wait)
        if wait.expired:
            break
    return ptx.for_each_in_batch(variant, decode_all, words), arrived


@device
def take_batch(variant: Variant, call: Call, mail: Batch) -> tuple[Batch, bool]:
    """Wait for a batch's mail, and empty its places."""
    vectors, ok = poll_mail(variant, call, mail)
    for index in range(variant.batch):
        for peer in range(variant.world - 1):
            if peer < mail[index].peers:
                store_words(inbox(variant, call, mail[index], peer), (0, 0))
    return vectors, ok


@device
def first_from_all(variant: Variant, index: int, offset: int) -> Mail:
    return Mail(offset, 0, variant.world - 1 if index == 0 else 0)


@device
def take_all(variant: Variant, call: Call, offset: int) -> tuple[Vectors, bool]:
    """Wait for one vector from every peer. `empty_all` must follow, once the result is sent."""
    vectors, ok = poll_mail(variant, call, ptx.for_each_in_batch(variant, first_from_all, offset))
    return vectors[0], ok


@device
def empty_all(variant: Variant, call: Call, offset: int) -> None:
    for peer in range(variant.world - 1):
        store_words(inbox(variant, call, first_from_all(variant, 0, offset), peer), (0, 0))


@device
def in_rank_order(variant: Variant, rank: int, call: Call, theirs: Vectors, ours: Vector) -> Vector:
    # The tests of `rank` alone fold away, since it is a constant.
    vector: Vector = ours
    if rank > 0 and rank > call.rank:
        vector = theirs[rank - 1]
    elif rank < variant.world - 1 and rank < call.rank:
        vector = theirs[rank]
    return vector
