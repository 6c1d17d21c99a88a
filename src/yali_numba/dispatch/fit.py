"""What can run: shrink a wish until it fits the GPU and the workspace."""

from collections.abc import Mapping
from dataclasses import replace

from ..kernels.layout import MAX_LANES, RING_BYTES, RING_SLOTS, SLOT_UNIT
from ..sizes import KiB, format_size
from .overrides import Override
from .plan import Plan

# Below this, a slot costs more in signalling than it carries, so lanes give way instead.
SMALLEST_GOOD_SLOT = 16 * KiB


def _slot_room(world: int) -> int:
    """The workspace's limit on lanes times slot size."""
    return RING_BYTES // (RING_SLOTS * max(1, world - 1))


def ring_lanes(plan: Plan, world: int) -> int:
    """How many of a plan's blocks have rings. Flash may have more blocks than that."""
    if not plan.slot_bytes:
        return 0
    return min(plan.lanes * plan.ctas_per_lane, MAX_LANES, _slot_room(world) // plan.slot_bytes)


def fit(wish: Plan, world: int, most_blocks: int, fixed: Mapping[str, Override]) -> Plan:
    """Give up CTAs before lanes, and slot size before lanes. What is `fixed` fits or raises."""

    def refuse(limit: str, *settings: str) -> ValueError:
        causes = " and ".join(str(fixed[name]) for name in settings if name in fixed)
        return ValueError(f"{causes} cannot fit {wish.kernel} at {world} ranks: {limit}")

    lanes, ctas, slot_bytes = wish.lanes, wish.ctas_per_lane, wish.slot_bytes
    if "ctas_per_lane" not in fixed:
        ctas = max(1, min(ctas, most_blocks // lanes))
    if "lanes" not in fixed:
        lanes = max(1, min(lanes, most_blocks // ctas))
    if lanes * ctas > most_blocks:
        limit = f"blocks that wait on each other must be resident together, {most_blocks} per rank"
        raise refuse(limit, "lanes", "ctas_per_lane")

    room = _slot_room(world)
    # Flash stages through as many rings as there is room for, so it needs only one.
    rings = lanes if wish.kernel == "stream" else 1
    if rings * slot_bytes > room and "slot_bytes" not in fixed:
        largest = max(SLOT_UNIT, 1 << (room // rings).bit_length() - 1)
        floor = SLOT_UNIT if "lanes" in fixed else min(slot_bytes, SMALLEST_GOOD_SLOT)
        slot_bytes = max(largest, floor)
    if rings * slot_bytes > room and wish.kernel == "stream" and "lanes" not in fixed:
        lanes = rings = max(1, room // slot_bytes)
    if rings * slot_bytes > room:
        limit = f"lanes times slot size may be at most {format_size(room // KiB * KiB)}"
        raise refuse(limit, "lanes", "slot_bytes")

    fitted = replace(wish, lanes=lanes, ctas_per_lane=ctas, slot_bytes=slot_bytes)
    if fitted == wish:
        return wish
    asked = str(replace(wish, reason="")).removeprefix(f"{wish.kernel}, ")
    return replace(fitted, reason=f"{wish.reason}; cut to fit from {asked}")
