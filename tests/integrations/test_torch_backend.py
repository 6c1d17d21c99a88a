"""The "yali" process group, through torch.distributed's own functions."""

import os
import runpy
import tomllib
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest

import yali_numba as yali
from yali_numba.util import torch_private

from support.hybrid import assert_all_passed, each_process_is_a_host_to_nccl
from support.launch import launch, run
from support.scripts import run_python

torch = pytest.importorskip("torch")

from support.torch_groups import (  # noqa: E402
    EMULATOR,
    everyones,
    expect_kernels,
    run_forked,
    same,
    values,
    yali_group,
)

dist = torch.distributed
ROOT = Path(__file__).parents[2]


def all_reduce_runs_on_our_kernels(rank):
    ops = {"SUM": torch.sum, "MAX": torch.amax}
    if rank.device == "cpu":
        ops |= {"MIN": torch.amin, "PRODUCT": torch.prod, "AVG": torch.mean}
    with yali_group(rank) as group:
        assert dist.get_backend(group) == group.name() == "yali"
        for name, reduction in ops.items():
            x = values(rank, rank.rank)
            with expect_kernels(group):
                dist.all_reduce(x, getattr(dist.ReduceOp, name), group)
            same(x, reduction(everyones(rank), 0))
        if rank.device == "cpu":
            bits = torch.tensor([1 << rank.rank], dtype=torch.uint8)
            with expect_kernels(group):
                dist.all_reduce(bits, dist.ReduceOp.BOR, group)
            assert bits.item() == (1 << rank.world) - 1
        strided = values(rank, rank.rank, 6, torch.bfloat16).view(2, 3).T.requires_grad_()
        dist.all_reduce(strided, group=group)
        same(strided.T.flatten(), everyones(rank, 6, torch.bfloat16).sum(0))


def gathers_scatters_and_broadcasts_run_on_our_kernels(rank):
    ours, whole = values(rank, rank.rank), values(rank, rank.rank, 6 * rank.world)
    share = everyones(rank, 6 * rank.world).sum(0).chunk(rank.world)[rank.rank]
    with yali_group(rank) as group:
        for async_op in (False, True):

            def call(function, *arguments, async_op=async_op):
                with expect_kernels(group):
                    work = function(*arguments, group=group, async_op=async_op)
                assert work.wait() if async_op else work is None

            joined, parts = torch.zeros_like(whole), [ours * 0 for _ in range(rank.world)]
            call(dist.all_gather_into_tensor, joined, ours)
            call(dist.all_gather, parts, ours)
            same(joined, everyones(rank).flatten())
            same(torch.stack(parts), everyones(rank))
            first, second, copy = ours * 0, ours * 0, ours.clone()
            call(dist.reduce_scatter_tensor, first, whole)
            call(dist.reduce_scatter, second, list(whole.chunk(rank.world)))
            call(dist.broadcast, copy, 1)
            same(torch.stack([first, second, copy]), torch.stack([share, share, values(rank, 1)]))
            swapped, in_place = torch.zeros(len(whole), 2, device=rank.device)[:, 0], whole.clone()
            call(dist.all_to_all_single, swapped, whole)
            call(dist.all_to_all_single, in_place, in_place)
            for result in swapped, in_place:
                same(result, everyones(rank, len(whole)).chunk(rank.world, 1)[rank.rank].flatten())
        uneven = torch.zeros(1, rank.world, device=rank.device)
        with pytest.raises(ValueError, match="first dimension"):
            dist.all_to_all_single(uneven, uneven + 1, group=group)


def an_async_call_is_ordered_by_its_work_or_future(rank):
    with yali_group(rank) as group:
        for use_future in (False, False, True, True):
            x = torch.zeros(6, device=rank.device)
            if x.is_cuda:  # The input comes late, and the other ranks' calls later still.
                torch.cuda._sleep(20_000_000 * (1 + 2 * rank.rank))
            x += 1 + rank.rank
            work = dist.all_reduce(x, group=group, async_op=True)
            if use_future:
                doubled = work.get_future().then(lambda done: done.value()[0] * 2).wait()
            else:
                work.wait()
                doubled = x * 2
            assert doubled.tolist() == [rank.world * (rank.world + 1)] * 6
            assert work.wait(timedelta(seconds=60)) and work.is_completed() and work.is_success()


