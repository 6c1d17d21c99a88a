"""A rank's process ends. These need fresh processes, and no launcher that kills the survivors."""

import multiprocessing
import os
import socket
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

import yali_numba as yali
from processes.absence import good_calls_then_one_timeout
from processes.common import (
    adopt,
    on_gpu,
    prepared,
    put,
    raises_soon,
    terms,
    wait_until_gone,
)
from yali_numba.engine import engine, startup


def a_rank_that_exits_without_close_is_named(me):
    good_calls_then_one_timeout(me.comm(), me, me.leave, "has left")


def a_rank_killed_in_mid_message_is_named(me, kernel="stream"):
    comm, count = me.comm(), 4 << 20 if on_gpu(me) else 4000
    array = adopt(me, comm.empty(count, "float32"))  # which peers may go on reading
    array[:] = 0
    plan = comm.plan(count, "float32", kernel=kernel)
    comm.warmup()
    me.barrier()
    if me.is_last:
        threading.Timer(0.3, me.die).start()
    with raises_soon(yali.CommTimeout, f"rank {me.world - 1} is gone"):
        while True:
            comm.allreduce(array, plan=plan)
    comm.close()
    assert (put(me, terms(0, 9)) * 2).tolist() == (terms(0, 9) * 2).tolist()


def _die_or_name_the_dead(me, wait):
    """The others' timeout is far longer than their patience."""
    me.barrier()
    if me.is_last:
        time.sleep(0.2)  # until the others are waiting
        me.die()
    with raises_soon(yali.CommTimeout, f"rank {me.world - 1}") as caught:
        wait()
    assert caught.value.ranks == (me.world - 1,)


def a_killed_rank_is_named_at_once(me, graph=False):
    comm, array = me.comm(), put(me, terms(me.rank, 100))
    comm.allreduce(array)
    comm.sync()
    call, synchronize = lambda: comm.allreduce(array), lambda: None
    if on_gpu(me):
        import torch

        synchronize = torch.cuda.synchronize
        if graph:
            with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
                call()
            call = captured.replay

    def wait():
        call()
        synchronize()
        comm.check()

    _die_or_name_the_dead(me, wait)


def a_child_that_outlives_a_killed_rank_does_not_hide_its_death(me):
    comm = me.comm()
    if me.is_last and not os.fork():
        me.wait_for_others()
        os._exit(0)
    _die_or_name_the_dead(me, lambda: comm.allreduce(terms(0, 9)))


def a_rank_killed_while_others_share_an_array_is_named_by_all(me):
    comm = me.comm()
    _die_or_name_the_dead(
        me, lambda: comm.allreduce(terms(0, 9)) if me.rank else comm.empty(9, "float32")
    )


def the_torch_backend_names_a_killed_rank_at_once(me):
    import torch
    import torch.distributed as dist

    import yali_numba.torch  # noqa: F401

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YALI_TORCH_CPU", "emulator")
        group, array = dist.new_group(backend="yali"), torch.ones(4, device=me.device)

    def wait():
        dist.all_reduce(array, group=group)
        dist.barrier(group)

    wait()
    _die_or_name_the_dead(me, wait)


def a_rank_that_closed_in_good_order_is_no_failure(me):
    comm = me.comm()
    comm.allreduce(put(me, terms(0, 9)))
    wait_until_gone(me, [me.world - 1], lambda: (comm.close(), me.die()))
    comm.sync()


def a_multiprocessing_worker_is_a_failure_only_if_it_fails(me):
    """Such a worker ends without running what atexit holds."""

    def work(status):
        comm = me.comm()
        comm.allreduce(terms(0, 9))
        wait_until_gone(me, [me.world - 1], lambda: sys.exit(status))
        with raises_soon(yali.CommTimeout, "is gone") if status else nullcontext():
            comm.check()

    # Later Pythons may not tell a worker's finalizers how it ended.
    for status in (0, 3) if sys.version_info < (3, 12) else (0,):
        worker = multiprocessing.get_context("fork").Process(target=work, args=[status])
        worker.start()
        worker.join()
        assert worker.exitcode == status * me.is_last
        me._turn += 2  # past the workers' meetings
        me.barrier()


def a_rank_killed_in_set_up_is_named_at_once(me):
    if me.is_last:
        startup.Chooser = lambda *arguments: me.die()
    with raises_soon(yali.CommTimeout, f"rank {me.world - 1} exited"):
        me.comm()


def the_loss_of_torchs_store_in_set_up_is_a_timeout(me):
    import torch.distributed as dist

    dist.destroy_process_group()
    options = {"is_master": me.is_last, "wait_for_workers": False}
    listener = socket.create_server(("127.0.0.1", 0))
    port = me.allgather(listener.getsockname()[1])[-1]
    if me.is_last:
        options["master_listen_fd"] = listener.detach()
    store = dist.TCPStore("127.0.0.1", port, **options)
    dist.init_process_group("gloo", store=store, rank=me.rank, world_size=me.world)
    me.barrier()
    if me.is_last:
        me.die()
    with raises_soon(yali.CommTimeout, "store stopped answering"):
        me.comm(meet=False)


def a_rank_that_exits_right_after_its_last_call_leaves_it_whole(me):
    comm = me.comm()
    call = prepared(me, comm, 3000, plan={"kernel": "stream"})
    if me.is_last:
        call.call()
        me.leave()
    time.sleep(0.3)
    call.call()
    comm.sync()
    call.verify()


def a_rank_that_crashes_tells_its_peers(me):
    comm = me.comm()
    call = prepared(me, comm, 100)
    if me.is_last:
        sys.last_value = RuntimeError()  # as Python sets it before leaving with a traceback
        me.leave()
    with raises_soon(yali.YaliError, f"aborted by rank {me.world - 1}"):
        call.call()
        comm.sync()


def a_forked_child_leaves_its_parents_comm_alone(me):
    comm = me.comm()
    call = prepared(me, comm, 100)
    if not (child := os.fork()):
        sys.last_value = RuntimeError()
        engine._close_all()
        os._exit(0)
    os.waitpid(child, 0)
    call.call()
    comm.sync()
    call.verify()


def shared_memory_has_no_name_to_leave_behind(me):
    def shared_files():
        rows = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
        return {row[5] for row in rows if row[1].endswith("s")}

    before = shared_files()
    me.comm().empty(10, "float32")
    added = shared_files() - before
    assert "/memfd:yali (deleted)" in added and all(name.endswith("(deleted)") for name in added)
