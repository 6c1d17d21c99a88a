"""Checks on a call's arrays. All come before any launch, so a refused call counts as not made."""

from collections.abc import Sequence
from typing import Any

from .arrays import CPU, READERS, UNKNOWN, Buffer, NotAnArray
from .runtime import Runtime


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


def read_arrays(name: str, given: Any, ranks: Sequence[int], runtime: Runtime) -> list[Buffer]:
    if type(given) is not list or len(given) != len(ranks):
        given = per_rank(name, given, ranks, "array")
    buffers: list[Buffer] = []
    try:
        for array, device in zip(given, runtime.devices):  # noqa: B905 - strict= costs 0.2 us
            buffer = READERS[type(array)](array)
            if buffer.device != device:
                _check_device(buffer, device, runtime)
            if buffer.address % buffer.dtype.alignment:
                raise ValueError(f"is not aligned for {buffer.dtype}; pass a copy")
            buffers.append(buffer)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        hint = ", and give op by keyword" if name == "recv" and type(error) is NotAnArray else ""
        raise kind(f"{name} of rank {ranks[len(buffers)]} {error}{hint}") from None
    return buffers


def _check_device(buffer: Buffer, device: int, runtime: Runtime) -> None:
    if buffer.device == UNKNOWN:
        buffer.device = runtime.locate(buffer) if buffer.nbytes else device
    if buffer.device != device:
        raise ValueError(
            f"is on {device_name(buffer.device)}, but the rank runs on {device_name(device)}; "
            "move the array there"
        )


def check_buffers(
    collective: str,
    sends: Sequence[Buffer],
    recvs: Sequence[Buffer],
    ranks: Sequence[int],
    world: int,
    root: int,
) -> None:
    """Sizes and dtypes must agree, and an array that is written must have its bytes to itself."""
    first, send_bytes = sends[0], sends[0].nbytes
    recv_bytes = send_bytes
    if collective == "allgather":
        recv_bytes *= world
    elif collective == "reduce_scatter":
        if first.count % world:
            raise ValueError(
                f"send of rank {ranks[0]} has {first.count} elements, which {world} ranks cannot "
                f"share evenly; pad it to a multiple of {world}"
            )
        recv_bytes //= world

    for rank, send, recv in zip(ranks, sends, recvs):  # noqa: B905
        if send.nbytes != send_bytes or send.dtype is not first.dtype:
            raise ValueError(
                f"rank {rank} passed {send.count} {send.dtype} elements to {collective} and rank "
                f"{ranks[0]} passed {first.count} {first.dtype}; every rank must pass the same "
                + ("count" if send.dtype is first.dtype else "dtype")
            )
        if recv.nbytes != recv_bytes or recv.dtype is not first.dtype:
            raise ValueError(
                f"recv of rank {rank} has {recv.count} {recv.dtype} elements; {collective} of this "
                f"send needs {recv_bytes // first.dtype.itemsize} {first.dtype}"
            )
        if not recv.writable and (collective != "broadcast" or rank != root):
            raise ValueError(
                f"{_written_name(collective, recv is send)} of rank {rank} is read-only; "
                "pass a writable array for the result"
            )
        # An array overlaps the result if it starts strictly between these bounds.
        start, end = recv.address, recv.address + recv_bytes
        low = start - send_bytes
        for other in sends:
            if low < other.address < end and not (other is send and _in_place(send, recv, rank)):
                raise _overlap(collective, rank, send is recv, "send", sends, other, ranks)
        low = start - recv_bytes
        for other in recvs:
            if low < other.address < end and other is not recv:
                raise _overlap(collective, rank, send is recv, "recv", recvs, other, ranks)


def _in_place(send: Buffer, recv: Buffer, rank: int) -> bool:
    """As in NCCL: the same array, or the smaller is the rank's own part of the larger."""
    if send.nbytes == recv.nbytes:
        return send.address == recv.address
    small, large = (send, recv) if send.nbytes < recv.nbytes else (recv, send)
    return small.address == large.address + rank * small.nbytes


def _written_name(collective: str, in_place: bool) -> str:
    return "array" if collective == "broadcast" else "send" if in_place else "recv"


def _overlap(
    collective: str,
    rank: int,
    in_place: bool,
    name: str,
    buffers: Sequence[Buffer],
    other: Buffer,
    ranks: Sequence[int],
) -> ValueError:
    owner = next(r for r, buffer in zip(ranks, buffers, strict=True) if buffer is other)
    written = _written_name(collective, in_place)
    if owner == rank:
        return ValueError(
            f"recv of rank {rank} partly overlaps its send; use separate arrays, or work in place"
        )
    return ValueError(
        f"{written} of rank {rank} overlaps {written if in_place else name} of rank {owner}; "
        "give each rank its own array"
    )
