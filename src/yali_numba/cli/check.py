"""`yali check`: a short self-test of every kernel, with a report to paste into a bug report."""

from collections.abc import Iterator
from typing import Annotated

import typer

from ..dtypes import as_dtype
from ..errors import YaliError
from ..kernels.variant import COLLECTIVES, KERNELS, REDUCING
from ..measure.job import Job
from ..measure.rig import Rig, ask_for_hardware_queues, open_rig
from ..measure.trial import Case, Trial
from ..sizes import KiB, MiB
from .info import describe_comm, describe_job, say
from .launcher import open_job
from .options import Device, Ranks, Transport

_TIMEOUT = 60.0
# On a GPU, enough to go round the rings. The emulator's are smaller.
_GPU_BYTES = {"packet": 128 * KiB, "flash": 16 * MiB, "stream": 64 * MiB}
_EMULATOR_BYTES = {"packet": 1 * KiB, "flash": 4 * KiB, "stream": 8 * KiB}

Full = Annotated[bool, typer.Option("--full", help="Also every other collective, and bfloat16.")]


def check(
    ranks: Ranks = None, device: Device = None, transport: Transport = "auto", full: Full = False
) -> None:
    """Run every kernel on this machine and compare bits. Exits with 1 unless all are right."""
    ask_for_hardware_queues()
    kinds = [("allreduce", "float32")]
    if full:
        kinds += [("allreduce", "bfloat16"), *((name, "float32") for name in COLLECTIVES[1:])]
    with open_job(ranks, device) as job:
        describe_job(job)
        try:
            with open_rig(job, transport=transport, timeout=_TIMEOUT) as rig:
                describe_comm(job, rig.comm)
                failed = sum(_check_all(job, rig, kinds))
        except YaliError:
            say(job, "Result", "FAILED: the check could not finish")
            raise
        emulated = " on the emulator; no GPU was tested" if job.emulated else ""
        say(job, "Result", f"FAILED: {failed} of these were wrong" if failed else f"ok{emulated}")
        job.barrier()  # A launcher may stop the process that prints as soon as another exits.
    if failed:
        raise typer.Exit(1)


def _check_all(job: Job, rig: Rig, kinds: list[tuple[str, str]]) -> Iterator[bool]:
    """Print a line for each check, and give whether it failed."""
    sizes = _EMULATOR_BYTES if job.emulated else _GPU_BYTES
    for collective, dtype in kinds:
        rig.comm.warmup(dtype, collectives=collective)
    job.barrier()
    for memory, kernels in (("plain arrays", KERNELS), ("comm.empty", ["flash"])):
        rig.reserve(max(sizes.values()) + KiB, shared=memory == "comm.empty")
        for collective, dtype in kinds:
            for kernel in kernels:
                wrong = 0
                for case in _cases(collective, dtype, sizes[kernel], job.world_size):
                    plan = rig.comm.plan(case.count, dtype, collective=collective, kernel=kernel)
                    wrong += Trial(rig, case, plan).check()
                verdict = f"{wrong} WRONG elements" if wrong else "ok"
                say(job, kernel, f"{collective} of {dtype} in {memory}: {verdict}")
                yield bool(wrong)


def _cases(collective: str, dtype: str, nbytes: int, world: int) -> Iterator[Case]:
    """Nothing, a little and a lot; in place and not; aligned, and differently on each rank."""
    kind, op = as_dtype(dtype), "sum" if collective in REDUCING else None
    most = nbytes // kind.itemsize // world
    for share, in_place, stagger in (
        (0, False, 0),
        (37, False, 1),
        (most, False, 0),
        (most, True, 0),
        (most - 1, True, 1),
    ):
        root = world - 1 if collective == "broadcast" else 0
        yield Case(collective, kind, share * world, op, root, in_place, stagger=stagger)
