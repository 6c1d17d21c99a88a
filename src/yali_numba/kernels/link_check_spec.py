"""link_check's arguments and its one variant. It is no plan's kernel."""

from dataclasses import dataclass
from typing import Any

from ..protocol.dtypes import as_dtype
from ..protocol.layout import MAX_RANKS, VECTOR
from ..protocol.variant import Variant
from ..util.sizes import KiB
from .spec import KernelSpec

PAGE = 4 * KiB  # A block moves one with a vector per thread.


@dataclass(frozen=True)
class LinkCall:
    rank: int
    world: int
    workspaces: int
    reports: int  # this rank's, on the board
    timeout_ns: int
    seed: int  # of the pattern; also the value of a raised flag
    turn: int  # 0 or 1, which turns every bit over and moves each stripe to another writer
    flags: int  # where a workspace has its page of flags
    start: int  # and its pages of pattern
    end: int
    step: int  # from one page to the next
    writes: int = 1
    compares: int = 1
    reads_back: int = 0  # whether it also compares what it has written to its peers


class LinkCheck(KernelSpec):
    name = "link_check"
    call_type: Any = LinkCall

    def threads(self, world: int) -> int:
        return PAGE // VECTOR

    def registers(self, world: int) -> int:
        return 64


LINK_CHECK = Variant(
    LinkCheck.name, "workspace", as_dtype("uint64"), None, MAX_RANKS, PAGE // VECTOR
)
