"""Rings: a one-way channel of RING_SLOTS slots for each lane and ordered pair of ranks.

A ring lies in its receiver's workspace. The sender counts the slots that it has filled in a
sequence counter beside the ring; the receiver counts those that it has emptied in a gating counter,
the credit, in the sender's workspace. So each counter has one writer, and is polled where it lives.

A lane is one block. Its counters never go back: each call counts on from the lane's `origin`, which
is the same on all ranks, so nothing that an earlier call or plan left behind can end a wait.
"""

from . import ptx
from .header import workspace_of
from .layout import CREDITS, LANE_ORIGINS, LINE, RING_SLOTS, RINGS, SEQUENCES, WORD, Call
from .ptx import device
from .route import receives
from .variant import Variant
from .wait import wait_for_counter


@device
def load_origin(call: Call) -> int:
    origin: int = ptx.load(call.state + LANE_ORIGINS + ptx.block_index() * WORD, "relaxed", "gpu")
    return origin


@device
def store_origin(call: Call, origin: int) -> None:
    if ptx.thread_index() == 0:
        ptx.store(call.state + LANE_ORIGINS + ptx.block_index() * WORD, origin, "relaxed", "gpu")


@device
def slot_address(variant: Variant, call: Call, sender: int, receiver: int, slot: int) -> int:
    ring = ptx.block_index() * (variant.world - 1) + (sender - 1 if sender > receiver else sender)
    index = ring * RING_SLOTS + (slot & (RING_SLOTS - 1))
    return workspace_of(call, receiver) + RINGS + index * call.slot_bytes


@device
def counter(call: Call, kind: int, writer: int, reader: int) -> int:
    return workspace_of(call, reader) + kind + ptx.block_index() * LINE + writer * WORD


@device
def linked(variant: Variant, call: Call, sender: int, receiver: int) -> bool:
    """Whether this call uses the ring from one rank to another."""
    in_group = sender < variant.world and receiver < variant.world
    return in_group and sender != receiver and receives(variant, call, receiver)


@device
def credit_peer(variant: Variant) -> int:
    """The block's last threads see to credits and its first to slots, in warps of their own."""
    return variant.threads - 1 - ptx.thread_index()


@device
def wait_for_credit(variant: Variant, call: Call, origin: int, slot: int) -> bool:
    """Until our receivers have emptied this slot. All are empty once the headers have matched."""
    peer = credit_peer(variant)
    if slot < RING_SLOTS or not linked(variant, call, call.rank, peer):
        return True
    credit = counter(call, CREDITS, peer, call.rank)
    return wait_for_counter(call, peer, credit, origin + slot - RING_SLOTS + 1)


@device
def publish(variant: Variant, call: Call, origin: int, slot: int) -> None:
    """Hand over a slot that the block filled before its last barrier."""
    peer = ptx.thread_index()
    if linked(variant, call, call.rank, peer):
        ptx.store(counter(call, SEQUENCES, call.rank, peer), origin + slot + 1, "release", "sys")


@device
def wait_for_slot(variant: Variant, call: Call, origin: int, slot: int) -> bool:
    """Until our senders have published this slot."""
    peer = ptx.thread_index()
    if not linked(variant, call, peer, call.rank):
        return True
    sequence = counter(call, SEQUENCES, peer, call.rank)
    return wait_for_counter(call, peer, sequence, origin + slot + 1)


@device
def return_credit(variant: Variant, call: Call, origin: int, slot: int) -> None:
    """Hand back a slot that the block read before its last barrier."""
    peer = credit_peer(variant)
    if linked(variant, call, peer, call.rank):
        ptx.store(counter(call, CREDITS, call.rank, peer), origin + slot + 1, "release", "sys")
