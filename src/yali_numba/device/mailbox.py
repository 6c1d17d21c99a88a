"""Mailboxes: vectors that are their own flags, so that a push needs no tag and no fence.

A rank has a mailbox for each peer. An empty place holds zeros, and no word that is sent is zero.
A word arrives whole, so a receiver polls until none is zero, and empties the place after reading.

Calls alternate between two buffers, and a call that succeeds leaves its buffer empty. A rank cannot
start call n + 2 until it has every header of n + 1, which a peer sends only after finishing n.

Peers go by `index`: the ranks less our own, in order. That keeps our rank out of the polling loop.
"""

from typing import Any

from ..protocol.call import Call
from ..protocol.layout import MAILBOX_BUFFER_BYTES, MAILBOXES, WORKSPACE_BYTES
from ..protocol.variant import Variant
from . import ptx
from .header import workspace_of
from .ptx import device
from .vectors import Vector
from .wait import keep_waiting, start_wait

Vectors = Any  # a tuple with one for each rank; by index, the last is ours


@device
def rank_at(variant: Variant, call: Call, index: int) -> int:
    if index == variant.world - 1:
        return call.rank
    return index + 1 if index >= call.rank else index


@device
def place_of(number: int, offset: int) -> int:
    """A place in the first mailbox of this call's buffer, from the start of a workspace."""
    return MAILBOXES + (number & 1) * MAILBOX_BUFFER_BYTES + offset


@device
def encode(word: int) -> int:
    """Words travel inverted. All ones, a NaN in every float type, goes as another NaN."""
    return ptx.at_least_one(~word)


@device
def store_words(address: int, words: Vector) -> None:
    ptx.store_pair(address, words, "relaxed", "sys")


@device
def put(variant: Variant, index: int, call: Call, place: int, vectors: Vectors) -> None:
    if index < variant.world - 1:
        # A peer below us leaves itself out of its mailboxes, so there ours comes one earlier.
        above = workspace_of(call, 1) + call.rank * variant.mailbox_bytes
        below = workspace_of(call, 0) + (call.rank - 1) * variant.mailbox_bytes
        address = (above if index >= call.rank else below) + index * WORKSPACE_BYTES + place
        store_words(address, (encode(vectors[index][0]), encode(vectors[index][1])))


@device
def repeat(variant: Variant, index: int, vector: Vector) -> Vector:
    return vector


@device
def put_all(variant: Variant, call: Call, place: int, vector: Vector) -> None:
    ptx.for_each_rank(variant, put, call, place, ptx.for_each_rank(variant, repeat, vector))


@device
def look(variant: Variant, index: int, first: int) -> Vector:
    words: Vector = (-1, -1)
    if index < variant.world - 1:
        words = ptx.load_pair(first + index * variant.mailbox_bytes, "relaxed", "sys")
    return words


@device
def decode(variant: Variant, index: int, words: Vectors) -> Vector:
    return ~words[index][0], ~words[index][1]


@device
def take_all(variant: Variant, call: Call, place: int) -> tuple[Vectors, bool]:
    """Wait for a vector from every peer. Gives them by index, and whether they came."""
    first, wait = workspace_of(call, call.rank) + place, start_wait()
    while True:
        words = ptx.for_each_rank(variant, look, first)
        late = -1
        for index in range(variant.world - 1):
            late = index if (words[index][0] == 0) | (words[index][1] == 0) else late
        if late < 0:
            break
        wait = keep_waiting(ptx.reread(call), rank_at(variant, call, late), wait)
        if wait.expired:
            break
    return ptx.for_each_rank(variant, decode, words), late < 0


@device
def empty_all(variant: Variant, call: Call, place: int) -> None:
    for index in range(variant.world - 1):
        address = workspace_of(call, call.rank) + place + index * variant.mailbox_bytes
        store_words(address, (0, 0))


@device
def in_rank_order(variant: Variant, rank: int, call: Call, theirs: Vectors, ours: Vector) -> Vector:
    # The tests of `rank` alone fold away, since it is a constant.
    vector: Vector = ours
    if rank > 0 and rank > call.rank:
        vector = theirs[rank - 1]
    elif rank < variant.world - 1 and rank < call.rank:
        vector = theirs[rank]
    return vector
