"""What push_norm and push2_norm share: which rows a block has, and its loops over them.

A block has whole rows, since a norm needs all of one, unless a row is spread over several blocks.
Each of its teams sends all its rows before it waits for any. No block is launched without a row. If
there are no rows, one block finds a row of no bytes.
"""

from typing import Any

from numpy import int32

from ..protocol.call import NormCall
from ..protocol.layout import LOW_31_BITS, VECTOR
from ..protocol.variant import Variant
from . import ptx
from .barrier import meet_peer
from .lifecycle import (
    NO_CALL,
    admit_next_call,
    begin_call,
    call_number,
    end_call_with,
    explain_no_call,
)
from .mailbox import Vectors, in_rank_order, put_batch
from .ptx import device
from .rows import (
    as_packed,
    as_spread,
    as_usual,
    first_in_segment,
    first_offset,
    has_one_batch,
    in_row,
    is_aligned,
    poison_rows,
    position,
    read_batch,
    row_of,
    write_residual,
)
from .segments import in_segment
from .teams import empty_unless
from .vectors import Vector


@device
def run_call(variant: Variant, call: NormCall, exchange: Any) -> None:
    """`exchange` does a block's part, and gives whether all went well."""
    number = NO_CALL  # Only the block that posts a header needs it at the end, to withdraw that.
    if ptx.reread_block() == workers():
        # One extra block swaps headers, so that the data does not wait for them. If they differ,
        # it fails the call and overwrites whatever the others have made of the peers' data.
        number = begin_call(variant, call)
        ok = meet_peer(variant, call, number, True).agreed
    elif is_aligned(call) & (call.spread | call.packed == 0):
        ok = exchange(variant, as_usual(call))
    elif is_aligned(call) & (call.spread != 0):
        ok = exchange(variant, as_spread(call))
    elif is_aligned(call) & (call.packed != 0):
        ok = exchange(variant, as_packed(call))
    else:
        ok = exchange(variant, ptx.replace(call, "aligned", False))
    end_call_with(variant, call, number, ok, workers(), poison_rows)


@device
def workers() -> int:
    return ptx.reread_grid() - 1


@device
def has_row(call: NormCall, row: int) -> bool:
    return bool(int32(row) < int32(call.tokens))


@device
def first_row(variant: Variant, call: NormCall) -> int:
    return row_of(variant, call, ptx.reread_block())


@device
def next_row(call: NormCall, row: int) -> int:
    return (row + (workers() << call.packed)) & LOW_31_BITS


@device
def next_in_block(
    variant: Variant, call: NormCall, row: int, offset: int, step: int
) -> tuple[int, int]:
    """This thread's next row and offset, `step` bytes on."""
    if in_segment(variant, call, offset + step):
        return row, offset + step
    return next_row(call, row), first_offset(variant, call)


@device
def padded_position(call: NormCall, row: int, offset: int) -> int:
    """In the mailboxes, rows are whole vectors."""
    row_bytes = call.row_bytes if call.aligned else (call.row_bytes + VECTOR - 1) & -VECTOR
    return (row * row_bytes + offset) & LOW_31_BITS


@device
def send_rows(variant: Variant, call: NormCall, mail_for: Any) -> int:
    """Begin the call, and give its number. `mail_for` says how a vector travels."""
    row, offset = first_row(variant, call), first_in_segment(variant, call)
    call = empty_unless(call, has_row(call, row))
    ptx.wait_for_last_kernel(variant)
    # Before the number is read, so that the loads overlap.
    batch = read_batch(variant, call, call.send + position(call, row, offset), offset)
    number = call_number(call)
    # Safe this early: the next launch also waits for the block that swaps headers.
    admit_next_call(variant, call)
    while True:
        # The next batch is on its way while this one is sent. Past a row's end, nothing is read.
        row_ahead, offset_ahead = next_in_block(variant, call, row, offset, variant.batch_bytes)
        more = call.spread == 0 and has_row(call, row_ahead)
        address = call.send + position(call, row_ahead, offset_ahead)
        ahead = read_batch(variant, call, address, offset_ahead if more else call.row_bytes)
        mail = ptx.for_each_in_batch(variant, mail_for, ptx.reread(call), number, row, offset)
        put_batch(variant, call, mail, batch)
        if not more:
            explain_no_call(call, number)
            return number
        row, offset, batch = row_ahead, offset_ahead, ahead


@device
def finish_rows(variant: Variant, call: NormCall, number: int, add_batch: Any) -> bool:
    """`add_batch` gives a batch of the new residual, its weights, and whether its mail came."""
    row = first_row(variant, call)
    while has_row(call, row >> call.packed << call.packed):  # That is the first team's.
        call, offset = empty_unless(call, has_row(call, row)), first_in_segment(variant, call)
        while True:
            call = ptx.reread(call)
            residuals, weights, ok = add_batch(variant, call, number, row, offset)
            number = number if ok else NO_CALL  # A thread that has failed waits for no more.
            if has_one_batch(call) or not in_row(call, offset + variant.batch_bytes):
                break
            write_residual(variant, call, row, offset, residuals)
            offset += variant.batch_bytes
        variant.norm.normalise(variant, ptx.reread(call), row, offset, residuals, weights)
        if call.spread != 0:
            break
        row = next_row(call, row)
    return number != NO_CALL


@device
def sum_of(variant: Variant, call: NormCall, theirs: Vectors, ours: Vector) -> Vector:
    if variant.world == 2:  # Two give the same sum in either order.
        return ptx.add_vectors(variant, theirs[0], ours)
    return ptx.reduce(variant, ptx.for_each_rank(variant, in_rank_order, call, theirs, ours))
