"""Set-up bytes over a torch.distributed group's store, which works alike for every backend."""

import sys
import weakref
from typing import Any

from ..errors import CommTimeout, YaliError
from ..util import torch_private as private
from .carrier import Round, RoundCarrier
from .departures import Departures, gloo_of
from .store_prefix import FreshPrefix

# By group, so that a set-up that timed out can be tried again from where it stopped.
_prefixes: "weakref.WeakKeyDictionary[Any, FreshPrefix]" = weakref.WeakKeyDictionary()


class StoreCarrier(RoundCarrier):
    """A round has a key for each rank's payload, and one for its verdict, which is set once.

    No earlier group may have used the store's keys. `gloo` is a backend of the same ranks, by whose
    connections a rank that is gone is noticed.
    """

    nap_seconds = 0.002

    def __init__(self, store: Any, rank: int, size: int, gloo: Any = None) -> None:
        super().__init__(rank, size)
        self.store, self._gloo = store, gloo

    def allgather(self, payload: bytes, timeout: float) -> list[bytes]:
        self._departures = Departures(self._gloo)
        try:
            return super().allgather(payload, timeout)
        except YaliError:
            raise
        except RuntimeError as error:
            raise CommTimeout(
                f"torch's store stopped answering during set-up ({error}); "
                "the process that hosts it, rank 0 or the launcher, may have exited"
            ) from error

    def _enter(self, payload: bytes) -> None:
        turn = self.store.add(f"yali/turns/{self.rank}", 1)
        self._keys = [f"yali/{turn}/{rank}" for rank in range(self.size)]
        self._verdict = f"yali/{turn}/verdict"
        self.store.set(self._keys[self.rank], payload)

    def _look(self) -> Round:
        if self.store.check(self._keys):
            return self._propose(Round.MET)
        if self.store.check([self._verdict]):
            return self._call_off()
        self._departures.check(self._absent)
        return Round.OPEN

    def _call_off(self) -> Round:
        return self._propose(Round.CALLED_OFF)

    def _propose(self, verdict: Round) -> Round:
        """The first rank to propose decides for all."""
        return Round[self.store.compare_set(self._verdict, "", verdict.name).decode()]

    def _absent(self) -> set[int]:
        return {rank for rank, key in enumerate(self._keys) if not self.store.check([key])}

    def _payloads(self) -> list[bytes]:
        return [bytes(self.store.get(key)) for key in self._keys]


def own_group(group: Any) -> Any:
    """A user's argument as a group that this process is in. None stands for the default group."""
    dist = sys.modules.get("torch.distributed")
    if dist and isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this process is not in the group; only its members make this call")
    if dist and group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch ProcessGroup, not a {type(group).__name__}")
    if dist is None or not dist.is_initialized():
        raise ValueError("there is no process group yet; call torch.distributed.init_process_group")
    return dist.group.WORLD if group is None else group


class TorchCarrier(StoreCarrier):
    def __init__(self, group: Any) -> None:
        self.group = group = own_group(group)
        dist = sys.modules["torch.distributed"]
        self.global_rank: int | None = None if group is dist.group.WORLD else dist.get_rank()
        store = private.get_process_group_store(group)
        super().__init__(store, dist.get_rank(group), dist.get_world_size(group), gloo_of(group))
        self.job_ranks = "torch", dist.get_process_group_ranks(group)
        self._prefix = _prefixes.setdefault(group, FreshPrefix(store, self.rank, self.size))

    def _connect(self, deadline: float, timeout: float) -> None:
        self.store = self._prefix.agree(deadline, timeout, self._departures)
