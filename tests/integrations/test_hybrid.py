"""Calls handed to NCCL, and groups that span machines. One machine plays several."""

import gc
import logging
import os
from contextlib import nullcontext

import numpy as np
import pytest
from processes.common import assert_a_barrier_waits

import yali_numba as yali

from support import reference
from support.calls import Case, run_case
from support.hybrid import (
    STAGE_KERNELS,
    assert_all_passed,
    check_exactly,
    exact_values,
    on_hosts,
    own_calls,
)
from support.launch import launch, name_of
from support.norm import OUTPUTS, NormCase, run_norms

NCCL = {"kernel": "nccl"}
TABLE = 'format = 1\nkernel = [{ from = 64, up_to = 256, use = "nccl" }, { use = "packet" }]'


@pytest.fixture
def table(tmp_path):
    (tmp_path / "table.toml").write_text(TABLE)
    return tmp_path / "table.toml"


@pytest.mark.parametrize("op", reference.OPS)
@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_any_comm_can_hand_a_reduction_over(dtype, op):
    with yali.Comm(["cpu"] * 3) as comm:
        for collective in ("allreduce", "reduce_scatter"):
            places = (1, 2, False), (3, 0, True)
            fields = {"collective": collective, "dtype": dtype, "op": op, "places": places}
            run_case(comm, "cpu", 101, plan=NCCL, **fields)


def test_handed_over_calls_mix_with_our_own():
    with yali.Comm(["cpu"] * 3) as comm:
        for plan in ({}, NCCL, {"kernel": "stream"}, NCCL):
            run_case(comm, "cpu", 7, collective="allgather", dtype="uint8", op=None, plan=plan)
            run_case(comm, "cpu", 7, collective="broadcast", op=None, root=2, plan=plan)
            run_case(comm, "cpu", 0, plan=plan)
    with pytest.raises(yali.CommClosed):
        comm.allreduce([np.ones(1)] * 3)


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_norm_follows_nccls_sum(output, monkeypatch):
    monkeypatch.setattr("yali_numba.runtime.scratch._SMALLEST_BYTES", 16)  # so that it must grow
    cases = [NormCase(n, 21, "bfloat16", output, NCCL, offsets=(0, 1, 2)) for n in (1, 5, 0)]
    with yali.Comm(["cpu"] * 3) as comm:
        run_norms(comm, "cpu", *cases)
        assert own_calls(comm) == 0
        run_norms(comm, "cpu", NormCase(2, 8), cases[0], NormCase(2, 8))


def test_a_table_hands_over_a_size_range_and_debug_says_so(table, monkeypatch, caplog):
    monkeypatch.setenv("YALI_DEBUG", "1")
    with caplog.at_level(logging.INFO), yali.Comm(["cpu"] * 2, tuning=table) as comm:
        for count, kernel in (15, "packet"), (16, "nccl"), (64, "nccl"), (65, "packet"):
            before, arrays = own_calls(comm), [np.full(count, r + 1, "f4") for r in range(2)]
            comm.allreduce(arrays)
            assert all((array == 3).all() for array in arrays)
            assert comm.plan(count, "float32").kernel == kernel
            assert (own_calls(comm) == before) == (kernel == "nccl")
        assert comm.plan(16, "float32", kernel="flash").kernel == "flash"
    assert caplog.text.count(f"nccl (table {table} at 64 B)") == 1


def test_the_variable_turns_our_kernels_off(monkeypatch):
    monkeypatch.setenv("YALI_KERNEL_MODE", "nccl")
    monkeypatch.setenv("YALI_DEV_LANES", "2")
    with yali.Comm(["cpu"] * 2) as comm:
        comm.warmup()
        assert str(comm.plan(10, "int32")) == "nccl (YALI_KERNEL_MODE=nccl)"
        run_case(comm, "cpu", 10)
        assert own_calls(comm) == 0


