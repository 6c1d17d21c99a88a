"""Setting up: agree on the options with the other ranks, and start a runtime."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, cast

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
from ..runtime.base import Runtime, abandon
from ..util.log import logger, switched_on
from .options import Options, check_options, parse_device

_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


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
    why_table: str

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

    def start_machine() -> tuple[Runtime, Chooser, Options]:
        with _telling(group):
            # Local ranks start at 0 in each subgroup, which would crowd the first GPUs.
            global_rank = getattr(members.carrier, "global_rank", None)
            local_rank = group.local_ranks[0] if global_rank is None else global_rank
            devices = [default_device(local_rank) if d is None else parse_device(d) for d in given]
            checked = check_options(options)
            runtime, chooser = _start(group, devices, checked, undo)
            if given[0] is None:
                _warn_of_crowding(group, runtime)
            lifelines.on_loss(runtime.board.lose)
            return runtime, chooser, checked

    with ExitStack() as undo:
        undo.callback(lifelines.close)
        undo.callback(group.close)
        if everyone is group:
            runtime, chooser, options = start_machine()
        else:
            runtime, chooser, options = together(everyone, "machines", start_machine)
            # Each machine may have its own transport, and its own default table.
            table = chooser.table if options.tuning or chooser.names_nccl else None
            agree(everyone, "routes", _settings(runtime.devices[0], table, chooser.variables))
        routes = Routes(chooser, hosts, group.world_size, options.tuning is not None)
        nccl = NcclRoute(members, routes, runtime)
        undo.callback(abandon, nccl.close, options.timeout)
        why_table = _why_not_timed(options, chooser, runtime, len(hosts))
        if why_table is None:
            with _telling(group):
                table, why_table = _measured_table(group, runtime, nccl, options)
                barrier(group, "timed")
            routes = replace(routes, chooser=replace(chooser, table=table))
        if len(hosts) > 1 or routes.chooser.names_nccl:
            nccl.connect()
        undo.pop_all()
    if runtime.checks_links and 0 in group.local_ranks:
        switched_on("YALI_DEBUG")
        why = f" ({runtime.why_transport})" if runtime.why_transport else ""
        found = runtime.transport, why, runtime.links, routes.chooser.table.name, why_table
        logger.info("ranks %s: transport %s%s; links %s; table %s (%s)", group.members, *found)
    return Resources(group, runtime, routes, nccl, lifelines, why_table)


@contextmanager
def _telling(group: Group) -> Iterator[None]:
    """Any failure here ends the other ranks' set-up too."""
    try:
        yield
    except BaseException as error:
        group.fail(error)
        raise


def _why_not_timed(options: Options, chooser: Chooser, runtime: Runtime, hosts: int) -> str | None:
    if options.tuning is not None:
        return "named by tuning= or YALI_TUNING"
    if not runtime.checks_links:
        return "as shipped, since no link joins the ranks"
    if hosts > 1:
        return "as shipped, since NCCL takes calls across machines"
    if chooser.variables:
        return f"as shipped, since {next(iter(chooser.variables.values())).source} is set"
    return None


def _measured_table(
    group: Group, runtime: Any, nccl: NcclRoute, options: Options
) -> tuple[Table, str]:
    from ..tuning.set_up import SetUp

    set_up = SetUp(group, runtime, nccl, bool(options.exact))
    return set_up.table(options.transport), set_up.why


def _start(
    group: Group, devices: Sequence[int], options: Options, undo: ExitStack
) -> tuple[Runtime, Chooser]:
    table = None if options.tuning is None else load_table(options.tuning)
    variables = from_environment()
    settings = _settings(devices[0], table, variables)
    settings |= {"transport": options.transport, "exact": str(options.exact)}
    agree(group, "settings", settings)

    runtime = _make_runtime(group, devices, options)
    undo.callback(abandon, runtime.close, options.timeout)
    if runtime.checks_links:
        from ..tuning.set_up import connect

        connect(group, cast(Any, runtime), options.transport)
    else:
        runtime.connect(options.transport)
    limits = runtime.most_blocks, runtime.askable_blocks, runtime.fallback_blocks
    chooser = Chooser(table or load_table(runtime.default_table), variables, *limits)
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


def _make_runtime(group: Group, devices: Sequence[int], options: Options) -> Runtime:
    # Imported here, so that each runtime needs only its own libraries.
    if devices[0] == CPU:
        from ..emulator.runtime import EmulatorRuntime

        return EmulatorRuntime(group, options.timeout, int(options.seed or 0))
    with needing_cuda_packages():
        from ..gpu.runtime import GpuRuntime
    return GpuRuntime(group, devices, options.timeout)
