"""staged's grid and slots."""

from typing import ClassVar

from ..collectives import Message
from ..protocol.layout import SLOT_UNIT, STAGES, STAGING
from ..protocol.variant import Variant
from ..util.sizes import KiB, MiB, divide_up, round_up
from .stream_spec import Stream


class Staged(Stream):
    name, body = "staged", "run_rounds"
    check_bytes, emulated_check_bytes, trace_bytes = 32 * MiB, 4 * KiB, 1 * KiB
    steps: ClassVar = {"copy_all": ("copy", "copy into or out of the workspaces")}

    def shared_bytes(self, variant: Variant) -> int:
        return STAGING + STAGES * variant.world * variant.tile_bytes

    def busy_blocks(self, message: Message, blocks: int, slot_bytes: int, threads: int) -> int:
        piece = self.arguments(message, blocks, slot_bytes, threads)["slot_bytes"]
        return min(blocks, divide_up(message.share_bytes, piece))

    def arguments(
        self, message: Message, blocks: int, slot_bytes: int, threads: int
    ) -> dict[str, int]:
        """Slots shrink until all rounds are alike, since a short one pays for the same barriers."""
        share = max(1, message.share_bytes)
        pieces = round_up(divide_up(share, slot_bytes), blocks)
        return {"slot_bytes": round_up(divide_up(share, pieces), SLOT_UNIT), "ring_lanes": blocks}
