"""Noticing that a rank of a torch group is gone, before its Comm has lifelines of its own.

The store cannot tell a dead rank from a slow one. Gloo can: it has a connection to each rank, and
refuses to receive from one that has closed.
"""

import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from ..util import torch_private as private
from .lifelines import rank_lost

_SECONDS_APART = 0.5
_UNUSED_TAG = 0x79616C69


def gloo_of(group: Any) -> Any:
    """A process group's gloo backend, or None."""
    cpu = sys.modules["torch"].device("cpu")
    with suppress(RuntimeError):
        gloo = getattr(group, "watched_gloo", None) or private.get_backend(group, cpu)
        return gloo if gloo.name() == "gloo" else None
    return None


class Departures:
    """For one wait."""

    def __init__(self, gloo: Any) -> None:
        # A lazy gloo would connect only now, and wait for the very rank that we ask about.
        self._gloo = None if os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0" else gloo
        self._due = time.monotonic() + _SECONDS_APART

    def check(self, absent: Callable[[], Iterable[int]]) -> None:
        """Raises if one of the ranks that are waited for is gone."""
        if self._gloo is None or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _SECONDS_APART
        nothing = sys.modules["torch"].empty(1, device="cpu")
        for rank in sorted(set(absent()) - {self._gloo.rank()}):
            try:
                self._gloo.recv([nothing], rank, _UNUSED_TAG)
            except RuntimeError as error:
                raise rank_lost(rank) from error
