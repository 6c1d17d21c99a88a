"""Warps. Their lanes run apart, as from sm_70, and meet only at a call whose mask has them."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..checker.faults import Divergence
from ..checker.model import Model
from ..checker.scheduler import CheckedScheduler, one_at_each_place, where
from ..scheduler import Block, Thread
from .scalars import Number, scalar

WARP = 32
FULL_MASK = 2**WARP - 1
GARBAGE = 0xFF  # Each byte of a value that PTX leaves undefined, which is then NaN or -1.


class Meeting(NamedTuple):
    call: str
    mask: int


class WarpScheduler(CheckedScheduler):
    def __init__(self, seed: int, model: Model, *, even: bool = False) -> None:
        super().__init__(seed, model, even=even)
        # By block and warp: the lanes that have ended, and what those at each meeting have brought.
        self._ended: defaultdict[tuple[Block, int], int] = defaultdict(int)
        self._meetings: defaultdict[tuple[Block, int], dict[Meeting, dict[Thread, Any]]]
        self._meetings = defaultdict(dict)

    def meet(self, call: str, mask: Any, value: Any = None) -> dict[int, Any]:
        """Wait for the lanes of the mask to make the same call. Gives their values, by lane."""
        thread, meeting = self.thread, Meeting(call, operator.index(mask) & FULL_MASK)
        if not meeting.mask >> thread.index % WARP & 1:
            summary = f"the mask {meeting.mask:#x} of cuda.{call} leaves out the lane that calls it"
            raise Divergence(summary, [where(thread)])
        brought = self._meetings[thread.block, thread.index // WARP].setdefault(meeting, {})
        brought[thread] = value
        self._end_meetings(thread)
        self._main.switch()
        return {each.index % WARP: value for each, value in brought.items()}

    def _end_meetings(self, thread: Thread) -> None:
        """Nobody waits for a lane that has ended, or that lies beyond the block's last thread."""
        warp = thread.block, thread.index // WARP
        running = (1 << thread.block.grid.threads - warp[1] * WARP) - 1 & ~self._ended[warp]
        for meeting, lanes in list(self._meetings[warp].items()):
            if len(lanes) == (meeting.mask & running).bit_count():
                del self._meetings[warp][meeting]
                if meeting.call == "syncwarp":  # Shuffles and votes order no access to memory.
                    self.model.order.barrier(lanes)
                for lane in lanes:
                    self._make_ready(lane)

    def _exit(self, thread: Thread) -> None:
        self._ended[thread.block, thread.index // WARP] |= 1 << thread.index % WARP
        self._end_meetings(thread)
        super()._exit(thread)

    def _idle(self) -> None:
        if self._parked:
            return super()._idle()
        # Nobody polls, so those who are left can only be waiting for each other.
        block, meeting = next((b, m) for (b, _), each in self._meetings.items() for m in each)
        threads = [thread for thread in block.kernel.threads if thread.block is block]
        raise Divergence(
            f"some lanes of the mask {meeting.mask:#x} never call cuda.{meeting.call} with it",
            [where(thread) for thread in one_at_each_place(threads)],
        )


class Warps:
    """The names of `numba.cuda` for warps."""

    _scheduler: WarpScheduler
    warpsize = Number(np.int32(WARP))

    @property
    def laneid(self) -> Number:
        return Number(np.int32(self._scheduler.thread.index % WARP))

    def lanemask_lt(self) -> Number:
        return Number(np.uint32((1 << int(self.laneid)) - 1))

    def syncwarp(self, mask: Any = FULL_MASK) -> None:
        self._scheduler.meet("syncwarp", mask)

    def shfl_sync(self, mask: Any, value: Any, src_lane: Any) -> Number:
        return self._shuffle("shfl_sync", mask, value, lambda lane, source: source, src_lane)

    def shfl_up_sync(self, mask: Any, value: Any, delta: Any) -> Number:
        return self._shuffle("shfl_up_sync", mask, value, operator.sub, delta)

    def shfl_down_sync(self, mask: Any, value: Any, delta: Any) -> Number:
        return self._shuffle("shfl_down_sync", mask, value, operator.add, delta)

    def shfl_xor_sync(self, mask: Any, value: Any, lane_mask: Any) -> Number:
        return self._shuffle("shfl_xor_sync", mask, value, operator.xor, lane_mask)

    def all_sync(self, mask: Any, predicate: Any) -> Number:
        return Number(np.bool_(all(self._vote("all_sync", mask, predicate).values())))

    def any_sync(self, mask: Any, predicate: Any) -> Number:
        return Number(np.bool_(any(self._vote("any_sync", mask, predicate).values())))

    def eq_sync(self, mask: Any, predicate: Any) -> Number:
        return Number(np.bool_(len(set(self._vote("eq_sync", mask, predicate).values())) == 1))

    def ballot_sync(self, mask: Any, predicate: Any) -> Number:
        votes = self._vote("ballot_sync", mask, predicate)
        return Number(np.uint32(sum(vote << lane for lane, vote in votes.items())).view(np.int32))

    def _vote(self, call: str, mask: Any, predicate: Any) -> dict[int, bool]:
        return self._scheduler.meet(call, mask, bool(predicate))

    def _shuffle(
        self, call: str, mask: Any, value: Any, source_of: Callable[..., int], operand: Any
    ) -> Number:
        own = scalar(value)
        if own.dtype not in (np.int32, np.int64, np.float32, np.float64):
            raise TypeError(f"cuda.{call} takes int32, int64, float32 or float64, not {own.dtype}")
        source = source_of(int(self.laneid), operator.index(operand) % WARP)
        values = self._scheduler.meet(call, mask, own)
        garbage = np.full(own.itemsize, GARBAGE, np.uint8).view(own.dtype)[0]
        return Number(values.get(source, garbage) if 0 <= source < WARP else own)
