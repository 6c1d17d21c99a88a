"""Reading and writing a row with a whole block.

A thread has the same vectors of a row at every step, and so reads back only what it wrote itself.
It moves them in batches, to have several on their way at once.
"""

from numpy import int32

from ..protocol.call import NormCall
from ..protocol.layout import VECTOR
from ..protocol.variant import Variant
from . import ptx
from .ptx import device
from .segments import segment_start
from .vectors import Batch, Vector, aligned, read_vector, write_vector


@device
def is_aligned(call: NormCall) -> bool:
    """Kernels branch on this once, so that the usual path has no test at each vector."""
    arrays = call.send | call.recv | call.residual | call.new_residual | call.weight
    return aligned(arrays | call.row_bytes)


@device
def first_offset() -> int:
    """Of this thread's first vector in any row."""
    return ptx.reread_thread() * VECTOR


@device
def first_in_segment(variant: Variant, call: NormCall) -> int:
    return segment_start(variant, call) + first_offset()


@device
def in_row(call: NormCall, offset: int) -> bool:
    # In 32 bits, where it takes one instruction and not two.
    return bool(int32(offset) < int32(call.row_bytes))


@device
def position(call: NormCall, row: int, offset: int) -> int:
    """From the start of any array of rows."""
    return row * call.row_bytes + offset


@device
def read_in_row(variant: Variant, index: int, call: NormCall, address: int, offset: int) -> Vector:
    """`address` is `offset` bytes into a row. Beyond its end are zeros, which add nothing."""
    address, offset = address + index * variant.tile_bytes, offset + index * variant.tile_bytes
    if not call.aligned:
        return read_vector(variant, address, call.row_bytes - offset)
    return ptx.load_vector(address) if in_row(call, offset) else (0, 0)


@device
def write_in_row(
    variant: Variant, index: int, call: NormCall, address: int, offset: int, batch: Batch
) -> None:
    address, offset = address + index * variant.tile_bytes, offset + index * variant.tile_bytes
    if not call.aligned:
        write_vector(variant, address, call.row_bytes - offset, batch[index])
    elif in_row(call, offset):
        ptx.store_vector(address, batch[index])


@device
def read_batch(variant: Variant, call: NormCall, address: int, offset: int) -> Batch:
    return ptx.for_each_in_batch(variant, read_in_row, call, address, offset)


@device
def write_batch(variant: Variant, call: NormCall, address: int, offset: int, batch: Batch) -> None:
    ptx.for_each_in_batch(variant, write_in_row, call, address, offset, batch)


@device
def read_residual(
    variant: Variant, index: int, call: NormCall, array: int, row: int, offset: int
) -> Vector:
    """Where there is no array it is -0, the only number whose addition changes no bit."""
    if array == 0:
        return variant.negative_zeros, variant.negative_zeros
    return read_in_row(variant, index, call, array + position(call, row, offset), offset)


@device
def read_residuals(variant: Variant, call: NormCall, row: int, offset: int) -> Batch:
    return ptx.for_each_in_batch(variant, read_residual, call, call.residual, row, offset)


@device
def add_residual(variant: Variant, index: int, sums: Batch, residuals: Batch) -> Vector:
    vector: Vector = ptx.add_vectors(variant, sums[index], residuals[index])
    return vector


@device
def write_residual(variant: Variant, call: NormCall, row: int, offset: int, batch: Batch) -> None:
    write_batch(variant, call, call.new_residual + position(call, row, offset), offset, batch)


@device
def poison_rows(variant: Variant, call: NormCall, first: int, step: int) -> None:
    """Fill rows first, first + step, ... of all that the call writes with NaN.

    Siblings each fill the whole of their row.
    """
    row = first >> call.spread
    while row < call.tokens:
        offset = first_offset()
        while offset < call.row_bytes:
            at, room = position(call, row, offset), call.row_bytes - offset
            write_vector(variant, call.new_residual + at, room, (-1, -1))
            if variant.quantiser.applies(call):
                variant.quantiser.poison_vector(variant, call, row, offset)
            else:
                write_vector(variant, call.recv + at, room, (-1, -1))
            offset = ptx.opaque(offset + variant.tile_bytes)
        row = ptx.opaque(row + step)
