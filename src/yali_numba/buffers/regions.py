"""The arrays that `empty` and `register` have shared, and the search for a buffer among them.

Each is kept alive while it is listed, so its addresses cannot come to mean another array.
"""

import heapq
import threading
from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from ..protocol.call import PRIVATE
from ..protocol.layout import MAX_REGIONS
from .arrays import Buffer


class Region(NamedTuple):
    row: int  # of REGION_SHIFTS; the same on every rank
    code: int  # as a kernel's argument: PRIVATE, EVERYWHERE or its row
    buffers: Sequence[Buffer]  # of the ranks driven here
    undo: ExitStack  # lets go of the peers' memory


class Regions:
    def __init__(self) -> None:
        self._by_row: dict[int, Region] = {}
        self._vacated: list[int] = []  # a heap of the rows that `remove` has freed
        self._starts: list[int] = []  # sorted
        self._spans: dict[int, tuple[int, Region]] = {}  # by start: the end, and whose it is
        self._lock = threading.RLock()  # Other threads' calls search while an array is listed.

    def region_of(self, buffer: Buffer) -> int:
        """How peers address a buffer, which may be a view into a shared array."""
        if self._starts:
            end, region = self._span_from(buffer.address)
            if region and buffer.address + buffer.nbytes <= end:
                return region.code
        return PRIVATE

    def overlapping(self, buffer: Buffer) -> Region | None:
        end, region = self._span_from(buffer.address + buffer.nbytes - 1)
        return region if buffer.nbytes and end > buffer.address else None

    def _span_from(self, address: int) -> tuple[int, Region | None]:
        """The end and region of the last shared array that starts at or before an address."""
        with self._lock:
            at = bisect_right(self._starts, address)
            return self._spans[self._starts[at - 1]] if at else (0, None)

    def free_row(self) -> int:
        """The lowest row that no region has, so that all ranks choose the same."""
        row = self._vacated[0] if self._vacated else len(self._by_row) + 1
        if row >= MAX_REGIONS:
            raise ValueError(
                f"a Comm shares at most {MAX_REGIONS - 1} arrays; unregister some, "
                "or share one large array and use views of it"
            )
        return row

    def add(self, region: Region) -> None:
        """Its row is the one that `free_row` gives."""
        if self._vacated:
            heapq.heappop(self._vacated)
        self._by_row[region.row] = region
        with self._lock:
            for buffer in region.buffers:
                self._spans[buffer.address] = buffer.address + buffer.nbytes, region
                insort(self._starts, buffer.address)

    def remove(self, region: Region) -> None:
        del self._by_row[region.row]
        heapq.heappush(self._vacated, region.row)
        with self._lock:
            for buffer in region.buffers:
                del self._starts[bisect_left(self._starts, buffer.address)]
                del self._spans[buffer.address]

    def close(self) -> None:
        with self._lock:
            regions, self._by_row = self._by_row, {}
            self._vacated, self._starts, self._spans = [], [], {}
        for region in regions.values():
            region.undo.close()
