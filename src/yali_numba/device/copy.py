"""Copying with a whole block: one piece, or a piece for each rank with all in flight together."""

from typing import Any

from ..protocol.layout import COPIES_IN, COPY_BYTES, STAGES, STAGING, VECTOR, WORD
from ..protocol.variant import Variant
from . import ptx
from .ptx import device
from .reduce import first_element
from .vectors import aligned

SOURCE, TARGET, LENGTH = 0, WORD, 2 * WORD


@device
def copy(variant: Variant, source: int, target: int, nbytes: int) -> None:
    """Copy with the whole block. A size of 0 or less copies nothing."""
    tile, thread = variant.tile_bytes, ptx.reread_thread()
    done = 0
    if aligned(source | target):
        while done + 4 * tile <= nbytes:
            # All four loads are issued before any store, to keep more bytes in flight.
            offset = done + thread * VECTOR
            first = ptx.load_vector(source + offset)
            second = ptx.load_vector(source + offset + tile)
            third = ptx.load_vector(source + offset + 2 * tile)
            fourth = ptx.load_vector(source + offset + 3 * tile)
            ptx.store_vector(target + offset, first)
            ptx.store_vector(target + offset + tile, second)
            ptx.store_vector(target + offset + 2 * tile, third)
            ptx.store_vector(target + offset + 3 * tile, fourth)
            done = ptx.opaque(done + 4 * tile)
        while done + tile <= nbytes:
            offset = done + thread * VECTOR
            ptx.store_vector(target + offset, ptx.load_vector(source + offset))
            done = ptx.opaque(done + tile)
    row, offset = variant.warp_bytes, done + first_element(variant)
    while offset < nbytes:
        # Two tiles in flight and not four, since here each element takes a register.
        room = nbytes - offset
        first = ptx.load_elements(variant, source + offset, row, room)
        second = ptx.load_elements(variant, source + offset + tile, row, room - tile)
        ptx.store_elements(variant, target + offset, row, room, first, False)
        ptx.store_elements(variant, target + offset + tile, row, room - tile, second, False)
        offset = ptx.opaque(offset + 2 * tile)


@device
def set_copy(table: int, rank: int, source: int, target: int, nbytes: int) -> None:
    """Name one of the copies of `copy_all`. A barrier must come between the two."""
    ptx.store_shared(table + rank * COPY_BYTES + SOURCE, source)
    ptx.store_shared(table + rank * COPY_BYTES + TARGET, target)
    ptx.store_shared(table + rank * COPY_BYTES + LENGTH, nbytes)


@device
def listed(table: int, rank: int, field: int) -> int:
    value: int = ptx.load_shared(table + rank * COPY_BYTES + field)
    return value


@device
def vector_bytes(variant: Variant, rank: int, table: int) -> int:
    """How much of a copy can move as vectors."""
    addresses = listed(table, rank, SOURCE) | listed(table, rank, TARGET)
    return listed(table, rank, LENGTH) & -VECTOR if aligned(addresses) else 0


@device
def in_stage(variant: Variant, stage: int, rank: int) -> int:
    tile = stage * variant.world + rank
    return STAGING + tile * variant.tile_bytes + ptx.reread_thread() * VECTOR


@device
def fetch(variant: Variant, rank: int, table: int, ends: Any, stage: int, offset: int) -> None:
    # The cache lets the caller's arrays go first, and so keeps the workspace.
    if offset < ends[rank]:
        source = listed(table, rank, SOURCE) + offset
        ptx.copy_async(variant, in_stage(variant, stage, rank), source, table == COPIES_IN)


@device
def deliver(variant: Variant, rank: int, table: int, ends: Any, stage: int, offset: int) -> None:
    if offset < ends[rank]:
        vector = ptx.load_shared_vector(in_stage(variant, stage, rank))
        ptx.store_result(listed(table, rank, TARGET) + offset, vector, table != COPIES_IN)


@device
def copy_all(variant: Variant, table: int, longest: int) -> None:
    """Make the copies of a table, of which none is longer than `longest`."""
    ends, tile = ptx.for_each_rank(variant, vector_bytes, table), variant.tile_bytes
    # The first steps only fill the pipeline, and the last only drain it.
    stage, offset = 0, ptx.reread_thread() * VECTOR - STAGES * tile
    while offset < longest:
        if offset >= 0:
            ptx.wait_for_copies(variant, STAGES - 1)
            ptx.for_each_rank(variant, deliver, table, ends, stage, offset)
        ptx.for_each_rank(variant, fetch, table, ends, stage, offset + STAGES * tile)
        ptx.commit_copies(variant)
        stage = stage + 1 if stage + 1 < STAGES else 0
        offset = ptx.opaque(offset + tile)
    rank = 0
    while rank < variant.world:
        done = vector_bytes(variant, rank, table)
        if done < listed(table, rank, LENGTH):
            source, target = listed(table, rank, SOURCE), listed(table, rank, TARGET)
            copy(variant, source + done, target + done, listed(table, rank, LENGTH) - done)
        rank = ptx.opaque(rank + 1)
