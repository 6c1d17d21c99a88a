"""`cuda.atomic`. Each operation gives the value that the element had before."""

import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .arrays import Array, convert
from .callers import drops_result
from .memory import Memory
from .scalars import Number
from .threads import Twin

# The dtypes that Numba compiles an operation for.
_UNSIGNED = ("uint32", "uint64")
_INTEGERS = ("int32", "int64", *_UNSIGNED)
_NUMBERS = (*_INTEGERS, "float32", "float64")

# Each takes the element's value and the operands, and gives its new value.
_OPERATIONS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "add": (operator.add, _NUMBERS),
    "sub": (operator.sub, _NUMBERS),
    "max": (lambda old, new: new if old < new else old, _NUMBERS),
    "min": (lambda old, new: new if old > new else old, _NUMBERS),
    "nanmax": (np.fmax, _NUMBERS),
    "nanmin": (np.fmin, _NUMBERS),
    "and_": (operator.and_, _INTEGERS),
    "or_": (operator.or_, _INTEGERS),
    "xor": (operator.xor, _INTEGERS),
    "exch": (lambda old, new: new, _INTEGERS),
    "cas": (lambda old, expected, new: new if old == expected else old, _INTEGERS),
    "inc": (lambda old, limit: 0 if old >= limit else int(old) + 1, _UNSIGNED),
    "dec": (lambda old, limit: limit if old == 0 or old > limit else int(old) - 1, _UNSIGNED),
}


class Atomics(Twin):
    _spelling = "cuda.atomic."

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        for name in _OPERATIONS:
            setattr(self, name, partial(self._apply, name))

    def compare_and_swap(self, array: Array, expected: Any, new: Any) -> Number:
        return self._apply("cas", array, 0, expected, new)

    def _apply(self, name: str, array: Array, index: Any, *operands: Any) -> Number:
        operation, dtypes = _OPERATIONS[name]
        if not isinstance(array, Array) or len(operands) != 1 + (name == "cas"):
            values = "the expected value and the new one" if name == "cas" else "a value"
            raise TypeError(f"cuda.atomic.{name} takes an array, an index, and {values}")
        if (dtype := np.dtype(array.dtype)) not in map(np.dtype, dtypes):
            raise TypeError(f"cuda.atomic.{name} takes {', '.join(dtypes)}, and not {dtype}")
        given = [convert(each, dtype) for each in operands]

        def change(old: Any) -> Any:
            return convert(operation(old, *given), dtype)

        result_is_used = not drops_result(sys._getframe(1))
        return Number(self._memory.update(*array.element(index), change, result_is_used))
