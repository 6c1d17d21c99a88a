"""How many blocks a call may have, so that the calls of six Comms cannot deadlock.

A block waits for its peers, and keeps its place on the GPU meanwhile. Count a GPU in *seats*: as
many as it holds of our largest block, so that blocks of any mix fit while a seat is free.

On separate GPUs, block i waits only for the peers' blocks up to i, and GPUs start blocks in order.
(Blocks that share a row also wait for each other, and their kernel's spec allows for that.)
So a call is stuck only while some rank's GPU is full and holds none of it. A stuck call of R ranks
that has seats on r full GPUs is thus in flight on r + 1 of them, and r is below R. `seats_for`
keeps its seats there below (r + 1) sixths of a GPU. So if those GPUs are all full, one of them has
more than six calls in flight. This says nothing of the caller's own kernels, which may need more
room than a seat.
"""

import secrets
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from ..errors import YaliError
from ..group.base import Group, gather
from ..kernels import KERNELS
from ..protocol.layout import MAX_BLOCKS, MAX_RANKS
from ..runtime.launch import Launch
from .blocks import Capacity, block_size, resident_blocks
from .device import Gpu
from .topology import Topology

IN_FLIGHT = 6
_HALF = Fraction(1, 2)

_lock = threading.Lock()
_open: Counter[Gpu] = Counter()  # Comms of several ranks
# The group that has a shared GPU's large part, once for each of its threads that holds it.
_holders: dict[Gpu, list[str]] = {}


class Budget(NamedTuple):
    """Blocks for each rank, by kernel. It is the same on every rank."""

    blocks: dict[str, int]
    fallback_blocks: int
    shares_gpu: bool

    def admits_next_early(self, launch: Launch) -> bool:
        """Whether the next launch may start, and take seats, before this one's blocks are done."""
        if self.shares_gpu:
            return 2 * launch.blocks(launch.variant.threads) <= self.blocks[launch.plan.kernel]
        # The next launch waits for the grid's last block. Once that has met the peers' last
        # blocks, the whole call has its seats. A fallback's peer may have another grid.
        return bool(launch.kernel.header_blocks) and launch.signed_as is None


@cache
def largest_block(capacity: Capacity) -> Fraction:
    worlds = range(2, MAX_RANKS + 1)
    return max(block_size(capacity, spec, world) for spec in KERNELS.values() for world in worlds)


def seats_of(capacity: Capacity) -> int:
    return capacity.multiprocessors * (1 // largest_block(capacity))


def seats_for(seats: int, world: int) -> int:
    return (seats * world - 1) // (IN_FLIGHT * (world - 1))


def part_of_gpus(topology: Topology, parts: Sequence[Fraction]) -> dict[str, int]:
    """Each rank's blocks, if the ranks on a GPU have that part of it between them."""
    world, limits = len(topology.uuids), {}
    for name, kernel in KERNELS.items():
        fewest, blocks = kernel.header_blocks + 1, MAX_BLOCKS
        for uuid, capacity, part in zip(*topology, parts, strict=True):
            room = Fraction(resident_blocks(capacity, kernel, world), topology.uuids.count(uuid))
            if room < fewest:
                raise YaliError(f"the GPU is too small for {topology.uuids.count(uuid)} ranks")
            blocks = min(blocks, int(room * part))
        limits[name] = max(blocks, fewest)
    return limits


def half_of_gpus(topology: Topology) -> dict[str, int]:
    return part_of_gpus(topology, [_HALF] * len(topology.uuids))


def take_budget(group: Group, gpus: Sequence[Gpu], topology: Topology, undo: ExitStack) -> Budget:
    """Collective. The Comm counts as open until `undo`."""
    if group.world_size == 1:  # Its blocks wait for no other rank, so they always make way.
        return Budget(half_of_gpus(topology), MAX_BLOCKS, shares_gpu=True)
    _count(gpus, 1)
    undo.callback(_count, gpus, -1)
    if topology.has_sharing:
        is_first = _take_large_part(group, gpus, undo)
        parts = [_shared_part(capacity, is_first) for capacity in topology.capacities]
        return Budget(part_of_gpus(topology, parts), MAX_BLOCKS, shares_gpu=True)
    seats = min(map(seats_of, topology.capacities))
    # Where one rank runs flash and another its fallback, their blocks do not pair up by index.
    # Such a call needs all its blocks seated, and so gets a plain sixth.
    paired, unpaired = seats_for(seats, group.world_size), seats // IN_FLIGHT
    blocks = {
        name: max(kernel.header_blocks + 1, unpaired if kernel.direct else paired)
        for name, kernel in KERNELS.items()
    }
    return Budget(blocks, max(2, unpaired), shares_gpu=False)


def _shared_part(capacity: Capacity, is_first: bool) -> Fraction:
    """A sixth would be little for all of a call's ranks. So one Comm has most, and any six fit.

    Small blocks count by their size here, and not as seats. Every multiprocessor may then be left
    just short of room for the largest block, so that much stays unused.
    """
    room = 1 - largest_block(capacity)
    large = min(_HALF, room * Fraction(3, 4))
    return large if is_first else (room - large) / (IN_FLIGHT - 1)


def _take_large_part(group: Group, gpus: Sequence[Gpu], undo: ExitStack) -> bool:
    name = gather(group, "budget: name", [secrets.token_hex(8)] * len(gpus))[0]
    with ExitStack() as claims:
        has_all = all(gather(group, "budget", [_claim(gpu, name, claims) for gpu in gpus]))
        if has_all:
            undo.enter_context(claims.pop_all())
    return has_all


def _claim(gpu: Gpu, name: str, undo: ExitStack) -> bool:
    with _lock:
        holders = _holders.setdefault(gpu, [])
        if set(holders) - {name}:
            return False
        holders.append(name)
    undo.callback(holders.remove, name)
    return True


def _count(gpus: Sequence[Gpu], change: int) -> None:
    with _lock:
        _open.update(dict.fromkeys(gpus, change))


def crowding(gpus: Sequence[Gpu]) -> str:
    """For a timeout's message. Replays are hidden from the host, so it cannot be sure."""
    gpu = max(gpus, key=_open.__getitem__)
    if _open[gpu] <= 2:  # One call waits on only some of the multiprocessors.
        return ""
    return (
        f". Or else too many calls were in flight: GPU {gpu.index} has {_open[gpu]} open Comms, "
        f"and calls of more than {IN_FLIGHT} at once can keep each other from starting, as fewer "
        "can a kernel that needs a whole multiprocessor; put some of them on one stream"
    )
