"""Compiled kernels on disk.

An entry's name is a digest of everything that made it, so a stale one is never looked for. It
starts with a digest of its name and content, so a broken one is never loaded. It appears by an
atomic rename, so nothing rests on the claims by which compilers share out the work. A cache that
cannot be written only costs time.
"""

import gc
import hashlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ..errors import YaliError
from ..protocol.kernels import KERNELS
from ..protocol.variant import Variant
from ..util.signals import interrupts_put_off
from . import numba_settings
from .claims import Claim

_PACKAGE = Path(__file__).parent.parent
_SOURCES = (
    "device/**/*.py",
    "kernels/*.py",
    "protocol/*.py",
    "compile/compiler.py",
    "util/sizes.py",
)
_COMPILERS = (
    *("numba", "numba-cuda", "llvmlite", "cuda-bindings"),
    *("nvidia-nvvm", "nvidia-nvjitlink", "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12"),
)
_DIGEST_BYTES = 32

Target = tuple[Variant, int]  # and the architecture


def directory() -> Path:
    if chosen := os.environ.get("YALI_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "yali_numba"


@cache
def _source_digest(kernel_source: Path) -> str:
    digest = hashlib.sha256(kernel_source.read_bytes())
    for path in sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern)):
        digest.update(path.name.encode() + b"\0" + path.read_bytes() + b"\0")
    digest.update(f"{sys.implementation.cache_tag}\0".encode())  # Numba compiles from bytecode.
    for name in _COMPILERS:
        with suppress(metadata.PackageNotFoundError):
            digest.update(f"{name} {metadata.version(name)}\0".encode())
    return digest.hexdigest()


def _path(variant: Variant, arch: int) -> Path:
    source = _source_digest(KERNELS[variant.kernel].source)
    key = hashlib.sha256(f"{source} {variant!r} {arch}".encode()).hexdigest()
    return directory() / f"{variant}-sm{arch}-{key[:32]}.bin"


def _seal(path: Path, cubin: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + cubin).digest()


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    seal, cubin = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return cubin if seal == _seal(path, cubin) else None


def _write(path: Path, cubin: bytes) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            draft.write_bytes(_seal(path, cubin) + cubin)
            draft.replace(path)


def holds(variant: Variant, arch: int) -> bool:
    return _read(_path(variant, arch)) is not None


def cubin_for(variant: Variant, arch: int) -> bytes:
    """If another process or thread is compiling it, this waits for that."""
    path = _path(variant, arch)
    if (cubin := _read(path)) is not None:
        return cubin
    with Claim(path) as claim:
        claim.wait()
        apart = numba_settings.are_changed()
        return _build(variant, arch, _compile_apart if apart else _compile_here)


def _compile_here(variant: Variant, arch: int) -> bytes:
    from . import compiler  # Only a miss pays for importing it.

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
        os.dup2(2, 1)  # Whatever the compiler may print is no part of it.
        answer.write(_compile_here(*pickle.load(sys.stdin.buffer)))


def _build(
    variant: Variant, arch: int, compile: Callable[[Variant, int], bytes] = _compile_here
) -> bytes:
    path = _path(variant, arch)
    cubin = _read(path)  # Whoever had the claim before may have written it.
    if cubin is None:
        cubin = compile(variant, arch)
        _write(path, cubin)
    return cubin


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
        # Each claim that we pass is a compiler at work, whether ours or another process's.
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
    """Run a function of this module, which reads `job`, until `undo`."""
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
        # In a folder where Numba finds no file of settings.
        child = subprocess.Popen(command, stdin=file, env=variables, cwd=_PACKAGE, **options)
        undo.callback(child.wait)
        undo.callback(child.kill)
    return child


def _work() -> None:
    first, claim, rest = pickle.load(sys.stdin.buffer)
    gc.disable()  # The compiler keeps nearly all that it makes, and a caller is waiting.
    with claim:
        _build(*first)
    gc.enable()
    _build_unclaimed(rest)
    os._exit(0)  # Unloading the compiler takes a while, and the caller is waiting.
