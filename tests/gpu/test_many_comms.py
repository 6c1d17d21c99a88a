"""Calls of several Comms, in flight on one GPU, while a rank of each is late."""

from contextlib import ExitStack

import pytest

import yali_numba as yali

from support.calls import Case
from support.hybrid import check_exactly
from support.scripts import run_python

pytestmark = pytest.mark.gpu

# In a process of its own, where no other Comm is open and each stream has a hardware queue: ranks
# that share one start in turn, which would hide a deadlock.
_SCRIPT = """
import torch
import yali_numba as yali
from yali_numba.engine.internals import Internals
from yali_numba.collectives import Message
from yali_numba.protocol.dtypes import as_dtype
from yali_numba.kernels import kernels_for

world, dtype = {world}, as_dtype("float32")
comms = [yali.Comm([0] * world, timeout=3) for _ in range({count})]
comms[0].warmup()
streams = [[torch.cuda.Stream() for _ in range(world)] for _ in comms]
kernels = kernels_for("allreduce", dtype)
ramp = torch.arange(1 << 20, dtype=torch.float32, device="cuda") % 1000


def largest_plan(comm, kernel):
    count = min(len(ramp), kernel.capacity(Message("allreduce", dtype, 0, world)) // 4)
    blocks = Internals(comm).runtime.most_blocks[kernel.name] - kernel.header_blocks
    grid = dict(lanes=min(blocks, 128))
    if "ctas_per_lane" in kernel.settings:
        grid = dict(lanes=1, ctas_per_lane=blocks)
    return count, comm.plan(count, "float32", kernel=kernel.name, **grid)


for first in kernels:
    for rest in kernels:
        calls = []
        for index, comm in enumerate(comms):
            count, plan = largest_plan(comm, rest if index else first)
            calls.append(([ramp[:count] + index + rank for rank in range(world)], plan))
        torch.cuda.synchronize()
        # The later Comms' ranks meet the first one's waiting blocks, and its late rank meets all.
        for index, ours in enumerate(streams):
            with torch.cuda.stream(ours[0]):
                torch.cuda._sleep(20_000_000 if index else 40_000_000)
        for comm, (arrays, plan), ours in zip(comms, calls, streams):
            comm.allreduce(arrays, stream=ours, plan=plan)
        for comm in comms:
            comm.sync()
        for index, (arrays, _) in enumerate(calls):
            wanted = sum(ramp[: len(arrays[0])] + index + rank for rank in range(world))
            assert all(torch.equal(array, wanted) for array in arrays), (first.name, rest.name)
"""


@pytest.mark.parametrize(("count", "world"), [(3, 8), (6, 4), (6, 2)])
def test_full_size_grids_of_any_two_kernels_do_not_deadlock(count, world):
    run_python(_SCRIPT.format(count=count, world=world), CUDA_DEVICE_MAX_CONNECTIONS="32")


def test_64_comms_are_open_and_all_work():
    with ExitStack() as undo:
        comms = [undo.enter_context(yali.Comm([0, 0], timeout=20)) for _ in range(64)]
        for comm in comms:
            check_exactly(comm, 0, Case(300_000))
