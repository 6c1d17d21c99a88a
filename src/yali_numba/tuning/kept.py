"""What set-up has measured, kept in the cache folder for later Comms on the same GPUs."""

import hashlib
from pathlib import Path
from typing import Any

from .._version import __version__
from ..compile import cache


def path_for(runtime: Any, suffix: str) -> Path:
    """A name that changes with whatever would make a measurement stale."""
    facts = __version__, cache.source_digest(), runtime.topology, runtime.most_blocks
    return cache.directory() / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}{suffix}"
