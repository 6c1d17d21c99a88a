"""A planned call, and the arguments that its kernel gets."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..buffers.arrays import Arrays
from ..collectives import Message
from ..dispatch.plan import Plan
from ..kernels import KERNELS, KernelSpec
from ..protocol.call import PRIVATE, Call
from ..protocol.variant import Variant
from .signature import NAMED_DTYPES, Signature

# Takes a call's arrays and the caller's `stream` argument.
Launcher = Callable[[Arrays, Any], None]
# Arguments of a kernel that are neither arrays nor part of a plan, by name.
Scalars = tuple[tuple[str, int], ...]


class Launch(NamedTuple):
    """Everything about a call but its arrays. All ranks share it, apart from the scalars."""

    message: Message
    op: str | None
    root: int
    plan: Plan
    signed_as: Plan | None = None  # the plan that ranks compare, if this is only its fallback
    scalars: Scalars = ()

    def __str__(self) -> str:
        count = self.message.nbytes // self.message.dtype.itemsize
        op = f" ({self.op})" if self.op else ""
        return f"{self.message.collective}{op} of {count} {self.message.dtype}"

    @property
    def kernel(self) -> KernelSpec:
        return KERNELS[self.plan.kernel]

    @property
    def fallback(self) -> "Launch | None":
        """What a rank launches instead if peers cannot address its own arrays.

        Such a rank need not wait for the headers to learn that the plan's kernel cannot run.
        """
        plan = self.plan.fallback
        return self._replace(plan=plan, signed_as=self.plan) if plan else None

    @property
    def variant(self) -> Variant:
        collective, dtype, _, world, _ = self.message
        fallback = self.plan.fallback.kernel if self.plan.fallback else None
        return self.kernel.variant(collective, dtype, self.op, world, fallback)

    def blocks(self, threads: int) -> int:
        plan, fallback = self.plan, self.fallback
        planned = plan.lanes * plan.ctas_per_lane
        busy = max(1, self.kernel.busy_blocks(self.message, planned, plan.slot_bytes, threads))
        if fallback and fallback.kernel.ring_per_lane:
            busy = max(busy, fallback.blocks(threads))
        return busy + self.kernel.header_blocks

    def call(self, threads: int, **of_rank: int) -> Call:
        """One rank's arguments. Arrays that `of_rank` leaves out are private, and at address 0."""
        message, signed = self.message, self.signed_as or self.plan
        settings = {name: getattr(signed, name) for name in KERNELS[signed.kernel].settings}
        dtype = message.dtype.name if message.dtype.name in NAMED_DTYPES else None
        what = message.collective, signed.kernel, dtype, message.rank_bytes
        low, high = Signature(*what, self.op, self.root, hidden=message.hidden, **settings).pack()
        own = self._own_arguments(threads)
        own |= self.fallback._own_arguments(threads) if self.fallback else {}
        own |= {array.name: 0 for array in message.spec.arrays} | dict(self.scalars)
        return self.kernel.call_type(
            nbytes=message.rank_bytes,
            share_bytes=message.share_bytes,
            signature_low=low,
            signature_high=high,
            root=self.root,
            **own | {"send_region": PRIVATE, "recv_region": PRIVATE, "label": 0} | of_rank,
        )

    def _own_arguments(self, threads: int) -> dict[str, int]:
        planned = self.plan.lanes * self.plan.ctas_per_lane
        return self.kernel.arguments(self.message, planned, self.plan.slot_bytes, threads)
