"""Finding out that two launches of one rank run at once, as two graphs' replays may.

They would take the same call number, and each other's data. So block 0 adds the grid's blocks to
the word RUNNING as it starts, and each block takes itself off as it leaves. The low half of that
holds that count, and the high half the count times the launch's label. A thread that finds them out
of that proportion for its own label has met another launch.

Only block 0 adds, since a write from every block would hold up all the others' loads. A launch
goes unseen only if its block 0 starts a whole call later than others of its blocks, and GPUs start
block 0 first.
"""

from numba import cuda

from ..protocol.call import Call
from ..protocol.layout import OVERLAPPED, RUNNING, WORD
from . import ptx
from .ptx import device
from .wait import raise_alarm

LOW_32_BITS, SIGN_BIT = (1 << 32) - 1, 1 << 31
# Labels are even, so no later add can make the high half even again, or its proportion right.
FAILED = 1 << 32


@device
def state_word(call: Call, offset: int) -> int:
    """For thread 0. If all threads could have one address, a vote would come before each add."""
    return call.state + offset + ptx.reread_thread()


@device
def count_blocks(call: Call, count: int) -> None:
    ptx.add(state_word(call, RUNNING), count + (count * call.label << 32), "relaxed", "gpu")


@device
def begin_turn(call: Call) -> None:
    """Before loading the word: of two launches that start together, one then sees the other."""
    if ptx.reread_thread() | ptx.reread_block() == 0:
        count_blocks(call, cuda.gridDim.x)


@device
def count_in(running: int) -> int:
    """Blocks may leave before block 0 starts. It is then below 0, and borrows from above."""
    return (running & LOW_32_BITS ^ SIGN_BIT) - SIGN_BIT


@device
def surplus_in(call: Call, running: int) -> int:
    count = count_in(running)
    return ((running >> 32) - (count >> 31) - count * call.label) & LOW_32_BITS


@device
def has_turn(call: Call, running: int) -> bool:
    # Two copies of one graph have the same labels, but more blocks between them than one grid.
    return bool((surplus_in(call, running) == 0) & (count_in(running) <= cuda.gridDim.x))


@device
def report_any_overlap(call: Call) -> None:
    """For a thread that has no turn. That is the cause, unless the rank had failed already."""
    if surplus_in(call, ptx.load(call.state + RUNNING, "relaxed", "gpu")) & 1 == 0:
        ptx.store(call.board + OVERLAPPED + call.rank * WORD, 1, "relaxed", "sys")
        raise_alarm(call)


@device
def end_turn(call: Call) -> None:
    count_blocks(call, -1)


@device
def refuse_later_calls(call: Call) -> None:
    ptx.store(call.state + RUNNING, FAILED, "relaxed", "gpu")
