"""A new kernel or collective is one file and one spec, and every tool then knows it."""

import numpy as np
import pytest

import yali_numba as yali
from yali_numba.collectives import COLLECTIVES, RMSNORM, Collective
from yali_numba.collectives.allreduce import AllReduce
from yali_numba.dispatch.table import load_table
from yali_numba.emulator.checker.mutants import all_mutants
from yali_numba.emulator.checker.scenarios import find_fault
from yali_numba.kernels import KERNELS

from support import cli
from support.calls import run_case
from support.standin import stand_in
from toy import Biased, Toy, Weighed


@pytest.fixture(autouse=True)
def toy(monkeypatch, tmp_path):
    monkeypatch.setenv("YALI_CACHE_DIR", str(tmp_path))  # Its keys cover no source but ours.
    monkeypatch.setitem(KERNELS, "toy", Toy())
    monkeypatch.setattr(AllReduce, "kernels", (*AllReduce.kernels, "toy"))


def test_it_is_planned_and_gives_the_right_bits(device):
    with yali.Comm([device] * 3, timeout=10) as comm:
        assert str(comm.plan(99, "bf16", kernel="toy")).startswith("toy, 2 lanes x 1 CTA (")
        run_case(comm, device, 999, plan={"kernel": "toy"}, places=[(1, 2, False), (0, 0, True)])
        with pytest.raises(ValueError, match="kernel=toy cannot run allgather"):
            comm.plan(99, "bf16", kernel="toy", collective="allgather")


def test_a_table_can_choose_it_where_it_can_run(tmp_path):
    (tmp_path / "t.toml").write_text(
        'format = 1\nkernel = [{ use = "toy" }]\ntoy = [{ lanes = 3 }]'
    )
    with yali.Comm(["cpu"] * 2, tuning=tmp_path / "t.toml") as comm:
        assert (comm.plan(8, "fp32").kernel, comm.plan(8, "fp32").lanes) == ("toy", 3)
        assert comm.plan(8, "fp32", collective="broadcast").kernel == "stream"


def test_bench_runs_it():
    ran = cli.yali("bench --device cpu --kernel toy -b 64 -e 256 -f 4")
    assert len(cli.sweep_rows(ran)) == ran.stdout.count("toy, 2 lanes") == 2


def test_check_runs_it():
    ran = cli.yali("check --device cpu")
    assert ran.returncode == 0
    assert "toy        allreduce of float32 in plain arrays: ok" in ran.stdout


def test_tune_times_it(tmp_path):
    assert cli.yali("tune --device cpu -e 1K --budget 0.1", tmp_path / "t.toml").returncode == 0
    assert load_table(tmp_path / "t.toml").sections["toy"]


def test_trace_draws_it(tmp_path):
    ran = cli.yali("trace --kernel toy --svg", tmp_path / "toy.svg")
    assert ran.returncode == 0 and "no race, and the result is right" in ran.stdout
    assert "toy allreduce" in (tmp_path / "toy.svg").read_text()


def test_the_checker_catches_its_mutants():
    scenario, _ = find_fault(all_mutants()["toy.no-barrier"], range(5))
    assert scenario.name.startswith("toy allreduce")


def test_a_collective_of_three_arrays_is_checked_and_launched(monkeypatch):
    monkeypatch.setitem(COLLECTIVES, Biased.name, Biased())
    ramp = np.arange(50, dtype="float32")
    with stand_in(2) as driver, yali.Comm([0, 1]) as comm:
        sends, recvs, biases = (
            [driver.array(gpu, ramp * scale * (gpu + 1)) for gpu in (0, 1)] for scale in (1, 0, 100)
        )

        def call(*arrays):
            comm._call(Biased.name, arrays, "sum", 0, None, None)

        with pytest.raises(ValueError, match="bias of rank 1 has 49 float32 elements"):
            call(sends, recvs, [biases[0], biases[1].part(0, 49)])
        with pytest.raises(ValueError, match="recv of rank 0 partly overlaps its bias"):
            call(sends, recvs, [recvs[0], biases[1]])
        call(sends, recvs, biases)
        comm.sync()
        assert [recv.values.tolist() for recv in recvs] == [list(103 * ramp), list(203 * ramp)]


@pytest.mark.parametrize(
    "left_out", ["name", "arrays", "kernels", "bus_factor", "reference", "on_nccl"]
)
def test_a_collective_that_leaves_something_out_cannot_be_made(left_out):
    given = {name: vars(AllReduce)[name] for name in vars(AllReduce) if name[0] != "_"}
    type("Whole", (Collective,), given)()
    del given[left_out]
    with pytest.raises(TypeError, match=left_out):
        type("Lacking", (Collective,), given)()


def test_no_kernel_claims_a_collective_that_does_not_name_it(monkeypatch):
    monkeypatch.setitem(COLLECTIVES, Biased.name, Biased())
    with yali.Comm(["cpu"] * 2) as comm:
        assert comm.plan(8, "fp32", collective=Biased.name).kernel == "toy"
        with pytest.raises(ValueError, match="kernel=stream cannot run biased_allreduce"):
            comm.plan(8, "fp32", collective=Biased.name, kernel="stream")


@pytest.mark.parametrize("kernel", RMSNORM.kernels)
def test_each_kernel_of_rows_runs_the_epilogue_that_it_is_given(monkeypatch, kernel):
    monkeypatch.setitem(COLLECTIVES, Weighed.name, Weighed())
    rows, weight = np.arange(3 * 100, dtype="float32").reshape(3, 100), np.arange(100, dtype="f4")
    outs, residuals = ([np.ones_like(rows) for _ in range(2)] for _ in range(2))
    arrays = [rows, 2 * rows], outs, residuals, residuals, [weight] * 2, None, None
    with yali.Comm(["cpu"] * 2) as comm:
        plan = comm.plan(rows.size, "fp32", collective=Weighed.name, kernel=kernel)
        comm._call(Weighed.name, arrays, "sum", 0, None, plan, RMSNORM.scalars())
    assert np.array_equal(outs, [(3 * rows + 1) * weight] * 2)
