"""Within one process, a rank that stalls or an abort ends in an error and never in a hang."""

import itertools
import os
import signal
import threading
import time
from contextlib import closing
from unittest import mock

import numpy as np
import pytest

import yali_numba as yali
from yali_numba.buffers.arrays import describe
from yali_numba.engine.internals import Internals
from yali_numba.protocol.layout import TICKET

from support.calls import Case, Prepared, run_case
from support.internals import launch_of
from support.reference import KERNELS


def emulate_only(comm, call, ranks, times=1):
    """Launch a call on some ranks alone, as if the others' streams were stuck."""
    inside, first = Internals(comm), call.sends[0]
    launch = launch_of(comm, "allreduce", first.dtype, first.nbytes, "sum", 0, call.plan())
    for rank in list(ranks) * times:
        inside.runtime.enqueue(launch, rank, describe(call.sends[rank]), describe(call.recvs[rank]))
    inside.runtime.scheduler.run()


@pytest.mark.parametrize("kernel", KERNELS)
def test_an_absent_rank_costs_one_timeout_on_the_emulator(kernel):
    with yali.Comm(["cpu"] * 3, timeout=100) as comm:
        call = Prepared(comm, "cpu", Case(50, plan={"kernel": kernel, "lanes": 1}))
        emulate_only(comm, call, [0, 2], times=100)
        assert Internals(comm).runtime.scheduler.clock_ns < 200e9
        for use in comm.check, comm.sync, call.call:
            with pytest.raises(
                yali.CommTimeout, match=r"^rank 1 kept rank 0 and rank 2 wait"
            ) as raised:
                use()
            assert raised.value.ranks == (1,)
        first, _, last = call.outputs()
        assert np.isnan(first).all() and np.isnan(last).all()


def test_a_rank_that_comes_too_late_leaves_its_peers_arrays_alone():
    with yali.Comm(["cpu"] * 2) as comm:
        call = Prepared(comm, "cpu", Case(500, plan={"kernel": "flash"}, places=[(0, 0, True)]))
        emulate_only(comm, call, [0])
        call.recvs[0][:] = 7  # The caller has it back.
        emulate_only(comm, call, [1])
        assert (call.recvs[0] == 7).all()
        with pytest.raises(yali.CommTimeout, match=r"^rank 1 kept rank 0"):
            comm.check()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kernel", ["push", "push2", "packet"])
def test_data_that_came_with_another_header_never_stays_in_recv(kernel, seed):
    """These kernels reduce what arrives without waiting for the headers."""
    with yali.Comm(["cpu"] * 2, seed=seed) as comm:
        inside, arrays = Internals(comm), [np.ones(64, "f4") for _ in range(2)]
        plan = comm.plan(64, "f4", kernel=kernel)
        for rank, op in enumerate(["sum", "max"]):
            launch = launch_of(comm, "allreduce", "f4", 256, op, 0, plan)
            inside.runtime.enqueue(launch, rank, *[describe(arrays[rank])] * 2)
        inside.runtime.scheduler.run()
        with pytest.raises(yali.RankMismatch, match="same op"):
            comm.check()
    assert np.isnan(arrays).all()


@pytest.mark.parametrize("one_label", [False, True])
@pytest.mark.parametrize("kernel", KERNELS)
def test_two_calls_that_run_at_once_end_in_an_error_that_says_so(kernel, one_label):
    """Two copies of one graph have the same labels."""
    for seed in range(4):
        with yali.Comm(["cpu"] * 2, seed=seed) as comm:
            inside = Internals(comm)
            if one_label:
                inside.runtime._labels = itertools.repeat(2)
            plan = comm.plan(64, "f4", kernel=kernel, lanes=2)
            launch = launch_of(comm, "allreduce", "f4", 256, "sum", 0, plan)
            for stream, rank in itertools.product((0, 1), (0, 1)):
                array = describe(np.full(64, 100**stream * (1 + rank), "f4"))
                inside.runtime.enqueue(launch, rank, array, array, stream=stream)
            inside.runtime.scheduler.run()
            with pytest.raises(yali.YaliError, match="ran at once"):
                comm.check()