def test_bad_arguments_are_refused_on_nccls_path_too(table):
    with yali.Comm(["cpu"] * 2, tuning=table) as comm:
        arrays = [np.ones(16, "f4"), np.ones(16, "f4")]
        with pytest.raises(ValueError, match="lanes=2 does not apply, because NCCL takes"):
            comm.plan(16, "float32", lanes=2)
        with pytest.raises(ValueError, match="unknown op 'mean'"):
            comm.allreduce(arrays, op="mean")
        with pytest.raises(ValueError, match="root is 2"):
            comm.broadcast(arrays, root=2)
        with pytest.raises(TypeError, match="uint16 cannot be reduced"):
            comm.allreduce([array.view("u2") for array in arrays])
        with pytest.raises(ValueError, match="has no streams"):
            comm.allreduce(arrays, stream=0)
        assert all((array == 2).all() for array in comm.allreduce(arrays))


def test_a_plan_for_nccl_serves_a_comm_that_never_asked_for_one():
    with yali.Comm(["cpu"] * 2) as comm, yali.Comm(["cpu"] * 2) as other:
        arrays = [np.full(16, rank + 1, "f4") for rank in range(2)]
        other.allreduce(arrays, plan=comm.plan(16, "float32", **NCCL))
        assert all((array == 3).all() for array in arrays) and own_calls(other) == 0


def every_collective_is_right(rank, layout):
    comm = on_hosts(rank, layout)
    assert (comm.rank, comm.world_size) == (rank.rank, 4)
    comm.warmup()
    places = [((0, 0, False),), ((0, 0, True),), ((1, 2, False), (3, 0, True), (0, 5, False))]
    cases = [Case(n, places=places[n % 3]) for n in (0, 1, 7, 8, 9, 64, 131, 603)]
    cases += [Case(40, plan={"kernel": "nccl"}), Case(5, "reduce_scatter", "int32", "avg")]
    cases += [Case(5, "allgather", op=None), Case(5, "broadcast", "uint8", None, root=2)]
    cases += [Case(count, "alltoall", "int16", None) for count in (0, 5)]
    if layout == "abab":
        pairs = [(dtype, op) for dtype in reference.DTYPES for op in reference.OPS]
        cases += [Case(37, dtype=d, op=o, places=places[i % 3]) for i, (d, o) in enumerate(pairs)]
        cases += [Case(n, plan={"kernel": k}) for k in STAGE_KERNELS for n in (3, 70)]
    for case in cases:
        check_exactly(comm, "cpu", case)
    run_norms(comm, "cpu", *(NormCase(3, 10, output=out, values=exact_values) for out in OUTPUTS))
    run_norms(comm, "cpu", NormCase(3, 10, output=OUTPUTS[-rank.rank], values=exact_values))
    assert_a_barrier_waits(rank, comm)
    ran_kernels = own_calls(comm) > 0
    return [ran_kernels, str(comm.plan(64, "float32"))]


def nccl_takes_every_size_unless_a_plan_asks_for_stages(rank):
    comm = on_hosts(rank, "aabb", stages=False)
    assert {comm.plan(4**power, "float32").kernel for power in range(15)} == {"nccl"}
    check_exactly(comm, "cpu", Case(64))
    assert own_calls(comm) == 0
    check_exactly(comm, "cpu", Case(64, plan={"kernel": "stream"}))
    assert own_calls(comm) > 0


def nan_and_rounding_follow_the_stages(rank):
    comm = on_hosts(rank, "aabb")
    for op in ("min", "max"):
        x = np.arange(20, dtype="bfloat16")
        x[rank.rank :: 5] = np.nan
        assert np.isnan(comm.allreduce(x, op=op)).tolist() == [i % 5 < 4 for i in range(20)]
    # Each machine's 1 / 2, or -1 / 2, would truncate to 0.
    x = np.array([[1, -1], [0, 0], [3, -3], [0, 0]][rank.rank] * 8, "int32")
    assert comm.allreduce(x, op="avg").tolist() == [1, -1] * 8
    # 2048 + 1 rounds to 2048 on the first machine. In one stage the sum would be 2050.
    assert (comm.allreduce(np.full(16, [2048, 1, 1, 0][rank.rank], "float16")) == 2048).all()


