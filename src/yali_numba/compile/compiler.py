"""From a kernel's Python source to a cubin. This needs no GPU."""

import importlib
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from ..errors import YaliError
from ..kernels import KERNELS, device_code
from ..protocol.variant import Variant

_MISSING_LIBRARY = ("DynamicLibNotFoundError", "NvvmSupportError", "FunctionNotFoundError")
_lock = threading.Lock()


class Binary(NamedTuple):
    cubin: bytes
    log: str  # the assembler's report of registers and stack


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

        call_type: Any = KERNELS[variant.kernel].call_type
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
    """Assemble here, because the driver may be older than the PTX that NVVM writes."""
    from cuda.bindings import nvjitlink

    limit = KERNELS[variant.kernel].registers(variant.world)
    options = [f"-arch=sm_{arch}", f"-maxrregcount={limit}", "-Xptxas=-v", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        source = text.encode() + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), variant.kernel)
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        cause = " ".join(log.decode(errors="replace").strip("\0").split())
        # PTX that is too new means that NVVM came from some other toolkit.
        if "Unsupported .version" in cause:
            raise ImportError("NVVM is newer than nvJitLink") from error
        raise YaliError(f"cannot assemble {variant} for sm_{arch}: {cause}") from error
    finally:
        nvjitlink.destroy(linker)
    return Binary(bytes(cubin), log.decode(errors="replace"))


def build(variant: Variant, arch: int) -> bytes:
    try:
        return assemble(compile_ptx(variant, arch), variant, arch).cubin
    except Exception as error:
        if not isinstance(error, ImportError) and type(error).__name__ not in _MISSING_LIBRARY:
            raise
        raise YaliError(
            f"the CUDA compiler is incomplete ({str(error).strip().splitlines()[0]}); in the "
            'project\'s folder, run: pip install ".[cu13]" (or ".[cu12]" for a CUDA 12 driver)'
        ) from error
