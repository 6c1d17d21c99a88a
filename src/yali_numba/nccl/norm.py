"""allreduce_rmsnorm over NCCL: its all-reduce, and then our kernel as a lone rank runs it.

NCCL's call is the same whether or not a rank wants fp8, so ranks may differ in that.
"""

from dataclasses import replace
from typing import Any

from ..buffers.arrays import Arrays
from ..dispatch.plan import Plan
from ..kernels import LOCAL_NORM
from ..protocol.layout import MAX_LANES, SLOT_UNIT
from ..runtime.base import Runtime
from ..runtime.launch import Launch, Launcher

# Its blocks wait for nobody, so they need not fit the Comm's share of the GPU.
_PLAN = Plan(kernel=LOCAL_NORM, lanes=MAX_LANES, ctas_per_lane=1, slot_bytes=SLOT_UNIT)


class SumThenNorm:
    def __init__(self, launch: Launch, sum_rows: Launcher, runtime: Runtime) -> None:
        self._sum_rows, self._runtime = sum_rows, runtime
        # Now: if it does not compile, nothing has been sent yet.
        alone = launch.message._replace(world=1)
        self._norm = runtime.prepare(launch._replace(message=alone, plan=_PLAN))

    def __call__(self, arrays: Arrays, stream: Any) -> None:
        sends, outs = arrays[:2]
        targets = [out.address for out in outs]
        if outs[0].dtype is not sends[0].dtype:  # An fp8 output has no room for the sum.
            targets = self._runtime.scratch.addresses(sends[0].nbytes)
        sums = [replace(send, address=at) for send, at in zip(sends, targets, strict=True)]
        self._sum_rows((sends, sums), stream)
        try:
            self._norm((sums, *arrays[1:]), stream)
        except BaseException:
            self._runtime.board.abort()  # The call is half made.
            raise