def test_a_launch_whose_blocks_start_one_by_one_keeps_its_turn():
    """Between them none of its blocks is running, and another launch comes then."""
    with yali.Comm(["cpu"]) as comm:
        inside, array = Internals(comm), describe(np.ones(4, "f4"))
        launch = launch_of(comm, "allreduce", "f4", 16, "sum", 0, comm.plan(4, "f4", kernel="push"))
        enqueue = inside.runtime.scheduler.enqueue

        def without_the_last_block(rank, grid):
            body = lambda: inside.runtime.scheduler.thread.block.index or grid.body()  # noqa: E731
            enqueue(rank, grid._replace(body=body))

        with mock.patch.object(inside.runtime.scheduler, "enqueue", without_the_last_block):
            inside.runtime.enqueue(launch, 0, array, array)
        with pytest.raises(yali.YaliError, match="two calls of rank 0 ran at once"):
            comm.allreduce(np.ones(4, "f4"))


def test_a_block_does_not_wait_for_ever_for_tickets_that_never_come():
    with yali.Comm(["cpu"] * 2, timeout=1) as comm:
        np.frombuffer(Internals(comm).runtime.states[0].view, np.int64)[TICKET // 8] += 7
        emulate_only(comm, Prepared(comm, "cpu", Case(5, plan={"kernel": "push"})), [0])
        with pytest.raises(yali.CommTimeout):
            comm.check()


def test_abort_fails_the_comm_for_good(device):
    with yali.Comm([device] * 2) as comm:
        call = Prepared(comm, device, Case(50))
        comm.abort()
        for use in comm.check, comm.sync, call.call:
            with pytest.raises(yali.YaliError, match="aborted"):
                use()


def test_close_releases_everything_and_then_raises_a_failure_that_nobody_saw():
    with (
        pytest.raises(yali.CommTimeout, match="rank 1 kept rank 0"),
        yali.Comm(["cpu"] * 2) as comm,
    ):
        emulate_only(comm, Prepared(comm, "cpu", Case(5)), [0])
    assert not hasattr(Internals(comm).runtime, "workspaces")
    comm.close()


@pytest.mark.parametrize("how", ["with", "finally"])
def test_such_a_failure_does_not_take_the_place_of_another_exception(how, caplog):
    comm = yali.Comm(["cpu"] * 2)
    with pytest.raises(KeyError), comm if how == "with" else closing(comm):
        emulate_only(comm, Prepared(comm, "cpu", Case(5)), [0])
        raise KeyError
    assert "rank 1 kept rank 0 waiting" in caplog.text


@pytest.fixture
def stuck():
    """Two streams, of which the second runs nothing until `release` is called."""
    import torch

    from yali_numba.gpu.driver import checked, cu

    gate = torch.zeros(1, dtype=torch.int32).pin_memory()
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]

    class Stuck:
        def __init__(self):
            self.streams = streams

        def hold(self):
            torch.cuda.synchronize()
            checked(cu.cuStreamWaitValue32(streams[1].cuda_stream, gate.data_ptr(), 1, 0))

        def release(self):
            gate.fill_(1)

    backstop = threading.Timer(20, gate.fill_, [1])
    backstop.start()
    yield Stuck()
    gate.fill_(1)
    backstop.cancel()
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_stuck_rank_costs_one_timeout_on_the_gpu(stuck, kernel):
    with yali.Comm([0, 0], timeout=0.5) as comm:
        comm.warmup()
        call = Prepared(comm, 0, Case(5000, plan={"kernel": kernel}))
        stuck.hold()
        start = time.monotonic()
        for _ in range(200):
            call.call(stream=stuck.streams)
        stuck.streams[0].synchronize()
        assert time.monotonic() - start < 15  # 200 timeouts would take 100 s.
        stuck.release()
        with pytest.raises(yali.CommTimeout, match=r"^rank 1 kept rank 0 waiting"):
            comm.sync()
        assert all(np.isnan(values).all() for values in call.outputs())
    with yali.Comm([0, 0]) as comm:
        run_case(comm, 0, 5000)


@pytest.mark.gpu
def test_ctrl_c_ends_sync_and_the_waiting_kernels(stuck):
    with yali.Comm([0, 0]) as comm:
        comm.warmup()
        call = Prepared(comm, 0, Case(5000))
        stuck.hold()
        call.call(stream=stuck.streams)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            comm.sync()
        stuck.streams[0].synchronize()
        assert not stuck.streams[1].query()
        stuck.release()
        with pytest.raises(yali.YaliError, match="aborted"):
            comm.sync()
