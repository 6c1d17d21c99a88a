"""Our use of NCCL: against a mock with nccl4py 0.7's signatures, and on a GPU against NCCL."""

import enum
import os
import sys
import threading
import time
import weakref
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import yali_numba as yali
from yali_numba.buffers.arrays import describe
from yali_numba.collectives import COLLECTIVES
from yali_numba.group.base import LocalGroup
from yali_numba.nccl.library import Team, TeamCall
from yali_numba.runtime.board import Board

from support import reference
from support.calls import Case
from support.hybrid import (
    STAGE_KERNELS,
    assert_all_passed,
    check_exactly,
    each_process_is_a_host_to_nccl,
    exact_values,
    on_hosts,
    prepare_exactly,
)
from support.launch import launch
from support.norm import FP8, OUTPUTS, NormCase, run_norms
from support.producers import Named, slow_copier
from support.standin import stand_in

nccl = pytest.importorskip("yali_numba.nccl.gpu", reason="needs cuda-bindings")

WHOLE = Team("whole", (0, 1))
NCCL = {"kernel": "nccl"}


class Bindings:
    """nccl.bindings.nccl. Communicators are (rank, size), and calls are only recorded."""

    DataType = enum.IntEnum(
        "DataType",
        "Int8 Uint8 Int32 Uint32 Int64 Uint64 Float16 Float32 Float64 Bfloat16",
        start=0,
    )
    RedOp = enum.IntEnum("RedOp", "Sum Prod Max Min Avg", start=0)

    class NCCLError(Exception):
        pass

    def __init__(self):
        self.calls, self.ended, self.status = [], [], 0

    def get_version(self):
        return 22809

    def get_unique_id(self):
        return bytes(range(128))

    def comm_init_rank_scalable(self, nranks, myrank, n_id, comm_ids, config):
        assert (n_id, comm_ids, config) == (1, self.get_unique_id(), 0)
        return myrank, nranks

    def group_start(self):
        self.calls.append("start")

    def group_end(self):
        self.calls.append("end")

    def all_reduce(self, sendbuff, recvbuff, count, datatype, op, comm, stream):
        self.calls.append(("all_reduce", sendbuff, recvbuff, count, datatype, op, comm, stream))

    def reduce_scatter(self, sendbuff, recvbuff, recvcount, datatype, op, comm, stream):
        data = sendbuff, recvbuff, recvcount, datatype
        self.calls.append(("reduce_scatter", *data, op, comm, stream))

    def all_gather(self, sendbuff, recvbuff, sendcount, datatype, comm, stream):
        self.calls.append(("all_gather", sendbuff, recvbuff, sendcount, datatype, comm, stream))

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, comm, stream):
        self.calls.append(("broadcast", sendbuff, recvbuff, count, datatype, root, comm, stream))

    def send(self, sendbuff, count, datatype, peer, comm, stream):
        self.calls.append(("send", sendbuff, count, datatype, peer, comm[0]))

    def recv(self, recvbuff, count, datatype, peer, comm, stream):
        self.calls.append(("recv", recvbuff, count, datatype, peer, comm[0]))

    def comm_get_async_error(self, comm):
        return self.status

    def get_error_string(self, result):
        return f"result {result}"

    def comm_abort(self, comm):
        self.ended.append(("abort", comm))

    def comm_destroy(self, comm):
        self.ended.append(("destroy", comm))


@pytest.fixture
def bindings(monkeypatch):
    bindings = Bindings()
    monkeypatch.setitem(sys.modules, "nccl.bindings", SimpleNamespace(nccl=bindings))
    monkeypatch.setattr("yali_numba.gpu.queues.is_done", lambda event: True)
    monkeypatch.setattr(nccl, "call_all", list)
    monkeypatch.setattr("yali_numba.gpu.queues.check_stream", lambda *arguments: None)
    return bindings


def connect(timeout=60, share_a_gpu=False):
    from yali_numba.gpu.launch import Placement
    from yali_numba.gpu.queues import Queues
    from yali_numba.gpu.streams import CallOrder

    group = LocalGroup([0, 1])
    gpus = [mock.Mock(current=nullcontext) for _ in range(2)]
    gpus = gpus[:1] * 2 if share_a_gpu else gpus
    orders = [mock.create_autospec(CallOrder, instance=True, gpu=gpu) for gpu in gpus]
    board = Board(group, timeout)
    queues = Queues(group.ranks, [], ExitStack())
    queues.orders, queues._placement = orders, "the last placement"
    queues.find_placement = lambda handles: Placement(handles, handles, [], [], [])
    runtime = SimpleNamespace(gpus=gpus, queues=queues, board=board)
    return nccl.Nccl(group, [WHOLE], runtime), runtime