def functional_collectives_run_on_our_kernels(rank):
    from torch.distributed import _functional_collectives as functional

    ours = values(rank, rank.rank, 2 * rank.world)
    wanted = everyones(rank, 2 * rank.world)
    with yali_group(rank) as group:
        with expect_kernels(group):
            same(functional.all_reduce(ours, "sum", group).wait(), wanted.sum(0))
        with expect_kernels(group):
            same(functional.all_gather_tensor(ours, 0, group).wait(), wanted.flatten())
        with expect_kernels(group):
            part = functional.reduce_scatter_tensor(ours, "sum", 0, group).wait()
        same(part, wanted.sum(0).chunk(rank.world)[rank.rank])
        with expect_kernels(group):
            results = functional.all_reduce_coalesced([ours, ours * 2], "sum", group)
        same(results[1].wait(), 2 * wanted.sum(0))


def objects_and_barriers_work(rank):
    import time

    with yali_group(rank) as group:
        for size in (3, 2000):
            gathered, sent = [None] * rank.world, [{"from": rank.rank}, "x" * size]
            dist.all_gather_object(gathered, "y" * size * rank.rank, group)
            dist.broadcast_object_list(sent, src=1, group=group)
            assert gathered == ["y" * size * owner for owner in range(rank.world)]
            assert sent == [{"from": 1}, "x" * size]
        time.sleep(0.3 * rank.is_last)  # Else all would have arrived, barrier or not.
        (rank.folder / f"arrived{rank.rank}").touch()
        dist.barrier(group)
        assert len(list(rank.folder.glob("arrived*"))) == rank.world
        assert dist.barrier(group, async_op=True).wait()


def the_rest_goes_to_gloo_or_nccl(rank):
    with yali_group(rank) as group, expect_kernels(group, ran=False):
        if rank.device == "cpu":
            for _ in range(200):  # gloo's worker frees one call's tensor as the next is queued.
                dist.reduce(torch.ones(1), 0, group=group)
            sparse = values(rank, rank.rank).to_sparse()
            dist.all_reduce(sparse, group=group)
            same(sparse.to_dense(), everyones(rank).sum(0))
        x = values(rank, rank.rank)
        dist.reduce(x, 0, group=group)
        assert rank.rank or torch.equal(x, everyones(rank).sum(0))
        # The splits look equal to every rank but the last, which sends itself more.
        splits = [1] * (rank.world - 1) + [1 + rank.is_last]
        swapped = torch.zeros(sum(splits), device=rank.device)
        dist.all_to_all_single(
            swapped, values(rank, rank.rank, len(swapped)), splits, splits, group
        )
        same(swapped[: rank.world], everyones(rank, rank.world)[:, rank.rank])
        if rank.rank == 0:
            dist.send(values(rank, 7), 1, group)
        elif rank.rank == 1:
            dist.recv(x, 0, group)
            same(x, values(rank, 7))
        with pytest.raises(RuntimeError, match="Invalid scalar type"):  # Gloo's own words.
            dist.reduce(torch.ones(1, dtype=torch.uint16), 0, group=group)


def subgroups_number_their_own_ranks(rank):
    members = [0, rank.world - 1]
    with yali_group(rank, members) as group:
        if rank.rank in members:
            x, y = values(rank, rank.rank), values(rank, rank.rank)
            dist.all_reduce(x, group=group)
            dist.broadcast(y, members[1], group)
            same(x, everyones(rank)[members].sum(0))
            same(y, values(rank, members[1]))


def a_mismatch_raises_and_destroying_closes(rank):
    with yali_group(rank) as group:
        with pytest.raises(yali.RankMismatch, match="same count"):
            dist.all_reduce(values(rank, 0, 4 + rank.rank), group=group)
            dist.barrier(group)
        (comm,) = group._comms.values()
    with pytest.raises(yali.CommClosed):
        comm.check()
    with pytest.raises(ValueError, match="has been destroyed"):
        group.allreduce([values(rank, 0)])


def the_group_may_span_machines(rank):
    with mock.patch.dict(os.environ, YALI_HOSTID=str(rank.rank % 2)), yali_group(rank) as group:
        x = values(rank, rank.rank, 50)
        dist.all_reduce(x, group=group)
        same(x, everyones(rank, 50).sum(0))
        assert "machine" in group._comms["cpu"].plan(50, "float32").reason


