"""What the shipped kernels use of `numba.cuda`: indices and barriers, in one dimension."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..scheduler import RUNNING


class Dim3(NamedTuple):
    x: Any
    y: Any
    z: Any


class Twin:
    """Stands for something of Numba's, and says so when asked for a part that it lacks."""

    _spelling: str

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the emulator does not support {self._spelling}{name}; "
            "docs/lessons.md lists what it supports"
        )


class Threads(Twin):
    _spelling = "cuda."

    # Numba's barriers take an integer and not a bool, so a vote is written `cuda.int32(ok)`.
    int32, int64, uint32, uint64 = np.int32, np.int64, np.uint32, np.uint64
    float32, float64 = np.float32, np.float64

    def jit(self, function: Callable[..., Any] | None = None, **options: Any) -> Any:
        return function or self.jit

    @property
    def threadIdx(self) -> Dim3:
        return Dim3(RUNNING.get().thread.index, 0, 0)

    @property
    def blockIdx(self) -> Dim3:
        return Dim3(RUNNING.get().thread.block.index, 0, 0)

    @property
    def blockDim(self) -> Dim3:
        return Dim3(RUNNING.get().thread.block.grid.threads, 1, 1)

    @property
    def gridDim(self) -> Dim3:
        return Dim3(RUNNING.get().thread.block.grid.blocks, 1, 1)

    def grid(self, ndim: int) -> Any:
        return first_axes(ndim, (self.blockIdx.x * self.blockDim.x + self.threadIdx.x, 0, 0))

    def gridsize(self, ndim: int) -> Any:
        return first_axes(ndim, (self.gridDim.x * self.blockDim.x, 1, 1))

    def syncthreads(self) -> None:
        RUNNING.get().barrier(True)

    def syncthreads_and(self, predicate: int) -> int:
        return int(RUNNING.get().barrier(check_vote(predicate)))

    def syncthreads_or(self, predicate: int) -> int:
        return int(not RUNNING.get().barrier(not check_vote(predicate)))

    def nanosleep(self, duration: int) -> None:
        RUNNING.get().step()


def first_axes(ndim: Any, axes: tuple[Any, ...]) -> Any:
    if ndim not in (1, 2, 3):
        raise ValueError(f"a grid has 1, 2 or 3 dimensions, not {ndim!r}")
    return axes[0] if ndim == 1 else axes[:ndim]


def check_vote(predicate: Any) -> bool:
    if isinstance(predicate, bool | np.bool_):
        raise TypeError("Numba's barriers take an integer and not a bool; write cuda.int32(vote)")
    return bool(predicate)