@pytest.mark.parametrize(
    ("call", "dtype", "counts", "wanted"),
    [
        (("allreduce", "avg", 0), "bfloat16", (6, 6), ("all_reduce", 6, 9, 4)),
        (("allreduce", "min", 0), "int64", (6, 6), ("all_reduce", 6, 4, 3)),
        (("allreduce", "sum", 0), "bool", (6, 6), ("all_reduce", 6, 1, 2)),
        (("allreduce", "sum", 0), "complex64", (6, 6), ("all_reduce", 12, 7, 0)),
        (("reduce_scatter", "max", 0), "float32", (6, 3), ("reduce_scatter", 3, 7, 2)),
        (("allgather", None, 0), "complex64", (3, 6), ("all_gather", 24, 1)),
        (("broadcast", None, 1), "int16", (3, 3), ("broadcast", 6, 1, 1)),
    ],
)
def test_ranks_of_one_process_call_nccl_as_one_group(bindings, call, dtype, counts, wanted):
    library, runtime = connect()
    sends, recvs = ([describe(np.zeros(n, dtype)) for _ in range(2)] for n in counts)
    streams = [1 << 20, 1 << 21]
    library.run(TeamCall(WHOLE, COLLECTIVES[call[0]], *call[1:]), sends, recvs, streams)
    library.close()
    calls = [
        (wanted[0], sends[rank].address, recvs[rank].address, *wanted[1:], (rank, 2), streams[rank])
        for rank in range(2)
    ]
    assert bindings.calls == ["start", *calls, "end"]
    assert sorted(bindings.ended) == [("destroy", (0, 2)), ("destroy", (1, 2))]
    assert runtime.queues._placement is None  # Else our next launch would not wait for this call.
    for order, stream in zip(runtime.queues.orders, streams, strict=True):
        order.before_launch.assert_called_once_with((stream, None))
        order.after_plain_launch.assert_called_once_with((stream, None), True)


def test_an_all_to_all_is_a_send_and_a_recv_for_each_pair_in_one_group(bindings):
    library, _ = connect()
    sends, recvs = ([describe(np.zeros(6, "int16")) for _ in range(2)] for _ in range(2))
    library.run(TeamCall(WHOLE, COLLECTIVES["alltoall"], None, 0), sends, recvs, [1 << 20, 1 << 21])
    library.close()
    calls = [
        (name, buffers[rank].address + 6 * peer, 6, Bindings.DataType.Uint8, peer, rank)
        for rank in range(2)
        for peer in range(2)
        for name, buffers in (("send", sends), ("recv", recvs))
    ]
    assert bindings.calls == ["start", *calls, "end"]


def test_missing_nccl_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "nccl.bindings", None)
    with pytest.raises(yali.YaliError, match=r'pip install "\.\[nccl\]"'):
        connect()


def test_ranks_that_share_a_gpu_in_one_process_need_nccls_variable(bindings):
    with pytest.raises(ValueError, match="share a GPU; set NCCL_MULTI_RANK_GPU_ENABLE=1"):
        connect(share_a_gpu=True)


@pytest.mark.parametrize("hangs", [False, True])
def test_a_failed_or_stuck_set_up_is_rolled_back(bindings, hangs):
    released = threading.Event()

    def join(nranks, myrank, *rest):
        if myrank == 0:
            return myrank, nranks
        released.wait(60 * hangs)
        raise Bindings.NCCLError("InvalidUsage")

    bindings.comm_init_rank_scalable = join
    with pytest.raises(yali.YaliError, match="within 1 s" if hangs else "InvalidUsage"):
        connect(timeout=1 if hangs else 60)
    released.set()
    assert bindings.ended == [("abort", (0, 2))]


@pytest.mark.parametrize(
    ("cause", "message"),
    [("error", "result 6"), ("stall", "did not finish within 1 s"), ("abort", "aborted by")],
)
def test_a_failure_ends_nccls_waits_and_ours(bindings, monkeypatch, cause, message):
    library, runtime = connect(timeout=1 if cause == "stall" else 60)
    monkeypatch.setattr("yali_numba.gpu.queues.is_done", lambda event: False)
    if cause == "error":
        bindings.status = 6
    elif cause == "abort":
        runtime.board.abort()
    library.wait()
    deadline = time.monotonic() + 60
    while len(bindings.ended) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert sorted(bindings.ended) == [("abort", (0, 2)), ("abort", (1, 2))]
    assert runtime.board.alarmed and message in str(runtime.board.failure())
    library.close()
    assert len(bindings.ended) == 2


