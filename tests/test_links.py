"""Verifying the links at set-up, on the driver's stand-in with the faults that real boards have."""

import gc
import threading
from itertools import permutations

import numpy as np
import pytest
from typer.testing import CliRunner

import yali_numba as yali
from yali_numba.cli import app
from yali_numba.engine.internals import Internals

from support.launch import launch, scenarios_in
from support.standin import stand_in
from support.timed_standin import timed_stand_in

# The fault is from GPU 3 to GPU 1, which are ranks 2 and 0.
DEVICES = [1, 2, 3]
COMPLAINTS = {
    "lossy": "writes from rank 2 to rank 0 did not arrive",
    "windowed": "writes from rank 2 to rank 0 arrived wrong",
    "corrupting": "writes from rank 2 to rank 0 arrived wrong",
    "delayed": "writes from rank 2 to rank 0 arrived wrong, or after their flag",
    "unreadable": "rank 2 read wrong data from rank 0",
}


def check_allreduce(driver, comm, devices):
    for kernel in None, "stream":
        arrays = [driver.array(gpu, np.arange(9, dtype="int32") + gpu) for gpu in devices]
        comm.allreduce(arrays, plan=comm.plan(9, "int32", kernel=kernel))
        comm.sync()
        wanted = [len(devices) * index + sum(devices) for index in range(9)]
        assert all(array.values.tolist() == wanted for array in arrays)


@pytest.mark.parametrize("fault", COMPLAINTS)
def test_a_link_that_fails_is_given_up_for_host_memory_and_named(fault, caplog):
    with stand_in(4, **{fault: [(3, 1)]}) as driver, yali.Comm(DEVICES) as comm:
        assert Internals(comm).transport == "host" and "mapped" not in driver.held()
        check_allreduce(driver, comm, DEVICES)
        assert 0 not in driver.contexts
    assert COMPLAINTS[fault] in caplog.text and 'slower transport "host"' in caplog.text


def test_a_dead_link_is_given_up_though_a_table_is_named():
    dead = [(0, 1), (1, 0)]
    with stand_in(2, lossy=dead, unreadable=dead), yali.Comm([0, 1], tuning="nvlink") as comm:
        assert Internals(comm).transport == "host"


def test_set_up_raises_if_host_memory_fails_too():
    with stand_in(2, corrupting=[(1, 0), (1, None)]) as driver:
        with pytest.raises(yali.YaliError, match='"host", writes from rank 1 to rank 0') as raised:
            yali.Comm([0, 1])
        assert raised.value.ranks == (0, 1) and not driver.held()


