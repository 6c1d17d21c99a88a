"""The first and last step of every kernel: numbering the call, and failing it.

Calls are numbered on the device, so a CUDA graph may replay at any time. The blocks of a launch
add exactly TICKETS_PER_CALL to the rank's ticket between them, each as it leaves. While any block
has yet to leave, the total is short, so every block works out the same number whatever the grid.
That needs a rank's launches to take turns, which `turns.py` checks.
"""

from typing import Any

from numba import cuda

from ..protocol.call import Call
from ..protocol.layout import TICKET, TICKET_SHIFT, TICKETS_PER_CALL, VECTOR
from ..protocol.variant import Variant
from . import ptx
from .header import withdraw_header
from .ptx import device
from .route import receives
from .turns import (
    begin_turn,
    end_turn,
    has_turn,
    refuse_later_calls,
    report_any_overlap,
    state_word,
)
from .vectors import write_vector
from .wait import BACKOFF_NS

NO_CALL = 0
# Once the alarm is up, a block that is running leaves within milliseconds.
WORKERS_PATIENCE_NS = 1_000_000_000


@device
def begin_call(variant: Variant, call: Call) -> int:
    ptx.wait_for_last_kernel(variant)
    number = call_number(call)
    explain_no_call(call, number)
    return number


@device
def call_number(call: Call) -> int:
    """From 1, or NO_CALL once the rank has failed: queued calls then drain. Once in each thread."""
    begin_turn(call)
    ticket, running = ptx.load_pair(call.state + TICKET, "relaxed", "gpu")
    return (ticket >> TICKET_SHIFT) + 1 if has_turn(call, running) else NO_CALL


@device
def explain_no_call(call: Call, number: int) -> None:
    """After `call_number` and before any barrier or wait. Its branch would delay the first send."""
    if number == NO_CALL:
        report_any_overlap(call)


@device
def admit_next_call(variant: Variant, call: Call) -> None:
    """Let the next launch get ready early, unless it could crowd out blocks that a peer needs."""
    if call.can_overlap_next_call:
        ptx.admit_next_kernel(variant)


@device
def end_call(variant: Variant, call: Call, number: int, ok: bool, workers: int) -> None:
    """Leave as a whole block. The first `workers` blocks of the grid share the writing of recv."""
    end_call_with(variant, call, number, ok, workers, poison_tiles)


@device
def end_call_with(
    variant: Variant, call: Call, number: int, ok: bool, workers: int, poison: Any
) -> None:
    """The same, for a kernel whose blocks do not share their writing by tiles of recv."""
    thread, block = cuda.threadIdx.x, cuda.blockIdx.x
    # Every thread has read the ticket by now; otherwise a late one could see the next number.
    if ptx.syncthreads_and(ok):
        ptx.admit_next_kernel(variant)  # The block waits for no peer any more.
        add_tickets(call)
        return
    if thread == 0:
        refuse_later_calls(call)
    if thread < variant.world and number != NO_CALL:
        withdraw_header(call, number, thread)
    if variant.is_float and receives(variant, call, call.rank):
        first, step = block, workers
        # By a vote: a thread that started late has no number, though the call began.
        if block >= workers and not ptx.syncthreads_and(number == NO_CALL):
            # Nothing tells the workers what the headers said, so they may have written a result.
            wait_for_workers(call)
            first, step = 0, 1
        if first < workers:
            poison(variant, call, first, step)
    add_tickets(call)


@device
def add_tickets(call: Call) -> None:
    if cuda.threadIdx.x == 0:
        tickets = TICKETS_PER_CALL + 1 - cuda.gridDim.x if cuda.blockIdx.x == 0 else 1
        ptx.add(state_word(call, TICKET), tickets, "relaxed", "gpu")
        end_turn(call)


@device
def wait_for_workers(call: Call) -> None:
    """Until only this block's ticket is missing, which it may never be if launches overlapped."""
    if cuda.threadIdx.x == 0:  # Another could miss the moment before this one adds that ticket.
        deadline = ptx.clock_ns() + WORKERS_PATIENCE_NS
        while ptx.clock_ns() < deadline:
            if (ptx.load(call.state + TICKET, "relaxed", "gpu") + 1) & (TICKETS_PER_CALL - 1) == 0:
                break
            ptx.sleep_ns(BACKOFF_NS)
    cuda.syncthreads()


@device
def poison_tiles(variant: Variant, call: Call, first: int, step: int) -> None:
    """Fill tiles first, first + step, ... of recv with NaN, so that it passes for no result."""
    end = call.nbytes * variant.world if variant.gathers else call.nbytes
    offset = first * variant.tile_bytes + cuda.threadIdx.x * VECTOR
    while offset < end:
        write_vector(variant, call.recv + offset, end - offset, (-1, -1))
        offset = ptx.opaque(offset + step * variant.tile_bytes)
