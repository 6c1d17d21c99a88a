"""broadcast: every rank gets the root's array. Send and recv are one, which the root only reads."""

from typing import Any

from .base import RECV, SEND, Array, Collective, NcclCall


class Broadcast(Collective):
    name = "broadcast"
    arrays = SEND._replace(alias="array"), RECV._replace(alias="array")
    kernels = "packet", "flash", "stream"
    parameters = ("root",)

    def bus_factor(self, world: int) -> float:
        return 1

    def reference(self, sends: Any, rank: int, op: Any, root: int) -> Any:
        return sends[root]

    def on_nccl(self, nccl: Any, call: NcclCall) -> None:
        nccl.broadcast(*call.data, call.root, call.comm, call.stream)

    def writes(self, array: Array, rank: int, root: int) -> bool:
        return array.written and rank != root

    def is_in_place(self, wanted: bool) -> bool:
        return True
