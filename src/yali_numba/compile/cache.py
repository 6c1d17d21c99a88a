"""Compiled kernels on disk: those in the user's cache, and those that a wheel ships.

An entry's name is a digest of everything that made it, so a stale one is never looked for. It
starts with a digest of its name and content, so a broken one is never loaded. It appears by an
atomic rename, so two processes that compile it at once do no harm. A cache that cannot be written
only costs time.
"""

import gc
import hashlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ..errors import YaliError
from ..protocol.variant import Variant
from ..util.files import write_atomically
from ..util.signals import interrupts_put_off
from . import numba_settings
from .claims import Claim

_PACKAGE = Path(__file__).parent.parent
SHIPPED = _PACKAGE / "compile" / "shipped"  # Only a wheel from `make dist` has it.
_FORMAT = 1  # of an entry: its seal, then the cubin
_SOURCES = (
    *(f"{folder}/**/*.py" for folder in ("collectives", "device", "kernels", "protocol")),
    *("compile/compiler.py", "compile/linker.py", "util/sizes.py"),
)
_COMPILERS = (
    *("numba", "numba-cuda", "llvmlite", "cuda-bindings", "cuda-core"),
    *("nvidia-nvvm", "nvidia-nvjitlink", "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12"),
)
_OLDEST_CUDA = 12
_DIGEST_BYTES = 32

Target = tuple[Variant, int]  # and the architecture


def directory() -> Path:
    if chosen := os.environ.get("YALI_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "yali_numba"


@cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern)):
        digest.update(f"{path.relative_to(_PACKAGE)}\0".encode() + path.read_bytes() + b"\0")
    return digest.hexdigest()


@cache
def _compiler_versions() -> str:
    versions = [sys.implementation.cache_tag]  # Numba compiles from Python's bytecode.
    for name in _COMPILERS:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return " ".join(versions)


def _name(variant: Variant, arch: int, made_by: str) -> str:
    key = f"{_FORMAT} {source_digest()} {made_by} {variant!r} {arch}"
    return f"{variant}-sm{arch}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"


def _path(variant: Variant, arch: int) -> Path:
    return directory() / _name(variant, arch, _compiler_versions())


def shipped_path(variant: Variant, arch: int, cuda_major: int) -> Path:
    """Unlike an entry of the cache, it serves whichever Python and compiler are installed."""
    return SHIPPED / _name(variant, arch, f"CUDA {cuda_major}")


def shipped(variant: Variant, arch: int, driver_major: int) -> bytes | None:
    """A driver runs what its own major version of CUDA has made, or an earlier one."""
    paths = (shipped_path(variant, arch, major) for major in range(_OLDEST_CUDA, driver_major + 1))
    return next(filter(None, map(_read, paths)), None)


def _seal(path: Path, cubin: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + cubin).digest()


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    seal, cubin = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return cubin if seal == _seal(path, cubin) else None


def write(path: Path, cubin: bytes) -> None:
    with suppress(OSError, ValueError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _seal(path, cubin) + cubin)


def holds(variant: Variant, arch: int) -> bool:
    return _read(_path(variant, arch)) is not None


def cubin_for(variant: Variant, arch: int) -> bytes:
    """If another process or thread is compiling it, this waits for that."""
    path = _path(variant, arch)
    if (cubin := _read(path)) is not None:
        return cubin
    with Claim(path) as claim:
        claim.wait()
        return _build(variant, arch)


def _build(variant: Variant, arch: int) -> bytes:
    path = _path(variant, arch)
    cubin = _read(path)  # Whoever had the claim before may have written it.
    if cubin is None:
        cubin = (_compile_apart if numba_settings.are_changed() else _compile_here)(variant, arch)
        write(path, cubin)
    return cubin


def _compile_here(variant: Variant, arch: int) -> bytes:
    from . import compiler  # Imported late: loading a compiled kernel does not need it.

    return compiler.build(variant, arch)


