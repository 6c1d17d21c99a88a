"""`numba.cuda` for working out types. Each name gives some value of the type that it has."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from .names import Pure
from .scalars import Number, typed
from .threads import Dim3, first_axes

_INT32 = Number(np.int32(1))
_RESULTS = {"lanemask_lt": np.uint32, "ballot_sync": np.int32}
_RESULTS |= dict.fromkeys(("syncthreads_and", "syncthreads_or", "syncthreads_count"), np.int32)


class _Atomics:
    def __getattr__(self, name: str) -> Any:
        return lambda array, *_: array.flat[0]


def _array(shape: Any, dtype: Any, alignment: Any = None) -> Any:
    return np.ones([1] * len(shape) if isinstance(shape, tuple) else 1, dtype)


class Samples(Pure):
    threadIdx = blockIdx = blockDim = gridDim = Dim3(_INT32, _INT32, _INT32)
    laneid = warpsize = _INT32
    atomic, const = _Atomics(), SimpleNamespace(array_like=lambda array: array)
    shared = local = SimpleNamespace(array=_array)

    def __getattr__(self, name: str) -> Any:
        if name in ("grid", "gridsize"):
            return lambda ndim: typed(first_axes(ndim, (1, 1, 1)))
        if name.startswith("shfl_"):
            return lambda mask, value, lane: value
        return lambda *_: _RESULTS.get(name, np.bool_)(1)  # A vote, or a result that nobody uses.
