"""Calls that are to be made together: a coalescing block, or those of `batch_isend_irecv`."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from .operations import Call
from .side_stream import SideStream
from .tensors import with_dense_tensors
from .work import Joined, SideWork

_BATCH_ISEND_IRECV = dist.batch_isend_irecv.__code__
_MOST_FRAMES_BETWEEN = 8


class Block:
    """The calls between `_start_coalescing` and `_end_coalescing`, which one Work stands for."""

    def __init__(self, plain: Any, device: torch.device) -> None:
        self._plain, self._device = plain, device
        self._works: list[Any] = []
        self._results: list[torch.Tensor] = []
        self._side: SideStream | None = None  # once NCCL is collecting calls
        self._nccl_tensors: list[torch.Tensor] = []
        self._copies_back: list[Callable[[], None]] = []

    def add(self, call: Call, work: Any) -> None:
        self._results += call.outputs
        if work is not None:
            self._works.append(work)

    def add_to_nccl(self, call: Call, rank: int, side: SideStream) -> Any:
        """NCCL launches nothing until the block ends."""
        dense, copy_back = with_dense_tensors(call, rank)
        if self._side is None:
            self._plain._start_coalescing(self._device)
            self._side = side
        self.add(call, None)
        self._nccl_tensors += call.tensors + dense.tensors
        self._copies_back += filter(None, [copy_back])
        return dense.make_on(self._plain)

    def end(self) -> Any:
        if (side := self._side) is not None:
            # NCCL has a stream of its own. The group's later calls follow only the side stream.
            done = side.run(self._follow_nccl, self._plain._end_coalescing(self._device))
            self._works.append(SideWork(None, self._results, self._nccl_tensors, side, done))
        return self._works[0] if len(self._works) == 1 else Joined(self._works, self._results)

    def _follow_nccl(self, work: Any) -> None:
        if work:
            work.wait()
        for copy_back in self._copies_back:
            copy_back()


class PeerBatch:
    """Collects the sends and receives of one `batch_isend_irecv`.

    NCCL must get those in one block, or two ranks that each send first wait for each other. torch
    opens a block only if the group's class is exactly ProcessGroup, and tells any other nothing.
    So we look for that function among our callers, and count its list.
    """

    def __init__(self) -> None:
        self._frame: FrameType | None = None
        self._calls: list[Call] = []

    def collect(self, call: Call) -> list[Call] | None:
        """The whole batch at its last call, nothing before that, and None outside a batch."""
        frame: FrameType | None = sys._getframe(1)
        for _ in range(_MOST_FRAMES_BETWEEN):
            if frame is None or frame.f_code is _BATCH_ISEND_IRECV:
                break
            frame = frame.f_back
        if frame is None or frame.f_code is not _BATCH_ISEND_IRECV:
            return None
        if frame is not self._frame:  # What an exception has left of an earlier batch is dropped.
            self._frame, self._calls = frame, []
        self._calls.append(call)
        if len(self._calls) < len(frame.f_locals["p2p_op_list"]):
            return []
        calls, self._frame, self._calls = self._calls, None, []
        return calls
