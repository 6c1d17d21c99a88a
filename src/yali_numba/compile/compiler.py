"""From a kernel's Python source to a cubin. This needs no GPU."""

import importlib
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from ..errors import YaliError
from ..kernels import device_code, spec_of
from ..protocol.variant import Variant
from .linker import Binary, link

_MISSING_LIBRARY = ("DynamicLibNotFoundError", "NvvmSupportError", "FunctionNotFoundError")
_lock = threading.Lock()


@contextmanager
def numba_targeting(arch: int) -> Iterator[Any]:
    """Work around two faults of numba-cuda for the length of one compilation."""
    with _lock, ExitStack() as patches:
        # It registers np.row_stack, which NumPy 2.5 has removed.
        if not hasattr(np, "row_stack"):
            patches.enter_context(mock.patch.object(np, "row_stack", np.vstack, create=True))
        from numba import cuda
        from numba.cuda import dispatcher
        from numba.cuda.core.compiler_lock import global_compiler_lock

        # It compiles helpers for the current device, even if told another or if there is none.
        patches.enter_context(global_compiler_lock)
        current, compiling = dispatcher.get_current_device, threading.get_ident()
        target = SimpleNamespace(compute_capability=divmod(arch, 10))

        def device() -> Any:
            return target if threading.get_ident() == compiling else current()

        patches.enter_context(mock.patch.object(dispatcher, "get_current_device", device))
        yield cuda


def compile_ptx(variant: Variant, arch: int) -> str:
    """PTX for compute capability `arch` (90 for 9.0). The entry point is named after the kernel."""
    with numba_targeting(arch) as cuda:
        from ..device.ptx.intrinsics import call_as_named_tuple, entry_point

        call_type: Any = spec_of(variant).call_type
        text: str = cuda.compile(
            entry_point(*device_code(variant, importlib.import_module), arch),
            (call_as_named_tuple(call_type),),
            device=False,
            abi="numba",
            cc=divmod(arch, 10),
            output="ptx",
        )[0]
    mangled = re.findall(r"\.entry (\w+)", text)[0]
    return text.replace(mangled, variant.entry_name)


def assemble(text: str, variant: Variant, arch: int) -> Binary:
    return link(text, str(variant), arch, spec_of(variant).registers(variant.world))


def is_missing_library(error: Exception) -> bool:
    return isinstance(error, ImportError) or type(error).__name__ in _MISSING_LIBRARY


def build(variant: Variant, arch: int) -> bytes:
    try:
        return assemble(compile_ptx(variant, arch), variant, arch).cubin
    except Exception as error:
        if not is_missing_library(error):
            raise
        raise YaliError(
            f"the CUDA compiler is incomplete ({str(error).strip().splitlines()[0]}); in the "
            'project\'s folder, run: pip install ".[cu13]" (or ".[cu12]" for a CUDA 12 driver)'
        ) from error
