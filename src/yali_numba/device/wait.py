"""Waiting for a peer without ever hanging.

A wait ends when its condition holds, when its deadline passes, or when anyone in the group has
raised the alarm. It never traps: the kernel returns, and the host reads the reason off the board.
"""

from typing import NamedTuple

from ..protocol.call import Call
from ..protocol.layout import ALARM, LEFT, MAX_RANKS, REPORT_BYTES, REPORTS, WAITED, WORD
from . import ptx
from .ptx import POLLS_PER_CHECK, device

BACKOFF_NS = 200
LONG_PAST = -1  # as a deadline


class Wait(NamedTuple):
    expired: bool  # its deadline has passed, or the alarm is up
    polls: int
    deadline: int  # 0 until the first check, so that a short wait never reads the clock


@device
def start_wait() -> Wait:
    return Wait(False, 0, 0)


@device
def report_on(call: Call, peer: int) -> int:
    return call.board + REPORTS + (call.rank * MAX_RANKS + peer) * REPORT_BYTES


@device
def raise_alarm(call: Call) -> None:
    # Release, so that a host that sees the alarm also sees the report that explains it.
    ptx.store(call.board + ALARM, 1, "release", "sys")


@device
def keep_waiting(call: Call, peer: int, wait: Wait) -> Wait:
    """Account for one poll that found `peer` not ready."""
    polls, deadline = wait.polls + 1, wait.deadline
    if polls & (POLLS_PER_CHECK - 1) == 0:
        now = ptx.clock_ns()
        overdue = deadline != 0 and deadline < now
        # Acquire, so that our own alarm passes on the report that explains the first.
        if ptx.load(call.board + ALARM, "acquire", "sys") != 0 or overdue:
            # A rank that arrives after the alarm was kept waiting by nobody, and blames nobody.
            if deadline != 0:
                ptx.store(report_on(call, peer) + WAITED, 1, "relaxed", "sys")
                raise_alarm(call)
            return Wait(True, polls, deadline)
        if deadline == 0:
            deadline = now + call.timeout_ns
    if deadline != 0:
        ptx.sleep_ns(BACKOFF_NS)
    return Wait(False, polls, deadline)


@device
def last_if_left(call: Call, peer: int, wait: Wait) -> Wait:
    """Before a poll: make it the last if `peer` has left, as all that it sent has then arrived."""
    # Acquire, and before the poll: the peer may send, finish and leave between any two loads.
    checks = (wait.polls + 1) & (POLLS_PER_CHECK - 1) == 0
    if checks and ptx.load(call.board + LEFT + peer * WORD, "acquire", "sys") != 0:
        return Wait(False, wait.polls, LONG_PAST)
    return wait


@device
def wait_for_counter(call: Call, peer: int, counter: int, target: int) -> bool:
    """Wait until `peer` has raised the word at `counter` to `target`, and acquire its work."""
    wait = start_wait()
    while not wait.expired and ptx.load(counter, "acquire", "sys") < target:
        wait = keep_waiting(call, peer, wait)
    return not wait.expired
