"""packet: small messages of any type, in one trip and with no barrier.

Each thread pushes a vector into its peers' workspaces as four packets, then polls its own for
theirs. A packet is one word, 4 bytes of data under a 4-byte tag. A word arrives whole, so its tag
vouches for its data and no fence is needed.

Packets use the two buffers of `device/mailbox.py`, and keep to its rule: a receiver
zeroes each packet that it has read. No tag is 0, so an old packet is never taken for a new one.
"""

from typing import Any

from numba import cuda

from ..device import ptx
from ..device.chunks import read_own_share, read_shares
from ..device.header import workspace_of
from ..device.mailbox import rank_at
from ..device.ptx import device
from ..device.route import receives, share_of
from ..device.vector_exchange import push_as_fallback, push_call
from ..device.vectors import Vector, write_vector
from ..device.wait import keep_waiting, start_wait
from ..protocol.call import Call
from ..protocol.layout import MAILBOX_BUFFER_BYTES, MAILBOXES
from ..protocol.variant import Variant

LOW_32_BITS = (1 << 32) - 1
TAG_BIT = 1 << 30


@cuda.jit
def packet(variant: Variant, call: Call) -> None:
    push_call(variant, call, swap_packets, one_shot=True)


@device
def swap_packets(
    variant: Variant, call: Call, number: int, first: int, workers: int, vectors: Any, _: bool
) -> bool:
    """A thread's part, given its first vectors. It sends all before it waits for any."""
    offset, stride = first, workers * variant.tile_bytes
    while offset < call.nbytes and (call.rank == call.root or not variant.rooted):
        ptx.for_each_rank(variant, push_packets, call, number, offset, vectors)
        offset += stride
        if offset < call.nbytes:
            vectors = read_shares(variant, call, offset, True)
    ok, offset = True, first
    while ok and offset < call.nbytes and receives(variant, call, call.rank):
        ok = take(variant, call, number, offset)
        offset += stride
    return ok


@device
def run_packet(variant: Variant, call: Call, number: int) -> bool:
    return push_as_fallback(variant, call, number, swap_packets, one_shot=True)


@device
def packet_tag(call: Call, number: int) -> int:
    # Size and signature are mixed in, so that ranks that disagree do not take each other's data.
    return (TAG_BIT | (number + call.signature_low + (call.nbytes << 12)) & (TAG_BIT - 1)) << 32


@device
def mailbox(variant: Variant, call: Call, number: int, sender: int, receiver: int) -> int:
    """Low words' packets lie here and high words' a capacity on, so a warp writes whole lines."""
    buffer = workspace_of(call, receiver) + MAILBOXES + (number & 1) * MAILBOX_BUFFER_BYTES
    return buffer + sender * 2 * variant.packet_capacity


@device
def put_word(address: int, word: int, tag: int) -> None:
    ptx.store_pair(
        address, (tag | word & LOW_32_BITS, tag | (word >> 32) & LOW_32_BITS), "relaxed", "sys"
    )


@device
def get_word(address: int, tag: int) -> tuple[int, int]:
    """A word of data, and 0 if both of its packets have arrived."""
    low, high = ptx.load_pair(address, "relaxed", "sys")
    return low & LOW_32_BITS | (high & LOW_32_BITS) << 32, ((low ^ tag) | (high ^ tag)) >> 32


@device
def push_packets(
    variant: Variant, index: int, call: Call, number: int, offset: int, vectors: Any
) -> None:
    if index < variant.world - 1:
        tag, peer = packet_tag(call, number), rank_at(variant, call, index)
        address = mailbox(variant, call, number, call.rank, peer) + offset
        put_word(address, vectors[index][0], tag)
        put_word(address + variant.packet_capacity, vectors[index][1], tag)


@device
def sends_to_us(variant: Variant, call: Call, sender: int) -> bool:
    return sender != call.rank and (sender == call.root or not variant.rooted)


@device
def peek(
    variant: Variant, sender: int, call: Call, number: int, offset: int, ours: Vector
) -> tuple[int, int, int]:
    """The sender's vector, and 0 if all of it has arrived. Our own is never sent."""
    tag = packet_tag(call, number)
    address = mailbox(variant, call, number, sender, call.rank) + offset
    if variant.rooted and sender != call.root:
        return 0, 0, 0
    if variant.world == 1:  # A lone rank has no mailboxes.
        return ours[0], ours[1], 0
    # Our own mailbox is read too, since a branch would keep the loads from flying together.
    low, low_missing = get_word(address, tag)
    high, high_missing = get_word(address + variant.packet_capacity, tag)
    return (ours[0], ours[1], 0) if sender == call.rank else (low, high, low_missing | high_missing)


@device
def vector_of(variant: Variant, sender: int, peeked: Any) -> Vector:
    return peeked[sender][0], peeked[sender][1]


@device
def finish_packets(
    variant: Variant, sender: int, call: Call, number: int, offset: int, vectors: Any
) -> None:
    """Write what is only copied, and zero the sender's packets."""
    if variant.gathers or (variant.rooted and sender == call.root):
        address = call.recv + share_of(variant, call, sender, True).recv_offset + offset
        write_vector(variant, address, call.nbytes - offset, vectors[sender])
    if sends_to_us(variant, call, sender):
        address = mailbox(variant, call, number, sender, call.rank) + offset
        put_word(address, 0, 0)
        put_word(address + variant.packet_capacity, 0, 0)


@device
def poll_packets(variant: Variant, call: Call, number: int, offset: int) -> tuple[Any, bool]:
    """What `peek` gives once a vector has come from each sender, and whether that was in time."""
    ours = read_own_share(variant, call, offset, True)
    wait = start_wait()
    while True:
        peeked = ptx.for_each_rank(variant, peek, call, number, offset, ours)
        late = -1
        for sender in range(variant.world):
            late = sender if peeked[sender][2] != 0 else late
        if late < 0:
            return peeked, True
        wait = keep_waiting(call, late, wait)
        if wait.expired:
            return peeked, False


@device
def take(variant: Variant, call: Call, number: int, offset: int) -> bool:
    """Wait for a vector from each sender, and write the result."""
    peeked, ok = poll_packets(variant, call, number, offset)
    if not ok:
        return False
    vectors = ptx.for_each_rank(variant, vector_of, peeked)
    if variant.reduces:
        write_vector(
            variant, call.recv + offset, call.nbytes - offset, ptx.reduce(variant, vectors)
        )
    ptx.for_each_rank(variant, finish_packets, call, number, offset, vectors)
    return True
