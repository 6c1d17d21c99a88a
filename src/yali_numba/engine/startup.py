"""Setting up: check the options, agree on them with the other ranks, and start a runtime."""

import math
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from .._version import __version__
from ..buffers.arrays import CPU
from ..dispatch.chooser import Chooser
from ..dispatch.overrides import VARIABLES, Override, from_environment
from ..dispatch.routes import Routes
from ..dispatch.table import Table, load_table
from ..errors import YaliError
from ..group.base import Group, agree, barrier, together
from ..group.join import Membership
from ..group.lifelines import Lifelines
from ..nccl.route import NcclRoute
from ..protocol.layout import MAX_RANKS
from ..runtime.base import Runtime
from ..util.log import logger

TRANSPORTS = ("auto", "peer", "host")
_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


class Options(NamedTuple):
    timeout: float
    transport: str
    tuning: str | os.PathLike[str] | None
    seed: int | None


def check_timeout(timeout: Any) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    try:
        seconds = float(timeout)
    except OverflowError:
        raise ValueError("timeout is beyond a float's range; 1e9 seconds is 30 years") from None
    if not 0 < seconds < math.inf:
        raise ValueError(f"timeout must be a positive, finite number of seconds, not {timeout!r}")
    return seconds


def parse_device(device: Any) -> int:
    """A GPU's index, from an integer, "cuda:1" or a torch.device; or CPU."""
    if isinstance(device, numbers.Integral) and not isinstance(device, bool) and int(device) >= 0:
        return int(device)
    kind, _, index = str(device).lower().partition(":")
    if kind == "cpu":
        return CPU
    if kind == "cuda" and index.isdecimal():
        return int(index)
    error = ValueError if isinstance(device, str | int) else TypeError
    raise error(f'{device!r} is not a device; give a GPU\'s index, or "cpu" for the emulator')


def check_devices(devices: Any) -> list[Any]:
    if isinstance(devices, str | bytes) or not hasattr(devices, "__iter__"):
        raise TypeError(
            f'devices must list one device per rank, like [0, 1] or ["cpu"] * 2, not {devices!r}'
        )
    given = list(devices)
    parsed = [parse_device(device) for device in given]
    if not 1 <= len(parsed) <= MAX_RANKS:
        raise ValueError(f"devices lists {len(parsed)} ranks; a machine holds 1 to {MAX_RANKS}")
    if CPU in parsed and set(parsed) != {CPU}:
        raise ValueError('devices mixes GPUs with "cpu"; use one kind for all ranks')
    return given


def default_device(local_rank: int) -> int:
    """The GPU that the caller has chosen, or else the one whose index is the local rank."""
    with needing_cuda_packages():
        from ..gpu.device import current_gpu
        from ..gpu.driver import device_count
    count, current = device_count(), current_gpu()
    # In a subgroup, the launcher knows the local rank better than the group does.
    told = [os.environ.get(name, "") for name in _RANK_VARIABLES]
    local_rank = next((int(value) for value in told if value.isdecimal()), local_rank)
    return local_rank % count if current is None else current


def _warn_of_crowding(group: Group, runtime: Any) -> None:
    """For a rank that was given no device, and so may share its GPU without meaning to."""
    from ..gpu.device import visible_gpus

    (rank,), (gpu,), taken = group.ranks, runtime.gpus, runtime.topology.uuids
    first = group.members[taken.index(gpu.uuid)]
    if first != rank and (idle := [g.index for g in visible_gpus() if g.uuid not in taken]):
        logger.warning(
            "rank %d was given no device and shares GPU %d with rank %d, though GPU %d has no rank "
            "of the group; pass device=, also to share on purpose, or first choose each process's "
            "GPU, as with torch.cuda.set_device",
            *(rank, gpu.index, first, idle[0]),
        )


@contextmanager
def needing_cuda_packages() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise YaliError(
            f"GPUs need the {error.name} package; in the project's folder, "
            'run: pip install ".[cu13]" (or ".[cu12]" for a CUDA 12 driver)'
        ) from error


