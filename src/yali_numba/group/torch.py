"""Set-up bytes over a torch.distributed group's store, which works alike for every backend."""

import sys
import time
from typing import Any

from ..errors import CommTimeout
from .join import never_came

_NAP_SECONDS = 0.002


class StoreCarrier:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size

    def allgather(self, payload: bytes, timeout: float) -> list[bytes]:
        try:
            return self._swap(payload, timeout)
        except CommTimeout:
            raise
        except RuntimeError as error:
            raise CommTimeout(
                f"torch's store stopped answering during set-up ({error}); "
                "the process that hosts it, rank 0 or the launcher, may have exited"
            ) from error

    def _swap(self, payload: bytes, timeout: float) -> list[bytes]:
        turn = self.store.add(f"yali/turns/{self.rank}", 1)
        keys = [f"yali/{turn}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], payload)
        deadline = time.monotonic() + timeout
        while not self.store.check(keys):
            if time.monotonic() > deadline:
                absent = [rank for rank, key in enumerate(keys) if not self.store.check([key])]
                if absent:
                    raise never_came(absent, timeout)
            time.sleep(_NAP_SECONDS)
        return [bytes(self.store.get(key)) for key in keys]


class TorchCarrier(StoreCarrier):
    def __init__(self, group: Any) -> None:
        dist = sys.modules.get("torch.distributed")
        if dist is None or not dist.is_initialized():
            raise ValueError("call torch.distributed.init_process_group before Comm.from_torch")
        if group is None:
            group = dist.group.WORLD
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("this process is not in the group; only its members make the Comm")
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a torch ProcessGroup, not a {type(group).__name__}")
        self.group = group
        store = dist.distributed_c10d._get_process_group_store(group)
        super().__init__(store, dist.get_rank(group), dist.get_world_size(group))
