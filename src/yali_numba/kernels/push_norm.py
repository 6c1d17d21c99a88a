"""push_norm: an all-reduce by mailboxes, a residual add and an RMSNorm in one.

It is one-shot, as push is: every vector goes to every peer, and every rank sums all of them.
"""

from numba import cuda

from ..device import ptx
from ..device.lifecycle import NO_CALL, admit_next_call, call_number, explain_no_call
from ..device.mailbox import Mail, mailbox_offset, put_batch, take_batch
from ..device.ptx import device
from ..device.row_exchange import (
    finish_rows,
    first_row,
    padded_position,
    run_call,
    send_rows,
    sum_of,
    workers,
)
from ..device.rows import (
    add_residual,
    first_in_segment,
    in_row,
    position,
    read_batch,
    read_residuals,
)
from ..device.teams import team_tile
from ..device.vectors import Batch, Vector
from ..protocol.call import NormCall
from ..protocol.variant import Variant


@cuda.jit
def push_norm(variant: Variant, call: NormCall) -> None:
    run_call(variant, call, exchange_in_one_shot)


@device
def exchange_in_one_shot(variant: Variant, call: NormCall) -> bool:
    fits = call.tokens == workers() and not in_row(call, variant.batch_bytes)
    if call.aligned and call.packed == 0 and (call.spread != 0 or fits):
        return exchange_one_batch(variant, call)
    number = send_rows(variant, call, mail_with_all)
    return finish_rows(variant, call, number, add_batch)


@device
def exchange_one_batch(variant: Variant, call: NormCall) -> bool:
    """The whole kernel with no loop, for a block that has only this: a step of decoding."""
    row, offset = first_row(variant, call), first_in_segment(variant, call)
    ptx.wait_for_last_kernel(variant)
    # Before the number is read, so that the loads overlap.
    ours = read_batch(variant, call, call.send + position(call, row, offset), offset)
    number = call_number(call)
    mail = ptx.for_each_in_batch(variant, mail_with_all, call, number, row, offset)
    put_batch(variant, call, mail, ours)
    admit_next_call(variant, call)
    residuals, weights, ok = add_sums(variant, call, row, offset, mail, ours)
    explain_no_call(call, number)  # With no call, a thread has had no mail to wait for.
    variant.norm.normalise_last(variant, call, row, offset, residuals, weights)
    return ok & (number != NO_CALL)


@device
def mail_with_all(
    variant: Variant, index: int, call: NormCall, number: int, row: int, offset: int
) -> Mail:
    first, skipped = padded_position(call, row, offset), index * team_tile(variant, call)
    mail_offset = mailbox_offset(number, first) + skipped
    exists = in_row(call, offset + skipped) & (number != NO_CALL)
    return Mail(mail_offset, 0, variant.world - 1 if exists else 0)


@device
def sum_vector(variant: Variant, index: int, call: NormCall, theirs: Batch, ours: Batch) -> Vector:
    return sum_of(variant, call, theirs[index], ours[index])


@device
def add_sums(
    variant: Variant, call: NormCall, row: int, offset: int, mail: Batch, ours: Batch
) -> tuple[Batch, Batch, bool]:
    """Gives a batch of the new residual, its weights, and whether the peers' part of it came."""
    residuals = read_residuals(variant, call, row, offset)
    weights = variant.norm.read_weights(variant, call, offset)
    theirs, ok = take_batch(variant, call, mail)
    sums = ptx.for_each_in_batch(variant, sum_vector, call, theirs, ours)
    residuals = ptx.for_each_in_batch(variant, add_residual, sums, residuals)
    variant.norm.accumulate(variant, call, offset, residuals)
    return residuals, weights, ok


@device
def add_batch(
    variant: Variant, call: NormCall, number: int, row: int, offset: int
) -> tuple[Batch, Batch, bool]:
    ours = read_batch(variant, call, call.send + position(call, row, offset), offset)
    mail = ptx.for_each_in_batch(variant, mail_with_all, call, number, row, offset)
    return add_sums(variant, call, row, offset, mail, ours)
