"""One launch of a user's kernel on every rank, with its arguments checked."""

import inspect
import math
import numbers
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from ..emulator.cuda.binding import Recast
from ..emulator.cuda.merges import find_casts
from ..emulator.cuda.names import Shape
from ..emulator.cuda.threads import Dim3
from ..engine.options import check_timeout
from ..protocol.layout import MAX_RANKS

_MOST_BLOCKS = Dim3(2**31 - 1, 65535, 65535)
_MOST_THREADS = Dim3(1024, 1024, 64)  # The first is also the most in all.
_MOST_SHARED_BYTES = 227 << 10  # on any GPU
_DTYPES = [np.dtype(code) for code in "?efd" + np.typecodes["AllInteger"]]


@dataclass(frozen=True)
class Job:
    kernel: Any  # what `@cuda.jit` made
    arguments: dict[str, Any]  # by the kernel's names for them, less the rank
    shape: Shape
    timeout: float

    @property
    def function(self) -> Any:
        return self.kernel.py_func

    @property
    def arrays(self) -> dict[int, tuple[str, Any]]:
        """Each with its name, by `id`. One that is passed twice is still one array."""
        named = reversed(self.arguments.items())
        return {id(each): (name, each) for name, each in named if isinstance(each, np.ndarray)}

    @property
    def ranks(self) -> int:
        return len(next(iter(self.arrays.values()))[1])

    @cached_property
    def recasts(self) -> dict[CodeType, Recast]:
        """What the emulator needs to give values Numba's types, which serves every schedule."""
        samples = [np.ones([1] * each.ndim, each.dtype)[()] for each in self.arguments.values()]
        return find_casts(self.function, [0, *samples])


def make_shape(blocks: Any, threads: Any, shared_bytes: Any) -> Shape:
    shape = Shape(
        _dim3("blocks", blocks, _MOST_BLOCKS),
        _dim3("threads", threads, _MOST_THREADS),
        whole_number("shared_bytes", shared_bytes, 0, _MOST_SHARED_BYTES),
    )
    whole_number("the number of threads in a block", math.prod(shape.threads), 1, _MOST_THREADS.x)
    return shape


def make_job(kernel: Any, given: tuple[Any, ...], shape: Shape, timeout: Any) -> Job:
    function = getattr(kernel, "py_func", None)
    if not isinstance(function, FunctionType):
        raise TypeError(f"kernel must be a @cuda.jit function, with no [...], not {kernel!r}")
    names = inspect.getargs(function.__code__).args
    if len(names) != 1 + len(given):
        raise TypeError(
            f"{function.__name__}({', '.join(names)}) is called with its rank and then the "
            f"{len(given)} arguments given here, so it must take {1 + len(given)}"
        )
    job = Job(
        kernel,
        {name: _argument(name, value) for name, value in zip(names[1:], given, strict=True)},
        shape,
        check_timeout(timeout),
    )
    if not job.arrays:
        raise ValueError("pass at least one array: its first axis gives the number of ranks")
    for (name, array), (other_name, other) in combinations(reversed(job.arrays.values()), 2):
        if len(array) != len(other):
            raise ValueError(
                f"{name} has shape {array.shape} and {other_name} has {other.shape}; "
                "the first axis of every array is the rank"
            )
        if np.shares_memory(array, other):
            raise ValueError(f"{name} and {other_name} overlap; pass one array twice, or a copy")
    return job


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be one integer, not {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} is {value}; it must be from {least} to {most}")
    return int(value)


def _dim3(name: str, given: Any, most: Dim3) -> Dim3:
    if not isinstance(given, tuple | list):
        return Dim3(whole_number(name, given, 1, most.x), 1, 1)
    if not 1 <= len(given) <= 3:
        raise ValueError(f"{name} is {given}; it must have 1, 2 or 3 dimensions")
    axes = enumerate([*given, 1, 1][:3])
    return Dim3(*(whole_number(f"{name}[{at}]", each, 1, most[at]) for at, each in axes))


def _argument(name: str, value: Any) -> Any:
    """An array as it is, or a number as a NumPy scalar of the type that Numba would give it."""
    if type(value) is int:
        value = np.int64(whole_number(name, value, -(2**63), 2**63 - 1))
    elif type(value) in (bool, float):
        value = np.asarray(value)[()]
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"{name} must be a NumPy array or a number, not {type(value).__name__}")
    if value.dtype not in _DTYPES:
        raise TypeError(
            f"{name} is {value.dtype}; use bool, an integer, float16, float32 or float64"
        )
    if isinstance(value, np.ndarray):
        if not value.ndim or not 1 <= len(value) <= MAX_RANKS:
            raise ValueError(
                f"{name} has shape {value.shape}; the first axis of every array is the rank, "
                f"and there may be 1 to {MAX_RANKS} ranks"
            )
        if not value.flags.writeable:
            raise ValueError(f"{name} is read-only; pass a copy")
    return value
