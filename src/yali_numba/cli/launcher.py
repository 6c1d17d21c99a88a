"""Where a command runs: under mpiexec, torchrun or srun, or alone on whatever devices there are."""

import importlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

from ..buffers.arrays import CPU
from ..comm import DEFAULT_TIMEOUT, Comm
from ..engine.options import Options, parse_device
from ..engine.startup import default_device
from ..errors import YaliError
from ..group.join import Carrier, host_identity
from ..group.mpi import MpiCarrier
from ..group.torch import TorchCarrier
from ..measure.job import Job
from ..protocol.layout import MAX_RANKS
from . import pipes
from .reminder import reminding

# The variable in which each launcher gives its number of processes, and those that come with it.
# The innermost comes first.
_LAUNCHERS = (
    ("yali report", pipes.SIZE, {pipes.RANK, pipes.PIPES}),
    ("torchrun", "WORLD_SIZE", {"RANK", "MASTER_ADDR"}),
    ("mpiexec", "OMPI_COMM_WORLD_SIZE", {"OMPI_COMM_WORLD_RANK"}),
    ("mpiexec", "PMI_SIZE", {"PMI_RANK", "MPI_LOCALRANKID"}),
)
# Slurm sets these for every task, also for one that is a user's shell. So may other launchers.
_SLURM_LAUNCHERS = (
    ("srun", "SLURM_STEP_NUM_TASKS", {"SLURM_PROCID"}),
    ("mpiexec", "PMI_SIZE", {"PMI_RANK"}),
)
_QUIET_SECONDS = 5.0  # that the other processes may take before we say what we are waiting for


class Launcher(NamedTuple):
    name: str
    size: int
    variable: str  # that gave the size


class Placement(NamedTuple):
    world_size: int
    gpus: int  # that the ranks use; 0 on the emulator

    @property
    def shares(self) -> bool:
        return 0 < self.gpus < self.world_size


def detect_launcher() -> Launcher | None:
    """The launcher, if it started more processes than this one."""
    for name, variable, others in _LAUNCHERS + (() if _in_slurms_shell() else _SLURM_LAUNCHERS):
        count = os.environ.get(variable, "")
        if others <= os.environ.keys() and count.isdecimal() and int(count) > 1:
            return Launcher(name, int(count), variable)
    return None


def _in_slurms_shell() -> bool:
    """Whether this was started from the shell of `srun --pty`, which only one task has."""
    if not any(name.startswith("SLURM_PTY_") for name in os.environ):
        return False
    try:  # An srun started from that shell passes those on, but gives its tasks no terminal.
        return os.readlink(f"/proc/{os.environ['SLURM_TASK_PID']}/fd/0").startswith("/dev/pts/")
    except (KeyError, OSError):
        return True


def _waiting_aloud(launcher: Launcher, quiet_seconds: float) -> AbstractContextManager[None]:
    """For meeting the other processes. If the variables were only inherited, there are none."""
    name, size, variable = launcher
    awaited = f"{size} processes under {name}, as {variable} says; to run alone, unset it"
    return reminding(awaited, quiet_seconds, DEFAULT_TIMEOUT)


def count_gpus() -> tuple[int, str]:
    """How many GPUs this process can use and, if none, why."""
    try:
        from ..gpu.driver import device_count

        return device_count(), "no GPU is visible"
    except ModuleNotFoundError as error:
        return 0, f"the {error.name} package is not installed"
    except YaliError as error:
        return 0, str(error).partition(";")[0]


@contextmanager
def open_job(ranks: int | None = None, device: str | None = None) -> Iterator[Job]:
    """Collective. `device` puts all ranks on "cpu" or one GPU; `ranks` is for a lone process.

    By default each GPU gets a rank, two ranks share a lone GPU, and without one the emulator runs.
    """
    chosen = None if device is None else parse_device(int(device) if device.isdecimal() else device)
    launcher = detect_launcher()
    if launcher is None:
        yield _alone(ranks, chosen)
        return
    name, size, _ = launcher
    if ranks not in (None, 1, size):
        raise ValueError(f"{name} started {size} processes, each one rank; leave the count out")
    under = {"torchrun": _under_torch, "yali report": _under_report}.get(name, _under_mpi)
    with under(launcher) as (carrier, join):
        hosts = carrier.allgather(host_identity().encode(), DEFAULT_TIMEOUT)
        gpus, why_none = count_gpus()
        if chosen is None:
            local_rank = hosts[: carrier.rank].count(hosts[carrier.rank])
            chosen = default_device(local_rank) if gpus else CPU
            note = "" if gpus else f" ({why_none})"
        else:
            note = ""
        ours: int | str = "cpu" if chosen == CPU else chosen
        everyone = carrier.allgather(_identify(chosen, gpus).encode(), DEFAULT_TIMEOUT)
        where = _whereabouts(size, len(set(everyone)), chosen == CPU)
        description = f"{size} ranks {where}{note}, one process each under {name}"
        yield Job([ours], size, description, partial(join, device=ours), carrier)


