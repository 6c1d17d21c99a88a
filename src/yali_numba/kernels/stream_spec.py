"""stream's grid and rings."""

from typing import ClassVar

from ..collectives import Message
from ..protocol.call import Call, RingCall
from ..protocol.layout import STAGES, STAGING
from ..protocol.variant import Variant
from ..util.sizes import KiB, MiB, divide_up
from .spec import KernelSpec


class Stream(KernelSpec):
    name, body = "stream", "run_lane"
    call_type: type[Call] = RingCall
    settings: tuple[str, ...] = ("lanes", "slot_bytes")
    ring_per_lane = True
    check_bytes, emulated_check_bytes, trace_bytes = 64 * MiB, 8 * KiB, 1536
    steps: ClassVar = {
        "scatter_pieces": ("copy", "copy into a peer's ring"),
        "gather_pieces": ("copy", "copy out of the ring"),
    }

    def threads(self, world: int) -> int:
        """A thread stages a vector of every rank's, so more ranks mean fewer threads in 48 KiB."""
        return 256 if world <= 4 else 128

    def registers(self, world: int) -> int:
        return 128 if world > 4 else 80 if world > 2 else 64

    def shared_bytes(self, variant: Variant) -> int:
        sources = variant.world if variant.scatters else variant.sources
        return STAGING + STAGES * sources * variant.tile_bytes

    def arguments(
        self, message: Message, blocks: int, slot_bytes: int, threads: int
    ) -> dict[str, int]:
        return {"slot_bytes": slot_bytes, "ring_lanes": blocks}

    def busy_blocks(self, message: Message, blocks: int, slot_bytes: int, threads: int) -> int:
        """As `make_schedule` in the kernel cuts a message into pieces."""
        if message.spec.has_parts or (message.spec.default_op and message.world <= 2):
            return min(blocks, divide_up(message.rank_bytes, slot_bytes))
        return min(blocks, divide_up(min(message.share_bytes, message.nbytes), slot_bytes // 2))