def _compile_apart(variant: Variant, arch: int) -> bytes:
    """In a process that has none of the user's settings for Numba."""
    with ExitStack() as undo:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        child = _start_python("_answer", (variant, arch), undo, **pipes)
        cubin, complaint = child.communicate()
    if child.returncode:
        cause = complaint.decode(errors="replace").strip().rpartition("\n")[2]
        raise YaliError(f"cannot compile {variant} for sm_{arch}: {cause or child.returncode}")
    return cubin


def _answer() -> None:
    with open(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # Keep whatever the compiler prints out of the cubin.
        answer.write(_compile_here(*pickle.load(sys.stdin.buffer)))


def usable_processors() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def is_writable() -> bool:
    with suppress(OSError):
        directory().mkdir(parents=True, exist_ok=True)
        return os.access(directory(), os.W_OK | os.X_OK)
    return False


def fill_in_parallel(targets: Iterable[Target], processors: int) -> None:
    """Compile what is missing and unclaimed, on up to this many processors.

    What others have claimed, and what a worker fails at, is left for `cubin_for`.
    """
    missing = [target for target in dict.fromkeys(targets) if not holds(*target)]
    if not missing or not is_writable():
        return
    if min(processors, len(missing)) < 2 and not numba_settings.are_changed():
        _build_unclaimed(missing)
        return
    with ExitStack() as undo:
        workers: list[subprocess.Popen[bytes]] = []
        # Some process is compiling each target before this one, so stop when they fill the machine.
        for passed, target in enumerate(missing):
            if len(workers) >= processors or (workers and passed >= (os.cpu_count() or 1)):
                break
            # Claimed before the worker starts, so that no other process starts one for it too.
            with Claim(_path(*target)) as claim:
                if claim.take() and not holds(*target):
                    with suppress(OSError):
                        workers.append(_start_worker(target, missing, claim, undo))
        for worker in workers:
            worker.wait()


def _build_unclaimed(targets: Sequence[Target]) -> None:
    for target in targets:
        with Claim(_path(*target)) as claim:
            if claim.take():
                _build(*target)


def _start_worker(
    first: Target, rest: Sequence[Target], claim: Claim, undo: ExitStack
) -> "subprocess.Popen[bytes]":
    options = {"stderr": subprocess.DEVNULL, "pass_fds": claim.descriptors}
    worker = _start_python("_work", (first, claim, rest), undo, **options)
    claim.hand_over()
    return worker


def _start_python(
    function: str, job: object, undo: ExitStack, **options: Any
) -> "subprocess.Popen[bytes]":
    """Run a function of this module in a child, with `job` on its stdin. `undo` kills it."""
    # A plain subprocess, because multiprocessing would run the user's script again. With -P and
    # only absolute paths, a stray numba.py in the current directory is not imported.
    command = [sys.executable, "-P", "-c", f"from {__name__} import {function}; {function}()"]
    folders = [folder for folder in map(str, sys.path) if os.path.isabs(folder)]
    if str(_PACKAGE.parent) not in folders:
        folders.insert(0, str(_PACKAGE.parent))
    variables = numba_settings.variables_without() | {
        "PYTHONPATH": os.pathsep.join(folders),
        "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread for each processor.
        "YALI_CACHE_DIR": str(directory().absolute()),
    }
    with tempfile.TemporaryFile() as file, interrupts_put_off():
        pickle.dump(job, file)
        file.seek(0)
        # Numba reads settings from a file in the current directory, and this one has none.
        child = subprocess.Popen(command, stdin=file, env=variables, cwd=_PACKAGE, **options)
        undo.callback(child.wait)
        undo.callback(child.kill)
    return child


def _work() -> None:
    first, claim, rest = pickle.load(sys.stdin.buffer)
    gc.disable()  # The compiler frees almost nothing, so collecting only delays the caller.
    with claim:
        _build(*first)
    gc.enable()
    _build_unclaimed(rest)
    os._exit(0)  # Unloading the compiler takes a while, and the caller is waiting.
