"""The wheel that `make dist` builds works in a clean environment outside the checkout.

The environment has no extras. Making it needs a package index.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.cli import assert_refused, sweep_rows
from support.gpu import needs_compiler
from support.lessons import LESSONS, ordering_lines, without_line

ROOT = Path(__file__).parent.parent
STRAYS = (".venv/pyvenv.cfg", "trace.svg", "scratch/notes.md", "src/yali_numba/__pycache__/a.pyc")
SHIPPED = "yali_numba/compile/shipped/"
# All that two ranks load to verify their link, and for a sum of float32 with table pcie.
KERNELS = ["link_check-workspace-uint64-copy-8"]
KERNELS += [f"{name}-allreduce-float32-sum-2" for name in ("stream", "push")]

pytestmark = [pytest.mark.slow, needs_compiler]


def call(folder, *words, **variables):
    left_out = "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "MAKEFLAGS"
    inherited = {name: value for name, value in os.environ.items() if name not in left_out}
    options = {"capture_output": True, "text": True, "timeout": 400}
    return subprocess.run(words, cwd=folder, env=inherited | variables, check=False, **options)


def output(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_under(folder):
    paths = (path for path in folder.rglob("*") if not {"__pycache__", "shipped"} & {*path.parts})
    return {path.relative_to(folder.parent).as_posix() for path in paths if path.is_file()}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """Built from a copy of the checkout, with the litter that use leaves in one."""
    copy = tmp_path_factory.mktemp("build") / "project"

    def left_out(folder, names):
        environments = [name for name in names if os.path.exists(f"{folder}/{name}/pyvenv.cfg")]
        return [".git", ".mypy_cache", "build", "dist", "shipped", *environments]

    shutil.copytree(ROOT, copy, ignore=left_out)
    for stray in STRAYS:
        (copy / stray).parent.mkdir(exist_ok=True)
        (copy / stray).touch()
    # With this environment's programs, and without installing into it.
    words = [f"BIN={Path(sys.executable).parent}", "EXTRAS=none", "--old-file=.venv/dist-none"]
    words += ["ARCHS=90", "ARGS=" + " ".join(f"--only {name}" for name in KERNELS)]
    output(call(copy, "make", "dist", *words, YALI_CACHE_DIR=str(copy.parent / "cache")))
    assert not (copy / "src" / SHIPPED).exists()
    return copy / "dist"


@pytest.fixture(scope="module")
def installed(dist, tmp_path_factory):
    """Runs a program of the clean environment."""
    home = tmp_path_factory.mktemp("user")
    programs = home / "venv" / "bin"
    output(call(home, sys.executable, "-m", "venv", "--without-pip", programs.parent))
    pip = sys.executable, "-m", "pip", "--python", programs / "python"
    output(call(home, *pip, "install", "--no-compile", *dist.glob("*.whl")))
    return lambda program, *words, **variables: call(home, programs / program, *words, **variables)


def test_the_sdist_holds_the_project_and_no_litter(dist):
    with tarfile.open(*dist.glob("*.tar.gz")) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert names >= {"LICENSE", "Makefile", "README.md", "scripts/ship_kernels.py"}
    assert names >= files_under(ROOT / "docs") | files_under(ROOT / "tests")
    assert not names & set(STRAYS) and not any(SHIPPED in name for name in names)


def test_the_wheel_holds_the_whole_package_its_kernels_and_nothing_else(dist):
    with zipfile.ZipFile(*dist.glob("*.whl")) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    kernels = {name for name in names if name.startswith(SHIPPED)}
    assert len(kernels) == len(KERNELS)
    assert names - kernels == files_under(ROOT / "src" / "yali_numba")
    assert names >= {"yali_numba/py.typed", "yali_numba/dispatch/tables/nvlink.toml"}


def test_set_up_and_a_first_call_load_no_compiler(installed, tmp_path):
    source = f"""
import site, sys
sys.path.append({str(ROOT / "tests")!r})
site.addsitedir({sysconfig.get_path("purelib")!r})  # It has the compiler too.
import numpy as np
import yali_numba as yali
from yali_numba.compile import cache
from support.timed_standin import timed_stand_in

def noted(variant, *rest):
    cubin = real["shipped"](variant, *rest)
    assert cubin.startswith(b"\\x7fELF") and variant.entry_name.encode() in cubin
    driver.real_cubins[cubin] = variant
    return cubin

