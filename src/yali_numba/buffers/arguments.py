"""Checks on a call's arrays. All come before any launch, so a refused call counts as not made."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..collectives import Collective, Message
from .arrays import (
    ABSENT,
    CPU,
    READERS,
    UNKNOWN,
    Arrays,
    Buffer,
    Consumer,
    NotAnArray,
    read_exchanged,
)


def device_name(device: int) -> str:
    return "the CPU" if device == CPU else f"GPU {device}"


def per_rank(name: str, given: Any, ranks: Sequence[int], what: str) -> Sequence[Any]:
    """One entry for each rank driven here. Where that is one rank, the entry may come bare."""
    if not isinstance(given, list | tuple):
        if len(ranks) == 1 or (name == "recv" and isinstance(given, str)):
            return (given,) * len(ranks)
        raise TypeError(
            f"{name} is a {type(given).__name__}, but this Comm drives {len(ranks)} ranks; "
            f"pass a list with one {what} for each"
        )
    if len(given) == len(ranks):
        return given
    if len(ranks) == 1 and what == "array" and all(isinstance(x, int | float) for x in given[:1]):
        return (given,)  # A list of numbers, which is refused as not an array.
    raise ValueError(
        f"{name} has {len(given)} entries, but this Comm drives {len(ranks)} of the group's ranks; "
        f"pass one {what} for each"
    )


def refuse_streams(stream: Any) -> None:
    given = stream if isinstance(stream, list | tuple) else [stream]
    if any(entry is not None for entry in given):
        raise ValueError('a "cpu" Comm has no streams; leave stream out')


def read_arrays(
    name: str,
    given: Any,
    ranks: Sequence[int],
    devices: Sequence[int],
    locate: Callable[[Buffer], int],
    consumer_at: Callable[[int], Consumer] | None = None,
) -> list[Buffer]:
    """`locate` finds the device of an array whose framework does not say.

    `consumer_at` gives the stream that will use an array, from the array's index in the list.
    """
    if type(given) is not list or len(given) != len(ranks):
        given = per_rank(name, given, ranks, "array")
    buffers: list[Buffer] = []
    for array, device in zip(given, devices):  # noqa: B905 - strict= costs 0.2 us
        read = READERS[type(array)]
        if read is read_exchanged and consumer_at and hasattr(array, "__dlpack__"):
            read = partial(read_exchanged, consumer=consumer_at(len(buffers)))
        try:
            buffer = read(array)
            if buffer.device != device:
                _check_device(buffer, device, locate)
            if buffer.address % buffer.dtype.alignment:
                raise ValueError(f"is not aligned for {buffer.dtype}; pass a copy")
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            hint = ", and give op by keyword" * (name == "recv" and type(error) is NotAnArray)
            raise kind(f"{name} of rank {ranks[len(buffers)]} {error}{hint}") from None
        buffers.append(buffer)
    return buffers


def _check_device(buffer: Buffer, device: int, locate: Callable[[Buffer], int]) -> None:
    if buffer.device == UNKNOWN:
        buffer.device = locate(buffer) if buffer.nbytes else device
    if buffer.device != device:
        raise ValueError(
            f"is on {device_name(buffer.device)}, but the rank runs on {device_name(device)}; "
            "move the array there"
        )


def check_buffers(
    spec: Collective, arrays: Arrays, ranks: Sequence[int], world: int, root: int
) -> Message:
    """Sizes and dtypes must agree, and an array that is written must have its bytes to itself."""
    send = arrays[0][0]
    hidden = spec.hidden((None if each[0] is ABSENT else each[0] for each in arrays), ranks[0])
    if send.count % (parts := spec.arrays[0].parts(world)):
        raise ValueError(
            f"send of rank {ranks[0]} has {send.count} elements, which {world} ranks cannot "
            f"share evenly; pad it to a multiple of {world}"
        )
    count = send.count // parts * spec.parts(world)
    for array, buffers, wanted in zip(spec.arrays, arrays, spec.counts(count, world, hidden)):  # noqa: B905
        dtype = (
            buffers[0].dtype if buffers[0].dtype is array.quantised else array.dtype or send.dtype
        )
        for rank, buffer in zip(ranks, buffers):  # noqa: B905
            if (
                buffer.dtype is dtype and buffer.nbytes == wanted * dtype.itemsize
            ) or buffer is ABSENT:
                continue
            passed = f"{buffer.count} {buffer.dtype} elements"
            of = f"{count // hidden} x {hidden} {send.dtype}" if hidden else "this send"
            raise ValueError(
                f"rank {rank} passed {passed} to {spec.name} and rank {ranks[0]} passed "
                f"{send.count} {dtype}; every rank must pass the same "
                + ("count" if buffer.dtype is dtype else "dtype")
                if buffers is arrays[0]
                else f"{array} of rank {rank} has {passed}; {spec.name} of {of} needs "
                f"{wanted} {dtype}"
            )
    for which, array in enumerate(spec.arrays):
        if array.may_be_recv and arrays[which][0].address == arrays[1][0].address:
            # It is checked as recv.
            arrays = [*arrays[:which], [ABSENT] * len(ranks), *arrays[which + 1 :]]
    for which, array in enumerate(spec.arrays):
        if array.written:
            _check_written(spec, arrays, which, ranks, root)
    return Message(spec.name, send.dtype, count * send.dtype.itemsize, world, hidden)


def _check_written(
    spec: Collective, arrays: Arrays, which: int, ranks: Sequence[int], root: int
) -> None:
    replaced = which - 1 if spec.arrays[which].in_place else None
    for index, ours in enumerate(arrays[which]):
        rank, start = ranks[index], ours.address
        if not ours.writable and spec.writes(spec.arrays[which], rank, root):
            raise ValueError(
                f"{_argument_name(spec, arrays, which)} of rank {rank} is read-only; "
                "pass a writable array for the result"
            )
        end = start + ours.nbytes
        for kind, buffers in enumerate(arrays):
            low = start - buffers[0].nbytes  # They overlap ours if they start after this.
            for owner, other in enumerate(buffers):
                if not (low < other.address < end and ours.nbytes and other.nbytes):
                    continue
                if owner == index and (
                    kind == which or (kind == replaced and _in_place(other, ours, rank))
                ):
                    continue
                name, theirs = (_argument_name(spec, arrays, each) for each in (which, kind))
                raise ValueError(
                    f"{name} of rank {rank} partly overlaps its {theirs}; use separate arrays"
                    + ", or work in place" * (kind == replaced and other.dtype is ours.dtype)
                    if owner == index
                    else f"{name} of rank {rank} overlaps {theirs} of rank {ranks[owner]}; "
                    "give each rank its own array"
                )


def _argument_name(spec: Collective, arrays: Arrays, which: int) -> str:
    """As the caller knows it: in place, recv was passed as send."""
    return str(spec.arrays[0 if which == 1 and arrays[1] is arrays[0] else which])


def _in_place(send: Buffer, recv: Buffer, rank: int) -> bool:
    """As in NCCL: the same array, or the smaller is the rank's own part of the larger."""
    if send.dtype is not recv.dtype:
        return False
    if send.nbytes == recv.nbytes:
        return send.address == recv.address
    small, large = (send, recv) if send.nbytes < recv.nbytes else (recv, send)
    return small.address == large.address + rank * small.nbytes
