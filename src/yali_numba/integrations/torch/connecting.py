"""Connecting a group's NCCL at the call that would have connected it on the "nccl" backend.

Connecting takes all ranks. After any collective, a job may therefore call `batch_isend_irecv` on
some ranks only. Had that collective gone to our kernels and left NCCL alone, those would hang.

From torch 2.15, even a lone send needs all ranks to have connected, so we first try as the group is
made. NCCL then also has a GPU from the start, by torch's guess, which we replace with the real one.
"""

import os

import torch

from ...group.torch import StoreCarrier
from ...util import torch_private as private
from ...util.log import logger
from .barriers import Barriers
from .making import Parts
from .operations import c10d


class Connector:
    def __init__(self, parts: Parts, barriers: Barriers) -> None:
        self._parts, self._barriers = parts, barriers
        # With `device_id`, torch has connected it. In a group of two, every batch has all ranks.
        nccl = None if parts.bound_device else parts.nccl
        self.untried = {"collective", "barrier"} if nccl and parts.gloo.size() > 2 else set()
        # That newer NCCL supports splitting only once it has connected. The older always does.
        self.guess = nccl.bound_device_id if nccl and not nccl.supports_splitting else None
        if self.guess and self.untried:
            self._connect(gpu_in_use(self.guess.index))

    def move_to(self, index: int) -> None:
        if self.guess and not self._parts.nccl.supports_splitting:
            self._parts.nccl.bound_device_id = torch.device("cuda", index)
        self.guess = None

    def try_at_first(self, occasion: str, index: int | None) -> None:
        if occasion in self.untried:
            self.untried.remove(occasion)
            self._connect(index)

    def _connect(self, index: int | None) -> None:
        """Collective. Does nothing if a rank has no GPU, or two ranks share one."""
        nccl, store, ours = self._parts.nccl, c10d.PrefixStore("connect", self._parts.store), ""
        if index is not None:  # Ranks that NCCL takes for separate machines may share a GPU.
            ours = f"{os.environ.get('NCCL_HOSTID')}/{torch.cuda.get_device_properties(index).uuid}"
        carrier = StoreCarrier(store, nccl.rank(), nccl.size(), self._barriers.gloo)
        gpus = carrier.allgather(ours.encode(), private.timeout_of(nccl.options).total_seconds())
        if index is None or not all(gpus) or len(set(gpus)) < len(gpus):
            return
        self.untried.clear()
        self.move_to(index)
        try:
            # Not `eager_connect_single_device`, which makes single sends and receives run in turn.
            # Of nothing, since a kernel of NCCL's would spin on a link that nobody has checked.
            with torch.cuda.device(index):
                nccl.allreduce([torch.empty(0, device="cuda")]).wait()
        except RuntimeError as error:  # The job may never need NCCL. If it does, NCCL raises again.
            logger.warning("NCCL did not connect, so calls that need it will fail: %s", error)


def gpu_in_use(default: int | None) -> int | None:
    """The current GPU is 0 until the user sets it, but then has no context."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return default
    index = torch.cuda.current_device()
    return index if private.cuda_hasPrimaryContext(index) else default