real = dict(vars(cache))
with timed_stand_in(2) as driver:
    vars(cache).update(real, shipped=noted)  # The stand-in has replaced the cache.
    with yali.Comm([0, 1], tuning="pcie") as comm:
        arrays = [driver.array(gpu, np.full(4, gpu + 1, np.float32)) for gpu in (0, 1)]
        comm.allreduce(arrays)
        comm.sync()
        assert arrays[0].values.tolist() == [3] * 4
assert yali.__file__.startswith(sys.prefix)
assert not {{"numba", "llvmlite", "yali_numba.compile.compiler"}} & set(sys.modules)
libraries = open("/proc/self/maps").read()
assert "libnvvm" not in libraries and "libnvJitLink" not in libraries
print(*driver.real_cubins.values())
"""
    loaded = output(installed("python", "-c", source, YALI_CACHE_DIR=str(tmp_path / "cache")))
    assert sorted(loaded.split()) == sorted(KERNELS) and not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("page", "printed"),
    [("README.md", "[3. 3. 3. 3.] [3. 3. 3. 3.]"), ("docs/api.md", "[1. 2. 3. 4.] [1. 1. 2. 3.]")],
)
def test_the_first_program_of_a_page_needs_no_extra(installed, page, printed):
    program = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    assert output(installed("python", "-c", program)) == f"{printed}\n"


def test_the_example_of_the_collectives_needs_no_extra(installed):
    assert "[30 33 36]" in output(installed("python", ROOT / "examples" / "collectives.py"))


def test_the_commands_run_on_the_emulator(installed, tmp_path):
    assert sweep_rows(installed("yali", "bench"))
    assert re.search(r"(?m)^Table +emulator", output(installed("yali", "info")))
    output(installed("yali", "check"))
    output(installed("yali", "trace", "--svg", tmp_path / "trace.svg"))
    assert ElementTree.parse(tmp_path / "trace.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.stem)
def test_a_lesson_runs_on_the_emulator(installed, lesson, tmp_path):
    said = output(installed("python", shutil.copy(lesson, tmp_path)))
    assert said.startswith("no race, and on ['cpu', 'cpu'")


def test_a_lesson_without_a_barrier_exits_with_its_race_and_draws_it(installed, tmp_path):
    copy = without_line(LESSONS[0], ordering_lines(LESSONS[0])[0], tmp_path)
    done = installed("python", copy, tmp_path / "trace.svg")
    assert done.returncode == 1 and not done.stdout
    assert len(re.findall(rf"{copy.name}:\d+ in allreduce: .*inbox", done.stderr)) == 2
    assert "race with seed" in "".join(
        ElementTree.parse(tmp_path / "trace.svg").getroot().itertext()
    )


def test_ones_own_kernel_on_a_gpu_names_the_missing_extra(installed):
    source = LESSONS[0].read_text().replace("threads=THREADS)", "threads=THREADS, devices=[0, 0])")
    done = installed("python", "-c", source)
    assert done.returncode == 1 and 'pip install ".[cu13]"' in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("extra", "words", "variables"),
    [
        ("cu13", "bench --device 0", {}),
        ("plot", "bench --plot sweep.png", {}),
        ("mpi", "bench", {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"}),
        ("torch", "bench", {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1"}),
    ],
    ids=["cu13", "plot", "mpi", "torch"],
)
def test_a_missing_extra_is_one_line_with_its_fix(installed, extra, words, variables):
    assert_refused(installed("yali", *words.split(), **variables), f'pip install ".[{extra}]"')


def test_torch_finds_the_backend_and_imports_little_of_ours(installed, tmp_path):
    torch = pytest.importorskip("torch")
    source = f"""
import sys
sys.path.append({str(Path(torch.__file__).parent.parent)!r})
import torch, torch.distributed as dist
assert sys.modules["yali_numba"].__file__.startswith(sys.prefix)
assert not {{"yali_numba.comm", "yali_numba.integrations.torch.backend"}} & set(sys.modules)
dist.init_process_group("yali", {(tmp_path / "store").as_uri()!r}, rank=0, world_size=1)
dist.all_reduce(torch.ones(4))
print(type(dist.group.WORLD).__name__)
dist.destroy_process_group()
"""
    assert output(installed("python", "-c", source)) == "ProcessGroupYali\n"
