"""What can run: shrink a plan until it fits the GPU and the workspace."""

from collections.abc import Mapping
from dataclasses import replace

from ..kernels import KERNELS
from ..protocol.layout import SLOT_UNIT, slot_room
from ..util.sizes import KiB, format_size
from .overrides import Override
from .plan import Plan

# Below this, a slot costs more in signalling than it carries, so lanes give way instead.
SMALLEST_GOOD_SLOT = 16 * KiB


def fit(wanted: Plan, world: int, most_blocks: int, fixed: Mapping[str, Override]) -> Plan:
    """Give up CTAs before lanes, and slot size before lanes. What is `fixed` fits or raises."""

    def refuse(limit: str, *settings: str) -> ValueError:
        causes = " and ".join(str(fixed[name]) for name in settings if name in fixed)
        return ValueError(f"{causes} cannot fit {wanted.kernel} at {world} ranks: {limit}")

    lanes, ctas, slot_bytes = wanted.lanes, wanted.ctas_per_lane, wanted.slot_bytes
    if "ctas_per_lane" not in fixed:
        ctas = max(1, min(ctas, most_blocks // lanes))
    if "lanes" not in fixed:
        lanes = max(1, min(lanes, most_blocks // ctas))
    if lanes * ctas > most_blocks:
        limit = f"blocks that wait on each other must be resident together, {most_blocks} per rank"
        raise refuse(limit, "lanes", "ctas_per_lane")

    room = slot_room(world)
    ring_per_lane = KERNELS[wanted.kernel].ring_per_lane
    rings = lanes if ring_per_lane else 1
    if rings * slot_bytes > room and "slot_bytes" not in fixed:
        largest = max(SLOT_UNIT, 1 << (room // rings).bit_length() - 1)
        floor = SLOT_UNIT if "lanes" in fixed else min(slot_bytes, SMALLEST_GOOD_SLOT)
        slot_bytes = max(largest, floor)
    if rings * slot_bytes > room and ring_per_lane and "lanes" not in fixed:
        lanes = rings = max(1, room // slot_bytes)
    if rings * slot_bytes > room:
        limit = f"lanes times slot size may be at most {format_size(room // KiB * KiB)}"
        raise refuse(limit, "lanes", "slot_bytes")

    fitted = replace(wanted, lanes=lanes, ctas_per_lane=ctas, slot_bytes=slot_bytes)
    if fitted == wanted:
        return wanted
    asked = str(replace(wanted, reason="")).removeprefix(f"{wanted.kernel}, ")
    return replace(fitted, reason=f"{wanted.reason}; cut to fit from {asked}")
