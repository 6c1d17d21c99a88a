"""Running another `yali` command in processes of its own, so that no crash or hang is ours."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from typing import IO, NamedTuple

from ..util.signals import interrupts_put_off
from .pipes import variables_for

# With -P, a stray numpy.py in the current directory is not imported.
YALI = [sys.executable, "-P", "-m", "yali_numba"]
_GRACE_SECONDS = 10.0  # for the other ranks to say what they saw, once one has failed
_NAP_SECONDS = 0.02


class Outcome(NamedTuple):
    timed_out: bool
    exit_codes: list[int | None]  # by process; None for one that had to be killed
    outputs: list[str]  # by process: stdout and stderr together


def run_yali(commands: Sequence[Sequence[str]], timeout: float) -> Outcome:
    """Start a process for each command's arguments. Several are the ranks of one job."""
    with ExitStack() as undo:
        # Files, since a pipe would stay open for as long as a child's own children live.
        logs = [undo.enter_context(tempfile.TemporaryFile()) for _ in commands]
        children = _start(commands, logs, undo)
        timed_out = _wait(children, timeout)
        exit_codes = [child.poll() for child in children]
        return Outcome(timed_out, exit_codes, list(map(_read, logs)))


def _start(
    commands: Sequence[Sequence[str]], logs: Sequence[IO[bytes]], undo: ExitStack
) -> list["subprocess.Popen[bytes]"]:
    children = []
    # Our ends close, so that a rank which dies takes the last copy of its own with it.
    # An interrupt must not come between a child's start and our knowing of it.
    with ExitStack() as ends, interrupts_put_off():
        pairs = [[ends.enter_context(end).fileno() for end in Pipe()] for _ in commands[1:]]
        for rank, (arguments, log) in enumerate(zip(commands, logs, strict=True)):
            descriptors = [pairs[rank - 1][1]] if rank else [pair[0] for pair in pairs]
            child = subprocess.Popen(
                [*YALI, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | variables_for(rank, len(commands), descriptors),
                pass_fds=descriptors,
            )
            undo.callback(_stop, child)
            children.append(child)
    return children


def _wait(children: Sequence["subprocess.Popen[bytes]"], timeout: float) -> bool:
    """Returns whether the time ran out with no rank having failed."""
    deadline = time.monotonic() + timeout
    while None in (codes := [child.poll() for child in children]):
        if any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if time.monotonic() > deadline:
            return not any(codes)
        time.sleep(_NAP_SECONDS)
    return False


def _stop(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    with suppress(subprocess.TimeoutExpired):  # A process that is stuck in the driver cannot die.
        child.wait(_GRACE_SECONDS)


def _read(log: IO[bytes]) -> str:
    # Not seek and read: a child that still runs shares the file's position.
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")
