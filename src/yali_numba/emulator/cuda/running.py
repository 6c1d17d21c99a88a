"""Running the threads of a user's kernel, and saying where each was when something went wrong."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import Any

from greenlet import GreenletExit

from ..checker.access import EMULATOR, Stack, locate, name_thread, stack_of_traceback
from ..checker.faults import Fault, Timeout
from ..checker.scheduler import CheckedScheduler
from ..scheduler import Grid
from ..watchdog import Expired, watchdog
from .names import Shape


def _in_kernel(stack: Stack) -> Stack:
    """Time can also run out in a library that the emulator has called, which is not the user's."""
    runs = groupby(stack, lambda frame: frame[0].co_filename.startswith(EMULATOR))
    return [(), *(tuple(frames) for ours, frames in runs if not ours)][-1]


def run_ranks(
    scheduler: CheckedScheduler,
    bodies: Iterable[Callable[[], Any]],
    shape: Shape,
    timeout: float,
) -> Fault | None:
    """Gives the first fault. Any other error is raised, with a note of whose it is."""
    unfinished: dict[tuple[Any, ...], str] = {}  # one thread for each rank and line

    def run_thread(body: Callable[[], Any]) -> None:
        thread = scheduler.thread
        try:
            if (result := body()) is not None:
                raise TypeError(f"a kernel returns nothing, but this one returned {result!r}")
        except Fault:
            raise
        except (Expired, GreenletExit) as stop:  # The scheduler ends the others with the second.
            where = locate(thread, _in_kernel(stack_of_traceback(stop.__traceback__)))
            unfinished.setdefault((thread.block.kernel.rank, *where.splitlines()[1:]), where)
            raise
        except Exception as error:
            error.add_note(f"in {name_thread(thread)}, with seed {scheduler.seed}")
            raise

    blocks, threads = math.prod(shape.blocks), math.prod(shape.threads)
    for rank, body in enumerate(bodies):
        scheduler.enqueue(rank, Grid(partial(run_thread, body), blocks, threads, 0, timeout_ns=0))
    try:
        with watchdog(timeout):
            scheduler.run()
    except Fault as fault:
        return fault.with_traceback(None)  # Its report has the kernel's lines already.
    except Expired:
        advice = "if it has no endless loop, give it less work or a longer timeout"
        summary = f"the kernel still runs after {timeout:g} s; {advice}"
        return Timeout(summary, list(unfinished.values()))
    return None
