"""`empty`, `register` and `unregister`. What any rank refuses, all refuse, and the Comm goes on."""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from ..buffers.arguments import read_arrays
from ..buffers.arrays import Buffer, describe
from ..buffers.regions import Region
from ..group.base import Group, agree, barrier, is_local, together
from ..protocol.call import EVERYWHERE, PRIVATE
from ..protocol.dtypes import Dtype, as_dtype
from ..protocol.layout import MAX_BYTES, MAX_RANKS, REGION_SHIFTS, WORD
from .base import Runtime, Shifts


def empty(group: Group, runtime: Runtime, shape: Any, dtype: Any) -> Any:
    lengths, kind = together(group, "empty", lambda: _read_layout(shape, dtype))
    agree(group, "empty: layout", {"the shape": str(lengths), "the dtype": kind.name})
    row = runtime.regions.free_row()
    with ExitStack() as undo:
        arrays, shifts = runtime.allocate(lengths, kind, undo)
        if math.prod(lengths):
            share(runtime, group, row, [describe(array) for array in arrays], shifts, undo)
    return arrays if len(arrays) > 1 else arrays[0]


def register(group: Group, runtime: Runtime, given: Any) -> None:
    def check(rank: int, buffer: Buffer) -> None:
        if runtime.regions.overlapping(buffer):
            raise ValueError(
                f"array of rank {rank} is already shared, in whole or in part; "
                "views of a shared array need no registering"
            )

    buffers = together(group, "register", lambda: _read(group, runtime, given, check))
    agree(group, "register: size", {"the array": "not empty" if buffers[0].nbytes else "empty"})
    if buffers[0].nbytes:
        for buffer in buffers:
            if hasattr(buffer.array, "detach"):  # `x.data = y` would give a tensor other memory.
                buffer.array = buffer.array, buffer.array.detach()
        row = runtime.regions.free_row()
        with ExitStack() as undo:
            share(runtime, group, row, buffers, runtime.expose(buffers, undo), undo)


def unregister(group: Group, runtime: Runtime, given: Any) -> None:
    found: list[Region] = []

    def check(rank: int, buffer: Buffer) -> None:
        if not buffer.nbytes:
            return
        region = runtime.regions.overlapping(buffer)
        ours = region and region.buffers[group.ranks.index(rank)]
        if not region or not ours or (ours.address, ours.nbytes) != (buffer.address, buffer.nbytes):
            raise ValueError(
                f"array of rank {rank} is not one that empty gave or register took; "
                "pass the whole of such an array, once"
            )
        if found and found[0] is not region:
            raise ValueError(
                f"arrays of rank {group.ranks[0]} and rank {rank} were shared by different calls; "
                "pass those of one call"
            )
        found.append(region)

    together(group, "unregister", lambda: _read(group, runtime, given, check))
    which = f"shared array {found[0].row}" if found else "empty"
    agree(group, "unregister: which", {"the array": which})
    if found:
        # Once a rank's own calls are over, no peer touches its arrays, nor it theirs.
        runtime.sync()
        runtime.regions.remove(found[0])
        runtime.release(found[0].undo)
        # An owner must not free memory that a peer still has open.
        barrier(group, "unregister: done")
        found.clear()
        runtime.collect()


def share(
    runtime: Runtime, group: Group, row: int, buffers: list[Buffer], shifts: Shifts, undo: ExitStack
) -> None:
    code = PRIVATE if shifts is None else EVERYWHERE if is_local(group) else row
    if shifts is not None and code == row:
        offset = REGION_SHIFTS + row * MAX_RANKS * WORD
        raw = struct.pack(f"{len(shifts)}q", *shifts)
        together(group, "shifts", lambda: runtime.write_state(offset, raw))
    runtime.regions.add(Region(row, code, buffers, undo.pop_all()))


def _read(
    group: Group, runtime: Runtime, given: Any, check: Callable[[int, Buffer], None]
) -> list[Buffer]:
    buffers = read_arrays("array", given, group.ranks, runtime.devices, runtime.locate)
    for index, (rank, buffer) in enumerate(zip(group.ranks, buffers, strict=True)):
        check(rank, buffer)
        for other_rank, other in zip(group.ranks, buffers[:index], strict=False):
            if -other.nbytes < other.address - buffer.address < buffer.nbytes:
                raise ValueError(
                    f"array of rank {rank} overlaps that of rank {other_rank}; "
                    "give each rank its own array"
                )
            if bool(other.nbytes) != bool(buffer.nbytes):
                raise ValueError(f"of rank {other_rank} and rank {rank}, only one array is empty")
    return buffers


def _read_layout(shape: Any, dtype: Any) -> tuple[tuple[int, ...], Dtype]:
    several = isinstance(shape, Sequence) or bool(getattr(shape, "ndim", 0))
    try:
        lengths = tuple(map(operator.index, shape if several else [shape]))
    except TypeError:
        raise TypeError(f"shape must be a whole number or a tuple of them, not {shape!r}") from None
    if min(lengths, default=0) < 0:
        raise ValueError(f"shape {lengths} has a negative length")
    kind = as_dtype(dtype)
    try:
        itemsize = kind.numpy.itemsize
    except TypeError:
        raise TypeError(f"NumPy has no dtype {kind}; ask for uint8, and view it") from None
    if math.prod(lengths) * itemsize > MAX_BYTES:
        raise ValueError(f"shape {lengths} is larger than any memory")
    return lengths, kind
