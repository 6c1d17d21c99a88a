"""Timing plain copies over the link that a Comm's data crosses."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, cast

from ..errors import YaliError
from ..gpu.memory import export_allocation, open_allocation
from ..protocol.dtypes import as_dtype
from ..tuning.gpu_endpoint import GpuEndpoint
from ..tuning.patterns import POISON, count_wrong, random_block, tile
from ..tuning.timing import Action, Method, Samples, time_calls, wait
from .testbed import Testbed


class Copy(NamedTuple):
    endpoint: GpuEndpoint
    target: int
    source: int


def link_of(testbed: Testbed) -> str:
    if testbed.transport == "host":
        return "host"
    return "device" if len(set(testbed.identities)) == 1 else "peer"


def side_by_side(copies: Sequence[Copy], nbytes: int) -> Action:
    def call() -> None:
        for endpoint, target, source in copies:
            endpoint.copy(target, source, nbytes)

    return call


def in_turn(copies: Sequence[Copy], nbytes: int) -> Action:
    """For ranks on one GPU, whose copies may get in each other's way."""
    return side_by_side([copy._replace(endpoint=copies[0].endpoint) for copy in copies], nbytes)


def time_copies(
    testbed: Testbed,
    link: str,
    nbytes: int,
    method: Method,
    way: Callable[[Sequence[Copy], int], Action] = side_by_side,
) -> Samples:
    """Collective: the time for every rank to copy `nbytes`, verified."""
    dtype = as_dtype("int32")
    block, count = random_block(testbed.rng, dtype, None, 1), nbytes // dtype.itemsize
    with ExitStack() as undo:
        copies = _ROUTES[link](testbed, nbytes, undo)
        endpoints = [copy.endpoint for copy in copies]

        def refresh() -> None:
            for endpoint, target, source in copies:
                tile(endpoint, source, count, block)
                endpoint.fill(target, POISON, nbytes)
            wait(endpoints)

        samples = time_calls(way(copies, nbytes), endpoints, testbed.job, method, refresh)
        wrong = sum(count_wrong(endpoint, target, count, block) for endpoint, target, _ in copies)
        if any(testbed.job.allgather(wrong)):
            raise YaliError(f"a plain copy over the {link} link did not arrive intact")
    return samples


def _within_device(testbed: Testbed, nbytes: int, undo: ExitStack) -> list[Copy]:
    endpoints = cast(list[GpuEndpoint], testbed.endpoints)
    return [Copy(s, s.allocate(nbytes, undo), s.allocate(nbytes, undo)) for s in endpoints]


def _to_next_rank(testbed: Testbed, nbytes: int, undo: ExitStack) -> list[Copy]:
    own = _within_device(testbed, nbytes, undo)
    if len(own) == testbed.comm.world_size:
        return [copy._replace(target=own[rank - 1].target) for rank, copy in enumerate(own)]
    endpoint, target, source = own[0]
    exported = testbed.job.together(partial(export_allocation, endpoint.gpu, target))
    undo.callback(testbed.job.barrier)  # Nobody frees what a peer has yet to let go of.
    peer = (testbed.comm.rank - 1) % testbed.comm.world_size
    opened = testbed.job.together(
        partial(open_allocation, endpoint.gpu, exported[peer], peer, undo)
    )
    return [Copy(endpoint, opened[testbed.comm.rank], source)]


def _both_ways_to_host(testbed: Testbed, nbytes: int, undo: ExitStack) -> list[Copy]:
    copies = []
    for endpoint, target, source in _within_device(testbed, nbytes, undo):
        second = GpuEndpoint(endpoint.gpu.index, undo, beside=endpoint)
        copies.append(Copy(endpoint, endpoint.allocate_pinned(nbytes, undo), source))
        copies.append(Copy(second, target, endpoint.allocate_pinned(nbytes, undo)))
    return copies


_ROUTES = {"device": _within_device, "peer": _to_next_rank, "host": _both_ways_to_host}
