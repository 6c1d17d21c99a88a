"""An array as a kernel sees it. Each access to an element goes through `Memory`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..checker.access import current_stack, locate
from ..checker.faults import BadAddress
from .memory import Memory
from .scalars import NUMBERS, Cast, Number, cast, scalar, typed
from .threads import Twin


class Array(Twin):
    _spelling = "an array's "

    def __init__(self, name: str, values: Any, memory: Memory) -> None:
        self.shape, self.ndim, self.size = typed((values.shape, values.ndim, values.size))
        self.dtype = Cast(values.dtype)
        self._name, self._values, self._memory = name, values, memory
        self._address = values.ctypes.data

    def __repr__(self) -> str:
        return f"{self._name} = {self._values!r}"

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        part, address = self._part(key)
        if part.ndim:
            return Array(self._spell(key), part, self._memory)
        return Number(self._memory.read(part, address))

    def __setitem__(self, key: Any, value: Any) -> None:
        part, address = self._part(key)
        if part.ndim:
            target = self[key]
            for index in np.ndindex(part.shape):
                target[index] = value
        else:
            self._memory.write(part, address, convert(value, part.dtype))

    def element(self, key: Any) -> tuple[Any, int]:
        """A view of the one element that an atomic names, and its address."""
        part, address = self._part(key)
        if part.ndim:
            raise TypeError(f"an atomic needs one element, and {self._spell(key)} is an array")
        return part, address

    def _part(self, key: Any) -> tuple[Any, int]:
        """A view of what the key selects and, if that is one element, its address."""
        given, shape = key if isinstance(key, tuple) else (key,), self._values.shape
        if len(given) > len(shape):
            raise TypeError(f"{self._spell(key)} has too many indices for shape {shape}")
        indices: list[int | slice] = []
        address = self._address
        for each, length, stride in zip(given, shape, self._values.strides, strict=False):
            if isinstance(each, slice):
                indices.append(each)
                continue
            if not (isinstance(each, NUMBERS) and isinstance(value := scalar(each), np.integer)):
                raise TypeError(f"the indices of {self._spell(key)} must be integers or slices")
            if not -length <= (index := int(value)) < length:  # As in Numba, -1 is the last.
                raise BadAddress(
                    f"{self._spell(key)} is out of bounds: {self._name} has shape {shape}",
                    [locate(self._memory.scheduler.thread, current_stack())],
                )
            indices.append(index)
            address += index % length * stride
        return self._values[(*indices, ...)], address

    def _spell(self, key: Any) -> str:
        def spell(index: Any) -> str:
            if not isinstance(index, slice):
                return str(index)
            parts = index.start, index.stop, *([] if index.step is None else [index.step])
            return ":".join("" if part is None else str(part) for part in parts)

        return f"{self._name}[{', '.join(map(spell, key if isinstance(key, tuple) else [key]))}]"


def convert(value: Any, dtype: Any) -> Any:
    """As a store converts."""
    return cast(scalar(value), dtype.type)
