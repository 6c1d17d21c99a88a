"""Ways into a Comm for states that its public API takes hours to reach, or never does."""

import numpy as np

from yali_numba.collectives import Message
from yali_numba.engine.internals import Internals
from yali_numba.protocol.dtypes import as_dtype
from yali_numba.protocol.layout import TICKET, TICKETS_PER_CALL


def skip_calls(comm, count):
    """Advance the device's call numbers as if `count` calls had been made."""
    comm.sync()
    runtime = Internals(comm).runtime
    for index, state in enumerate(runtime.states):
        if runtime.synchronous:
            np.frombuffer(state.view, np.int64)[TICKET // 8] += count * TICKETS_PER_CALL
            continue
        from yali_numba.gpu.driver import checked, cu

        ticket = np.zeros(1, np.int64)
        with runtime.gpus[index].current():
            checked(cu.cuMemcpyDtoH(ticket, state + TICKET, 8))
            ticket += count * TICKETS_PER_CALL
            checked(cu.cuMemcpyHtoD(state + TICKET, ticket, 8))
            checked(cu.cuCtxSynchronize())


def launch_of(comm, collective, dtype, nbytes, op=None, root=0, plan=None):
    """What such a call would launch. `nbytes` is the size of the whole array."""
    message = Message(collective, as_dtype(dtype), nbytes, comm.world_size)
    return Internals(comm).calls.launch_for(message, op, root, plan)
