"""The examples run as their docstrings say. Each checks its own result."""

from pathlib import Path

import pytest

from support.launch import run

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
