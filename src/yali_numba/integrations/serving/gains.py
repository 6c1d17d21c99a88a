"""How much faster than the server's own path a collective of ours is, by size."""

import math
from bisect import bisect_left
from dataclasses import dataclass

from ...util.sizes import MiB, format_size


@dataclass(frozen=True)
class Gains:
    """For each size of a rising ladder, in bytes of the whole array: their time over ours."""

    sizes: tuple[float, ...] = ()
    ratios: tuple[float, ...] = ()

    def at(self, nbytes: int) -> float:
        """The worse of the two rungs around this size. Above the ladder, nothing is known."""
        above = bisect_left(self.sizes, nbytes)
        return self._up_to(above) if above < len(self.sizes) else 0

    def _up_to(self, rung: int) -> float:
        return min(self.ratios[max(0, rung - 1) : rung + 1])

    def won(self) -> list[tuple[float, float]]:
        """The ranges in which we are no slower. Each excludes its start and includes its end."""
        ranges: list[tuple[float, float]] = []
        for rung, (start, end) in enumerate(zip((0, *self.sizes), self.sizes, strict=False)):
            if self._up_to(rung) >= 1:
                joins = ranges and ranges[-1][1] == start
                ranges.append((ranges.pop()[0] if joins else start, end))
        return ranges

    def cover(self, least: int, most: int) -> bool:
        return any(start < least and most <= end for start, end in self.won())

    def __str__(self) -> str:
        return " and ".join(self._describe(*each) for each in self.won()) or "at no size"

    def _describe(self, start: float, end: float) -> str:
        if end == math.inf:
            return "at every size"
        text = f"over {format_size(int(start))} " * bool(start) + f"up to {format_size(int(end))}"
        inside = [r for size, r in zip(self.sizes, self.ratios, strict=True) if start < size <= end]
        measured = f" ({min(inside):.2f} to {max(inside):.2f} times as fast)"
        return text + measured * math.isfinite(min(inside))


NO_SIZE = Gains()
EVERY_SIZE = Gains((math.inf,), (math.inf,))
# Up to here we send in one trip. Larger messages take several, as the server's do.
UNTIMED = Gains((MiB,), (math.inf,))
