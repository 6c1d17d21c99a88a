"""Making the gloo and NCCL backends that stand behind a "yali" process group."""

import os
import sys
import time
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...group.departures import Departures
from ...group.store_prefix import FreshPrefix
from .operations import c10d

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
_KINDS = c10d.ProcessGroup.BackendType
_BESIDE_OURS = {"cpu": "gloo", "cuda": "nccl"}


class Parts(NamedTuple):
    store: Any
    gloo: Any
    nccl: Any  # None where there is no GPU, or torch has no NCCL
    bound_device: torch.device | None
    ours: frozenset[str]  # the kinds of device whose tensors go to our kernels

    def register_with(self, group: Any) -> Any:
        group.bound_device_id = self.bound_device  # First: each backend is told it as it joins.
        for device, kind, backend in (CPU, _KINDS.GLOO, self.gloo), (CUDA, _KINDS.NCCL, self.nccl):
            if backend is not None:
                group._register_backend(device, kind, backend)
                group._set_default_backend(kind)
        return group


def _torchs_variables() -> dict[str, Any]:
    """Those of the function in torch that is making a group.

    Given a whole group of ours, it drops the one that it began, and never tells ours of `device_id`
    or of the other backends in "cpu:gloo,cuda:yali".
    """
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return {} if frame is None else dict(frame.f_locals)


def _wants_the_emulator() -> bool:
    value = os.environ.get("YALI_TORCH_CPU", "").strip().lower() or "gloo"
    if value not in ("gloo", "emulator"):
        raise ValueError(f"YALI_TORCH_CPU is {value!r}; set it to gloo or emulator, or unset it")
    return value == "emulator"


def new_parts(options: Any, nccl_options: Any) -> Parts:
    known = _torchs_variables()
    names = dist.BackendConfig(known.get("backend", "yali")).get_device_backend_map()
    for kind, name in names.items():
        if kind not in _BESIDE_OURS or name not in ("yali", _BESIDE_OURS[kind]):
            raise ValueError(
                f'"yali" cannot share a group with "{kind}:{name}"; '
                'use "yali" or "cpu:gloo,cuda:yali", and make another group for that backend'
            )
    ours = frozenset(kind for kind, name in names.items() if name == "yali")
    if not _wants_the_emulator():
        ours -= {"cpu"}
    rank, size, seconds = options.group_rank, options.group_size, options.timeout.total_seconds()
    prefix = FreshPrefix(c10d.PrefixStore("backend", options.store), rank, size)
    store = prefix.agree(time.monotonic() + seconds, seconds, Departures(None))
    if "pg" in known and CPU in known["pg"]._device_types:
        gloo = known["pg"]._get_backend(CPU)
        gloo = getattr(gloo, "wrapped_pg", gloo)  # as under TORCH_DISTRIBUTED_DEBUG=DETAIL
    else:
        gloo = new_gloo(store, rank, size, options.timeout)
    gloo.options.group_name = options.group_id
    # The default group's list is empty. With that, only a process's first group can be split.
    members = options.global_ranks_in_group or list(range(size))
    gloo.options.global_ranks_in_group = members

    nccl = None
    if dist.is_nccl_available() and torch.cuda.is_available():
        # Without `device_id` it connects at first use, so ranks that never need it may share a GPU.
        nccl_options = nccl_options or c10d.ProcessGroupNCCL.Options()
        nccl_options._timeout = options.timeout
        nccl_options.group_name = options.group_id
        nccl_options.global_ranks_in_group = members
        if parent := known.get("split_from"):  # The ranks outside the group are splitting it too.
            nccl_options.split_from = parent
            nccl_options.split_color = dist.distributed_c10d._process_group_color(members)
        nccl = c10d.ProcessGroupNCCL(c10d.PrefixStore("nccl", store), rank, size, nccl_options)
    return Parts(store, gloo, nccl, known.get("device_id"), ours)


def new_gloo(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    return c10d.ProcessGroupGloo(c10d.PrefixStore("gloo", store), rank, size, timeout)


def split_parts(parts: Parts, number: int, ranks: list[int], **options: Any) -> Parts | None:
    """Collective: the parts of the group of `ranks`, or None for a rank outside it.

    torch would give NCCL's options to gloo too, which warns and loses the timeout. So where there
    is NCCL, only that is split. `number` keeps gloo from finding an earlier group's addresses.
    """
    parent = c10d.ProcessGroup(parts.store, parts.gloo.rank(), parts.gloo.size())
    splitting = parts if parts.nccl is None else parts._replace(gloo=None)
    child = splitting.register_with(parent).split_group(ranks, **options)
    if child is None:
        return None
    store = c10d.PrefixStore(f"split{number}", child.get_group_store())
    if parts.nccl is None:
        return parts._replace(store=store, gloo=child._get_backend(CPU))
    nccl = child._get_backend(CUDA)
    gloo = new_gloo(store, child.rank(), child.size(), nccl.options._timeout)
    gloo.options.global_ranks_in_group = nccl.options.global_ranks_in_group
    return parts._replace(store=store, gloo=gloo, nccl=nccl)
