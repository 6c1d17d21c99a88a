"""Importing the kernels' source a second time, over the host's primitives instead of PTX.

Numba is not involved: `@cuda.jit` and `@device` leave a function as it is. So the emulator runs
where Numba-CUDA cannot be installed, and starts without the compiler.
"""

import builtins
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from .. import kernels

SOURCE = Path(kernels.__file__).parent
_PLAIN_PYTHON = ("layout", "signature", "variant")
_NUMBA = SimpleNamespace(cuda=SimpleNamespace(jit=lambda function: function))


@cache
def shipped_code(module: str) -> CodeType:
    path = SOURCE / f"{module}.py"
    return compile(path.read_text(encoding="utf-8"), str(path), "exec")


class Kernels:
    """The kernel modules, bound to one set of primitives."""

    def __init__(self, primitives: Any, code: Callable[[str], CodeType] = shipped_code) -> None:
        self._modules: dict[str, Any] = {"ptx": primitives}
        self._code = code
        self._builtins = {**vars(builtins), "__import__": self._import}

    def __getitem__(self, kernel: str) -> Callable[..., None]:
        function: Callable[..., None] = getattr(self.module(kernel), kernel)
        return function

    def module(self, name: str) -> Any:
        if name not in self._modules:
            module = ModuleType(f"{kernels.__name__}.{name}")
            vars(module).update(__builtins__=self._builtins, __package__=kernels.__name__)
            exec(self._code(name), vars(module))
            self._modules[name] = module
        return self._modules[name]

    def _import(
        self, name: str, scope: Any, _locals: Any, names: Sequence[str], level: int = 0
    ) -> Any:
        if level == 0 and name == "numba":
            return _NUMBA
        if level == 1 and not name:
            return SimpleNamespace(**{module: self.module(module) for module in names})
        if level == 1 and name not in _PLAIN_PYTHON:
            return self.module(name)
        return builtins.__import__(name, scope, None, names, level)
