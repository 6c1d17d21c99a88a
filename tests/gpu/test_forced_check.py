"""Set-up's whole check on a real GPU, forced for ranks that share it."""

import os
from unittest import mock

import pytest

import yali_numba as yali
from yali_numba.engine.internals import Internals
from yali_numba.tuning import kept

from support.calls import Case
from support.hybrid import check_exactly
from support.launch import launch
from support.scripts import run_python

pytestmark = pytest.mark.gpu
COUNTS = (1, 2048, 50_000, 1 << 18, 3_000_001)


@pytest.fixture(autouse=True)
def forced(tmp_path, monkeypatch):
    """Other tests may keep the GPU busy, which must not stop the timing here."""
    monkeypatch.setenv("YALI_DEV_FORCE_CHECK", "1")
    monkeypatch.setattr(kept, "path_for", lambda runtime, suffix: tmp_path / f"kept{suffix}")
    monkeypatch.setattr("yali_numba.tuning.timer._DRIFT", 1e9)
    monkeypatch.setattr("yali_numba.tuning.set_up.MOST_SECONDS", 1e9)


@pytest.mark.parametrize(("world", "transport"), [(2, "peer"), (2, "host"), (8, "peer")])
def test_the_table_that_is_measured_and_kept_gives_right_results(world, transport):
    for origin in "just timed", "kept in":
        with yali.Comm([0] * world, transport=transport, timeout=60) as comm:
            assert origin in Internals(comm).why_table and "verified" in Internals(comm).links
            for count in COUNTS:
                check_exactly(comm, 0, Case(count))


def test_calls_are_right_after_both_transports_were_timed(monkeypatch):
    monkeypatch.setattr("yali_numba.gpu.runtime._FASTEST_PCIE", 1e15)
    with yali.Comm([0, 0], timeout=60) as comm:
        assert "through host memory" in Internals(comm).why_transport
        for count in COUNTS:
            check_exactly(comm, 0, Case(count))


@pytest.mark.parametrize("place", [0, 4096, (8 << 20) + 48, (62 << 20) - 1])
def test_one_wrong_byte_anywhere_in_a_workspace_is_found(place, monkeypatch):
    from yali_numba.gpu import memory, verify

    run = verify.Links._run

    def spoil_between_writing_and_comparing(links, call):
        run(links, verify.replace(call, compares=0))
        if call.start <= place < call.end:
            order, address = links.orders[1], links.workspaces[1] + verify.WORKSPACE_BYTES + place
            (byte,) = memory.download(order.gpu, address, 1, order.private)
            memory.upload(order.gpu, address, bytes([byte ^ 0x80]), order.private)
        return run(links, verify.replace(call, writes=0))

    monkeypatch.setattr(verify.Links, "_run", spoil_between_writing_and_comparing)
    with pytest.raises(yali.YaliError, match="from rank 0 to rank 1 arrived wrong"):
        yali.Comm([0, 0], transport="peer", tuning="nvlink", timeout=60)


def processes_verify_their_links(rank):
    with mock.patch.dict(os.environ, YALI_DEV_FORCE_CHECK="1"):
        for transport in "peer", "host":
            comm = rank.comm(transport=transport, tuning="nvlink")
            assert "verified" in Internals(comm).links
            check_exactly(comm, 0, Case(50_000))


def test_processes_that_take_turns_on_the_gpu_are_not_taken_for_a_dead_link(tmp_path):
    launch("mpiexec", 3, [processes_verify_their_links], tmp_path, device=0).check()


def test_ranks_with_a_comm_each_come_to_one_table():
    """Threads stand in for processes, whose kernels would take turns."""
    from benchmarks.per_rank import CommPerRank

    with CommPerRank([0, 0], timeout=60) as ranks:
        insides = [Internals(comm) for comm in ranks._comms]
        assert "just timed" in insides[0].why_table
        assert insides[0].table.digest == insides[1].table.digest


_WITH_NCCL = """
import pathlib, torch
import yali_numba as yali
from yali_numba.tuning import kept, set_up, timer

kept.path_for = lambda runtime, suffix: pathlib.Path({folder!r}) / f"kept{{suffix}}"
timer._DRIFT = set_up.MOST_SECONDS = 1e9
# NCCL uses the GPU's own memory whatever our transport, and so wins at large sizes.
for exact, kernel in (False, "nccl"), (False, "nccl"), (None, "ours"):
    with yali.Comm([0, 0], transport="host", exact=exact, timeout=60) as comm:
        plan = comm.plan(1 << 22, "float32")
        assert (plan.kernel == "nccl") == (kernel == "nccl"), plan
        ramp = torch.arange(1 << 22, device=0) % 1000
        arrays = [(ramp + rank).float() for rank in comm.ranks]
        for _ in range(2):
            comm.allreduce(arrays)  # Both ranks are handed one stream.
        comm.sync()
        assert all(torch.equal(array, (4 * ramp + 2).float()) for array in arrays)

# With as many blocks as NCCL takes by itself, these would not all fit on the GPU.
with yali.Comm([0] * 4, tuning="nvlink", timeout=10) as comm:
    arrays = [(ramp + rank).float() for rank in comm.ranks]
    comm.allreduce(arrays, plan=comm.plan(len(ramp), "float32", kernel="nccl"))
    comm.sync()
    assert torch.equal(arrays[3], (4 * ramp + 6).float())
"""


def test_nccl_gets_the_sizes_that_it_wins_only_if_the_comm_need_not_be_exact(tmp_path):
    from yali_numba.nccl.gpu import version

    if version() < 23000:
        pytest.skip("needs NCCL 2.30 or later, which lets ranks share a GPU")
    variables = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "YALI_DEV_FORCE_CHECK": "1"}
    variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    run_python(_WITH_NCCL.format(folder=str(tmp_path)), **variables)