def the_examples_match(rank):
    """Their scripts run whole in the slow and GPU tests."""
    ddp, parallel = (
        runpy.run_path(str(ROOT / "examples" / name)) for name in ("ddp.py", "tensor_parallel.py")
    )
    with yali_group(rank) as group:
        with expect_kernels(group):
            losses, _ = ddp["compare"]("cpu", group)
        assert losses[-1] < losses[0] / 2
        assert parallel["compare"](rank.comm(group), torch.device("cpu")) < parallel["TOLERANCE"]


def a_group_may_be_destroyed_as_soon_as_it_is_made(rank):
    for _ in range(150):
        dist.destroy_process_group(dist.new_group(backend="yali", timeout=timedelta(seconds=10)))


def test_a_rank_that_leaves_at_once_cuts_off_none_that_still_connects(tmp_path):
    run_forked(2, [a_group_may_be_destroyed_as_soon_as_it_is_made], tmp_path)


ANY_DEVICE = [
    all_reduce_runs_on_our_kernels,
    gathers_scatters_and_broadcasts_run_on_our_kernels,
    an_async_call_is_ordered_by_its_work_or_future,
    functional_collectives_run_on_our_kernels,
    objects_and_barriers_work,
    subgroups_number_their_own_ranks,
    a_mismatch_raises_and_destroying_closes,
    the_rest_goes_to_gloo_or_nccl,
]


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 4])
def test_the_backend_on_the_cpu(world, tmp_path):
    scenarios = [*ANY_DEVICE, the_group_may_span_machines, the_examples_match]
    run_forked(world, scenarios, tmp_path, imports=["torch._dynamo"], env=EMULATOR)


def test_every_call_on_tensors_that_this_torch_has_is_overridden():
    """One that is not would reach NCCL out of order with ours, and gloo without dense tensors."""
    from yali_numba.integrations.torch.backend import ProcessGroupYali

    docs = {name: method.__doc__ or "" for name, method in vars(dist.ProcessGroup).items()}
    calls = {name for name, doc in docs.items() if "Tensor" in doc and "-> c10d::Work" in doc}
    assert len(calls) > 15 and not calls - vars(ProcessGroupYali).keys()


def test_a_barrier_waits_for_the_gpus_in_use_and_touches_no_other(monkeypatch):
    """torch's current GPU is 0 here, and the process has only used GPU 2."""
    import yali_numba.torch  # noqa: F401

    waited = []

    def current_stream(device=0):
        return mock.Mock(synchronize=lambda: waited.append(device))

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("yali", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "device_count", lambda: 4)
            patch.setattr(torch.cuda, "current_stream", current_stream)
            patch.setitem(vars(torch_private), "cuda_hasPrimaryContext", (2).__eq__)
            dist.barrier()
    finally:
        dist.destroy_process_group()
    assert waited == [2]


@pytest.mark.gpu
def test_the_backend_on_a_gpu(tmp_path):
    scenarios = [each_process_is_a_host_to_nccl, *ANY_DEVICE]
    assert_all_passed(launch("torchrun", 2, scenarios, tmp_path, device=0, timeout=120))


@pytest.mark.parametrize(
    "where",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize(
    ("script", "on_cpu", "on_gpu"),
    [("ddp.py", "cpu: loss", "cuda: loss"), ("tensor_parallel.py", "emulator", "CUDA graph")],
)
def test_the_example_runs_under_torchrun(script, on_cpu, on_gpu, where):
    env = {"CUDA_VISIBLE_DEVICES": "", **EMULATOR} if where == "cpu" else {}
    done = run("torchrun", 2, ROOT / "examples" / script, env=env, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "matches" in done.stdout and (on_cpu if where == "cpu" else on_gpu) in done.stdout


@pytest.mark.parametrize(
    "first", ["torch", pytest.param("yali_numba.torch", marks=pytest.mark.slow)]
)
def test_the_entry_point_names_the_backend_whichever_is_imported_first(first, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    installed = tmp_path / "probe-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: probe\nVersion: 1\n")
    target = project["entry-points"]["torch.backends"]["yali"]
    (installed / "entry_points.txt").write_text(f"[torch.backends]\nyali = {target}\n")
    source = f"""
        import sys
        sys.path.append({str(tmp_path)!r})
        import {first}
        import torch, torch.distributed as dist
        dist.init_process_group("yali", store=dist.HashStore(), rank=0, world_size=1)
        x = torch.ones(2)
        dist.all_reduce(x)
        print(dist.group.WORLD._comms, x.tolist())
        dist.destroy_process_group()
    """
    assert "of 1>} [1.0, 1.0]" in run_python(source, GLOO_SOCKET_IFNAME="lo", **EMULATOR)
