"""staged_norm: a large all-reduce, a residual add and an RMSNorm in one, in the rounds of staged.

Shares and slots hold whole rows. Where staged copies the peers' results out of their slots, this
normalises them from there, so a sum is never written to the caller's memory and read back.

At one rank it is only the add and the norm, and touches no workspace and no call number. That is
what follows an all-reduce that NCCL has made.
"""

from numba import cuda

from ..device import ptx
from ..device.barrier import entry_barrier
from ..device.copy import copy_all
from ..device.lifecycle import end_call_with
from ..device.ptx import device
from ..device.reduce import reduce_tiles, set_target
from ..device.ring import load_origin, store_origin
from ..device.rows import (
    add_residual,
    as_packed,
    as_usual,
    first_offset,
    has_one_batch,
    in_row,
    is_aligned,
    poison_rows,
    read_batch,
    read_residuals,
    write_residual,
)
from ..device.teams import empty_unless, our_team
from ..protocol.call import NormCall, RingNormCall
from ..protocol.layout import COPIES_IN
from ..protocol.variant import Variant
from .staged import lane_barrier, piece_at, set_round, slot_for


@cuda.jit
def staged_norm(variant: Variant, call: RingNormCall) -> None:
    if variant.world == 1:
        ptx.wait_for_last_kernel(variant)
        row = cuda.blockIdx.x << call.packed
        while row < call.tokens:
            sums = call.send + row * call.row_bytes
            finish_rows(variant, ptx.reread(call), row, call.tokens - row, sums)
            row += cuda.gridDim.x << call.packed
        return
    number, _, ok = entry_barrier(variant, call)
    if ok:
        ok = run_norm_rounds(variant, call)
    end_call_with(variant, call, number, ok, cuda.gridDim.x, poison_rows)


@device
def run_norm_rounds(variant: Variant, given: RingNormCall) -> bool:
    barriers, first = load_origin(given), cuda.blockIdx.x * given.slot_rows
    while first < given.share_rows:
        call, start = ptx.reread(given), first * given.row_bytes
        set_round(variant, call, start)
        if cuda.threadIdx.x < variant.world:  # The sums go to our own slot, and nowhere else.
            ours = slot_for(variant, call, call.rank, call.rank)
            set_target(cuda.threadIdx.x, ours if cuda.threadIdx.x == 0 else 0)
        # Every thread needs the addresses that the first few have just stored.
        cuda.syncthreads()
        copy_all(variant, COPIES_IN, min(call.slot_bytes, call.share_bytes - start))
        # The peers' inputs are in place, and they are done with the last round's sums.
        if not lane_barrier(variant, call, barriers):
            return False
        nbytes = piece_at(variant, call, call.rank, start).nbytes
        reduce_tiles(variant, nbytes, first=0, step=1, evict_first=False)
        # The peers' sums are in place, and they have read this round's inputs.
        if not lane_barrier(variant, call, barriers + 1):
            return False
        finish_round(variant, given, first)
        barriers, first = barriers + 2, first + call.ring_lanes * call.slot_rows
    store_origin(ptx.reread(given), barriers)
    return True


@device
def finish_round(variant: Variant, given: RingNormCall, first: int) -> None:
    """The rows from `first` of every share. Each rank starts with its own, to spread the reads."""
    turn = 0
    while turn < variant.world:
        call = ptx.reread(given)
        owner = (call.rank + turn) % variant.world
        row, sums = owner * call.share_rows + first, slot_for(variant, call, owner, owner)
        left = min(call.slot_rows, call.share_rows - first, call.tokens - row)
        while left > 0:
            finish_rows(variant, ptx.reread(call), row, left, sums)
            done = 1 << ptx.opaque(call.packed)
            row, left, sums = row + done, left - done, sums + done * call.row_bytes
        turn = ptx.opaque(turn + 1)


@device
def finish_rows(variant: Variant, call: RingNormCall, first: int, left: int, sums: int) -> None:
    """One for each team. `sums` is in send or a slot, where rows are as aligned as their length."""
    # A new value, or all that is made from it would be held in registers through the rounds.
    call = ptx.replace(call, "packed", ptx.opaque(call.packed))
    if is_aligned(call) & (call.packed == 0):
        add_and_normalise(variant, as_usual(call), first, left, sums)
    elif is_aligned(call) & (call.packed != 0):
        add_and_normalise(variant, as_packed(call), first, left, sums)
    else:
        unaligned = ptx.replace(ptx.replace(call, "aligned", False), "spread", 0)
        add_and_normalise(variant, unaligned, first, left, sums)


@device
def add_and_normalise(variant: Variant, call: NormCall, first: int, left: int, sums: int) -> None:
    team = our_team(variant, call)
    row, sums, offset = first + team, sums + team * call.row_bytes, first_offset(variant, call)
    call = empty_unless(call, team < left)
    while True:
        reduced = read_batch(variant, call, sums + offset, offset)
        residuals = read_residuals(variant, call, row, offset)
        residuals = ptx.for_each_in_batch(variant, add_residual, reduced, residuals)
        variant.norm.accumulate(variant, call, offset, residuals)
        if has_one_batch(call) or not in_row(call, offset + variant.batch_bytes):
            break
        write_residual(variant, call, row, offset, residuals)
        offset = ptx.opaque(offset + variant.batch_bytes)
    weights = variant.norm.read_weights(variant, call, offset)
    variant.norm.normalise(variant, ptx.reread(call), row, offset, residuals, weights)
