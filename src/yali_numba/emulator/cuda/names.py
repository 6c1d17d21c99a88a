"""All of `numba.cuda` that a user's kernel may use."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array
from .atomics import Atomics
from .callers import variable_set_by
from .memory import Memory
from .scalars import Cast, Number, bits_of, scalar, typed
from .threads import Dim3, Twin, check_vote, first_axes
from .warps import Warps


class Shape(NamedTuple):
    """Of each rank's launch."""

    blocks: Dim3
    threads: Dim3
    shared_bytes: int  # of dynamic shared memory, for each block


class Pure(Twin):
    """The names that need no running thread."""

    _spelling = "cuda."

    int32, int64, uint32, uint64, float32, float64 = map(Cast, map(np.dtype, "ilILfd"))

    def popc(self, number: Any) -> Number:
        return Number(scalar(number)).bit_count()

    def clz(self, number: Any) -> Number:
        value = scalar(number)
        return Number(type(value)(8 * value.itemsize - bits_of(value).bit_length()))

    def ffs(self, number: Any) -> Number:
        return Number(np.uint32((bits_of(number) & -bits_of(number)).bit_length()))


class Cuda(Warps, Pure):
    def __init__(self, memory: Memory, shape: Shape) -> None:
        self.atomic, self.const = Atomics(memory), Constants(memory)
        self.shared = Space("shared", memory, shape.shared_bytes)
        self.local = Space("local", memory, 0)
        self.gridDim, self.blockDim = _int32(*shape.blocks), _int32(*shape.threads)
        self._memory, self._scheduler, self._shape = memory, memory.scheduler, shape
        self._votes: dict[tuple[Any, int], int] = {}  # by block and barrier

    @property
    def threadIdx(self) -> Any:
        return _int32(*_place(self._scheduler.thread.index, self._shape.threads))

    @property
    def blockIdx(self) -> Any:
        return _int32(*_place(self._scheduler.thread.block.index, self._shape.blocks))

    def grid(self, ndim: Any) -> Any:
        axes = zip(self.blockIdx, self.blockDim, self.threadIdx, strict=True)
        return first_axes(ndim, tuple(block * size + thread for block, size, thread in axes))

    def gridsize(self, ndim: Any) -> Any:
        axes = zip(self._shape.blocks, self._shape.threads, strict=True)
        return typed(first_axes(ndim, tuple(map(math.prod, axes))))

    def syncthreads(self) -> None:
        self._scheduler.barrier(True)

    def syncthreads_count(self, predicate: Any) -> Number:
        check_vote(scalar(predicate))
        block = self._scheduler.thread.block
        barrier = block, block.barriers_passed
        self._votes[barrier] = self._votes.get(barrier, 0) + bool(self.int32(predicate))
        self.syncthreads()
        return self.int32(self._votes[barrier])

    def syncthreads_and(self, predicate: Any) -> Number:
        return self.int32(int(self.syncthreads_count(predicate)) == math.prod(self._shape.threads))

    def syncthreads_or(self, predicate: Any) -> Number:
        return self.int32(bool(self.syncthreads_count(predicate)))

    def nanosleep(self, duration: Any) -> None:
        self._scheduler.step()

    def threadfence_block(self) -> None:
        self._memory.fence("cta")

    def threadfence(self) -> None:
        self._memory.fence("gpu")

    def threadfence_system(self) -> None:
        self._memory.fence("sys")


def _place(index: int, size: Dim3) -> tuple[int, int, int]:
    return index % size.x, index // size.x % size.y, index // (size.x * size.y)


def _int32(*axes: int) -> Any:
    return Dim3(*map(Number, map(np.int32, axes)))


class Constants(Twin):
    _spelling = "cuda.const."

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def array_like(self, array: Any) -> Array:
        if isinstance(array, Array):
            return array
        name = "a constant array"
        return Array(
            name, self._memory.allocate(name, array.shape, array.dtype, array), self._memory
        )


class Space(Twin):
    """`cuda.shared` or `cuda.local`. A call in the source has one array per block or per thread."""

    def __init__(self, name: str, memory: Memory, dynamic_bytes: int) -> None:
        self._spelling, self._per_block = f"cuda.{name}.", name == "shared"
        self._memory, self._dynamic_bytes = memory, dynamic_bytes
        self._arrays: dict[tuple[Any, ...], Array] = {}
        self._dynamic: dict[Any, Any] = {}  # by block

    def array(self, shape: Any, dtype: Any, alignment: Any = None) -> Array:
        thread, caller = self._memory.scheduler.thread, sys._getframe(1)
        owner, dtype = thread.block if self._per_block else thread, np.dtype(dtype)
        key = owner, id(caller.f_code), caller.f_lasti, dtype
        if key not in self._arrays:
            name = variable_set_by(caller) or f"{self._spelling}array(...)"
            self._arrays[key] = Array(name, self._allocate(owner, name, shape, dtype), self._memory)
        return self._arrays[key]

    def _allocate(self, owner: Any, name: str, shape: Any, dtype: Any) -> Any:
        lengths = tuple(map(scalar, shape if isinstance(shape, tuple) else [shape]))
        if self._per_block and lengths == (0,):  # All such arrays start at one address.
            if owner not in self._dynamic:
                size = (self._dynamic_bytes,)
                self._dynamic[owner] = self._memory.allocate("dynamic shared bytes", size, np.uint8)
            whole = self._dynamic_bytes - self._dynamic_bytes % dtype.itemsize
            if not whole:
                raise ValueError(f"{name} is dynamic shared memory; give its size as shared_bytes")
            return self._dynamic[owner][:whole].view(dtype)
        if not all(isinstance(length, np.integer) and length > 0 for length in lengths):
            raise ValueError(
                f"{self._spelling}array needs a shape of positive constants, not {shape!r}"
            )
        return self._memory.allocate(name, tuple(map(int, lengths)), dtype)
