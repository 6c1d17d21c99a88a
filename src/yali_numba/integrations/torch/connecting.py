"""Connecting a group's NCCL at the call that would have connected it on the "nccl" backend.

Connecting takes all ranks. After any collective, a job may therefore call `batch_isend_irecv` on
some ranks only. Had that collective gone to our kernels and left NCCL alone, those would hang.
"""

import os
from typing import Any

import torch

from ...group.torch import StoreCarrier
from ...util import torch_private as private
from ...util.log import logger
from .making import Parts
from .operations import c10d


def may_be_needed(parts: Parts) -> bool:
    """With `device_id`, torch has connected it. In a group of two, every batch has all ranks."""
    return parts.nccl is not None and parts.bound_device is None and parts.gloo.size() > 2


def connect_nccl(parts: Parts, index: int | None, watched_gloo: Any) -> bool:
    """Collective. Does nothing, and gives False, if a rank has no GPU or two ranks share one."""
    store, ours = c10d.PrefixStore("connect", parts.store), ""
    if index is not None:  # Ranks that NCCL takes for separate machines may share a GPU.
        ours = f"{os.environ.get('NCCL_HOSTID')}/{torch.cuda.get_device_properties(index).uuid}"
    carrier = StoreCarrier(store, parts.gloo.rank(), parts.gloo.size(), watched_gloo)
    gpus = carrier.allgather(ours.encode(), private.timeout_of(parts.nccl.options).total_seconds())
    if index is None or not all(gpus) or len(set(gpus)) < len(gpus):
        return False
    try:
        # Not `eager_connect_single_device`, which makes single sends and receives run in turn.
        with torch.cuda.device(index):
            parts.move_nccl_to(index)
            parts.nccl.allreduce([torch.zeros(1, device="cuda")]).wait()
    except RuntimeError as error:  # The job may never need NCCL. If it does, NCCL raises again.
        logger.warning("torch's NCCL did not connect, so calls that need it will fail: %s", error)
    return True


def gpu_in_use(default: int | None) -> int | None:
    """The current GPU is 0 until the user sets it, but then has no context."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return default
    index = torch.cuda.current_device()
    return index if private.cuda_hasPrimaryContext(index) else default
