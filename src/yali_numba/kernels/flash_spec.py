"""flash's grid."""

from dataclasses import replace

from ..collectives import Message
from ..protocol.layout import STAGES, VECTOR
from ..protocol.variant import Variant
from ..util.sizes import KiB, MiB, divide_up
from .spec import DEFAULT_KERNEL
from .stream_spec import Stream


class Flash(Stream):
    name, body = "flash", ""
    settings = ("lanes", "ctas_per_lane", "slot_bytes")
    direct = True
    ring_per_lane = False
    check_bytes, emulated_check_bytes, trace_bytes = 16 * MiB, 4 * KiB, 2 * KiB

    def shared_bytes(self, variant: Variant) -> int:
        from . import KERNELS  # which imports this file

        fallback = KERNELS[variant.fallback or DEFAULT_KERNEL]
        return max(super().shared_bytes(variant), fallback.shared_bytes(variant))

    def default_ctas(self, message: Message, lanes: int) -> int:
        """YALI's rule: one for each of a lane's tiles, which there have 512 threads."""
        return min(max(divide_up(message.rank_bytes, lanes * 512 * STAGES * VECTOR), 4), 32)

    def busy_blocks(self, message: Message, blocks: int, slot_bytes: int, threads: int) -> int:
        variant = replace(self.variant(*message[:2], "sum", message.world), threads=threads)
        one_shot = variant.is_allreduce and message.nbytes <= variant.one_shot_limit
        nbytes = message.nbytes if one_shot else message.share_bytes
        return min(blocks, divide_up(nbytes, variant.tile_bytes))
