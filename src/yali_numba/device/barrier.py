"""Barriers between a block and its peers on other ranks. Its thread r deals with rank r."""

from numba import cuda

from ..protocol.call import Call
from ..protocol.layout import EXIT_FLAGS, LINE, WORD
from ..protocol.variant import Variant
from . import ptx
from .header import Header, post_header, wait_for_header, workspace_of
from .lifecycle import NO_CALL, admit_next_call, begin_call
from .ptx import device
from .wait import wait_for_counter


@device
def meet_peer(variant: Variant, call: Call, number: int, posts: bool) -> Header:
    """Swap headers with this thread's peer. One block of the grid `posts`; any may listen."""
    peer = ptx.reread_thread()
    if number == NO_CALL or peer >= variant.world:
        return Header(number != NO_CALL, 0, 0)
    if posts:
        post_header(call, number, peer)
    return wait_for_header(call, number, peer)


@device
def entry_barrier(variant: Variant, call: Call) -> tuple[int, Header, bool]:
    """Begin the call, and wait until every rank has entered it. Only then may we write a slot.

    Each peer's send is then ready, and it has finished the last call, which may have used the
    workspace in another way. Gives the call's number, this thread's header, and whether all agreed.
    """
    number = begin_call(variant, call)
    header = meet_peer(variant, call, number, cuda.blockIdx.x == 0)
    ok = ptx.syncthreads_and(header.agreed)
    admit_next_call(variant, call)
    return number, header, ok


@device
def exit_flag(call: Call, sender: int, receiver: int) -> int:
    return workspace_of(call, receiver) + EXIT_FLAGS + ptx.reread_block() * LINE + sender * WORD


@device
def exit_barrier(variant: Variant, call: Call, number: int, wrote_to_peers: bool) -> bool:
    """Tell each peer that this block is done with its arrays, and wait to hear the same."""
    # One thread signals for the whole block, so all its threads must be done first.
    cuda.syncthreads()
    peer = ptx.reread_thread()
    if peer >= variant.world or peer == call.rank:
        return True
    if wrote_to_peers:
        # Release, or the peer could finish while our results are still on their way.
        ptx.store(exit_flag(call, call.rank, peer), number, "release", "sys")
    else:
        # Relaxed: we only read, and a value that has arrived cannot be changed by a later write.
        ptx.store(exit_flag(call, call.rank, peer), number, "relaxed", "sys")
    return wait_for_counter(call, peer, exit_flag(call, peer, call.rank), number)
