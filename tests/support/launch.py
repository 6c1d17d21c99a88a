"""Running scenarios in several processes, many to a launch, with a result for each.

A scenario is a function of a `support.worker.Rank`, at the top level of any file. It passes if it
returns on every rank, and what it returns (anything that JSON carries) goes back to the test:

    outcomes = launch("mpiexec", 2, [sums_agree, (counts_differ, {"theirs": 998})], tmp_path)
    assert outcomes.of(sums_agree) == [3.0, 3.0]

"mpiexec" and "torchrun" run all scenarios in the same processes. "bare" forks fresh ones for each,
joined by a torch store, and lets the others live on when one dies.
"""

import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

import yali_numba

LAUNCHERS = ("mpiexec", "torchrun", "bare")
_TESTS = Path(__file__).parent.parent
_PACKAGE_PARENT = Path(yali_numba.__file__).parent.parent


def environment(**extra):
    """For child processes: this copy of the package, loopback only, and any MPI run as any user."""
    inherited = [
        os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p
    ]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(_PACKAGE_PARENT), str(_TESTS), *inherited]),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "lo",
        "UCX_TLS": "self,sm",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
        "OMPI_MCA_coll_hcoll_enable": "0",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_MCA_plm_rsh_agent": "false",  # It insists on finding ssh, even for one machine.
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        **extra,
    }


def command(launcher, world, *arguments):
    """Runs `python *arguments` in `world` processes, or in one if there is no launcher."""
    arguments = [sys.executable, *map(str, arguments)]
    if launcher == "mpiexec":
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        return [shutil.which("mpiexec", path=path) or "mpiexec", "-n", str(world), *arguments]
    if launcher == "torchrun":
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        options = ["--nnodes=1", f"--nproc-per-node={world}", *meeting, "--no-python"]
        return [sys.executable, "-m", "torch.distributed.run", *options, *arguments]
    return arguments


def run(launcher, world, *arguments, env=None, timeout=300):
    """Run `command(...)`. One that outlasts the timeout is stopped, and gives the status None."""
    if launcher and sys.platform != "linux":
        pytest.skip("one process per rank needs Linux")
    words = command(launcher, world, *arguments)
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
        child = subprocess.Popen(
            words, env=environment(**env or {}), start_new_session=True, **options
        )
        status = None
        try:
            with suppress(subprocess.TimeoutExpired):
                status = child.wait(timeout)
        finally:
            # A launcher passes the first on to its processes, which have groups of their own.
            for stop in (signal.SIGTERM, signal.SIGKILL) if status is None else ():
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(child.pid, stop)
                    child.wait(15)
        out.seek(0)
        err.seek(0)
        texts = [file.read().decode(errors="replace") for file in (out, err)]
    return subprocess.CompletedProcess(words, status, *texts)


def scenarios_in(*modules):
    """The modules' public functions that take `me` first, in order."""
    return [
        function
        for module in modules
        for name, function in vars(module).items()
        if inspect.isfunction(function) and function.__module__ == module.__name__
        if not name.startswith("_") and list(inspect.signature(function).parameters)[:1] == ["me"]
    ]


def name_of(scenario):
    """A scenario is a function, or a function and its keyword arguments."""
    function, keywords = scenario if isinstance(scenario, tuple) else (scenario, {})
    return "-".join([function.__name__, *(f"{key}={value}" for key, value in keywords.items())])


@dataclass
class Outcomes:
    names: list
    world: int
    folder: Path
    process: subprocess.CompletedProcess

    @property
    def log(self):
        done = self.process
        return f"status {done.returncode}\n{done.stdout[-3000:]}\n{done.stderr[-6000:]}"

    def _results(self, index):
        paths = [self.folder / f"{index}.{rank}.result" for rank in range(self.world)]
        return [json.loads(p.read_text()) if p.exists() else {"error": "no result"} for p in paths]

    def _failures(self, index):
        return [
            f"{self.names[index]} on rank {rank}: {result['error']}"
            for rank, result in enumerate(self._results(index))
            if "error" in result
        ]

    def of(self, scenario):
        """What each rank returned. Fails, with every rank's traceback, unless all passed."""
        index = self.names.index(scenario if isinstance(scenario, str) else name_of(scenario))
        if failures := self._failures(index):
            raise AssertionError("\n".join([*failures, self.log]))
        return [result["value"] for result in self._results(index)]

    def check(self):
        """Fail, showing every scenario that did, unless all passed and the launch ended well."""
        failures = []
        for index, name in enumerate(self.names):
            failures += self._failures(index)
            print(f"{name}: {self._results(index)[0].get('seconds')} s")
        if failures or self.process.returncode != 0:
            raise AssertionError("\n\n".join([*failures, self.log]))


def launch(launcher, world, scenarios, folder, *, device="cpu", env=None, timeout=300, **options):
    """`options` are the defaults of each `Rank.comm()`. `folder` gets the results."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    steps = []
    for scenario in scenarios:
        function, keywords = scenario if isinstance(scenario, tuple) else (scenario, {})
        steps.append((inspect.getfile(function), function.__name__, keywords))
    job = {"launcher": launcher, "world": world, "device": device, "options": options}
    (folder / "job.json").write_text(json.dumps({**job, "steps": steps, "timeout": timeout}))
    process = run(launcher, world, "-m", "support.worker", folder, env=env, timeout=timeout)
    return Outcomes([name_of(scenario) for scenario in scenarios], world, folder, process)
