"""The grids and capacities of push and push2."""

from typing import ClassVar

from ..collectives import Collective, Message
from ..protocol.dtypes import Dtype
from ..protocol.layout import VECTOR, mailbox_bytes
from ..util.sizes import divide_up
from .spec import KernelSpec, in_even_turns


class Push(KernelSpec):
    name, module, body = "push", "yali_numba.kernels.push", "run_push"
    header_blocks = 1
    one_shot = True
    steps: ClassVar = {
        "read_shares": ("copy", "read send"),
        "put": ("copy", "put in a peer's mailbox"),
        "take_all": ("wait", "wait for mail"),
        "exchange": ("reduce", "write the result, and empty the mailboxes"),
    }

    def runs(self, collective: Collective, dtype: Dtype) -> bool:
        """It changes one NaN into another, which only a reduction of floats may do."""
        return super().runs(collective, dtype) and dtype.is_float

    def capacity(self, message: Message) -> int:
        return mailbox_bytes(message.world)

    def threads(self, world: int) -> int:
        return 256 if world <= 2 else 128 if world <= 4 else 64

    def registers(self, world: int) -> int:
        return 40 if world <= 2 else 48 if world <= 4 else 64

    def _tiles(self, message: Message, threads: int) -> int:
        nbytes = message.rank_bytes if self.one_shot else message.share_bytes
        return divide_up(max(1, nbytes), threads * VECTOR)

    def default_lanes(self, message: Message) -> int:
        """With the CTAs, a vector for each thread. With few lanes, fitting gives up little."""
        return min(self._tiles(message, self.threads(message.world)), 4)

    def default_ctas(self, message: Message, lanes: int) -> int:
        return divide_up(self._tiles(message, self.threads(message.world)), lanes)

    def busy_blocks(self, message: Message, blocks: int, slot_bytes: int, threads: int) -> int:
        return in_even_turns(self._tiles(message, threads), blocks)


class Push2(Push):
    name, body = "push2", "run_push2"
    one_shot = False
    trace_bytes = 256

    def capacity(self, message: Message) -> int:
        whole = mailbox_bytes(message.world)
        return whole if message.spec.has_parts else whole // 2 * message.world

    def threads(self, world: int) -> int:
        return 128 if world <= 2 else 64

    def registers(self, world: int) -> int:
        return 64 if world <= 4 else 128
