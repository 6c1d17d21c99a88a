"""A kernel computes on the emulator what Numba's compiled code computes."""

import math
import runpy
from typing import NamedTuple

import numba
import numpy as np
import pytest
from numba import cuda

from yali_numba import lab

from support.expressions import random_arguments, random_kernel

NAN, INF = math.nan, math.inf


def assert_emulator_agrees(kernel, sources, seed, run_compiled):
    ours, theirs = (random_arguments(seed, len(sources)) for _ in range(2))
    lab.launch(kernel, *ours, threads=1, devices=["cpu"])
    run_compiled(*theirs)
    wrong = []
    for got, wanted in zip(ours[-2:], theirs[-2:], strict=True):
        differs = (got != wanted) & ((got == got) | (wanted == wanted))
        places = {place[-1]: tuple(place) for place in np.argwhere(differs)}
        wrong += [f"{sources[i]}: {got[at]!r}, not {wanted[at]!r}" for i, at in places.items()]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("seed", "count"), [(0, 20), *(pytest.param(n, 50, marks=pytest.mark.slow) for n in (1, 2, 3))]
)
def test_random_arithmetic_gives_what_njit_gives(seed, count, tmp_path, rare_collections):
    compiled, _ = random_kernel(seed, count, tmp_path, numba.njit(error_model="numpy"))
    kernel, sources = random_kernel(seed, count, tmp_path, cuda.jit)
    assert_emulator_agrees(kernel, sources, seed, lambda *given: compiled(0, *given))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [4, 5, 6])
def test_random_arithmetic_gives_what_a_gpu_gives(seed, tmp_path, rare_collections):
    kernel, sources = random_kernel(seed, 50, tmp_path, cuda.jit, on_gpu=True)
    assert_emulator_agrees(
        kernel, sources, seed, lambda *given: lab.launch(kernel, *given, threads=1, devices=[0])
    )


def values_of(launch, cases, folder, dtype, **numbers):
    """The numbers are the kernel's arguments, so that the compiler cannot work anything out."""
    lines = [f"    out[rank, {index}] = {case}\n" for index, case in enumerate(cases)]
    (folder / "kernel.py").write_text(
        "import math\nimport numpy as np\nfrom numba import cuda\n"
        f"@cuda.jit\ndef kernel(rank, out, {', '.join(numbers)}):\n{''.join(lines)}"
    )
    out = np.zeros((1, len(cases)), dtype)
    launch(runpy.run_path(str(folder / "kernel.py"))["kernel"], out, *numbers.values())
    return dict(zip(cases, out[0].tolist(), strict=True))


def test_integers_widen_wrap_and_never_raise(launch, tmp_path):
    cases = {
        "np.uint32(u) << 32 | 7": 100_000 << 32 | 7,
        "np.int32(u) * 100_000": 10**10,
        "u - np.uint32(u + 1) > 2": 1,
        "u - (u + 1) > 2": 0,
        "(u if nought == 0 else 0) - np.uint32(u + 1) > 2": 0,
        "~u": 2**32 - 1 - 100_000,
        "~(u > 1) + (u > 2) + (u > 3)": 2,
        "np.uint8(u) + np.int16(-u)": 160 + 31_072,
        "np.uint64(nought - 1) >> 1": 2**63 - 1,
        "u // nought + u % nought + divmod(u, nought)[0]": 0,
        "(nought + 2) ** (nought - 1)": 0,
        "(nought + 3) ** 39": 3**39,
        "u << nought + 64": 0,
        "-np.int64(u) >> nought + 200": -1,
        "type(u)(nought - 1)": 2**32 - 1,
        "isinstance(nought, int) + 2 * isinstance(large, (int, np.float32))": 1,
        "len(range(u, 3 * u, u)) + range(u).stop": 100_002,
        "np.int32(large)": 2**31 - 1,
        "np.uint32(-large)": 0,
        "int(-large)": -(2**63),
        "np.int32(np.float32(nan))": 0,
        "int(nan)": -(2**63),
        "round(nought + 2.5) + round(nought - 3.5)": -2,
        "cuda.popc(np.int32(nought - 1)) + u.bit_count()": 32 + 6,
        "100 * cuda.clz(u) + cuda.ffs(u) + cuda.ffs(nought)": 1506,
        "np.float32(large).view(np.uint32) << 1": int(np.float32(1e30).view(np.uint32)) << 1,
    }
    numbers = {"u": np.uint32(100_000), "nought": 0, "large": 1e30, "nan": NAN}
    assert values_of(launch, cases, tmp_path, np.int64, **numbers) == cases


