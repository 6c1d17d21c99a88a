"""From a user's kernel to a cubin, and its arguments as that cubin takes them. It needs no GPU."""

import re
from collections.abc import Iterator
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from ..compile.compiler import is_missing_library, numba_targeting
from ..compile.linker import link
from .job import Job

_OPTIONS = ("fastmath", "launch_bounds")  # those of `@cuda.jit` that are passed on
_ATOMIC = r"(?<![\w.])(atom|red)\.(?!\S*shared)"  # on memory that may be a peer's
_CALLS_CUDA_CPP = r"\.extern \.func .*\b_Z"  # as arithmetic on float16 does
_CHECKED_ARCH = 90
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


def check_compiles(job: Job) -> None:
    """Raise what Numba would for a GPU, if its compiler is installed and not its simulator."""
    if not find_spec("numba_cuda") or not hasattr(job.kernel, "targetoptions"):
        return
    try:
        compile_job(job, _CHECKED_ARCH)
    except Exception as error:
        if not is_missing_library(error):
            error.add_note(f"{job.function.__name__} runs on the emulator, but does not compile")
            raise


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
        options = {name: kernel.targetoptions.get(name) for name in _OPTIONS}
        options |= {"device": False, "abi": "numba", "cc": divmod(arch, 10)}
        ptx, _ = cuda.compile(kernel.py_func, signature, **options)
        if re.search(_CALLS_CUDA_CPP, ptx):
            parts, _ = cuda.compile_all(kernel.py_func, signature, output="ltoir", **options)
            ptx = _merge(parts, arch)
    ptx = widen_atomics(ptx)
    cubin = link(ptx, kernel.py_func.__name__, arch).cubin
    return Program(cubin, re.findall(r"\.entry (\w+)", ptx)[0], ptx)


def _merge(parts: list[Any], arch: int) -> str:
    """One PTX from the kernel's LTO-IR and that of the functions which it calls."""
    from cuda.core import Linker, LinkerOptions, ObjectCode

    options = LinkerOptions(arch=f"sm_{arch}", link_time_optimization=True, ptx=True)
    linker = Linker(ObjectCode.from_ltoir(parts[0]), *parts[1:], options=options)
    return str(linker.link("ptx").code.decode().rstrip("\0"))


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
