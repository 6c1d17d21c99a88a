"""push2_norm: push_norm in two shots, as push2 is to push.

The message is dealt to the ranks in chunks, and a chunk's owner puts its sum in the second half of
every mailbox. Chunks are shorter than a row, so that even one token spreads over all the links.
"""

from numba import cuda

from ..device import ptx
from ..device.lifecycle import NO_CALL
from ..device.mailbox import Mail, empty_all, mailbox_offset, put_all, take_all, take_batch
from ..device.ptx import device
from ..device.row_exchange import (
    finish_rows,
    first_row,
    has_row,
    next_in_block,
    padded_position,
    run_call,
    send_rows,
    sum_of,
)
from ..device.rows import (
    first_in_segment,
    in_row,
    position,
    read_in_row,
    read_residual,
    write_in_row,
)
from ..device.teams import team_tile
from ..device.vectors import Batch, Vector
from ..protocol.call import NormCall
from ..protocol.variant import Variant


@cuda.jit
def push2_norm(variant: Variant, call: NormCall) -> None:
    run_call(variant, call, exchange_in_two_shots)


@device
def exchange_in_two_shots(variant: Variant, call: NormCall) -> bool:
    number = send_rows(variant, call, mail_to_owner)
    ok = number != NO_CALL and reduce_own_chunks(variant, call, number)
    # Not among the arguments: from 3.12, Python would copy a function's last call into both arms.
    # A thread that has failed would then wait at other barriers than the rest of its block.
    awaited = number if ok else NO_CALL
    return finish_rows(variant, call, awaited, receive_batch)


@device
def route(variant: Variant, call: NormCall, number: int, row: int, offset: int) -> tuple[int, int]:
    """Which rank sums a vector, and its offset in the mailboxes."""
    chunk, within = divmod(padded_position(call, row, offset), variant.chunk_bytes)
    turn, owner = divmod(chunk, variant.world)
    return owner, mailbox_offset(number, turn * variant.chunk_bytes + within)


@device
def mail_to_owner(
    variant: Variant, index: int, call: NormCall, number: int, row: int, offset: int
) -> Mail:
    offset += index * team_tile(variant, call)
    owner, mail_offset = route(variant, call, number, row, offset)
    peers = 1 if in_row(call, offset) & (owner != call.rank) & (number != NO_CALL) else 0
    return Mail(mail_offset, owner - (owner > call.rank), peers)


@device
def reduce_own_chunks(variant: Variant, call: NormCall, number: int) -> bool:
    """Between the shots. These sums are added to the residual now, to keep them nowhere."""
    row, offset = first_row(variant, call), first_in_segment(variant, call)
    while has_row(call, row) and in_row(call, offset):
        call = ptx.reread(call)
        owner, mail_offset = route(variant, call, number, row, offset)
        if owner == call.rank:
            at = position(call, row, offset)
            ours = read_in_row(variant, 0, call, call.send + at, offset)
            theirs, ok = take_all(variant, call, mail_offset)
            if not ok:
                return False
            total = sum_of(variant, call, theirs, ours)
            put_all(variant, call, mail_offset + (variant.mailbox_bytes >> 1), total)
            residual = read_residual(variant, 0, call, call.residual, row, offset)
            empty_all(variant, call, mail_offset)
            residual = ptx.add_vectors(variant, total, residual)
            write_in_row(variant, 0, call, call.new_residual + at, offset, (residual,))
        row, offset = next_in_block(variant, call, row, offset, team_tile(variant, call))
    return True


@device
def mail_from_owner(
    variant: Variant, index: int, call: NormCall, number: int, row: int, offset: int
) -> Mail:
    mail_offset, owner, peers = mail_to_owner(variant, index, call, number, row, offset)
    return Mail(mail_offset + (variant.mailbox_bytes >> 1), owner, peers)


@device
def read_addend(
    variant: Variant, index: int, call: NormCall, row: int, offset: int, mail: Batch
) -> Vector:
    """The residual. That of one of our own chunks has its sum already."""
    array = call.residual if mail[index].peers > 0 else call.new_residual
    return read_residual(variant, index, call, array, row, offset)


@device
def add_mail(variant: Variant, index: int, mail: Batch, sums: Batch, residuals: Batch) -> Vector:
    vector: Vector = residuals[index]
    return ptx.add_vectors(variant, sums[index][0], vector) if mail[index].peers > 0 else vector


@device
def receive_batch(
    variant: Variant, call: NormCall, number: int, row: int, offset: int
) -> tuple[Batch, Batch, bool]:
    mail = ptx.for_each_in_batch(variant, mail_from_owner, call, number, row, offset)
    residuals = ptx.for_each_in_batch(variant, read_addend, call, row, offset, mail)
    weights = variant.norm.read_weights(variant, call, offset)
    sums, ok = take_batch(variant, call, mail)
    residuals = ptx.for_each_in_batch(variant, add_mail, mail, sums, residuals)
    variant.norm.accumulate(variant, call, offset, residuals)
    return residuals, weights, ok
