"""The least time that a call could take, going by a plain copy over the same link."""

from typing import NamedTuple

from ..errors import YaliError
from ..tuning.timing import Method
from ..util.sizes import MiB, format_size
from .testbed import Testbed
from .trial import Case

# Well beyond any L2 cache.
_COPY_BYTES = {"device": 256 * MiB, "peer": 256 * MiB, "host": 64 * MiB}
_ROUTES = {
    "device": "within the GPU's memory",
    "peer": "to the next rank's GPU",
    "host": "to and from host memory",
}


class SpeedOfLight(NamedTuple):
    link: str  # "device", "peer" or "host"
    copy_bytes: int
    copy_gbps: float  # for each rank, while all copy

    def __str__(self) -> str:
        return (
            f"{self.copy_gbps:.1f} GB/s per rank, when every rank copies "
            f"{format_size(self.copy_bytes)} {_ROUTES[self.link]}"
        )

    def microseconds(self, case: Case, world: int) -> float:
        spec = case.spec
        copied = case.nbytes * spec.bus_factor(world)
        if self.link == "device":  # A copy both reads and writes each byte.
            counts = zip(spec.arrays, spec.counts(case.count, world, case.hidden), strict=True)
            copied = (case.dtype.itemsize / 2) * sum(
                count
                for array, count in counts
                if not array.optional and spec.writes(array, rank=0, root=0) == array.written
            )
        return copied / self.copy_gbps / 1e3


def measure_speed_of_light(testbed: Testbed) -> SpeedOfLight | str:
    """Collective. Where it cannot be measured, the reason."""
    if testbed.job.emulated:
        return "emulated ranks have no link"
    from .link import in_turn, link_of, side_by_side, time_copies

    link = link_of(testbed)
    nbytes = _COPY_BYTES[link]
    if testbed.room() < 3 * nbytes:
        return "too little GPU memory is free"
    # Plain copies, because the driver's are slower inside a graph.
    method = Method("throughput", steps=8, rounds=3)
    ways = [side_by_side, in_turn] if link == "device" else [side_by_side]
    try:
        best = min(time_copies(testbed, link, nbytes, method, way).median for way in ways)
    except YaliError as error:
        return str(error)
    return SpeedOfLight(link, nbytes, nbytes / best / 1e3)
