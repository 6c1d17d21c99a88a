"""Ranks in separate processes get the reference's bits."""

import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import yali_numba as yali
from processes.common import held, on_gpu, prepared, put, terms, total
from yali_numba.engine.names import comm_named

from support.calls import Case, run_case, run_cases
from support.gpu import COVERING
from support.internals import skip_calls
from support.reference import KERNELS, kernels_for


def every_kernel_and_collective_is_exact(me):
    comm = me.comm()
    assert (comm.rank, comm.ranks, comm.world_size) == (me.rank, (me.rank,), me.world)
    variants = {row[0]: row[:3] for row in COVERING if row[3] == me.world}
    places = (0, 0, False), (1, 2, True), (3, 0, False)
    for collective, dtype, op in variants.values():
        root = me.world - 1 if collective == "broadcast" else 0
        cases = [
            Case(count, collective, dtype, op, root, {"kernel": kernel}, places, seed)
            for seed, count in enumerate((0, 20_001 if on_gpu(me) else 101))
            for kernel in kernels_for(collective, dtype)
        ]
        run_cases(comm, me.device, cases)
    run_case(comm, me.device, 3_000_001 if on_gpu(me) else 2001)


def the_first_call_may_come_while_a_peer_is_busy(me):
    for turn, kernel in enumerate(KERNELS):
        array = put(me, terms(me.rank, 100, turn))
        comm = me.comm()
        time.sleep(0.1 * (me.rank == turn % me.world))
        comm.allreduce(array, plan=comm.plan(100, "float32", kernel=kernel))
        comm.close()  # The fast ranks are gone before the slow one has finished.
        assert array.tolist() == total(me.world, 100, turn)


def subgroups_work_beside_the_whole(me):
    partition = [list(range(0, me.world, 2)), list(range(1, me.world, 2))]
    if on_gpu(me) and me.world == 2:
        partition = [[0, 1]]
    whole, part = me.comm(), me.comm(me.subgroup(partition))
    assert part.rank == me.rank // len(partition)
    dtype, op = next(row[1:3] for row in COVERING if row[3] == part.world_size)
    for seed in range(2):
        run_case(
            part, me.device, 300, dtype=dtype, op=op, seed=10 * seed + me.rank % len(partition)
        )
        run_case(whole, me.device, 300, seed=seed)


def a_comms_name_means_the_same_ranks_in_every_process(me):
    """A saved graph holds that name. Here rank 0 has made more Comms than the others."""
    if me.rank == 0:
        yali.Comm(["cpu"]).close()
    whole, part = me.comm(), me.comm(me.subgroup([[0], list(range(1, me.world))]))
    assert me.allgather(whole._name) == [whole._name] * me.world
    for rank, name in enumerate(me.allgather(part._name)):
        if (rank == 0) == (me.rank == 0):
            assert comm_named(name) is part
        else:
            with pytest.raises(yali.CommClosed, match="never made in this process"):
                comm_named(name)


def two_comms_run_from_two_threads(me):
    def work(comm, arrays, stream):
        for array in arrays:
            comm.allreduce(array, stream=stream)
        comm.sync()

    comms, streams = [me.comm(), me.comm()], [None, None]
    comms[0].warmup()
    results = [[put(me, terms(me.rank, 200, turn + s)) for s in range(3)] for turn in (0, 10)]
    if on_gpu(me):
        import torch

        streams = [torch.cuda.Stream(), torch.cuda.Stream()]
        torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, comms, results, streams))
    for turn, arrays in zip((0, 10), results, strict=True):
        assert [a.tolist() for a in arrays] == [total(me.world, 200, turn + s) for s in range(3)]


def a_call_refused_on_one_rank_counts_as_not_made(me):
    comm = me.comm()
    call = prepared(me, comm, 100)
    if me.is_last:
        with pytest.raises(ValueError, match=f"send of rank {me.rank} is not C-contiguous"):
            comm.allreduce(call.sends[0][::2])
    call.call()
    comm.sync()
    call.verify()


def call_numbers_cross_a_boundary(me):
    for calls in (2**31 - 2, 2**32 - 3):
        comm = me.comm()  # A jump must not bring back the tag of a header that is still there.
        skip_calls(comm, calls)
        me.barrier()
        run_cases(comm, me.device, [Case(99, plan={"kernel": k}, seed=calls) for k in KERNELS])


def many_comms_leak_nothing(me):
    def cycle():
        with me.comm(meet=False) as comm:
            comm.empty(10, "float32")
        return comm

    comm = cycle()
    comm.close()
    with pytest.raises(yali.CommClosed):
        comm.allreduce(put(me, terms(0, 1)))
    cycle()
    before = held()
    for _ in range(10 if on_gpu(me) else 100):
        cycle()
    after = held()
    assert after[0] <= before[0] and after[1] <= before[1]


def many_comms_are_open_beyond_the_soft_limit_on_descriptors(me):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 30, most))
    comms = [me.comm() for _ in range(8)]
    comms[-1].barrier()
    comms[-1].sync()