def _identify(device: int, gpus: int) -> str:
    """A GPU that does not exist is left for set-up to refuse, which it does on every rank."""
    if not 0 <= device < gpus:
        return str(device)
    from ..gpu.device import Gpu

    return Gpu(device).uuid


def _whereabouts(ranks: int, gpus: int, emulated: bool) -> str:
    if emulated:
        return "on the CPU emulator"
    return f"{'sharing' if gpus < ranks else 'on'} {gpus} GPU{'s' * (gpus != 1)}"


def read_placement(output: str) -> Placement | None:
    """What `_whereabouts` said, from the output of `yali info`."""
    found = re.search(r"(?m)^Ranks +(\d+) ranks (?:on the CPU|(?:on|sharing) (\d+) GPU)", output)
    return Placement(int(found[1]), int(found[2] or 0)) if found else None


def _alone(ranks: int | None, chosen: int | None) -> Job:
    if ranks is not None and not 1 <= ranks <= MAX_RANKS:
        raise ValueError(f"{ranks} ranks were asked for; a machine holds 1 to {MAX_RANKS}")
    gpus, why_none = count_gpus() if chosen is None else (0, "")
    world = ranks or min(max(gpus, 2), MAX_RANKS)
    devices: list[int | str]
    if gpus:
        devices = [rank % gpus for rank in range(world)]
    else:
        devices = ["cpu" if chosen is None or chosen == CPU else chosen] * world
    where = _whereabouts(world, len(set(devices)), devices[0] == "cpu")
    note = f" ({why_none})" if why_none and not gpus else ""
    description = f"{world} rank{'s' * (world != 1)} {where}{note}, in one process"
    return Job(devices, world, description, partial(Comm, devices))


def _import(module: str, extra: str, launcher: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise YaliError(
            f"running under {launcher} needs {module} ({error}); in the project's folder, "
            f'run: pip install ".[{extra}]"'
        ) from None


@contextmanager
def _under_report(launcher: Launcher) -> Iterator[tuple[Carrier, Callable[..., Comm]]]:
    carrier = pipes.PipeCarrier()

    def join(
        device: int | str,
        timeout: float = DEFAULT_TIMEOUT,
        transport: str = "auto",
        tuning: str | None = None,
    ) -> Comm:
        return Comm._join(carrier, device, Options(timeout, transport, tuning, None))

    yield carrier, join


@contextmanager
def _under_mpi(launcher: Launcher) -> Iterator[tuple[Carrier, Callable[..., Comm]]]:
    name, size, variable = launcher
    _import("mpi4py", "mpi", name)
    try:
        with _waiting_aloud(launcher, _QUIET_SECONDS):
            world = importlib.import_module("mpi4py.MPI").COMM_WORLD
    except (ImportError, RuntimeError):
        raise YaliError(
            f"mpi4py cannot load an MPI library; add the folder of {name}'s libmpi.so to "
            "LD_LIBRARY_PATH, or run `pip install mpich` and use its mpiexec"
        ) from None
    if world.Get_size() != size:
        raise YaliError(
            f"{name} started {size} processes, but MPI sees {world.Get_size()}; use the launcher "
            "of the MPI that mpi4py loads (for srun, choose its plug-in with --mpi), "
            f"or unset {variable} to run alone"
        )
    yield MpiCarrier(world), partial(Comm.from_mpi, world)


@contextmanager
def _under_torch(launcher: Launcher) -> Iterator[tuple[Carrier, Callable[..., Comm]]]:
    # Variables that torchrun did not set may be from a start by hand on each machine, or leftovers.
    quiet_seconds = _QUIET_SECONDS if "TORCHELASTIC_RUN_ID" in os.environ else 0
    dist = _import("torch.distributed", "torch", launcher.name)
    try:
        with _waiting_aloud(launcher, quiet_seconds):
            dist.init_process_group("gloo")
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise YaliError(
            f"cannot join {launcher.size} processes, as {launcher.variable} says ({cause}); "
            "to run alone, unset it"
        ) from None
    try:
        yield TorchCarrier(None), Comm.from_torch
        dist.barrier()  # The store may live in rank 0, and go with it.
    finally:
        dist.destroy_process_group()
