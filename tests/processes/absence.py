"""A rank that is alive but does not take its part never hangs the others."""

import os
import signal
import threading

import numpy as np
import pytest

import yali_numba as yali
from processes.common import assert_a_barrier_waits, held, on_gpu, prepared, raises_soon, short_comm
from yali_numba.engine import startup

from support.calls import run_case


def good_calls_then_one_timeout(comm, me, last_rank_does, told="kept"):
    """Ten good calls; then the last rank drops out, with a thousand queued on the others."""
    call = prepared(me, comm, 100)
    for _ in range(10):
        call.call()
    comm.sync()
    call.verify()
    me.barrier()
    if me.is_last:
        return last_rank_does()
    with raises_soon(yali.CommTimeout, f"rank {me.world - 1} {told}"):
        for _ in range(1000):
            call.call()
        if on_gpu(me):
            import torch

            torch.cuda.synchronize()
        comm.check()
    with pytest.raises(yali.CommTimeout):
        comm.sync()
    comm.close()
    assert np.isnan(call.outputs()[0]).all()


def a_barrier_waits_for_a_late_rank(me):
    comm = me.comm()
    comm.barrier()
    comm.sync()
    assert_a_barrier_waits(me, comm)


def an_absent_rank_costs_one_timeout(me):
    good_calls_then_one_timeout(short_comm(me), me, me.wait_for_others)


def a_rank_that_fails_in_set_up_takes_the_others_with_it(me):
    def run_out(*arguments):
        raise MemoryError("no room")

    me.comm().close()
    before = held()
    with pytest.MonkeyPatch.context() as patch:
        if me.is_last:
            patch.setattr(startup, "Chooser", run_out)  # by when all is allocated and shared
        told = f"rank {me.world - 1} failed: MemoryError: no room"
        with raises_soon(*(MemoryError, "no room") if me.is_last else (yali.YaliError, told)):
            me.comm()
    after = held()
    assert after[0] <= before[0] and after[1] <= before[1]
    run_case(me.comm(), me.device, 50)


def abort_from_another_thread_ends_every_wait(me):
    for waits_in_a_call in (True, False):
        comm = me.comm()
        call = prepared(me, comm, 100)
        if me.rank == 0:
            threading.Timer(0.2, comm.abort).start()
        if not me.is_last:
            with raises_soon(yali.YaliError, "aborted by rank 0"):
                call.call() if waits_in_a_call else comm.empty(1, "float32")
                comm.sync()
        me.barrier()
        with pytest.raises(yali.YaliError, match="aborted by rank 0"):
            comm.check()


def ctrl_c_returns_at_once_and_tells_the_peers(me):
    comm = me.comm()
    call = prepared(me, comm, 100)
    if me.rank == 0:
        with raises_soon(KeyboardInterrupt, None):
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
            call.call()
            comm.sync()
    me.barrier()
    with raises_soon(yali.YaliError, "aborted by rank 0"):
        call.call()
        comm.sync()
