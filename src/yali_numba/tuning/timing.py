"""Timing calls that run on several ranks' streams at once."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from enum import IntEnum
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from .endpoint import Endpoint

TIMINGS = ("throughput", "latency", "cuda-events")
# A rank's launch of a much longer graph may block until it runs, before its peer's is launched.
MOST_CAPTURED = 400
# How the processes' times become one, in the order of nccl-tests' --average.
AVERAGES: dict[str, Callable[[Sequence[float]], float]] = {
    "first": lambda times: times[0],
    "mean": statistics.fmean,
    "min": min,
    "max": max,
}

Action = Callable[[], object]


class Processes(Protocol):
    """Those that drive the ranks. Both methods are collective."""

    def allgather(self, value: Any) -> list[Any]: ...

    def barrier(self) -> None: ...


class Blocking(IntEnum):
    """What the host does between plain calls, by the numbers of nccl-tests' --blocking."""

    NEVER = 0
    WAIT_AND_MEET_EACH_CALL = 1
    WAIT_EACH_CALL = 2
    WAIT_AND_MEET_EACH_STEP = 3  # The meeting is not timed.


class Method(NamedTuple):
    """A step is `aggregated` plain calls, or one replay of a graph that holds `captured` calls.

    "throughput" gives a sample per round: the host's clock over all steps and one wait at the end.
    "latency" gives one per step: the host's clock over the step and a wait.
    "cuda-events" gives one per step: the time between events on the rank's stream.
    """

    timing: str
    steps: int
    warmup: int = 1  # plain calls, before any capture
    captured: int = 0
    rounds: int = 1
    aggregated: int = 1
    blocking: int = Blocking.NEVER  # only for plain calls on the host's clock
    average: str = "max"
    cpu_time: bool = False  # whether to measure `Samples.cpu` too


class Samples(tuple[float, ...]):
    """Microseconds per call. Each is the slowest rank's, unless the method says otherwise."""

    cpu: float | None = None  # the mean that the host took to make a call, without the last wait

    @property
    def median(self) -> float:
        return statistics.median(self)

    @property
    def p99(self) -> float:
        return sorted(self)[math.ceil(0.99 * len(self)) - 1]


class _Timed:
    """An action that adds up the host's time in it."""

    def __init__(self, action: Action) -> None:
        self._action, self.seconds, self.runs = action, 0.0, 0

    def __call__(self) -> None:
        start = time.perf_counter()
        self._action()
        self.seconds += time.perf_counter() - start
        self.runs += 1


def time_calls(
    call: Action,
    endpoints: Sequence[Endpoint],
    job: Processes,
    method: Method,
    before: Action | None = None,
) -> Samples:
    """Collective. `before` runs between the warm-up and the timed calls."""
    for _ in range(method.warmup):
        call()
    wait(endpoints)
    if before is not None:
        before()
    with ExitStack() as undo:
        # What one step runs: a replay for each rank, or else the plain calls of all.
        if method.captured:
            parts = _capture(call, method.captured, endpoints, undo)
        else:
            parts = [_plain_step(call, endpoints, job, method)]
        timed = [_Timed(part) for part in parts] if method.cpu_time else []
        seconds: list[float] = []
        for _ in range(method.rounds):
            wait(endpoints)
            job.barrier()  # No rank's time includes a peer's late start.
            seconds += _time_round(timed or parts, endpoints, job, method, undo)

    def per_call(times: Sequence[float]) -> float:
        return 1e6 * AVERAGES[method.average](times) / (method.captured or method.aggregated)

    samples = Samples(map(per_call, zip(*job.allgather(seconds), strict=True)))
    if timed:
        samples.cpu = per_call(job.allgather(sum(part.seconds / part.runs for part in timed)))
    return samples


def _plain_step(
    call: Action, endpoints: Sequence[Endpoint], job: Processes, method: Method
) -> Action:
    actions = [call]
    if method.blocking in (Blocking.WAIT_EACH_CALL, Blocking.WAIT_AND_MEET_EACH_CALL):
        actions.append(partial(wait, endpoints))
    if method.blocking == Blocking.WAIT_AND_MEET_EACH_CALL:
        actions.append(job.barrier)
    return _in_turn(actions * method.aggregated)


def _in_turn(actions: Sequence[Action]) -> Action:
    def run_all() -> None:
        for action in actions:
            action()

    return actions[0] if len(actions) == 1 else run_all


def _time_round(
    parts: Sequence[Action],
    endpoints: Sequence[Endpoint],
    job: Processes,
    method: Method,
    undo: ExitStack,
) -> list[float]:
    """Each sample's seconds per step."""
    step = _in_turn(parts)
    if method.timing == "cuda-events" and method.captured:
        return _around_replays(parts, method.steps, endpoints, undo)
    if method.timing == "cuda-events":
        return _between_events(step, method.steps, endpoints, undo)
    meets = method.blocking == Blocking.WAIT_AND_MEET_EACH_STEP
    if method.timing == "throughput" and not meets:
        return [_on_the_clock(step, method.steps, endpoints)]
    seconds = []
    for _ in range(method.steps):
        seconds.append(_on_the_clock(step, 1, endpoints))
        if meets:
            job.barrier()
    return seconds if method.timing == "latency" else [statistics.fmean(seconds)]


def wait(endpoints: Sequence[Endpoint]) -> None:
    for endpoint in endpoints:
        endpoint.wait()


def _capture(
    call: Action, calls: int, endpoints: Sequence[Endpoint], undo: ExitStack
) -> list[Action]:
    """Replays of one graph per rank, so that ranks run side by side as they do on plain streams."""
    for endpoint in endpoints:
        endpoint.begin_capture(undo)
    for _ in range(calls):
        call()
    return [endpoint.end_capture(undo) for endpoint in endpoints]


def _around_replays(
    replays: Sequence[Action], steps: int, endpoints: Sequence[Endpoint], undo: ExitStack
) -> list[float]:
    """Time the rank that is launched last: ranks end together, and the others also wait for it."""
    last, others, laps = endpoints[-1], _in_turn(replays[:-1]), []
    # The first replay is not timed. It keeps the GPU busy while the next is launched.
    _in_turn(replays)()
    for _ in range(steps):
        others()
        start = last.mark_time(undo)
        replays[-1]()
        laps.append((start, last.mark_time(undo)))
    wait(endpoints)
    return [last.seconds_between(start, end) for start, end in laps]


def _on_the_clock(step: Action, steps: int, endpoints: Sequence[Endpoint]) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        step()
    wait(endpoints)
    return (time.perf_counter() - start) / steps


def _between_events(
    step: Action, steps: int, endpoints: Sequence[Endpoint], undo: ExitStack
) -> list[float]:
    marks = []
    # The first step is not timed. Ranks are launched one after another, and it brings them level.
    for _ in range(1 + steps):
        step()
        marks.append([endpoint.mark_time(undo) for endpoint in endpoints])
    wait(endpoints)
    return [
        max(each.seconds_between(starts[rank], ends[rank]) for rank, each in enumerate(endpoints))
        for starts, ends in pairwise(marks)
    ]
