"""Rings: a one-way channel of RING_SLOTS slots for each lane and ordered pair of ranks.

A ring lies in its receiver's workspace. The sender counts the slots that it has filled in a
sequence counter; the receiver counts those that it has emptied in a gating counter, the credit.
Each counter has one writer, and lies in the workspace of the rank that polls it.

A lane is one block. Its counters never go back: each call counts on from the lane's `origin`, which
is the same on all ranks, so nothing that an earlier call or plan left behind can end a wait.
"""

from ..protocol.call import Call, RingCall
from ..protocol.layout import COUNTERS, LANE_ORIGINS, LINE, RING_SLOTS, RINGS, VECTOR, WORD
from ..protocol.variant import Variant
from . import ptx
from .header import workspace_of
from .ptx import device
from .route import receives
from .wait import wait_for_counter

SEQUENCE = 0
CREDIT = WORD


@device
def load_origin(call: Call) -> int:
    return ptx.load(call.state + LANE_ORIGINS + ptx.reread_block() * WORD, "relaxed", "cta")


@device
def store_origin(call: Call, origin: int) -> None:
    if ptx.reread_thread() == 0:
        ptx.store(call.state + LANE_ORIGINS + ptx.reread_block() * WORD, origin, "relaxed", "cta")


@device
def slot_address(variant: Variant, call: RingCall, sender: int, receiver: int, slot: int) -> int:
    ring = ptx.reread_block() * (variant.world - 1) + (sender - 1 if sender > receiver else sender)
    index = ring * RING_SLOTS + (slot & (RING_SLOTS - 1))
    return workspace_of(call, receiver) + RINGS + index * call.slot_bytes


@device
def counters(call: Call, writer: int, reader: int) -> int:
    """The writer's sequence for its ring to the reader, and then its credit for the ring back."""
    return workspace_of(call, reader) + COUNTERS + ptx.reread_block() * LINE + writer * VECTOR


@device
def is_peer(variant: Variant, call: Call, rank: int) -> bool:
    return rank < variant.world and rank != call.rank


@device
def wait_for_credit(variant: Variant, call: Call, origin: int, slot: int) -> bool:
    """Until our receivers have emptied this slot. All are empty once the headers have matched."""
    # The block's last threads do this while its first, in another warp, wait for slots.
    peer = variant.threads - 1 - ptx.reread_thread()
    if slot < RING_SLOTS or not (is_peer(variant, call, peer) and receives(variant, call, peer)):
        return True
    credit = counters(call, peer, call.rank) + CREDIT
    return wait_for_counter(call, peer, credit, origin + slot - RING_SLOTS + 1)


@device
def wait_for_slot(variant: Variant, call: Call, origin: int, slot: int) -> bool:
    """Until our senders have published this slot."""
    peer = ptx.reread_thread()
    if not (is_peer(variant, call, peer) and receives(variant, call, call.rank)):
        return True
    sequence = counters(call, peer, call.rank) + SEQUENCE
    return wait_for_counter(call, peer, sequence, origin + slot + 1)


@device
def publish(variant: Variant, call: Call, origin: int, filled: int, emptied: int) -> None:
    """Tell each peer how many slots the block had filled and emptied at its last barrier."""
    peer = ptx.reread_thread()
    if is_peer(variant, call, peer):
        # A release is slow, so one serves both counters.
        both = origin + filled, origin + emptied
        ptx.store_pair(counters(call, call.rank, peer), both, "release", "sys")