def test_every_pair_writes_every_page_and_every_byte_is_written_twice(monkeypatch):
    """On a small workspace, and with all of a block's threads, so that nothing is passed over."""
    pytest.importorskip("cuda.bindings")
    from greenlet import getcurrent

    from yali_numba.gpu import verify

    from support.standin import hardware

    size, page, writers = 16 << 10, 4 << 10, {}
    with stand_in(3) as driver:
        monkeypatch.setattr(verify, "WORKSPACE_BYTES", size)
        monkeypatch.setattr(hardware, "THREADS", page // 16)
        store = hardware._Primitives.store_vector

        def note(primitives, address, vector):
            mapping = driver.hardware.find(address)
            place = mapping.gpu, address - mapping.start
            writers.setdefault(place, []).append(getcurrent().gpu)
            store(primitives, address, vector)

        with monkeypatch.context() as patch:
            patch.setattr(verify, "STEP", page)
            patch.setattr(hardware._Primitives, "store_vector", note)
            yali.Comm(range(3)).close()
    assert sorted(writers) == [(gpu, at) for gpu in range(3) for at in range(0, size, 16)]
    inner = [gpus for (_, at), gpus in writers.items() if page <= at < size - page]
    assert all(len(set(gpus)) == 2 for gpus in inner)
    tried = {(gpu, owner, at // page) for (owner, at), gpus in writers.items() for gpu in gpus}
    assert tried == {(*pair, at) for pair in permutations(range(3), 2) for at in range(4)}


def test_a_rank_whose_kernel_starts_late_keeps_its_link():
    with stand_in(2) as driver:
        driver.hardware.late.add(1)
        with yali.Comm([0, 1]) as comm:
            driver.hardware.late.clear()
            assert Internals(comm).transport == "peer"
            check_allreduce(driver, comm, [0, 1])


WHOLE_GPU_WAITS = "cuCtxSynchronize", "cuMemFree", "cuMemFreeHost", "cuMemHostUnregister"


@pytest.mark.parametrize(
    "machine",
    [
        {"microseconds": {"peer": 100, "host": 900}},
        {"microseconds": {"peer": 900, "host": 100}},
        {"lossy": [(0, 1)]},
    ],
    ids=["peer wins", "host wins", "peer fails"],
)
def test_set_up_never_waits_for_the_whole_gpu(machine):
    with timed_stand_in(2, **machine) as driver, yali.Comm([0, 1]):
        assert not any(driver.calls[name] for name in (*WHOLE_GPU_WAITS, "cuStreamSynchronize"))


@pytest.mark.parametrize("held_up", ["loading", "running", "freeing an array", "closing a Comm"])
def test_a_gpu_that_another_librarys_kernel_holds_up_ends_in_a_timeout(held_up, monkeypatch):
    with stand_in(2) as driver:
        freed, run = threading.Event(), driver.hardware.run
        if held_up == "running":
            yali.Comm([0, 1]).close()
            driver.busy = True
        elif held_up == "freeing an array":
            with yali.Comm([0, 1]) as comm:
                arrays = comm.empty(8, "int32")
            arrays.clear()
        elif held_up == "closing a Comm":
            yali.Comm([0, 1])
        gc.collect()
        monkeypatch.setattr(driver.hardware, "run", lambda: freed.wait() and run())
        with pytest.raises(yali.CommTimeout, match="as a posted receive does"):
            yali.Comm([0, 1], timeout=0.1)
        driver.busy = False
        freed.set()
        for thread in threading.enumerate():
            if thread.name == "yali-waiting":
                thread.join()


@pytest.mark.parametrize(
    ("variables", "asked", "transport"),
    [
        ({"NCCL_P2P_DISABLE": "1"}, "auto", "host"),
        ({"NCCL_P2P_LEVEL": "LOC"}, "auto", "host"),
        ({"NCCL_P2P_DISABLE": "0", "NCCL_P2P_LEVEL": "NVL"}, "auto", "peer"),
        ({"NCCL_P2P_DISABLE": "1"}, "peer", "peer"),
        ({"NCCL_P2P_DISABLE": "1", "YALI_TRANSPORT": "peer"}, "auto", "peer"),
        ({"YALI_TRANSPORT": " Host"}, "auto", "host"),
        ({"YALI_TRANSPORT": "host"}, "peer", "peer"),
    ],
    ids=str,
)
def test_variables_keep_a_comm_from_peers_memory(variables, asked, transport, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with stand_in(2) as driver, yali.Comm([0, 1], transport=asked) as comm:
        check_allreduce(driver, comm, [0, 1])
        touched = driver.hardware.peer_access or driver.calls["cuMemSetAccess"]
        assert (Internals(comm).transport, bool(touched)) == (transport, transport == "peer")


@pytest.mark.parametrize(("name", "value"), [("YALI_TRANSPORT", "nvlink"), ("YALI_EXACT", "maybe")])
def test_a_variable_with_an_unknown_value_is_refused_by_name(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} is '{value}'; use one of"):
        yali.Comm(["cpu"] * 2)


def test_info_says_which_transport_and_table_a_comm_would_get_and_why(monkeypatch):
    def info():
        return CliRunner().invoke(app, ["info"]).stdout

    with timed_stand_in(2, microseconds={"peer": 100, "host": 900}) as driver:
        first, second = info(), info()
        monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
        monkeypatch.setenv("YALI_TUNING", "pcie")
        third = info()
    assert "every pair of ranks; the slowest rank writes 41.9 GB/s\n" in first
    assert "Transport  peer (host memory was not clearly faster: a mean" in first
    assert "Table      pcie as measured here (just timed" in first
    assert f"through host memory; kept in {driver.kept}" in second
    assert f"Table      pcie as measured here (kept in {driver.kept}" in second
    assert "Transport  host (NCCL_P2P_DISABLE is 1)\nTable      pcie (named by" in third


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 3])
def test_processes_come_to_one_answer(world, tmp_path):
    pytest.importorskip("cuda.bindings")
    from processes import links

    launch("mpiexec", world, scenarios_in(links), tmp_path).check()
