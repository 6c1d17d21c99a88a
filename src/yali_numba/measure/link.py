"""Timing plain copies over the link that a Comm's data crosses."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, cast

from ..dtypes import as_dtype
from ..errors import YaliError
from ..gpu.memory import export_allocation, open_allocation
from .gpu_station import GpuStation
from .patterns import POISON, count_wrong, random_block, tile
from .rig import Rig
from .timing import Action, Method, Samples, time_calls, wait


class Copy(NamedTuple):
    station: GpuStation
    target: int
    source: int


def link_of(rig: Rig) -> str:
    if rig.transport == "host":
        return "host"
    return "device" if len(set(rig.identities)) == 1 else "peer"


def side_by_side(copies: Sequence[Copy], nbytes: int) -> Action:
    def call() -> None:
        for station, target, source in copies:
            station.copy(target, source, nbytes)

    return call


def in_turn(copies: Sequence[Copy], nbytes: int) -> Action:
    """For ranks on one GPU, whose copies may get in each other's way."""
    return side_by_side([copy._replace(station=copies[0].station) for copy in copies], nbytes)


def time_copies(
    rig: Rig,
    link: str,
    nbytes: int,
    method: Method,
    way: Callable[[Sequence[Copy], int], Action] = side_by_side,
) -> Samples:
    """Collective: the time for every rank to copy `nbytes`, verified."""
    dtype = as_dtype("int32")
    block, count = random_block(rig.rng, dtype, None, 1), nbytes // dtype.itemsize
    with ExitStack() as undo:
        copies = _ROUTES[link](rig, nbytes, undo)
        stations = [copy.station for copy in copies]

        def refresh() -> None:
            for station, target, source in copies:
                tile(station, source, count, block)
                station.fill(target, POISON, nbytes)
            wait(stations)

        samples = time_calls(way(copies, nbytes), stations, rig.job, method, refresh)
        wrong = sum(count_wrong(station, target, count, block) for station, target, _ in copies)
        if any(rig.job.allgather(wrong)):
            raise YaliError(f"a plain copy over the {link} link did not arrive intact")
    return samples


def _within_device(rig: Rig, nbytes: int, undo: ExitStack) -> list[Copy]:
    stations = cast(list[GpuStation], rig.stations)
    return [Copy(s, s.allocate(nbytes, undo), s.allocate(nbytes, undo)) for s in stations]


def _to_next_rank(rig: Rig, nbytes: int, undo: ExitStack) -> list[Copy]:
    own = _within_device(rig, nbytes, undo)
    if len(own) == rig.comm.world_size:
        return [copy._replace(target=own[rank - 1].target) for rank, copy in enumerate(own)]
    station, target, source = own[0]
    exported = _on_all(rig, partial(export_allocation, station.gpu, target))
    attached: list[int] = []
    undo.callback(rig.job.barrier)  # Nobody frees what a peer has yet to let go of.
    peer = (rig.comm.rank - 1) % rig.comm.world_size
    _on_all(rig, lambda: attached.append(open_allocation(station.gpu, exported[peer], peer, undo)))
    return [Copy(station, attached[0], source)]


def _on_all(rig: Rig, attempt: Callable[[], bytes | None]) -> list[bytes]:
    """Every process's answer. If one fails, all raise."""
    try:
        outcome = attempt(), ""
    except YaliError as error:
        outcome = None, str(error)
    everyone = rig.job.allgather(outcome)
    for _, failure in everyone:
        if failure:
            raise YaliError(failure)
    return [answer for answer, _ in everyone]


def _both_ways_to_host(rig: Rig, nbytes: int, undo: ExitStack) -> list[Copy]:
    copies = []
    for station, target, source in _within_device(rig, nbytes, undo):
        second = GpuStation(station.gpu.index, undo, beside=station)
        copies.append(Copy(station, station.allocate_pinned(nbytes, undo), source))
        copies.append(Copy(second, target, station.allocate_pinned(nbytes, undo)))
    return copies


_ROUTES = {"device": _within_device, "peer": _to_next_rank, "host": _both_ways_to_host}
