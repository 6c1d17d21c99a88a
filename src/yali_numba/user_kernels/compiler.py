"""From a user's kernel to a cubin, and its arguments as that cubin takes them. It needs no GPU."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..compile.compiler import numba_targeting
from ..compile.linker import link
from .job import Job

_OPTIONS = ("fastmath", "launch_bounds")  # those of `@cuda.jit` that are passed on
_ATOMIC = r"(?<![\w.])(atom|red)\.(?!\S*shared)"  # on memory that may be a peer's
_SCALAR = 0  # a scalar has no dimensions


class Program(NamedTuple):
    cubin: bytes
    entry: str
    ptx: str

    @property
    def has_atomics(self) -> bool:
        return re.search(_ATOMIC, self.ptx) is not None


def compile_job(job: Job, arch: int) -> Program:
    """For compute capability `arch` (90 for 9.0)."""
    kinds = [(each.dtype, each.ndim) for each in job.arguments.values()]
    return _compile(job.kernel, ((np.dtype(np.int64), _SCALAR), *kinds), arch)


@lru_cache(maxsize=64)
def _compile(kernel: Any, kinds: tuple[tuple[Any, int], ...], arch: int) -> Program:
    with numba_targeting(arch) as cuda:
        from numba.cuda import types
        from numba.cuda.np.numpy_support import from_dtype

        # Layout "A" allows any strides, since each rank's part of an array is on its own GPU.
        signature = tuple(
            from_dtype(dtype) if ndim == _SCALAR else types.Array(from_dtype(dtype), ndim, "A")
            for dtype, ndim in kinds
        )
        options = {name: kernel.targetoptions[name] for name in _OPTIONS}
        ptx, _ = cuda.compile(
            kernel.py_func, signature, device=False, abi="numba", cc=divmod(arch, 10), **options
        )
    ptx = widen_atomics(ptx)
    cubin = link(ptx, kernel.py_func.__name__, arch).cubin
    return Program(cubin, re.findall(r"\.entry (\w+)", ptx)[0], ptx)


def widen_atomics(ptx: str) -> str:
    """Give atomics the scope of the system, as ranks need. Numba's have that of one GPU.

    Below sm_100 they name no scope, which means `gpu`. From sm_100 on, most name `sys` already.
    """
    ptx = re.sub(_ATOMIC + r"(?!\S*\b(?:cta|cluster|gpu|sys)\b)", r"\1.sys.", ptx)
    return re.sub(_ATOMIC + r"(\S*)\bgpu\b", r"\1.\2sys", ptx)


def array_parameters(array: Any, address: int, rank_stride: int) -> Iterator[Any]:
    """Numba's layout of an array whose ranks' parts are contiguous, and `rank_stride` apart."""
    strides = [int(np.prod(array.shape[axis + 1 :])) * array.itemsize for axis in range(array.ndim)]
    no_owner = 0, 0
    words = *no_owner, array.size, array.itemsize, address, *array.shape, rank_stride, *strides[1:]
    return map(np.int64, words)
