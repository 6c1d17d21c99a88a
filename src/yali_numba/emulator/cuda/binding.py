"""A copy of a user's kernel in which Numba's names mean the emulator's.

The copy has the original's lines, so reports and debuggers show the user's own. Its constants,
globals and closure differ. The user's modules are left as they are.
"""

import builtins
import dis
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from .library import twin_of
from .names import Pure
from .scalars import typed
from .source import CASTS

_CUDA = "numba.cuda"


class Recast(NamedTuple):
    """A function's code with casts in it, and the global that this code needs."""

    code: CodeType
    casts: Callable[..., Any]


class Binding:
    def __init__(self, cuda: Pure, recasts: Mapping[CodeType, Recast]) -> None:
        self._cuda, self._recasts = cuda, recasts
        self._functions: dict[FunctionType, FunctionType] = {}

    def function(self, original: FunctionType) -> Callable[..., Any]:
        if original not in self._functions:
            code, casts = self._recasts.get(original.__code__, (original.__code__, None))
            scope, cells = vars(builtins) | original.__globals__, original.__closure__ or ()
            names = {"__name__": scope["__name__"], CASTS: casts}
            closure, defaults = tuple(CellType() for _ in cells), typed(original.__defaults__)
            # Noted before it is filled in, since functions may refer to each other.
            copy = FunctionType(_with_typed_constants(code), names, None, defaults, closure)
            self._functions[original] = copy
            for name in sorted(_globals_of(code) & scope.keys()):
                names[name] = self.twin(scope[name])
            for ours, theirs in zip(closure, cells, strict=True):
                ours.cell_contents = self.twin(theirs.cell_contents)
        return self._functions[original]

    def original_of(self, value: Any) -> FunctionType | None:
        return next((each for each, copy in self._functions.items() if copy is value), None)

    def twin(self, value: Any) -> Any:
        """What a global or a closure's value is to the copy."""
        if isinstance(value, ModuleType) and value.__name__ == _CUDA:
            return self._cuda
        if isinstance(getattr(value, "py_func", None), FunctionType):
            return self.function(value.py_func)
        if name := _name_in_cuda(value):  # as after `from numba.cuda import syncthreads`
            if isinstance(value, type):
                raise TypeError(f"Numba cannot compile {name} on its own; write cuda.{name}")
            return getattr(self._cuda, name)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return self._cuda.const.array_like(value)
        return _Module(value, self) if isinstance(value, ModuleType) else twin_of(value)


class _Module:
    """Such as `numba`, or the user's own module of device functions."""

    def __init__(self, module: ModuleType, binding: Binding) -> None:
        self._module, self._binding = module, binding

    def __getattr__(self, name: str) -> Any:
        twin = vars(self)[name] = self._binding.twin(getattr(self._module, name))
        return twin


def _with_typed_constants(code: CodeType) -> CodeType:
    constants = (
        _with_typed_constants(each) if isinstance(each, CodeType) else typed(each)
        for each in code.co_consts
    )
    return code.replace(co_consts=tuple(constants))


@lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> frozenset[str]:
    """The globals that a function reads, with those of the functions inside it."""
    own = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    inner = (_globals_of(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(own).union(*inner)


def _name_in_cuda(value: Any) -> str | None:
    """The name of a function or namespace of `numba.cuda`. Numba's types serve as they are."""
    name = str(getattr(value, "__name__", "")).removeprefix(f"{_CUDA}.")
    is_numbas = name != "types" and getattr(sys.modules.get(_CUDA), name, None) is value
    return name if is_numbas else None
