"""Trying peer access before relying on it. Some drivers claim it, and then writes never arrive.

One small flash call in place has every rank write flags to, read from and write to every other.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ..buffers.arrays import Buffer
from ..collectives import Message
from ..dispatch.plan import Plan
from ..errors import YaliError
from ..group.base import Group, barrier, together
from ..protocol.dtypes import as_dtype
from ..protocol.layout import LINE, SLOT_UNIT
from ..runtime.board import Board
from ..runtime.launch import Launch
from . import memory
from .device import Gpu

PROBE_SECONDS = 3.0
DTYPE = as_dtype("float32")  # the kernel that most programs compile anyway


def probe_launch(world: int) -> Launch:
    plan = Plan(kernel="flash", lanes=1, ctas_per_lane=1, slot_bytes=SLOT_UNIT)
    return Launch(Message("allreduce", DTYPE, world * LINE, world), "sum", 0, plan)


def probe(
    group: Group,
    board: Board,
    arrays: Sequence[tuple[Gpu, Buffer, int]],
    call: Callable[[], None],
    wait: Callable[[], None],
) -> None:
    """Collective: raise on every rank unless the call is right on all.

    `arrays` has each driven rank's GPU, shared array and stream.
    """
    pattern = np.arange(1, arrays[0][1].count + 1, dtype=DTYPE.numpy)
    for local_rank, (gpu, buffer, stream) in zip(group.local_ranks, arrays, strict=True):
        memory.upload(gpu, buffer.address, (pattern * 2**local_rank).tobytes(), stream)
    wanted = (pattern * (2**group.world_size - 1)).tobytes()
    # The call's short timeout must not count a peer's compiling.
    barrier(group, "probe")

    def try_it() -> None:
        call()
        wait()
        if board.alarmed:
            raise YaliError(f"in a probe, flags between GPUs did not arrive in {PROBE_SECONDS:g} s")
        for rank, (gpu, buffer, stream) in zip(group.ranks, arrays, strict=True):
            if memory.download(gpu, buffer.address, buffer.nbytes, stream) != wanted:
                raise YaliError(f"in a probe, rank {rank} got wrong data from other GPUs")

    together(group, "probed", try_it)
