"""A Comm for each rank, as separate processes have, but all in this one.

Processes that share a GPU take turns on it, and so cannot be timed. Here each Comm is made in a
thread, and then one thread launches for all. None learns that it could reach a peer's own arrays.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, partialmethod
from typing import Any, Self, cast

from yali_numba import Comm
from yali_numba.engine.options import Options
from yali_numba.measure.job import Job


class _ThreadCarrier:
    def __init__(self, rank: int, payloads: list[bytes], meeting: threading.Barrier) -> None:
        self.rank, self.size = rank, len(payloads)
        self._payloads, self._meeting = payloads, meeting

    def allgather(self, payload: bytes, timeout: float) -> list[bytes]:
        self._payloads[self.rank] = payload
        self._meeting.wait(timeout)
        everyone = list(self._payloads)
        self._meeting.wait(timeout)
        return everyone


def _in_threads(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


class CommPerRank:
    """Looks to a testbed like one Comm that drives every rank."""

    def __init__(
        self,
        devices: Sequence[Any],
        timeout: float,
        transport: str = "auto",
        tuning: str | None = None,
    ) -> None:
        self.world_size, self.ranks = len(devices), tuple(range(len(devices)))
        shared = [b""] * self.world_size, threading.Barrier(self.world_size)
        options = Options(timeout, transport, tuning, None)
        self._comms: list[Comm] = _in_threads(
            lambda rank: Comm._join(_ThreadCarrier(rank, *shared), devices[rank], options),
            self.ranks,
        )

    def __getattr__(self, name: str) -> Any:
        """Any rank can answer the rest, such as `plan` and `abort`."""
        return getattr(self._comms[0], name)

    def _call(self, name: str, *arrays: Sequence[Any], **how: Any) -> None:
        for rank, comm in enumerate(self._comms):
            own = {key: each[rank] if isinstance(each, list) else each for key, each in how.items()}
            getattr(comm, name)(*(array[rank] for array in arrays), **own)

    allreduce = partialmethod(_call, "allreduce")
    allreduce_rmsnorm = partialmethod(_call, "allreduce_rmsnorm")
    reduce_scatter = partialmethod(_call, "reduce_scatter")
    allgather = partialmethod(_call, "allgather")

    def empty(self, shape: Any, dtype: Any) -> list[Any]:
        return _in_threads(lambda comm: comm.empty(shape, dtype), self._comms)

    def check(self) -> None:
        for comm in self._comms:
            comm.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        _in_threads(Comm.close, self._comms)


def job_per_rank(ranks: int, device: str) -> Job:
    devices: list[int | str] = [device if device == "cpu" else int(device)] * ranks
    make = cast(Callable[..., Comm], partial(CommPerRank, devices))
    return Job(devices, ranks, f"{ranks} ranks sharing GPU {device}, a Comm each", make)
