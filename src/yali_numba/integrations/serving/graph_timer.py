"""Timing a collective call as a server makes it: in a CUDA graph, on all ranks together."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from typing import Any

import torch

from ...errors import YaliError
from .service import Group

REPLAYS = 5

Capturing = Callable[[], AbstractContextManager[Any]]  # what a server puts around its captures


class CannotTime(Exception):
    """Raised on every rank of the group, or on none."""


@contextmanager
def all_or_none(group: Group) -> Iterator[None]:
    """Collective. A rank that went on alone would wait for the others in its next call."""
    failure = None
    try:
        yield
    except YaliError:
        raise  # The Comm has failed, and could serve nothing afterwards.
    except Exception as error:
        failure = f"{type(error).__name__}: {error}".splitlines()[0]
    for each in filter(None, group.gather(failure)):
        raise CannotTime(each)


def time_call(group: Group, call: Callable[[], Any], repeats: int, capturing: Capturing) -> float:
    """Collective: the milliseconds that the slowest rank takes for `repeats` calls in a row."""
    if group.device.type != "cuda":
        raise CannotTime("the ranks are not on GPUs")
    graph: Any = torch.cuda.CUDAGraph()
    events: list[Any] = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), capturing():  # type: ignore[no-untyped-call]
        with all_or_none(group):
            call()  # Whatever it sets up at first use, it cannot set up in a capture.
        torch.cuda.synchronize()
        with all_or_none(group):
            # Other threads, such as NCCL's watchdog, go on asking the driver about their events.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for _ in range(repeats):
                    call()
            finally:
                graph.capture_end()
    # A server registers a graph's buffers as its context ends, so only now may it be replayed.
    # The first replay is not timed: it waits for the last rank to arrive.
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    ours = statistics.median(start.elapsed_time(end) for start, end in pairwise(events))
    return float(max(group.gather(ours)))
