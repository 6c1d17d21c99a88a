"""A job on the emulator: one schedule, on copies of its arrays, with or without the checker."""

import math
from functools import partial
from typing import Any

import numpy as np

from ..emulator.checker.faults import Fault
from ..emulator.checker.model import Model
from ..emulator.checker.order import Assumptions
from ..emulator.cuda.arrays import Array
from ..emulator.cuda.binding import Binding
from ..emulator.cuda.memory import CheckedMemory, Memory
from ..emulator.cuda.names import Cuda
from ..emulator.cuda.running import run_ranks
from ..emulator.cuda.scalars import typed
from ..emulator.cuda.warps import WarpScheduler
from ..emulator.trace.lines import LineRecording
from .job import Job

_LETTER_OF_PTX = Assumptions(kernel_end_releases=False, finished_loads_stay=False)
_MOST_THREADS = 1 << 16  # Each is a greenlet, with a stack of its own.


class Schedule:
    def __init__(self, job: Job, seed: int, atomic_scope: str | None = None) -> None:
        """It is checked if it has an `atomic_scope`. With seed 0, threads keep about one pace."""
        threads = job.ranks * math.prod(job.shape.blocks) * math.prod(job.shape.threads)
        if threads > _MOST_THREADS:
            raise ValueError(
                f"the ranks have {threads} threads in all, and the emulator runs at most "
                f"{_MOST_THREADS}; use fewer blocks or threads"
            )
        self._job, self._seed = job, seed
        self._model = Model(seed, _LETTER_OF_PTX)
        self._scheduler = WarpScheduler(seed, self._model, even=seed == 0)
        self._memory = (
            CheckedMemory(self._scheduler, atomic_scope)
            if atomic_scope
            else Memory(self._scheduler)
        )
        self._copies = {
            key: self._memory.allocate(name, array.shape, array.dtype, array)
            for key, (name, array) in job.arrays.items()
        }

    @property
    def arguments(self) -> list[Any]:
        """The job's, with this schedule's copies in place of its arrays."""
        return [self._copies.get(id(each), each) for each in self._job.arguments.values()]

    def copy_back(self) -> None:
        for key, (_, array) in self._job.arrays.items():
            array[...] = self._copies[key]

    def record(self) -> LineRecording:
        """Call before `run`."""
        title = f"{self._job.function.__name__}, seed {self._seed}"
        return LineRecording(
            title, self._model, self._scheduler, math.prod(self._job.shape.threads)
        )

    def run(self) -> Fault | None:
        """Gives the first fault. Any other error of the kernel's is raised."""
        job, memory = self._job, self._memory
        kernel = Binding(Cuda(memory, job.shape), job.recasts).function(job.function)
        arguments = [
            Array(name, each, memory) if isinstance(each, np.ndarray) else typed(each)
            for name, each in zip(job.arguments, self.arguments, strict=True)
        ]
        bodies = [partial(kernel, typed(rank), *arguments) for rank in range(job.ranks)]
        fault = run_ranks(self._scheduler, bodies, job.shape, job.timeout)
        # Report the likeliest cause: a race, else a read of unwritten memory, else any other fault.
        if not (fault and fault.accesses):
            fault = memory.first_read_of_garbage or fault
        if fault:
            fault.seed = self._seed
        return fault
