"""staged_norm's grid and slots."""

from ..collectives import Message
from ..protocol.call import RingNormCall
from ..protocol.layout import NORM_SHARED_BYTES, RING_BYTES
from ..protocol.variant import Variant
from ..util.sizes import divide_up, round_up
from .push_norm_spec import Norm
from .staged_spec import Staged


class StagedNorm(Norm, Staged):
    name, body, call_type = "staged_norm", "", RingNormCall

    def registers(self, world: int) -> int:
        return 80 if world <= 4 else 128

    def shared_bytes(self, variant: Variant) -> int:
        return max(super().shared_bytes(variant), NORM_SHARED_BYTES)

    def busy_blocks(self, message: Message, blocks: int, slot_bytes: int, threads: int) -> int:
        return self.arguments(message, blocks, slot_bytes, threads)["ring_lanes"]

    def arguments(
        self, message: Message, blocks: int, slot_bytes: int, threads: int
    ) -> dict[str, int]:
        """A slot holds whole rows: at least one, even if there is then room for fewer lanes."""
        share, row = divide_up(message.tokens, message.world), message.row_bytes
        lanes = min(blocks, RING_BYTES // (message.world * max(row, slot_bytes)))
        pieces = round_up(divide_up(max(1, share), max(1, slot_bytes // row)), lanes)
        rows = divide_up(max(1, share), pieces)
        return super().arguments(message, blocks, slot_bytes, threads) | {
            "slot_bytes": rows * row,
            "ring_lanes": min(lanes, divide_up(max(1, share), rows)),
            "share_rows": share,
            "slot_rows": rows,
            "packed": self._packed(message, rows, threads),
        }
