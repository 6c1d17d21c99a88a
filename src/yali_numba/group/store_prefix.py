"""Agreeing on a part of torch's store that no earlier group has used.

An elastic launcher's store outlives its workers, and holds whatever they wrote before they were
killed. So no key is believed unless it repeats a random word that its reader has just made up:

1. Rank 0 offers its word.
2. Every other rank answers with the offer that it last read, and its own word.
3. Once all answers repeat its word, rank 0 sets a key that is named by each rank's word.
"""

import secrets
import sys
import time
from typing import Any

from ..util.waiting import nap
from .carrier import never_came
from .departures import Departures

_NAP_SECONDS = 0.002
_OFFER = "yali/offer"


class FreshPrefix:
    """One rank's side of that. After a timeout, it goes on from where it was."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._word = secrets.token_hex(8)
        self._prefix: str | None = None
        self._answered: str | None = None
        self._words: dict[int, str] = {}  # on rank 0: of the ranks that have answered it

    def agree(self, deadline: float, timeout: float, departures: Departures) -> Any:
        """Collective: the store under that prefix."""
        while self._prefix is None:
            self._prefix = self._follow() if self._rank else self._lead()
            if self._prefix is None:
                if time.monotonic() > deadline:
                    raise never_came(self._absent(), timeout)
                departures.check(self._absent)
                nap(_NAP_SECONDS)
        return sys.modules["torch.distributed"].PrefixStore(f"yali/{self._prefix}", self._store)

    def _lead(self) -> str | None:
        if self._answered is None:
            self._store.set(_OFFER, self._word)
            self._answered = self._word
        for rank in range(len(self._words) + 1, self._size):
            offer, word = self._answer_of(rank)
            if offer != self._word:
                return None
            self._words[rank] = word
        for word in self._words.values():
            self._store.set(f"yali/accepted/{word}", self._word)
        return self._word

    def _follow(self) -> str | None:
        if accepted := self._read(f"yali/accepted/{self._word}"):
            return accepted
        if (offer := self._read(_OFFER)) != self._answered:
            self._store.set(f"yali/answer/{self._rank}", f"{offer}:{self._word}")
            self._answered = offer
        return None

    def _absent(self) -> set[int]:
        """An offer may be an old one, so rank 0 is the cause wherever no other rank is."""
        offer = self._read(_OFFER)
        silent = {rank for rank in range(1, self._size) if self._answer_of(rank)[0] != offer}
        return silent if silent and offer else silent | {0}

    def _answer_of(self, rank: int) -> tuple[str | None, str]:
        offer, colon, word = self._read(f"yali/answer/{rank}").partition(":")
        return offer if colon else None, word

    def _read(self, key: str) -> str:
        return str(self._store.get(key).decode()) if self._store.check([key]) else ""