class Summing(Bindings):
    """Sums float32 for ranks in separate processes, once the stream's earlier kernels have run."""

    def __init__(self, rank, driver):
        super().__init__()
        self.rank, self.driver = rank, driver

    def get_unique_id(self):
        return os.urandom(128)

    def comm_init_rank_scalable(self, nranks, myrank, n_id, comm_ids, config):
        return comm_ids.hex(), myrank, nranks

    def all_reduce(self, sendbuff, recvbuff, count, datatype, op, comm, stream):
        from support.standin.driver import Array

        self.driver.cuStreamSynchronize(stream)
        send, recv = (Array(at, count, "float32").values for at in (sendbuff, recvbuff))
        everyone = self.rank.allgather([*comm, send.tolist()])
        team = [entry for entry in everyone if entry[0] == comm[0]]
        assert [entry[1] for entry in team] == list(range(comm[2]))
        recv[:] = np.sum([entry[3] for entry in team], axis=0)
        self.calls.append((count, len(team)))


def test_a_call_through_nccl_waits_for_its_arrays_and_keeps_them():
    alone = SimpleNamespace(allgather=lambda entry: [entry])
    with stand_in(1) as driver, slow_copier(driver) as copy:
        module = SimpleNamespace(nccl=Summing(alone, driver))
        with mock.patch.dict(sys.modules, {"nccl.bindings": module}), yali.Comm([0]) as comm:
            source, send, recv = (driver.array(0, np.full(8, n, "float32")) for n in (5, 0, 0))
            theirs, plan = driver.stream(0), comm.plan(8, "float32", **NCCL)
            copy(source, send, theirs)
            watcher = weakref.ref(named := Named(send, theirs))
            comm.allreduce(named, recv, stream=driver.stream(0), plan=plan)
            del named
            assert watcher() is not None
            comm.sync()
            assert (recv.values == 5).all() and watcher() is None


def test_a_norm_after_nccl_runs_on_the_calls_stream():
    alone = SimpleNamespace(allgather=lambda entry: [entry])
    with stand_in(1) as driver, slow_copier(driver) as copy:
        module = SimpleNamespace(nccl=Summing(alone, driver))
        with mock.patch.dict(sys.modules, {"nccl.bindings": module}), yali.Comm([0]) as comm:
            source, send, residual, weight = (
                driver.array(0, np.full(8, n, "float32")) for n in (5, 0, -1, 3)
            )
            out, scale = driver.array(0, np.zeros(8, FP8)), driver.array(0, np.float32([0.5]))
            theirs = driver.stream(0)
            copy(source, send, theirs)
            plan = comm.plan(8, "float32", collective="allreduce_rmsnorm", **NCCL)
            comm.allreduce_rmsnorm(
                Named(send, theirs), residual, weight, out, eps=0, scale=scale, plan=plan
            )
            comm.sync()
            assert (residual.values == 4).all() and (out.values == 6).all()


def stages_keep_their_order_across_streams(rank):
    with stand_in(rank.world, alone=False) as driver:
        bindings = Summing(rank, driver)
        with (
            mock.patch.dict(sys.modules, {"nccl.bindings": SimpleNamespace(nccl=bindings)}),
            on_hosts(rank, "abab", device=rank.rank) as comm,
        ):
            x = driver.array(rank.rank, np.arange(35, dtype="float32") + rank.rank)
            first, second = driver.stream(rank.rank), driver.stream(rank.rank)
            # Only the order kept across streams makes NCCL wait for the all-gather before it.
            comm.allreduce(x.part(0, 32), stream=first)
            comm.allreduce(x.part(0, 32), stream=second, plan=comm.plan(32, "float32", **NCCL))
            comm.allreduce(x, stream=first)
            comm.sync()
            assert x.values.tolist() == [(4 * i + 6) * (16 if i < 32 else 1) for i in range(35)]
        rank.barrier()
    calls = [call for call in bindings.calls if call not in ("start", "end")]
    assert calls == [(16, 2), (32, 4), (16, 2), (3, 4)]
    assert [ending for ending, _ in bindings.ended] == ["destroy"] * 2


def nccl_missing_on_one_rank_raises_on_all_and_leaves_nothing(rank):
    with stand_in(rank.world, alone=False) as driver:
        module = None if rank.is_last else SimpleNamespace(nccl=Summing(rank, driver))
        with (
            mock.patch.dict(sys.modules, {"nccl.bindings": module}),
            pytest.raises(yali.YaliError, match=r'pip install "\.\[nccl\]"'),
        ):
            on_hosts(rank, "aabb", device=rank.rank)
        assert not driver.held()


def test_two_machines_of_stand_in_gpus(tmp_path):
    scenarios = [
        stages_keep_their_order_across_streams,
        nccl_missing_on_one_rank_raises_on_all_and_leaves_nothing,
    ]
    assert_all_passed(launch("mpiexec", 4, scenarios, tmp_path))


@pytest.mark.gpu
def test_a_comm_that_shares_a_gpu_refuses_nccl_and_still_works():
    with yali.Comm([0, 0], timeout=20) as comm:
        with pytest.raises(ValueError, match="NCCL refuses ranks that share a GPU"):
            check_exactly(comm, 0, Case(100, plan=NCCL))
        check_exactly(comm, 0, Case(100))


