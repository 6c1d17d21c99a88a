"""Reaching the Comm inside a process group of the "yali" backend."""

from typing import Any

import torch
import torch.distributed as dist

from ...comm import Comm
from ...engine.startup import default_device
from ...group.torch import own_group


def comm_of(group: Any) -> Comm:
    """Collective if the group has made no call yet. None stands for the default group."""
    group = own_group(group)
    if not hasattr(group, "_comm_for"):
        raise ValueError(
            f'the group\'s backend is "{group.name()}"; make it with backend="yali", '
            "or use the Comm that Comm.from_torch(group) gives"
        )
    comm: Comm = group._comm_for(_device_for(group))
    return comm


def _device_for(group: Any) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return group.bound_device_id or torch.device("cuda", default_device(dist.get_rank()))


def warmup(
    group: Any = None,
    dtypes: Any = ("float32",),
    ops: Any = ("sum",),
    collectives: Any = ("allreduce",),
) -> None:
    """Collective: `Comm.warmup` for a group of the "yali" backend; by default, the whole world."""
    comm_of(group).warmup(dtypes, ops, collectives=collectives)