class Resources(NamedTuple):
    """All that a Comm holds open."""

    group: Group
    runtime: Runtime
    routes: Routes
    nccl: NcclRoute
    lifelines: Lifelines

    def close(self) -> None:
        with ExitStack() as steps:
            # Last: the calls that we wait for may yet be waiting for a rank that dies.
            steps.callback(self.lifelines.close)
            steps.callback(self.group.close)
            steps.callback(self.runtime.board.leave, self.group.local_ranks)
            steps.callback(self.runtime.close)
            self.nccl.close()  # First: the runtime would wait for NCCL without a deadline.


def start(members: Membership, given: Sequence[Any], options: Options) -> Resources:
    """Collective. If any rank fails, all raise, and nothing stays allocated or open.

    `given` has a device for each rank driven here, or None for a lone rank's default.
    """
    hosts, group, everyone = members.hosts, members.group, members.everyone
    lifelines = members.lifelines or Lifelines()

    def start_machine() -> tuple[Runtime, Chooser]:
        try:
            # Local ranks start at 0 in each subgroup, which would crowd the first GPUs.
            global_rank = getattr(members.carrier, "global_rank", None)
            local_rank = group.local_ranks[0] if global_rank is None else global_rank
            devices = [default_device(local_rank) if d is None else parse_device(d) for d in given]
            runtime, chooser = _start(group, devices, options, undo)
            if given[0] is None:
                _warn_of_crowding(group, runtime)
            lifelines.on_loss(runtime.board.lose)
            return runtime, chooser
        except BaseException as error:
            group.fail(error)
            raise

    with ExitStack() as undo:
        undo.callback(lifelines.close)
        undo.callback(group.close)
        if everyone is group:
            runtime, chooser = start_machine()
        else:
            runtime, chooser = together(everyone, "machines", start_machine)
            # Each machine may have its own transport, and its own default table.
            table = chooser.table if _tuning(options) or chooser.names_nccl else None
            agree(everyone, "routes", _settings(runtime.devices[0], table, chooser.variables))
        routes = Routes(chooser, hosts, group.world_size)
        nccl = NcclRoute(members, routes, runtime)
        if len(hosts) > 1 or chooser.names_nccl:
            nccl.connect()
        undo.pop_all()
    return Resources(group, runtime, routes, nccl, lifelines)


def _tuning(options: Options) -> str | os.PathLike[str] | None:
    return os.environ.get("YALI_TUNING") or None if options.tuning is None else options.tuning


def _start(
    group: Group, devices: Sequence[int], options: Options, undo: ExitStack
) -> tuple[Runtime, Chooser]:
    timeout = check_timeout(options.timeout)
    if options.transport not in TRANSPORTS:
        raise ValueError(f"unknown transport {options.transport!r}; use {', '.join(TRANSPORTS)}")
    if options.seed is not None and not isinstance(options.seed, numbers.Integral):
        raise TypeError(f"seed must be an integer, not {options.seed!r}")
    tuning = _tuning(options)
    table = None if tuning is None else load_table(tuning)
    variables = from_environment()

    settings = _settings(devices[0], table, variables)
    agree(group, "settings", {**settings, "transport": options.transport})

    runtime = _make_runtime(group, devices, options, timeout)
    undo.callback(runtime.close)
    table = table or load_table(runtime.default_table)
    chooser = Chooser(table, variables, runtime.most_blocks, runtime.lone_blocks)
    barrier(group, "ready")
    return runtime, chooser


def _settings(
    device: int, table: Table | None, variables: Mapping[str, Override]
) -> dict[str, str]:
    """What every rank of a group must have alike, on whichever machine."""
    return {
        "the version of yali_numba": __version__,
        "the kind of device": "cpu" if device == CPU else "GPU",
        **{
            name: str(variables[setting].value) if setting in variables else "unset"
            for setting, name in VARIABLES.items()
        },
        "the tuning table": f"the one with digest {table.digest}" if table else "the default",
    }


def _make_runtime(
    group: Group, devices: Sequence[int], options: Options, timeout: float
) -> Runtime:
    # Imported here, so that each runtime needs only its own libraries.
    if devices[0] == CPU:
        from ..emulator.runtime import EmulatorRuntime

        return EmulatorRuntime(group, options.transport, timeout, int(options.seed or 0))
    with needing_cuda_packages():
        from ..gpu.runtime import GpuRuntime
    return GpuRuntime(group, devices, options.transport, timeout)
