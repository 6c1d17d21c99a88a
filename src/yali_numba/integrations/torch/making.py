"""Making the gloo and NCCL backends that stand behind a "yali" process group."""

import os
import time
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...group.departures import Departures
from ...group.store_prefix import FreshPrefix
from ...util import torch_private as private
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
        for device, kind, backend in (CPU, _KINDS.GLOO, self.gloo), (CUDA, _KINDS.NCCL, self.nccl):
            if backend is not None:
                # Registering binds the backend to the group's GPU. Given none, NCCL guesses anew.
                group.bound_device_id = self.bound_device or getattr(
                    backend, "bound_device_id", None
                )
                private.register_backend(group, device, kind, backend)
                private.set_default_backend(group, kind)
        group.bound_device_id = self.bound_device
        return group


def _wants_the_emulator() -> bool:
    value = os.environ.get("YALI_TORCH_CPU", "").strip().lower() or "gloo"
    if value not in ("gloo", "emulator"):
        raise ValueError(f"YALI_TORCH_CPU is {value!r}; set it to gloo or emulator, or unset it")
    return value == "emulator"


def new_parts(options: Any, nccl_options: Any) -> Parts:
    backends, begun = private.group_being_made(options)
    names = dist.BackendConfig(backends).get_device_backend_map()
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
    if CPU in private.device_types.fget(begun):
        gloo = private.get_backend(begun, CPU)
        gloo = getattr(gloo, "wrapped_pg", gloo)  # as under TORCH_DISTRIBUTED_DEBUG=DETAIL
    else:
        gloo = new_gloo(store, rank, size, options.timeout)
    gloo.options.group_name = options.group_id
    # torch lists no ranks for the default group, which could then be split only the first time.
    members = options.global_ranks_in_group or list(range(size))
    gloo.options.global_ranks_in_group = options.global_ranks_in_group = members

    nccl, bound_device = None, begun.bound_device_id
    if dist.is_nccl_available() and torch.cuda.is_available():
        nccl_options = nccl_options or c10d.ProcessGroupNCCL.Options()
        # Without `device_id` it connects at first use, so ranks that never need it may share a GPU.
        if bound_device is None and hasattr(nccl_options, "lazy_init"):
            nccl_options.lazy_init = True
        options.store = c10d.PrefixStore("nccl", store)
        nccl = private.new_nccl(options, nccl_options)
    return Parts(store, gloo, nccl, bound_device, ours)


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
        return parts._replace(store=store, gloo=private.get_backend(child, CPU))
    nccl = private.get_backend(child, CUDA)
    gloo = new_gloo(store, child.rank(), child.size(), private.timeout_of(nccl.options))
    gloo.options.global_ranks_in_group = nccl.options.global_ranks_in_group
    return parts._replace(store=store, gloo=gloo, nccl=nccl)
