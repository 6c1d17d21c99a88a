"""Dividing a GPU among the Comms of this process, so that all their calls can be resident at once.

A Comm keeps its share until it closes, since a captured graph cannot be told to use fewer blocks.
The first gets half. The rest are small, because the shares must leave a part of the GPU unused:
blocks of mixed shapes can leave every multiprocessor just short of room for one more. That takes a
load above the whole less that block, so it cannot happen while no block is larger than the unused
part of a multiprocessor, 5/16.
"""

import secrets
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from ..errors import YaliError
from ..group.base import Group, gather, name_ranks
from .device import Gpu

DIVISORS = (2, 16, 32, 64, 64, 64, 128, 128, 128, 128, 128, 128)  # a share is 1 / this


@dataclass
class _Claim:
    index: int  # into DIVISORS
    holders: int = 0  # Threads that each drive a rank of one group hold one claim between them.


_lock = threading.Lock()
_claims: dict[Gpu, dict[str, _Claim]] = {}  # by the name of the group


def take_share(group: Group, gpus: Sequence[Gpu], undo: ExitStack) -> int:
    """Collective: the divisor of the largest share that every rank's GPU has free, until `undo`."""
    if group.world_size == 1:  # Its blocks wait for no other rank, so they always make way.
        return DIVISORS[0]
    name = gather(group, "share: name", [secrets.token_hex(8)] * len(gpus))[0]
    offers = gather(group, "share", [_claim(gpu, name, undo) for gpu in gpus])
    if full := [rank for rank, offer in zip(group.members, offers, strict=True) if offer is None]:
        raise YaliError(
            f"the GPU of {name_ranks(full)} already has {len(DIVISORS)} open Comms, and the calls "
            "of more could deadlock; close one, or use one Comm for each group of ranks",
            ranks=full,
        )
    divisor: int = max(offers)
    for gpu in gpus:
        _trade_down(gpu, name, divisor)
    return divisor


def _free(gpu: Gpu) -> list[int]:
    taken = {claim.index for claim in _claims.setdefault(gpu, {}).values()}
    return [index for index in range(len(DIVISORS)) if index not in taken]


def _claim(gpu: Gpu, name: str, undo: ExitStack) -> int | None:
    with _lock:
        free, claims = _free(gpu), _claims[gpu]
        if name not in claims:
            if not free:
                return None
            claims[name] = _Claim(free[0])
        claims[name].holders += 1
        undo.callback(_give_back, gpu, name)
        return DIVISORS[claims[name].index]


def _trade_down(gpu: Gpu, name: str, divisor: int) -> None:
    """A busier GPU may have set the group's share. Leave any larger one here for another Comm."""
    with _lock:
        claim = _claims[gpu][name]
        enough = [index for index in _free(gpu) if DIVISORS[index] <= divisor]
        claim.index = max([claim.index, *enough])


def _give_back(gpu: Gpu, name: str) -> None:
    with _lock:
        _claims[gpu][name].holders -= 1
        if not _claims[gpu][name].holders:
            del _claims[gpu][name]
