"""Timing a transport at set-up. Over PCIe, peer access can be many times slower than host memory.

The calls go through rings, as large calls on ordinary arrays do on either transport.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from ..collectives import Message
from ..dispatch.plan import Plan
from ..group.base import Group, barrier, gather, together
from ..runtime.board import Board
from ..runtime.launch import Launch
from ..util.sizes import KiB, MiB, format_size
from .device import Gpu
from .driver import cu
from .probe import DTYPE
from .streams import mark_time

NBYTES = 4 * MiB
CALLS = 5
_LANES = 8
# Host memory must win by this factor: it cannot read arrays in place, and noise must not decide.
_MARGIN = 1.25


def timed_launch(world: int, most_blocks: int = _LANES) -> Launch:
    lanes = min(_LANES, most_blocks)
    plan = Plan(kernel="stream", lanes=lanes, ctas_per_lane=1, slot_bytes=64 * KiB)
    return Launch(Message("allreduce", DTYPE, NBYTES, world), "sum", 0, plan)


def time_calls(
    group: Group,
    board: Board,
    streams: Sequence[tuple[Gpu, int]],
    call: Callable[[], None],
) -> float:
    """Collective: a call's microseconds, the same on every rank. Infinite if a call failed."""

    def measure() -> list[float]:
        with ExitStack() as undo:
            laps = []
            for _ in range(CALLS):
                starts = [mark_time(gpu, stream, undo) for gpu, stream in streams]
                call()
                laps.append((starts, [mark_time(gpu, stream, undo) for gpu, stream in streams]))
            for gpu, stream in streams:
                gpu.call(cu.cuStreamSynchronize, stream, doing="waiting for the GPU")
            # The best lap, since any other may include a wait for a rank's host.
            return [
                min(_microseconds(gpu, starts[index], ends[index]) for starts, ends in laps)
                for index, (gpu, _) in enumerate(streams)
            ]

    barrier(group, "timing")  # The calls' short timeout must not count a peer's set-up.
    times = together(group, "timed", measure)
    ours = [math.inf if board.alarmed else time for time in times]
    return float(max(gather(group, "timing: results", ours)))


def host_wins(peer: float, host: float) -> bool:
    return host * _MARGIN < peer


def describe_times(peer: float, host: float) -> str:
    by_peer, by_host = (f"took {t:.0f} us" if t < math.inf else "failed" for t in (peer, host))
    return (
        f"at set-up, an all-reduce of {format_size(NBYTES)} {by_peer} by peer access and "
        f"{by_host} through host memory"
    )


def _microseconds(gpu: Gpu, start: object, end: object) -> float:
    return 1e3 * float(gpu.call(cu.cuEventElapsedTime, start, end, doing="timing a call"))
