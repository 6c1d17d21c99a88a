"""A residual add and an RMSNorm, with a whole block on one row.

A row's bits depend on that row alone, because its squares are summed in an order that only its
length decides. Each vector's are summed first. Vector v then adds to column v % COLUMNS, in order
of v, and last the columns are folded. A block's size divides COLUMNS, so a column has one writer.
"""

import math
from typing import Any

from numba import cuda
from numpy import float32, int32

from ..protocol.call import NormCall
from ..protocol.dtypes import FP8_LARGEST, SMALLEST_SCALE
from ..protocol.layout import COLUMNS, FLOAT, MAXIMA, SQUARES, VECTOR
from ..protocol.variant import Variant
from . import ptx
from .ptx import device
from .rows import Batch, first_offset, position, read_batch, read_in_row, write_batch
from .vectors import Vector, write_fp8, write_vector


@device
def add_residual(variant: Variant, index: int, sums: Batch, residuals: Batch) -> Vector:
    vector: Vector = ptx.add_vectors(variant, sums[index], residuals[index])
    return vector


@device
def write_residual(variant: Variant, call: NormCall, row: int, offset: int, batch: Batch) -> None:
    write_batch(variant, call, call.new_residual + position(call, row, offset), offset, batch)


@device
def add_squares(variant: Variant, index: int, offset: int, residuals: Batch) -> None:
    """For each vector of the new residual, in order."""
    squares = ptx.sum_of_squares(variant, ptx.widen(variant, residuals[index]))
    offset += index * variant.tile_bytes
    column = SQUARES + (offset & (COLUMNS - 1) * VECTOR) // VECTOR * FLOAT
    if int32(offset) >= COLUMNS * VECTOR:
        squares += ptx.load_shared_float(column)
    ptx.store_shared_float(column, squares)


@device
def normalise(
    variant: Variant, call: NormCall, row: int, offset: int, residuals: Batch, weights: Batch
) -> None:
    """`normalise_last`, for a block that may have another row."""
    normalise_last(variant, call, row, offset, residuals, weights)
    # No thread may still need the columns when the next row's are stored.
    cuda.syncthreads()


@device
def normalise_last(
    variant: Variant, call: NormCall, row: int, offset: int, residuals: Batch, weights: Batch
) -> None:
    """Write a row of the output, after `add_squares`.

    A thread brings its last batch of the new residual, at `offset`, and has written the others.
    One whose wait has failed must still come, for the barriers. The row is then poisoned later.
    """
    # Every thread needs every column.
    cuda.syncthreads()
    hidden = float32(int32(call.row_bytes // variant.itemsize))
    mean = ptx.fold_columns(SQUARES, filled_columns(variant, call), "sum") / hidden
    # Only now: stores leave a multiprocessor slowly, and the fold would queue behind them.
    write_residual(variant, call, row, offset, residuals)
    factor = float32(1) / float32(math.sqrt(mean + ptx.float_from(call.eps)))
    if is_quantised(call):
        write_quantised(variant, call, row, factor)
    else:
        write_output(variant, call, row, offset, residuals, weights, factor)


@device
def filled_columns(variant: Variant, call: NormCall) -> int:
    """Even a short row has a whole batch, which on a GPU fills them all."""
    if variant.batch_bytes >= COLUMNS * VECTOR:
        return COLUMNS
    return (call.row_bytes + VECTOR - 1) // VECTOR


@device
def normed(variant: Variant, call: NormCall, residual: Vector, weight: Vector, factor: Any) -> Any:
    values, weights = ptx.widen(variant, residual), ptx.widen(variant, weight)
    return ptx.weigh(variant, values, factor, weights, ptx.float_from(call.weight_bias))


@device
def output_vector(
    variant: Variant, index: int, call: NormCall, residuals: Batch, weights: Batch, factor: Any
) -> Vector:
    return ptx.narrow(variant, normed(variant, call, residuals[index], weights[index], factor))


@device
def write_output(
    variant: Variant,
    call: NormCall,
    row: int,
    offset: int,
    residuals: Batch,
    weights: Batch,
    factor: Any,
) -> None:
    """Backwards, from the batch that is still in registers."""
    while True:
        outputs = ptx.for_each_in_batch(variant, output_vector, call, residuals, weights, factor)
        write_batch(variant, call, call.recv + position(call, row, offset), offset, outputs)
        offset = ptx.opaque(offset - variant.batch_bytes)
        if offset < 0:
            break
        address = call.new_residual + position(call, row, offset)
        residuals = read_batch(variant, call, address, offset)
        weights = read_batch(variant, call, call.weight + offset, offset)


@device
def is_quantised(call: NormCall) -> bool:
    return (call.scale | call.token_scales) != 0


@device
def read_normed(variant: Variant, call: NormCall, row: int, offset: int, factor: Any) -> Any:
    residual = read_in_row(
        variant, 0, call, call.new_residual + position(call, row, offset), offset
    )
    weight = read_in_row(variant, 0, call, call.weight + offset, offset)
    return normed(variant, call, residual, weight, factor)


@device
def write_quantised(variant: Variant, call: NormCall, row: int, factor: Any) -> None:
    """A vector at a time: beside a batch, its divisions would need too many registers."""
    if call.scale != 0:
        scale = ptx.float_from(ptx.load_part(call.scale))
    else:
        scale = choose_scale(variant, call, row, factor)
    offset = first_offset()
    while offset < call.row_bytes:
        word = ptx.quantise(variant, read_normed(variant, call, row, offset, factor), scale)
        write_fp8(variant, call.recv, position(call, row, offset), call.row_bytes - offset, word)
        offset = ptx.opaque(offset + variant.tile_bytes)


@device
def choose_scale(variant: Variant, call: NormCall, row: int, factor: Any) -> Any:
    """Store and return the scale that takes the row's largest output to fp8's largest value."""
    largest, offset = float32(0), first_offset()
    while offset < call.row_bytes:
        values = read_normed(variant, call, row, offset, factor)
        largest = ptx.largest_magnitude(variant, values, largest)
        offset = ptx.opaque(offset + variant.tile_bytes)
    ptx.store_shared_float(MAXIMA + cuda.threadIdx.x * FLOAT, largest)
    # Every thread needs every other's.
    cuda.syncthreads()
    scale = ptx.fold_columns(MAXIMA, variant.threads, "max") / float32(FP8_LARGEST)
    scale = max(scale, float32(SMALLEST_SCALE))
    if cuda.threadIdx.x == 0:
        ptx.store_part(call.token_scales + row * FLOAT, ptx.bits_of(scale), "u32")
    return scale


@device
def poison_rows(variant: Variant, call: NormCall, first: int, step: int) -> None:
    """Fill rows first, first + step, ... of the output, the residual and the scales with NaN."""
    row = first
    while row < call.tokens:
        if call.token_scales != 0 and cuda.threadIdx.x == 0:
            ptx.store_part(call.token_scales + row * FLOAT, -1, "u32")
        offset = first_offset()
        while offset < call.row_bytes:
            at, room = position(call, row, offset), call.row_bytes - offset
            write_vector(variant, call.new_residual + at, room, (-1, -1))
            if is_quantised(call):
                write_fp8(variant, call.recv, at, room, -1)
            else:
                write_vector(variant, call.recv + at, room, (-1, -1))
            offset = ptx.opaque(offset + variant.tile_bytes)
        row = ptx.opaque(row + step)
