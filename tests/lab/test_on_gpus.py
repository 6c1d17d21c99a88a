"""The way to a GPU: Numba's compiler, and the driver's calls against the stand-in."""

import re
from functools import partial

import numpy as np
import pytest
from numba import cuda

from yali_numba import CommTimeout, YaliError, lab
from yali_numba.user_kernels.compiler import compile_job
from yali_numba.user_kernels.job import make_job, make_shape

from support.gpu import needs_compiler
from support.lessons import LESSONS, run_here
from support.own_kernels import gpus

pytestmark = needs_compiler
each_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.stem)


@cuda.jit
def swap(rank, send, scale, recv, flags, adds):
    for i, j in np.ndindex(send.shape[1:]):
        recv[1 - rank, i, j] = send[rank, i, j] * scale + adds
    cuda.atomic.add(flags, 1 - rank, rank + 1)


def launch_swap(devices, **options):
    send = np.arange(24, dtype=np.int16).reshape(2, 3, 4).transpose(0, 2, 1)
    recv, flags = np.zeros((2, 4, 3)), np.ones(2, np.uint32)
    used = lab.launch(
        swap, send, np.float32(0.5), recv, flags, True, threads=1, devices=devices, **options
    )
    assert np.array_equal(recv, send[::-1] / 2 + 1) and flags.tolist() == [3, 2]
    return used


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "used"), [(None, [0, 0]), ([2, "cuda:1"], [2, 1])])
def test_each_ranks_part_of_an_array_lies_on_its_gpu(devices, used):
    with gpus(3) as stand:
        assert launch_swap(devices) == used
    assert stand.homes == [used] * 3


@pytest.mark.slow
def test_gpus_that_cannot_run_the_kernel_are_refused(monkeypatch):
    with gpus(3, unlinked=[(0, 2)]) as stand:
        with pytest.raises(YaliError, match="GPU 0 has no peer access to GPU 2"):
            launch_swap([0, 2])
        with pytest.raises(ValueError, match=r"holds 256 blocks of swap at once.* have 258"):
            launch_swap([0, 0], blocks=129)
        stand.native_atomics = False
        with pytest.raises(YaliError, match="GPU 0 has no atomics over its link to GPU 1"):
            launch_swap([0, 1])
        launch_swap([1, 1])
        monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
        with pytest.raises(YaliError, match="CUDA_LAUNCH_BLOCKING"):
            launch_swap([1, 1])


@pytest.mark.slow
def test_a_kernel_that_outlasts_the_timeout_keeps_its_memory_until_it_ends():
    with gpus(1) as stand:
        stand.stuck = True
        with pytest.raises(CommTimeout, match="still runs on rank 0 and rank 1 after"):
            launch_swap([0, 0], timeout=0.01)
        with pytest.raises(YaliError, match="an earlier kernel still runs"):
            launch_swap([0, 0])
        stand.stuck = False
        launch_swap([0, 0])


def assert_system_scope(program):
    assert program.cubin.startswith(b"\x7fELF") and program.has_atomics
    atomics = re.findall(r"(?m)^\s*((?:atom|red)\.\S+)", program.ptx)
    assert atomics and all(".sys." in each or ".shared." in each for each in atomics), atomics


@pytest.mark.slow
@each_lesson
def test_a_lesson_compiles_and_runs_on_separate_gpus_of_the_stand_in(lesson, monkeypatch, capsys):
    def launch(kernel, *arguments, threads, blocks=1, shared_bytes=0, launch=lab.launch):
        job = make_job(kernel, arguments, make_shape(blocks, threads, shared_bytes), 1)
        for arch in 75, 100:
            assert_system_scope(compile_job(job, arch))
        devices = range(len(arguments[0]))
        return launch(kernel, *arguments, devices=devices, **job.shape._asdict())

    monkeypatch.setattr(lab, "check", partial(lab.check, seeds=[0]))
    monkeypatch.setattr(lab, "launch", launch)
    with gpus(3):
        run_here(lesson)
    assert "on [0, 1" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("arch", [75, 100])
def test_every_atomic_is_compiled_with_system_scope(arch):
    @cuda.jit
    def kernel(rank, words, floats):
        tile = cuda.shared.array(1, np.int32)
        words[0] = cuda.syncthreads_and(cuda.atomic.add(tile, 0, 1)) + cuda.atomic.inc(words, 1, 9)
        words[0] += cuda.atomic.cas(words, 1, 0, 1) + cuda.atomic.max(words, 1, 3)
        words[0] += cuda.atomic.dec(words, 1, 9) + cuda.atomic.xor(words, 1, 3)
        cuda.atomic.add(floats, 0, 1)
        cuda.atomic.nanmin(floats, 1, 1)

    arrays = np.zeros(2, np.uint32), np.zeros(2, np.float32)
    assert_system_scope(compile_job(make_job(kernel, arrays, make_shape(1, 1, 0), 1), arch))


@pytest.mark.gpu
def test_arguments_reach_a_real_gpu():
    assert launch_swap([0, 0]) == [0, 0]


@pytest.mark.gpu
@each_lesson
def test_a_lesson_runs_on_separate_gpus(lesson, monkeypatch):
    from yali_numba.gpu.driver import device_count

    if (count := device_count()) < 2:
        pytest.skip("needs two GPUs")

    def launch(kernel, *arguments, launch=lab.launch, **grid):
        devices = [rank % count for rank in range(len(arguments[0]))]
        return launch(kernel, *arguments, devices=devices, **grid)

    monkeypatch.setattr(lab, "launch", launch)
    assert run_here(lesson)["devices"][:2] == [0, 1]
