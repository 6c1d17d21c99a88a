"""Spreading a wide row over several blocks, each with a segment of it: one batch.

A multiprocessor moves only so many bytes at once, and a step of decoding has few rows to give out.
Such blocks are siblings, and have one row between them. With `call.spread` at 0, a block has whole
rows, and its segment is all of one.

Siblings swap words through trays in their rank's own memory. As in a mailbox, a word that is sent
is never zero, and its reader empties the place.
"""

from numpy import int32

from ..protocol.call import NormCall
from ..protocol.layout import MAX_SEGMENTS, TRAY_WORDS, TRAYS, WORD
from ..protocol.variant import Variant
from . import ptx
from .ptx import device
from .wait import keep_waiting, start_wait

# The floats that siblings swap are never negative, so a sign bit is free to mark a word as sent.
SENT = 1 << 31
FLOAT_BITS = SENT - 1

Words = tuple[int, int, int, int]  # by segment


@device
def first_row(call: NormCall) -> int:
    return ptx.reread_block() >> call.spread


@device
def our_segment(call: NormCall) -> int:
    return ptx.reread_block() & ((1 << call.spread) - 1) if call.spread != 0 else 0


@device
def segment_start(variant: Variant, call: NormCall) -> int:
    return our_segment(call) * variant.batch_bytes


@device
def in_segment(variant: Variant, call: NormCall, offset: int) -> bool:
    """For an offset in the row that is not before the segment."""
    end = segment_start(variant, call) + variant.batch_bytes
    within = (call.spread == 0) | (int32(offset) < int32(end))
    return bool(within & (int32(offset) < int32(call.row_bytes)))


@device
def tray(call: NormCall, block: int, partner: int, place: int) -> int:
    """Block b's partner k is block b ^ k, so each of a pair knows the other by the same number."""
    first = call.state + TRAYS + (block * (MAX_SEGMENTS - 1) * TRAY_WORDS + place) * WORD
    return first + (partner - 1) * TRAY_WORDS * WORD


@device
def store_in_tray(address: int, word: int) -> None:
    ptx.store(address, word, "relaxed", "gpu")


@device
def look_in_tray(call: NormCall, partner: int, place: int) -> int:
    word = SENT
    if partner >> call.spread == 0:
        word = ptx.load(tray(call, ptx.reread_block(), partner, place), "relaxed", "gpu")
    return word


@device
def swap(call: NormCall, place: int, word: int) -> Words:
    """Give the siblings a word of floats, and get every segment's. Beyond the last they are 0.

    Even a thread whose call has failed must come. If a wait fails here, the floats are NaN.
    """
    block, ours = ptx.reread_block(), word | SENT
    for partner in range(1, MAX_SEGMENTS):
        if partner >> call.spread == 0:
            store_in_tray(tray(call, block ^ partner, partner, place), ours)
    wait = start_wait()
    while True:
        one = look_in_tray(call, 1, place)
        two, three = look_in_tray(call, 2, place), look_in_tray(call, 3, place)
        if one & two & three & SENT:
            break
        wait = keep_waiting(ptx.reread(call), call.rank, wait)
        if wait.expired:
            return -1, -1, -1, -1
    for partner in range(1, MAX_SEGMENTS):
        if partner >> call.spread == 0:
            store_in_tray(tray(call, block, partner, place), 0)
    if our_segment(call) & 1:
        ours, one, two, three = one, ours, three, two
    return (two, three, ours, one) if our_segment(call) & 2 else (ours, one, two, three)
