"""What allreduce_rmsnorm refuses, and what it leaves when ranks disagree."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import yali_numba as yali
from benchmarks.per_rank import CommPerRank
from yali_numba.engine.internals import Internals

from support.norm import KERNELS, NormCase, PreparedNorm, run_norms

FP8 = ml_dtypes.float8_e4m3fn


def pair(count, dtype="float32"):
    return [np.ones(count, dtype) for _ in range(2)]


def read_only(arrays):
    views = [array.view() for array in arrays]
    for view in views:
        view.flags.writeable = False
    return views


def quantised(**scales):
    return {"out": pair(24, FP8), **scales}


# What takes the place of some of a sound call's arguments, and what the error then says.
REFUSED = {
    "weight of rank 0 has 0 elements": lambda a: {"weight": pair(0)},
    "hidden size must be from 1 to 65536": lambda a: {"weight": pair(65537)},
    "send of rank 0 has 24 elements, which are not whole rows of 7": lambda a: {"weight": pair(7)},
    "weight of rank 1 has 4 float32": lambda a: {"weight": [a["weight"][0], np.ones(4, "f4")]},
    "weight of rank 0 has 8 float16": lambda a: {"weight": pair(8, "float16")},
    "residual of rank 0 has 16 float32": lambda a: {"residual": pair(16)},
    "residual of rank 0 has 24 float64": lambda a: {"residual": pair(24, "float64")},
    "out of rank 0 has 24 float16": lambda a: {"out": pair(24, "float16")},
    "rank 1 passed 16 float32": lambda a: {"send": [a["send"][0], a["send"][1][:16]]},
    "float32, and not float64": lambda a: {"send": pair(24, "float64")},
    "weight is a NoneType": lambda a: {"weight": None},
    "no room for the sum": lambda a: quantised(residual=None, scale=pair(1)),
    "out of rank 0 partly overlaps its weight": lambda a: {
        "residual": None,
        "weight": [one[:8] for one in a["out"]],
    },
    "residual of rank 0 is read-only": lambda a: {"residual": read_only(a["residual"])},
    "out of rank 0 is read-only": lambda a: {"out": read_only(a["out"])},
    "out of rank 0 partly overlaps its residual": lambda a: {"out": a["residual"]},
    "residual of rank 0 partly overlaps its send": lambda a: {"residual": a["send"]},
    "overlaps its weight": lambda a: {"weight": [one[:8] for one in a["residual"]]},
    "overlaps residual of rank 1": lambda a: {"residual": a["residual"][:1] * 2},
    "out of rank 0 partly overlaps its send; use separate arrays$": lambda a: {
        "out": [one.view(FP8)[:24] for one in a["send"]],
        "scale": pair(1),
    },
    "token_scales of rank 0 partly overlaps its weight": lambda a: quantised(
        token_scales=[one[:3] for one in a["weight"]]
    ),
    "needs exactly one of scale and token_scales": lambda a: quantised(),
    "exactly one of scale": lambda a: quantised(scale=pair(1), token_scales=pair(3)),
    "need an out of float8_e4m3fn": lambda a: {"scale": pair(1)},
    "scale of rank 0 has 3 float32": lambda a: quantised(scale=pair(3)),
    "token_scales of rank 0 has 3 float16": lambda a: quantised(token_scales=pair(3, "float16")),
    "eps must be finite as a float32, and at least 0": lambda a: {"eps": -1e-6},
    "eps must be finite": lambda a: {"eps": float("nan")},
    "eps must be finite as": lambda a: {"eps": 10**400},
    "eps must be a number, not a str": lambda a: {"eps": "1e-6"},
    "weight_bias must be finite": lambda a: {"weight_bias": 1e39},
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_bad_argument_is_refused_by_name_with_nothing_written(words):
    with yali.Comm(["cpu"] * 2) as comm:
        call = PreparedNorm(comm, "cpu", NormCase(3, 8))
        with pytest.raises((TypeError, ValueError), match=words):
            call.call(**REFUSED[words](call.arrays))
        call.verify(called=False)
        assert call.call() is call.arrays["out"]
        call.verify()


def test_a_plan_for_the_other_collective_is_refused():
    with yali.Comm(["cpu"] * 2) as comm:
        with pytest.raises(ValueError, match="kernel=push cannot run allreduce_rmsnorm"):
            PreparedNorm(comm, "cpu", NormCase(3, 8)).call(plan=comm.plan(24, "fp32"))
        with pytest.raises(TypeError, match="and not int32"):
            comm.plan(24, "int32", collective="allreduce_rmsnorm")


def test_a_table_that_knows_no_norm_and_a_variable_for_another_kernel_still_serve(
    tmp_path, monkeypatch
):
    (tmp_path / "t.toml").write_text('format = 1\nkernel = [{ use = "flash" }]')
    monkeypatch.setenv("YALI_KERNEL_MODE", "stream")
    with yali.Comm(["cpu"] * 2, tuning=tmp_path / "t.toml") as comm:
        run_norms(comm, "cpu", NormCase(3, 8))


def streams_on(device, count):
    if device == "cpu":
        return [None] * count
    torch.cuda.synchronize()
    return [torch.cuda.Stream() for _ in range(count)]


def failure_of(call, stream):
    with pytest.raises(yali.YaliError) as raised:
        call.call(stream=stream)
        call.comm.sync()
    return raised.value


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokens": 2, "has_residual": False}, "count"),
        ({"tokens": 8, "hidden": 8}, "hidden size"),
        ({"dtype": "bfloat16", "output": "scale", "offsets": (1,)}, "dtype"),
    ],
)
def test_ranks_that_differ_get_a_mismatch_and_no_result(device, kernel, change, cause):
    case = NormCase(4, 16, plan={"kernel": kernel, "lanes": 2})
    with CommPerRank([device] * 2, 10) as both, ThreadPoolExecutor(2) as threads:
        calls = []
        for comm, ours in zip(both._comms, (case, replace(case, **change)), strict=True):
            comm.warmup(["float32", "bfloat16"], collectives="allreduce_rmsnorm")
            calls.append(PreparedNorm(comm, device, ours))
        errors = list(threads.map(failure_of, calls, streams_on(device, 2)))
    for call, error in zip(calls, errors, strict=True):
        assert isinstance(error, yali.RankMismatch) and f"must use the same {cause}" in str(error)
        call.verify(failed=True)


@pytest.mark.parametrize("output", ["in place", "token_scales"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_an_absent_rank_is_named_and_leaves_no_result(device, kernel, output):
    case = NormCase(5, 9, output=output, plan={"kernel": kernel})
    # The absent rank first hears of the failure as it closes.
    with pytest.raises(yali.CommTimeout), CommPerRank([device] * 2, 5) as both:
        Internals(both._comms[0]).runtime.board.timeout = 0.05
        call = PreparedNorm(both._comms[0], device, case)
        error = failure_of(call, None)
    assert isinstance(error, yali.CommTimeout) and error.ranks == (1,)
    call.verify(failed=True)
