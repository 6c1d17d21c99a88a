"""packet's grid and capacity."""

from typing import ClassVar

from ..collectives import Message
from ..protocol.layout import MAX_LANES, packet_capacity
from ..util.sizes import KiB, divide_up
from .spec import KernelSpec


class Packet(KernelSpec):
    name, body = "packet", "run_packet"
    header_blocks = 1
    one_shot = True
    steps: ClassVar = {
        "push_packets": ("copy", "push packets"),
        "take": ("reduce", "reduce, and zero the packets"),
        "poll_packets": ("wait", "wait for packets"),
    }

    def capacity(self, message: Message) -> int:
        return packet_capacity(message.world)

    def default_lanes(self, message: Message) -> int:
        return min(divide_up(max(1, message.rank_bytes), KiB), MAX_LANES)

    def default_ctas(self, message: Message, lanes: int) -> int:
        return divide_up(max(1, message.rank_bytes), lanes * KiB)