def shared_arrays_work(rank):
    comm = on_hosts(rank, "abab")
    x = comm.empty(70, "float32")
    x[:] = np.arange(70) + rank.rank
    comm.allreduce(x, plan=comm.plan(70, "float32", kernel="flash"))
    assert (x == 4 * np.arange(70) + 6).all()
    comm.unregister(x)
    with pytest.raises((TypeError, ValueError), match="rank 3") if rank.rank % 2 else nullcontext():
        comm.register("text" if rank.is_last else np.ones(4))


def machines_must_agree_on_settings(rank):
    variables = {"YALI_KERNEL_MODE": "nccl"} if rank.rank >= 2 else {}
    with pytest.raises(yali.RankMismatch, match="YALI_KERNEL_MODE is nccl on rank 2 and unset"):
        on_hosts(rank, "aabb", variables)
    with pytest.raises(yali.RankMismatch, match="the tuning table is"):
        on_hosts(rank, "aabb", tuning="nvlink" if rank.rank >= 2 else None)


def a_failed_set_up_reaches_every_machine_and_leaves_nothing(rank):
    rank.barrier()
    before = len(os.listdir("/proc/self/fd"))
    try:
        on_hosts(rank, "abab", transport="pigeon" if rank.is_last else "auto")
    except (ValueError, yali.YaliError) as error:
        message = str(error)
    assert "unknown transport 'pigeon'" in message
    assert rank.is_last or "rank 3 failed" in message
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= before


def machines_that_disagree_on_a_call_are_told(rank):
    comm = on_hosts(rank, "aabb")
    with pytest.raises(yali.RankMismatch, match=r"rank 2 passed 16 float32 .* rank 0 passed 8 "):
        comm.allreduce(np.ones(16 if rank.rank < 2 else 32, "float32"))
    with pytest.raises(yali.RankMismatch):
        comm.check()


def an_absent_rank_is_named_by_its_number_in_the_group(rank):
    comm = on_hosts(rank, "abab", timeout=3)
    if rank.is_last:
        return rank.wait_for_others()
    with pytest.raises(yali.CommTimeout) as caught:
        comm.allreduce(np.ones(16, "float32"))
    assert rank.rank != 1 or "rank 3 kept rank 1 waiting" in str(caught.value)
    assert rank.rank != 1 or caught.value.ranks == (3,)


LAYOUTS = {
    "aaaa": [True, "(table emulator at 256 B)"],
    "abab": [True, "inside each of 2 machines, with NCCL between them"],
    "abba": [True, "inside each of 2 machines, with NCCL between them"],
    "aaab": [False, "nccl (the machines hold different numbers of ranks)"],
    "abcd": [False, "nccl (each machine holds one rank)"],
}
OTHERS = [
    nccl_takes_every_size_unless_a_plan_asks_for_stages,
    nan_and_rounding_follow_the_stages,
    shared_arrays_work,
    machines_must_agree_on_settings,
    a_failed_set_up_reaches_every_machine_and_leaves_nothing,
    machines_that_disagree_on_a_call_are_told,
    an_absent_rank_is_named_by_its_number_in_the_group,
]


@pytest.mark.parametrize("launcher", ["mpiexec", pytest.param("torchrun", marks=pytest.mark.slow)])
def test_four_ranks_on_several_machines(launcher, tmp_path):
    layouts = [(every_collective_is_right, {"layout": layout}) for layout in LAYOUTS]
    outcomes = launch(launcher, 4, layouts + OTHERS, tmp_path)
    assert_all_passed(outcomes)
    for scenario, (staged, reason) in zip(layouts, LAYOUTS.values(), strict=True):
        for ran_kernels, plan in outcomes.of(scenario):
            assert ran_kernels == staged and reason in plan, name_of(scenario)
