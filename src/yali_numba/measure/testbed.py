"""A Comm with a stream and two arenas of memory for each rank, ready to be measured."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..buffers.arrays import describe
from ..comm import DEFAULT_TIMEOUT, Comm
from ..engine.internals import Internals
from ..tuning.endpoint import ALIGNMENT, CpuEndpoint, Endpoint
from ..util.sizes import GiB
from .job import Job

# One thread launches every rank, so none is ever far behind: a longer wait is a failure.
_LONE_PROCESS_TIMEOUT = 10.0


@dataclass
class Testbed:
    job: Job
    comm: Comm
    endpoints: list[Endpoint]  # of the ranks driven here
    identities: list[str]  # of every rank's device
    undo: ExitStack
    arenas: list[tuple[int, int]] = field(default_factory=list)  # each endpoint's two addresses
    arena_bytes: int = 0
    _spares: dict[str, list[int]] = field(default_factory=dict)
    # Every process draws every rank's inputs, in step with the others.
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    @property
    def transport(self) -> str:
        return Internals(self.comm).transport

    def room(self) -> int:
        """Collective: the bytes that every rank can still allocate."""
        shares = [s.free_bytes() // self.identities.count(s.identity) for s in self.endpoints]
        return int(min(self.job.allgather(min(shares))))

    def reserve(self, nbytes: int, *, shared: bool = False) -> None:
        """Collective: make the arenas. `shared` ones come from `Comm.empty`."""
        nbytes, room = nbytes + ALIGNMENT, self.room()
        if 2 * nbytes > room:
            raise ValueError(
                f"send and recv need {2 * nbytes / GiB:.2f} GiB on each rank, which has room for "
                f"{room / GiB:.2f} GiB; lower --maxbytes"
            )
        first, second = (self._allocate(nbytes, shared) for _ in range(2))
        self.arenas, self.arena_bytes = list(zip(first, second, strict=True)), nbytes
        self._spares = {}

    def spare_arenas(self, name: str, nbytes: int) -> list[int]:
        """For an array beyond send and recv: a private arena on each rank, made on first use."""
        if name not in self._spares:
            self._spares[name] = self._allocate(nbytes, shared=False)
        return self._spares[name]

    def _allocate(self, nbytes: int, shared: bool) -> list[int]:
        if not shared:
            return [endpoint.allocate(nbytes, self.undo) for endpoint in self.endpoints]
        made = self.comm.empty(nbytes, "uint8")
        arrays = made if isinstance(made, list) else [made]
        self.undo.callback(arrays.clear)
        return [describe(array).address for array in arrays]


def ask_for_hardware_queues() -> None:
    """Streams that share one of the driver's 8 queues take turns. It reads this as it starts."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@contextmanager
def open_testbed(job: Job, **options: Any) -> Iterator[Testbed]:
    """Collective. `options` go to the Comm."""
    alone = len(job.devices) == job.world_size and not job.emulated
    options.setdefault("timeout", _LONE_PROCESS_TIMEOUT if alone else DEFAULT_TIMEOUT)
    # The Comm closes first: until then its kernels may be using the streams and the arenas.
    with ExitStack() as undo, job.comm(**options) as comm:
        endpoints = _endpoints(job, undo)
        everyone = job.allgather([endpoint.identity for endpoint in endpoints])
        yield Testbed(job, comm, endpoints, [name for names in everyone for name in names], undo)


def _endpoints(job: Job, undo: ExitStack) -> list[Endpoint]:
    if job.emulated:
        return [CpuEndpoint() for _ in job.devices]
    from ..tuning.gpu_endpoint import GpuEndpoint

    first = GpuEndpoint(int(job.devices[0]), undo)
    first.prepare_to_read(undo)
    return [first, *(GpuEndpoint(int(device), undo, beside=first) for device in job.devices[1:])]
