"""A job on GPUs, which its ranks may share.

Ranks wait for each other, so nothing that waits for a running kernel may come between two launches.
Everything is therefore compiled, loaded, allocated and copied before the first.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from ..errors import CommTimeout, YaliError
from ..gpu import memory, peer_memory
from ..gpu.device import Gpu, open_gpu
from ..gpu.driver import LAUNCH_LOCK, call_all, checked, cu, refuse_blocking_launches
from ..gpu.streams import new_stream
from ..gpu.topology import can_reach
from ..group.base import LocalGroup, name_ranks
from ..protocol.layout import LINE
from ..util.sizes import round_up
from .compiler import Program, array_parameters, compile_job
from .job import Job

_NAP_SECONDS = 0.0002


class _Launched(NamedTuple):
    gpus: Sequence[Gpu]
    streams: Sequence[int]
    undo: ExitStack

    def is_running(self, rank: int) -> bool:
        with self.gpus[rank].current():
            returned = cu.cuStreamQuery(self.streams[rank])
        if returned[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
            return True
        checked(returned, f"the kernel of rank {rank}")
        return False

    def running(self) -> list[int]:
        return list(filter(self.is_running, range(len(self.gpus))))


# A job that a timeout or an error left running. To free its memory would be to wait for its end.
_unfinished: list[_Launched] = []


def run_on_gpus(job: Job, devices: Sequence[int]) -> None:
    gpus = [open_gpu(device) for device in devices]
    refuse_blocking_launches(len(gpus))
    programs = {gpu: compile_job(job, gpu.arch) for gpu in gpus}
    _check_links(programs)
    with LAUNCH_LOCK, ExitStack() as undo:
        _release_unfinished()
        functions = {
            gpu: _load(gpu, programs[gpu], job, ranks, undo) for gpu, ranks in Counter(gpus).items()
        }
        streams = []
        for gpu in gpus:
            with gpu.current():
                streams.append(new_stream(gpu, undo))
        arrays = _Arrays(job, gpus, streams, undo)
        arrays.upload()
        # The driver reads each parameter through a pointer, so both must outlive the launch.
        parameters = [list(map(np.array, arrays.parameters(rank))) for rank in range(job.ranks)]
        pointers = np.array([[each.ctypes.data for each in row] for row in parameters], np.uint64)
        shape = *job.shape.blocks, *job.shape.threads, job.shape.shared_bytes
        launches = [
            gpu.later(cu.cuLaunchKernel, functions[gpu], *shape, stream, row.ctypes.data, 0)
            for gpu, stream, row in zip(gpus, streams, pointers, strict=True)
        ]
        _unfinished.append(_Launched(gpus, streams, undo.pop_all()))
        call_all(launches)
        _wait(_unfinished[-1], job.timeout)
        with _unfinished.pop().undo:
            arrays.download()


class _Arrays:
    """The arrays on the GPUs. A rank's parts lie in one piece of memory, which all can address."""

    def __init__(
        self, job: Job, gpus: Sequence[Gpu], streams: Sequence[int], undo: ExitStack
    ) -> None:
        self._job, self._ranks = job, list(zip(gpus, streams, strict=True))
        self._offsets, nbytes = {}, 0
        for key, (_, array) in job.arrays.items():
            self._offsets[key] = nbytes
            nbytes += round_up(array[0].nbytes, LINE)
        self._stride = round_up(max(1, nbytes), peer_memory.GRANULE)
        self._base = peer_memory.side_by_side(
            LocalGroup(range(job.ranks)), gpus, self._stride, undo
        )

    def parameters(self, rank: int) -> Iterator[Any]:
        yield np.int64(rank)
        for each in self._job.arguments.values():
            if isinstance(each, np.ndarray):
                yield from array_parameters(each, self._address(each, 0), self._stride)
            else:
                yield each

    def upload(self) -> None:
        for part, address, gpu, stream in self._parts():
            memory.upload(gpu, address, part.tobytes(), stream)

    def download(self) -> None:
        for part, address, gpu, stream in self._parts():
            raw = memory.download(gpu, address, part.nbytes, stream)
            part[...] = np.frombuffer(raw, part.dtype).reshape(part.shape)

    def _address(self, array: Any, rank: int) -> int:
        return self._base + rank * self._stride + self._offsets[id(array)]

    def _parts(self) -> Iterator[tuple[Any, int, Gpu, int]]:
        for _, array in self._job.arrays.values():
            for rank, (gpu, stream) in enumerate(self._ranks if array.size else ()):
                yield array[rank, ...], self._address(array, rank), gpu, stream


def _check_links(programs: dict[Gpu, Program]) -> None:
    atomics = cu.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    for gpu, peer in permutations(programs, 2):
        if not can_reach(gpu, peer):
            problem = "has no peer access to"
        elif programs[gpu].has_atomics and not checked(
            cu.cuDeviceGetP2PAttribute(atomics, gpu.handle, peer.handle)
        ):
            problem = "has no atomics over its link to"
        else:
            continue
        raise YaliError(
            f"GPU {gpu.index} {problem} GPU {peer.index}; let the ranks share one GPU, "
            "as with devices=[0, 0]"
        )


def _load(gpu: Gpu, program: Program, job: Job, ranks: int, undo: ExitStack) -> Any:
    """The kernel, for this many ranks on one GPU."""
    name, shared_bytes = job.function.__name__, job.shape.shared_bytes
    blocks, threads = ranks * math.prod(job.shape.blocks), math.prod(job.shape.threads)
    with gpu.current():
        module = checked(cu.cuModuleLoadData(program.cubin), f"loading {name} on GPU {gpu.index}")
        undo.callback(memory.in_context, gpu, cu.cuModuleUnload, module)
        function = checked(cu.cuModuleGetFunction(module, program.entry.encode()))
        if shared_bytes:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            asking = f"asking GPU {gpu.index} for shared_bytes={shared_bytes}"
            checked(cu.cuFuncSetAttribute(function, limit, shared_bytes), asking)
        each = checked(
            cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes)
        )
    # Blocks wait for each other, so all must be resident: one left out might never start.
    if blocks > (most := each * gpu.capacity.multiprocessors):
        raise ValueError(
            f"GPU {gpu.index} holds {most} blocks of {name} at once, and its ranks have "
            f"{blocks}; use fewer blocks or threads"
        )
    return function


def _release_unfinished() -> None:
    if any(launched.running() for launched in _unfinished):
        raise YaliError(
            "an earlier kernel still runs on the GPU, and this one would wait for it; "
            "start a new process"
        )
    while _unfinished:
        _unfinished.pop().undo.close()


def _wait(launched: _Launched, timeout: float) -> None:
    """Poll rather than block in the driver, where neither a deadline nor Ctrl-C is heard."""
    deadline = time.monotonic() + timeout
    while running := launched.running():
        if time.monotonic() > deadline:
            raise CommTimeout(
                f"the kernel still runs on {name_ranks(running)} after {timeout:g} s, and only the "
                "end of this process stops it; lab.check can show what it waits for",
                ranks=running,
            )
        time.sleep(_NAP_SECONDS)