def check_streams_and_graphs(comm, count):
    """The second call reads the first's result. If it overtook that slow call, it would read 0."""
    import torch

    world, ramp = comm.world_size, torch.arange(count, device=0) % 7
    x, streams = (ramp + comm.rank).float(), [torch.cuda.Stream() for _ in range(2)]
    total = world * ramp + sum(range(world))
    plans = {"ours": None, "nccl": comm.plan(count, "float32", **NCCL)}
    # The first use of a kernel waits for those that are running, which would hide a wrong order.
    torch.cuda._sleep(1)
    for plan in plans.values():
        comm.allreduce(x.clone(), plan=plan)
    for first, second in ("ours", "ours"), ("ours", "nccl"), ("nccl", "ours"):
        middle, result = torch.zeros_like(x), torch.zeros_like(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[0]):
            torch.cuda._sleep(200_000_000)
        comm.allreduce(x, middle, stream=streams[0], plan=plans[first])
        comm.allreduce(middle, result, stream=streams[1], plan=plans[second])
        comm.sync()
        assert torch.equal(result, (total * world).float()), f"{first}, then {second}"

    y, graph = torch.empty_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        comm.allreduce(x, y)
        comm.allreduce(y, plan=plans["nccl"])
    for step in (1, 2, 3):
        x.copy_(step * (ramp + comm.rank))
        graph.replay()
        assert torch.equal(y, (step * total * world).float()), f"replay {step}"
    graph.reset()


def two_machines_give_right_results(rank):
    comm = on_hosts(rank, "abab", timeout=60)
    assert "inside each of 2 machines" in comm.plan(1000, "float32").reason
    places = [((0, 0, False),), ((0, 0, True),), ((1, 2, False), (3, 0, True), (0, 5, False))]
    cases = [Case(n, places=places[n % 3]) for n in (0, 3, 8, 1000, 1003, 300_002)]
    cases += [Case(5001, plan={"kernel": kernel}) for kernel in STAGE_KERNELS]
    cases += [Case(1003, dtype="bfloat16"), Case(1003, dtype="int32", op="avg")]
    cases += [Case(50, "reduce_scatter", places=places[1]), Case(50, "allgather", op=None)]
    cases += [Case(50, "broadcast", "uint8", None, root=2), Case(51, "alltoall", "uint8", None)]
    cases += [Case(50, dtype=d, op=o, plan=NCCL) for d in reference.DTYPES for o in reference.OPS]
    for case in cases:
        check_exactly(comm, rank.device, case)
    # As fp8, these take several pieces.
    norms = [NormCase(200, 2880, "bfloat16", out, values=exact_values) for out in OUTPUTS]
    run_norms(comm, rank.device, *norms)
    check_streams_and_graphs(comm, 1003)


def every_collective_agrees_with_nccl(rank):
    comm = rank.comm(rank.subgroup([[0, 1], [2, 3]]))
    kinds = [("allreduce", d, "sum") for d in ("float32", "float16", "bfloat16", "int32")]
    kinds += [("allreduce", "float32", "max"), ("reduce_scatter", "float32", "sum")]
    kinds += [("allgather", "float32", None), ("broadcast", "float32", None)]
    kinds += [("alltoall", "bfloat16", None)]
    for kind in kinds:
        root = int(kind[0] == "broadcast")
        theirs = check_exactly(comm, rank.device, Case(5001, *kind, root, NCCL))
        for kernel in reference.kernels_for(*kind[:2]):
            ours = check_exactly(comm, rank.device, Case(5001, *kind, root, {"kernel": kernel}))
            reference.assert_same_bits(*ours.outputs(), *theirs.outputs())
    check_streams_and_graphs(comm, 1003)


def an_abort_ends_every_machines_waits(rank):
    comm = on_hosts(rank, "abab", timeout=20)
    check_exactly(comm, rank.device, Case(1000))
    prepared = prepare_exactly(comm, rank.device, Case(1000))
    if not rank.is_last:
        prepared.call()
    rank.barrier()
    if rank.is_last:
        comm.abort()
    with pytest.raises(yali.YaliError):
        comm.sync()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "scenarios",
    [
        [two_machines_give_right_results],
        [every_collective_agrees_with_nccl, an_abort_ends_every_machines_waits],
    ],
    ids=["stages", "agreement"],
)
def test_four_processes_through_real_nccl(scenarios, tmp_path):
    pytest.importorskip("nccl.bindings.nccl", reason="needs the nccl extra")
    env = {"NCCL_DEBUG": "WARN"}
    scenarios = [each_process_is_a_host_to_nccl, *scenarios]
    assert_all_passed(launch("torchrun", 4, scenarios, tmp_path, device=0, env=env, timeout=120))
