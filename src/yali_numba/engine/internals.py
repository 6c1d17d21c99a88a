"""What this package's own tools and tests may know of a Comm, beyond its public methods."""

from pathlib import Path
from typing import Any

from ..tuning import kept
from .engine import Engine
from .options import check_timeout


class Internals:
    def __init__(self, comm: Any) -> None:
        engine: Engine = comm._engine
        self.runtime, self.calls = engine.runtime, engine.calls
        self.transport, self.why_transport = self.runtime.transport, self.runtime.why_transport
        self.links, self.why_table = self.runtime.links, engine.why_table
        self.table = engine.calls.routes.chooser.table

    def set_timeout(self, seconds: float) -> None:
        """For the calls made from now on. A graph keeps the timeout that it was captured with."""
        self.runtime.board.timeout = check_timeout(seconds)
        self.calls.forget()  # Each prepared launch holds the old one.

    def kept_file(self, suffix: str) -> Path | None:
        """Where to keep what is measured on these GPUs. None on the emulator."""
        return None if self.runtime.synchronous else kept.path_for(self.runtime, suffix)
