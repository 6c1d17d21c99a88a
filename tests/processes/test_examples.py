"""The examples run as their docstrings say. Each checks its own result."""

from pathlib import Path

import pytest

from support.launch import run
from support.scripts import run_python

EXAMPLES = Path(__file__).parent.parent.parent / "examples"
RUNS = {
    "simple.py": (None, "1 + 2 = 3"),
    "multilane.py": (None, "exact with: stream, 8 lanes"),
    "simple_mpi.py": ("mpiexec", "rank 1 of 2 has 3"),
    "multilane_mpi.py": ("mpiexec", "exact with: flash, 8 lanes"),
    "simple_torchrun.py": ("torchrun", "rank 1 of 2 has 3"),
}


def check(name, launcher, printed, **env):
    done = run(launcher, 2, EXAMPLES / name, env=env, timeout=200)
    assert done.returncode == 0 and printed in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "simple.py" else pytest.mark.slow) for n in RUNS]
)
def test_example_runs_on_the_emulator(name):
    check(name, *RUNS[name], CUDA_VISIBLE_DEVICES="")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*RUNS, "cuda_graph.py"])
def test_example_runs_on_the_gpu(name):
    check(name, *RUNS.get(name, (None, "replay 2 is exact")))


def test_the_example_of_the_collectives_needs_no_extra():
    printed = run_python(f"""
        import runpy, sys
        sys.modules.update(dict.fromkeys(["torch", "cupy", "mpi4py", "cuda", "nccl"]))
        runpy.run_path({str(EXAMPLES / "collectives.py")!r})
    """)
    assert "allreduce       [30 33 36] [30 33 36] [30 33 36]" in printed
    assert "alltoall        [ 0 10 20] [ 1 11 21] [ 2 12 22]" in printed


@pytest.mark.slow
def test_the_cupy_example_takes_numpy_without_a_gpu():
    check("cupy_mpi.py", "mpiexec", "rank 1 of 2 has 3 in a numpy array", CUDA_VISIBLE_DEVICES="")


@pytest.mark.gpu
def test_the_cupy_example_runs_on_the_gpu():
    pytest.importorskip("cupy")
    check("cupy_mpi.py", "mpiexec", "rank 1 of 2 has 3 in a cupy array")


def decode(launcher, *flags, **env):
    done = run(launcher, 3, EXAMPLES / "llama.py", *flags, env=env, timeout=300)
    assert done.returncode == 0 and "both match the unsharded" in done.stdout, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_real_model_decodes_on_the_emulator():
    printed = decode(None, "--prompt", "Once upon", "--tokens", "2", CUDA_VISIBLE_DEVICES="")
    assert printed.count("ms per token: 'Once upon a time'") == 2


@pytest.mark.slow
def test_random_weights_need_no_network_and_ranks_may_be_processes():
    decode("torchrun", "--random", "--tokens", "1", CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")


@pytest.mark.gpu
@pytest.mark.parametrize("launcher", [None, "torchrun"])
def test_a_model_decodes_in_cuda_graphs(launcher):
    assert "on the emulator" not in decode(launcher, "--random", "--tokens", "8")
