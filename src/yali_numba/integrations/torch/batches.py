"""Calls that are to be made together: a coalescing block, or those of `batch_isend_irecv`."""

from collections.abc import Callable
from typing import Any

import torch

from ...util import torch_private as private
from .operations import Call
from .side_stream import SideStream
from .tensors import with_dense_tensors
from .work import Joined, SideWork

_TORCH_OPENS_A_BLOCK = torch.__version__ >= "2.14"


class Block:
    """The calls between `start_coalescing` and `end_coalescing`, which one Work stands for."""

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
        """NCCL may launch nothing until the block ends, so results are copied back only then."""
        dense, copy_back = with_dense_tensors(call, rank)
        if self._side is None:
            private.start_coalescing(self._plain, self._device)
            self._side = side
        self.add(call, None)
        self._nccl_tensors += call.tensors + dense.tensors
        self._copies_back += filter(None, [copy_back])
        return dense.make_on(self._plain)

    def end(self) -> Any:
        if (side := self._side) is not None:
            # NCCL has a stream of its own. The group's later calls follow only the side stream.
            done = side.run(self._follow_nccl, private.end_coalescing(self._plain, self._device))
            self._works.append(SideWork(None, self._results, self._nccl_tensors, side, done))
        return self._works[0] if len(self._works) == 1 else Joined(self._works, self._results)

    def _follow_nccl(self, work: Any) -> None:
        if work:
            work.wait()
        for copy_back in self._copies_back:
            copy_back()


class PeerBatch:
    """Collects the sends and receives of one `batch_isend_irecv`.

    NCCL must get those in one block, or two ranks that each send first wait for each other. Before
    2.14, torch opens a block only if the group's class is exactly ProcessGroup.
    """

    def __init__(self) -> None:
        self._batch: object = None
        self._calls: list[Call] = []

    def collect(self, call: Call) -> list[Call] | None:
        """The whole batch at its last call, nothing before that, and None outside a batch."""
        if _TORCH_OPENS_A_BLOCK or not (found := private.batch_being_made()):
            return None
        batch, count = found
        if batch is not self._batch:  # What an exception has left of an earlier batch is dropped.
            self._batch, self._calls = batch, []
        self._calls.append(call)
        if len(self._calls) < count:
            return []
        calls, self._batch, self._calls = self._calls, None, []
        return calls
