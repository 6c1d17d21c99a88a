"""Reducing several sources into several targets, with a whole block.

Work is cut into tiles of one vector per thread. Where every address is 16-byte aligned, a thread's
vector is 16 adjacent bytes. Elsewhere it is one element from each of several rows, so that a warp
still touches adjacent addresses. The op works element by element, so both cuts give the same bits.
"""

from ..protocol.layout import SOURCES, STAGES, STAGING, TARGETS, VECTOR, WARP, WORD
from ..protocol.variant import Variant
from . import ptx
from .ptx import device
from .vectors import aligned


@device
def set_source(variant: Variant, rank: int, address: int) -> None:
    """Name a rank's input to `reduce_tiles`. A barrier must come between the two."""
    ptx.store_shared(SOURCES + (rank if variant.reduces else 0) * WORD, address)


@device
def set_target(rank: int, address: int) -> None:
    """Name where `reduce_tiles` puts a rank's copy of the result; 0 for nowhere."""
    ptx.store_shared(TARGETS + rank * WORD, address)


@device
def reduce_tiles(variant: Variant, nbytes: int, first: int, step: int, evict_first: bool) -> None:
    """Reduce tiles first, first + step, ... of the sources, in rank order, into every target.

    With `evict_first` the cache lets this data go before any other, such as the rings.
    """
    addresses = 0
    for source in range(variant.sources):
        addresses |= ptx.load_shared(SOURCES + source * WORD)
    for target in range(variant.world):
        addresses |= ptx.load_shared(TARGETS + target * WORD)

    start, stride = first * variant.tile_bytes, step * variant.tile_bytes
    body = nbytes & -VECTOR if aligned(addresses) else 0
    reduce_vectors(variant, start + ptx.reread_thread() * VECTOR, body, stride, evict_first)
    if body < nbytes:
        reduce_elements(variant, body + start, nbytes, stride, evict_first)


@device
def staged(variant: Variant, stage: int, source: int) -> int:
    """A thread stages only its own vectors, so the pipeline needs no barrier."""
    tile = stage * variant.sources + source
    return STAGING + tile * variant.tile_bytes + ptx.reread_thread() * VECTOR


@device
def prefetch(variant: Variant, stage: int, offset: int, end: int, evict_first: bool) -> None:
    if offset < end:
        for source in range(variant.sources):
            address = ptx.load_shared(SOURCES + source * WORD) + offset
            ptx.copy_async(variant, staged(variant, stage, source), address, evict_first)
    ptx.commit_copies(variant)


@device
def reduce_vectors(variant: Variant, offset: int, end: int, stride: int, evict_first: bool) -> None:
    """The pipeline: while one stage is reduced, the next ones are on their way."""
    for stage in range(STAGES):
        prefetch(variant, stage, offset + stage * stride, end, evict_first)
    stage = 0
    while offset < end:
        ptx.wait_for_copies(variant, STAGES - 1)
        total = ptx.widen(variant, ptx.load_shared_vector(staged(variant, stage, 0)))
        for source in range(1, variant.sources):
            vector = ptx.load_shared_vector(staged(variant, stage, source))
            total = ptx.combine(variant, total, ptx.widen(variant, vector))
        result = ptx.narrow(variant, total)
        for rank in range(variant.world):
            target = ptx.load_shared(TARGETS + rank * WORD)
            if target != 0:
                ptx.store_result(target + offset, result, evict_first)
        prefetch(variant, stage, offset + STAGES * stride, end, evict_first)
        stage = stage + 1 if stage + 1 < STAGES else 0
        offset += stride


@device
def first_element(variant: Variant) -> int:
    """A warp covers the bytes that it would with vectors. Warps drift apart, and if two shared a
    line, each would fetch it from memory."""
    in_warp = ptx.reread_thread() & (WARP - 1)
    return (ptx.reread_thread() - in_warp) * VECTOR + in_warp * variant.itemsize


@device
def reduce_elements(variant: Variant, start: int, end: int, stride: int, evict_first: bool) -> None:
    row, offset = variant.warp_bytes, start + first_element(variant)
    while offset < end:
        room = end - offset
        vectors = ptx.load_sources(variant, offset, row, room)
        total = ptx.widen(variant, vectors[0])
        for source in range(1, variant.sources):
            total = ptx.combine(variant, total, ptx.widen(variant, vectors[source]))
        result = ptx.narrow(variant, total)
        for rank in range(variant.world):
            target = ptx.load_shared(TARGETS + rank * WORD)
            if target != 0:
                ptx.store_elements(variant, target + offset, row, room, result, evict_first)
        offset += stride
