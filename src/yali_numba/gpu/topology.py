"""Which GPUs a group has, and what follows for its transport, table and grids."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations, permutations, product
from typing import NamedTuple

from ..errors import YaliError
from ..group.base import Group, gather
from ..kernels import KERNELS
from ..protocol.layout import MAX_BLOCKS
from .block_budget import DIVISORS
from .blocks import Capacity, resident_blocks
from .device import Gpu, visible_gpus
from .driver import checked, cu
from .nvlink import View, are_linked, look_from


class Topology(NamedTuple):
    """The same on every rank."""

    uuids: list[str]  # by rank: a GPU's index differs between processes
    capacities: list[Capacity]
    # For local ranks on two different GPUs: whether NVLink joins them, or None if that is unknown.
    nvlinks: dict[tuple[int, int], bool | None]

    @property
    def one_gpu(self) -> bool:
        return len(set(self.uuids)) == 1

    @property
    def all_nvlink(self) -> bool:
        return all(self.nvlinks.values())

    def most_blocks(self, divisor: int) -> dict[str, int]:
        """Each rank's part of the Comm's share, which is 1 / `divisor` of every GPU."""
        world, sharing = len(self.uuids), Counter(self.uuids)
        limits = {}
        for name, kernel in KERNELS.items():
            parts = [
                resident_blocks(capacity, kernel, world) // (divisor * sharing[uuid])
                for uuid, capacity in zip(self.uuids, self.capacities, strict=True)
            ]
            limits[name] = min(MAX_BLOCKS, *parts)
        if all(
            limits[name] > kernel.header_blocks or kernel.optional
            for name, kernel in KERNELS.items()
        ):
            return limits
        ranks = max(sharing.values())
        if divisor == DIVISORS[0]:
            raise YaliError(f"the GPU is too small for {ranks} ranks; use fewer")
        raise YaliError(
            f"other open Comms leave this one 1/{divisor} of the GPU, which is too small for "
            f"{ranks} rank{'s' * (ranks != 1)}; close one of them"
        )

    def default_table(self, transport: str) -> str:
        if transport == "host":
            return "host"
        if self.one_gpu:
            return "shared-gpu"
        # Every call uses every pair, so the slowest link decides.
        return "pcie" if False in self.nvlinks.values() else "nvlink"

    def describe_links(self, members: Sequence[int]) -> str:
        if self.one_gpu:
            return "none: the ranks are on one GPU"
        words = {True: "NVLink", False: "PCIe", None: "unknown to NVML"}
        pairs: dict[str, list[str]] = {}
        for (local_rank, other), linked in self.nvlinks.items():
            pairs.setdefault(words[linked], []).append(f"{members[local_rank]}-{members[other]}")
        if len(pairs) == 1:
            return f"{next(iter(pairs))} between every pair of GPUs"
        return "; ".join(f"{word} between ranks {' '.join(pairs[word])}" for word in pairs)


def survey(group: Group, gpus: Sequence[Gpu]) -> Topology:
    everyone = gather(group, "GPUs", [(gpu.uuid, tuple(gpu.capacity)) for gpu in gpus])
    uuids = [uuid for uuid, _ in everyone]
    capacities = [Capacity(*limits) for _, limits in everyone]
    pairs = [(a, b) for a, b in combinations(range(len(uuids)), 2) if uuids[a] != uuids[b]]
    if not pairs:
        return Topology(uuids, capacities, {})
    ours = [look_from(gpu.uuid, uuids) for gpu in gpus]
    views = [View(*view) for view in gather(group, "links", ours)]
    return Topology(uuids, capacities, {pair: are_linked(views, *pair) for pair in pairs})


def check_peer_access(gpus: Sequence[Gpu], topology: Topology) -> None:
    """Raise if the driver says that one of our GPUs cannot reach one of the group's.

    It cannot be asked about a GPU that is masked from this process. Mapping and probing decide.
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