def test_floats_keep_numbas_types_and_never_raise(launch, tmp_path):
    f, h = np.float32(0.1), np.float16(0.1)
    cases = {
        "f * 0.1": float(f) * 0.1,
        "f * 3": float(f) * 3,
        "f * np.int16(3)": f * np.float32(3),
        "(f if nought == 0 else 0) * f": float(f) ** 2,
        "max(f, nought) * f": float(f) ** 2,
        "float(f) * f": f * f,
        "f ** 2": f * f,
        "math.sqrt(f)": np.sqrt(f),
        "np.maximum(f, np.int16(nought)) * f": f * f,
        "math.sqrt(nought + 2)": math.sqrt(2),
        "math.floor(f + np.float32(3)) * f": np.float32(3) * f,
        "math.ldexp(f, np.int32(3))": 8 * f,
        "math.copysign(f, -1.0)": -f,
        "1 / nought": INF,
        "-1.0 / nought": -INF,
        "f % nought": NAN,
        "(nought - 8.0) ** 0.5": NAN,
        "math.sqrt(-f)": NAN,
        "math.acos(nought + 2)": NAN,
        "math.log(nought)": -INF,
        "math.exp(nought + 1000)": INF,
        "math.lgamma(nought)": INF,
        "math.floor(1 / nought)": INF,
        "max(f % nought, f)": f,
        "math.isnan(f % nought) + math.isinf(f)": 1,
        "np.float32(nought + 1e300)": INF,
        "h + np.float16(nought + 1)": np.float16(1.1),
        "h * h": h * h,
        "-h": -h,
        "h * f": np.float32(h) * f,
        "h * 3": float(h) * 3,
        "h < np.float16(f)": 0,
        "np.float16(nought + 60_000) + np.float16(nought + 60_000)": INF,
    }
    got = values_of(launch, cases, tmp_path, np.float64, f=f, h=h, nought=0)
    np.testing.assert_equal(got, {case: float(value) for case, value in cases.items()})


def test_float16_is_summed_in_float16_unless_the_total_starts_wider(launch):
    @cuda.jit
    def kernel(rank, send, recv):
        tile = cuda.shared.array(1, send.dtype)
        tile[0], wide = 0, np.float32(0)
        for value in send[rank]:
            tile[0] += value
            wide += value
        recv[rank, 0], recv[rank, 1] = tile[0], wide

    send, recv = np.float16([[2048, 1, 1, 1, 1]]), np.zeros((1, 2), np.float16)
    launch(kernel, send, recv)
    assert recv.tolist() == [[2048, 2052]]


class Step(NamedTuple):
    size: int
    scale: float


STEP, TABLE, WIDE = Step(np.uint8(200), np.float32(0.1)), np.int32([1 << 30, 3]), False


@cuda.jit(device=True)
def square_if(wanted, value):
    if not wanted:
        value = 0
    return value * value


def test_a_variable_has_one_type_on_all_paths(launch):
    @cuda.jit
    def kernel(rank, words, floats, out):
        f, row, counter = floats[rank], out[rank], words[rank]
        row[0], row[1] = square_if(True, f), square_if(True, counter) - np.uint32(5) < 0
        best, count = f, np.uint64(2**60)
        while True:
            if cuda.atomic.add(words, rank, 0) == 0:
                best = cuda.shfl_sync(1, 0.5, 0)
                continue
            count += 1
            break
        row[2], row[3] = best * f, count - 2**60
        count = np.uint64(count)
        for _ in range(rank + 1):
            count += 1
        row[4] = count - 2**60  # As uint64 and int64 have met, it is a float64.
        pair = (f, 1) if rank == 0 else (0.0, 1)
        row[5], row[6] = pair[0] * f, (0.0 if WIDE else f) * f
        row[7], row[8] = TABLE[rank] * TABLE[rank], STEP.size + STEP.size + STEP.scale

    f, out = np.float32(0.1), np.zeros((1, 9))
    launch(kernel, np.uint32([2]), np.float32([f]), out)
    wide = float(f) ** 2
    assert out[0].tolist() == [wide, 1, wide, 1, 0, wide, f * f, 2**60, 400 + float(f)]


def test_a_file_that_was_edited_after_its_import_does_not_change_the_kernel(tmp_path):
    source = "from numba import cuda\n@cuda.jit\ndef kernel(rank, x):\n    x[0] = (x[0] or 0) + 1\n"
    (path := tmp_path / "edited.py").write_text(source)
    kernel, x = runpy.run_path(str(path))["kernel"], np.float32([5])
    path.write_text(source.replace("+", "-"))
    lab.launch(kernel, x, threads=1, devices=["cpu"])
    assert x[0] == 6


def test_working_out_types_runs_none_of_the_kernels_calls(capsys):
    @cuda.jit
    def kernel(rank, x):
        value = x[rank] if rank else 0
        print("has", value)

    lab.launch(kernel, np.ones(1, np.float32), threads=1, devices=["cpu"])
    assert capsys.readouterr().out == "has 0.0\n"
