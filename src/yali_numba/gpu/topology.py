"""Which GPUs a group has, and whether they may address each other's memory."""

import os
from collections.abc import Sequence
from itertools import permutations, product
from typing import NamedTuple

from ..errors import YaliError
from ..group.base import Group, gather
from .blocks import Capacity
from .device import Gpu, visible_gpus
from .driver import checked, cu

# How owners of boards that corrupt peers' data tell NCCL to keep away from peer access.
_NO_PEER_ACCESS = {"NCCL_P2P_DISABLE": ("1",), "NCCL_P2P_LEVEL": ("LOC", "0")}


class Topology(NamedTuple):
    """The same on every rank."""

    uuids: list[str]  # by rank: a GPU's index differs between processes
    capacities: list[Capacity]

    @property
    def one_gpu(self) -> bool:
        return len(set(self.uuids)) == 1

    @property
    def has_sharing(self) -> bool:
        return len(set(self.uuids)) < len(self.uuids)


def survey(group: Group, gpus: Sequence[Gpu]) -> Topology:
    everyone = gather(group, "GPUs", [(gpu.uuid, tuple(gpu.capacity)) for gpu in gpus])
    return Topology([uuid for uuid, _ in everyone], [Capacity(*limits) for _, limits in everyone])


def peer_access_forbidden_by(group: Group) -> str:
    """Collective: a variable with which some rank has forbidden it, or nothing."""
    ours = [
        f"{name} is {value}"
        for name, values in _NO_PEER_ACCESS.items()
        if (value := os.environ.get(name, "").strip().upper()) in values
    ]
    everyone = gather(group, "peer access: variables", [ours] * len(group.ranks))
    return next((str(found[0]) for found in everyone if found), "")


def check_peer_access(gpus: Sequence[Gpu], topology: Topology) -> None:
    """Raise if the driver says that one of our GPUs cannot reach one of the group's.

    It cannot be asked about a GPU that is masked from this process. Mapping and verifying decide.
    """
    peers = [] if topology.one_gpu else [p for p in visible_gpus() if p.uuid in topology.uuids]
    for gpu, peer in product(dict.fromkeys(gpus), peers):
        if gpu.uuid != peer.uuid and not can_reach(gpu, peer):
            raise YaliError(f"GPU {gpu.index} has no peer access to GPU {peer.index}")


def can_reach(gpu: Gpu, peer: Gpu) -> bool:
    return bool(checked(cu.cuDeviceCanAccessPeer(gpu.handle, peer.handle)))


def enable_peer_access(gpus: Sequence[Gpu]) -> None:
    """Open each GPU's plain allocations to the others. It stays on: frameworks may share it."""
    for gpu, peer in permutations(dict.fromkeys(gpus), 2):
        with gpu.current():
            returned = cu.cuCtxEnablePeerAccess(peer.context, 0)
        if returned[0] != cu.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED:
            checked(returned, f"enabling access from GPU {gpu.index} to GPU {peer.index}")
