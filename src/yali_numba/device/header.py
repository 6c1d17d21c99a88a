"""Headers: how ranks learn that a peer has entered the call, and that it is the same call.

Ranks that disagree may run different kernels and grids, so every kernel puts its header in the
same place. A header is four words: two of the signature, and the addresses at which its reader
finds the sender's arrays. Each word carries the call's tag, so they may arrive in any order.

There are two buffers. A rank cannot finish call n + 1, and so reuse the buffer of call n, until it
has the peer's header for n + 1, which the peer sends only after it has finished n.
"""

from typing import NamedTuple

from ..protocol import layout
from ..protocol.call import EVERYWHERE, PRIVATE, Call
from ..protocol.layout import HEADER_WORD_BITS, MAX_RANKS, VECTOR, WORD
from . import ptx
from .ptx import device
from .wait import keep_waiting, last_if_left, raise_alarm, report_on, start_wait

VALUE_MASK = (1 << HEADER_WORD_BITS) - 1


class Header(NamedTuple):
    agreed: bool
    send: int  # 0 if we cannot address it
    recv: int


@device
def workspace_of(call: Call, rank: int) -> int:
    return call.workspaces + rank * layout.WORKSPACE_BYTES


@device
def header_address(call: Call, number: int, sender: int, receiver: int) -> int:
    index = (number & 1) * MAX_RANKS + sender
    return workspace_of(call, receiver) + layout.HEADERS + index * layout.HEADER_BYTES


@device
def header_tag(number: int) -> int:
    # Every call rewrites the whole header, so a few bits tell it from the one two calls ago.
    return (64 | number & 63) << HEADER_WORD_BITS


@device
def address_for(call: Call, peer: int, address: int, region: int) -> int:
    """Where `peer` finds one of our arrays, or 0 if it cannot."""
    if region == PRIVATE:
        return 0
    if region == EVERYWHERE:
        return address
    shift = call.state + layout.REGION_SHIFTS + (region * MAX_RANKS + peer) * WORD
    return (address + ptx.load(shift, "relaxed", "cta")) & VALUE_MASK


@device
def post_header(call: Call, number: int, peer: int) -> None:
    send = address_for(call, peer, call.send, call.send_region)
    recv = address_for(call, peer, call.recv, call.recv_region)
    header, tag = header_address(call, number, call.rank, peer), header_tag(number)
    # Relaxed: a header vouches only for earlier kernels' work, which their end has released.
    ptx.store_pair(header, (tag | call.signature_low, tag | call.signature_high), "relaxed", "sys")
    ptx.store_pair(header + VECTOR, (tag | send, tag | recv), "relaxed", "sys")


@device
def withdraw_header(call: Call, number: int, peer: int) -> None:
    """Keep a peer that turns up after we have given up away from our arrays."""
    ptx.store(header_address(call, number, call.rank, peer), 0, "relaxed", "sys")


@device
def wait_for_header(call: Call, number: int, peer: int) -> Header:
    header, tag = header_address(call, number, peer, call.rank), header_tag(number)
    wait = start_wait()
    while not wait.expired:
        wait = last_if_left(call, peer, wait)
        low, high = ptx.load_pair(header, "relaxed", "sys")
        # Acquire, so that what we do next comes after all that the peer did before this call.
        send, recv = ptx.load_pair(header + VECTOR, "acquire", "sys")
        low, high, send, recv = low ^ tag, high ^ tag, send ^ tag, recv ^ tag
        if (low | high | send | recv) >> HEADER_WORD_BITS == 0:
            agreed = low == call.signature_low and high == call.signature_high
            if not agreed:
                report_mismatch(call, peer, low, high)
            return Header(agreed, send, recv)
        wait = keep_waiting(call, peer, wait)
    return Header(False, 0, 0)


@device
def report_mismatch(call: Call, peer: int, low: int, high: int) -> None:
    report, ours = report_on(call, peer), (call.signature_low, call.signature_high)
    ptx.store_pair(report + layout.OUR_SIGNATURE, ours, "relaxed", "sys")
    ptx.store_pair(report + layout.THEIR_SIGNATURE, (low, high), "relaxed", "sys")
    # Release, so that a host never reads half a report.
    ptx.store(report + layout.DISAGREED, 1, "release", "sys")
    raise_alarm(call)
