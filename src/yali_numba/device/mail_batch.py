"""Sending and receiving a batch of vectors by the mailboxes.

Each look at a mailbox is a trip to the L2 cache, even if the vector has long been there. So a
thread waits for all of its batch in one loop.
"""

from typing import Any, NamedTuple

from ..protocol.call import Call
from ..protocol.layout import WORKSPACE_BYTES
from ..protocol.variant import Variant
from . import ptx
from .header import workspace_of
from .mailbox import Vectors, decode, encode, rank_at, store_words
from .ptx import device
from .rows import Batch
from .vectors import Vector
from .wait import keep_waiting, start_wait


class Mail(NamedTuple):
    """How one vector of a batch travels: by one place, to or from some peers."""

    place: int
    first: int  # the index of the first peer; the others follow it
    peers: int


@device
def put_batch(variant: Variant, call: Call, mail: Batch, batch: Batch) -> None:
    # A peer below us leaves itself out of its mailboxes, so there ours comes one earlier.
    above = workspace_of(call, 1) + call.rank * variant.mailbox_bytes
    below = workspace_of(call, 0) + (call.rank - 1) * variant.mailbox_bytes
    for index in range(variant.batch):
        place, first, peers = mail[index]
        words = encode(batch[index][0]), encode(batch[index][1])
        for peer in range(variant.world - 1):
            ours = (above if first + peer >= call.rank else below) + (
                first + peer
            ) * WORKSPACE_BYTES
            ptx.store_pair_if(peer < peers, ours + place, words, "relaxed", "sys")


@device
def address_of(variant: Variant, call: Call, mail: Mail, peer: int) -> int:
    return workspace_of(call, call.rank) + (mail.first + peer) * variant.mailbox_bytes + mail.place


@device
def look_for(variant: Variant, peer: int, call: Call, mail: Mail) -> Vector:
    words: Vector = (-1, -1)
    if peer < mail.peers:
        words = ptx.load_pair(address_of(variant, call, mail, peer), "relaxed", "sys")
    return words


@device
def look_for_all(variant: Variant, index: int, call: Call, mail: Batch) -> Vectors:
    return ptx.for_each_rank(variant, look_for, call, mail[index])


@device
def decode_all(variant: Variant, index: int, words: Batch) -> Vectors:
    return ptx.for_each_rank(variant, decode, words[index])


@device
def take_batch(variant: Variant, call: Call, mail: Batch) -> tuple[Any, bool]:
    """Gives the peers' vectors for each `Mail`, and whether all came. Empties their places."""
    wait = start_wait()
    while True:
        words = ptx.for_each_in_batch(variant, look_for_all, call, mail)
        # Not a test of `late`, so that only a long wait pays for finding that.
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
    for index in range(variant.batch):
        for peer in range(variant.world - 1):
            if peer < mail[index].peers:
                store_words(address_of(variant, call, mail[index], peer), (0, 0))
    return ptx.for_each_in_batch(variant, decode_all, words), arrived
