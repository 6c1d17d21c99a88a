"""What set-up has measured, kept in the cache folder for later Comms on the same GPUs.

A file's name changes with whatever would make it stale. Its first line is a digest of its name and
content, so one that is broken, or was copied from other GPUs, is never used. It appears by an
atomic rename, and a cache that cannot be written only costs time.
"""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._version import __version__
from ..compile import cache
from ..dispatch.table import MAX_FILE_BYTES, shipped_digest
from ..group.base import Group, gather
from ..util.files import write_atomically

FORMAT = 1


def path_for(runtime: Any, suffix: str) -> Path:
    from ..gpu.driver import driver_version

    software = FORMAT, __version__, cache.source_digest(), shipped_digest(), driver_version()
    facts = repr((software, runtime.topology, runtime.most_blocks))
    return cache.directory() / f"{hashlib.sha256(facts.encode()).hexdigest()[:32]}{suffix}"


def _seal(path: Path, text: str) -> str:
    digest = hashlib.sha256(f"{path.name}\0{text}".encode()).hexdigest()
    return f"# Kept by yali_numba, in format {FORMAT}: {digest}"


def read(group: Group, path: Path) -> str | None:
    """Collective: rank 0's copy, since ranks may have different caches."""
    found = None
    if 0 in group.local_ranks:
        with suppress(OSError, ValueError), path.open(encoding="utf-8") as file:
            seal, _, text = file.read(MAX_FILE_BYTES).partition("\n")
            found = text if seal == _seal(path, text) else None
    first: str | None = gather(group, "kept", [found] * len(group.ranks))[0]
    return first


def write(group: Group, path: Path, text: str) -> None:
    if 0 in group.local_ranks:
        with suppress(OSError, ValueError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, f"{_seal(path, text)}\n{text}".encode())
