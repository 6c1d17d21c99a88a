"""Green contexts: parts of a GPU, whose streams run kernels on only some of its multiprocessors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..runtime.launch import Launch
from .blocks import Capacity, resident_blocks
from .device import Gpu
from .driver import checked, cu

_FIRST_DRIVER = 12040


class Room(NamedTuple):
    """A green context, and how many of a call's ranks launch in it."""

    capacity: Capacity
    ranks: int

    def grids_of(self, launch: Launch) -> int:
        """How many such launches of each rank it holds at once. Raises unless that is one or more.

        Blocks wait for their peers' blocks, so one that cannot start would hold up the call.
        """
        world, blocks = launch.message.world, launch.blocks(launch.variant.threads)
        room = resident_blocks(self.capacity, launch.kernel, world) // self.ranks
        if blocks > room and world > 1:
            raise ValueError(
                f"{launch} takes {blocks} blocks of {launch.plan.kernel} at once, and the stream's "
                f"green context of {self.capacity.multiprocessors} multiprocessors holds {room} "
                "for each rank; give it more multiprocessors, or on every rank pass a plan with "
                "fewer lanes or ctas_per_lane"
            )
        return room // blocks


def _green_context_of(handle: int) -> Any:
    """The one that a stream belongs to, or None. A default stream is the current context's."""
    if checked(cu.cuDriverGetVersion()) < _FIRST_DRIVER:
        return None
    green = checked(cu.cuStreamGetGreenCtx(handle), "looking at a stream")
    return green if int(green) else None


def is_green_on(gpu: Gpu, context: Any) -> bool:
    """If so, it has the memory and the kernels of that GPU's primary context."""
    checked(cu.cuCtxPushCurrent(context))
    try:
        return (
            int(checked(cu.cuCtxGetDevice())) == int(gpu.handle)
            and _green_context_of(0) is not None
        )
    finally:
        cu.cuCtxPopCurrent()


def rooms_of(gpus: Sequence[Gpu], handles: Sequence[int]) -> list[Room | None]:
    """For each rank's stream: None if it has the whole GPU."""
    greens = []
    for gpu, handle in zip(gpus, handles, strict=True):
        with gpu.current():
            greens.append(_green_context_of(handle))
    numbers = [int(green) for green in greens if green is not None]
    return [
        None if green is None else Room(_capacity_of(gpu, green), numbers.count(int(green)))
        for gpu, green in zip(gpus, greens, strict=True)
    ]


def _capacity_of(gpu: Gpu, green: Any) -> Capacity:
    kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    resource = checked(cu.cuGreenCtxGetDevResource(green, kind), "looking at a green context")
    return gpu.capacity._replace(multiprocessors=resource.sm.smCount)
