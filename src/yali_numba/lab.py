"""Run a Numba kernel of your own on several ranks, and check it for races.

The kernel is an ordinary `@cuda.jit` function. Each rank calls it as `kernel(rank, *arguments)`.
An argument is a number or a NumPy array. An array's first axis is the rank: `array[r]` lies in the
memory of rank r, and every rank can address all of it. docs/lessons.md is the manual.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .buffers.arrays import CPU
from .emulator.checker.faults import Fault
from .emulator.trace.svg import to_svg
from .engine.options import check_devices, parse_device
from .engine.startup import default_device, needing_cuda_packages
from .errors import YaliError
from .user_kernels.compiler import check_compiles
from .user_kernels.emulated import Schedule
from .user_kernels.job import make_job, make_shape, whole_number
from .util.files import check_writable, write_atomically

__all__ = ["Fault", "check", "launch"]


def launch(
    kernel: Any,
    /,
    *arguments: Any,
    threads: int | tuple[int, ...],
    blocks: int | tuple[int, ...] = 1,
    shared_bytes: int = 0,
    devices: Iterable[Any] | None = None,
    timeout: float = 30.0,
) -> list[int | str]:
    """Run the kernel once on every rank, and leave its results in the arrays.

    Args:
        threads, blocks: each rank's grid, in up to three dimensions.
        shared_bytes: each block's dynamic shared memory.
        devices: a GPU's index for each rank (ranks may share one), or "cpu" for the emulator.
            By default the ranks share one GPU, or run on the emulator if there is none.
        timeout: seconds that the kernel may run.

    Returns:
        The devices that it ran on.
    """
    job = make_job(kernel, arguments, make_shape(blocks, threads, shared_bytes), timeout)
    chosen = _choose_devices(devices, job.ranks)
    if CPU in chosen:
        schedule = Schedule(job, seed=0)
        if fault := schedule.run():
            raise fault
        schedule.copy_back()
        return ["cpu"] * job.ranks
    with needing_cuda_packages():
        from .user_kernels.on_gpus import run_on_gpus

        run_on_gpus(job, chosen)
    return [*chosen]


def check(
    kernel: Any,
    /,
    *arguments: Any,
    threads: int | tuple[int, ...],
    blocks: int | tuple[int, ...] = 1,
    shared_bytes: int = 0,
    seeds: Iterable[int] = range(20),
    verify: Callable[..., None] | None = None,
    trace: str | os.PathLike[str] | None = None,
    atomic_scope: str = "sys",
    timeout: float = 30.0,
) -> None:
    """Run the kernel under the race checker, as if each rank had a GPU of its own.

    Each schedule works on copies, so the arrays keep their values. If CUDA's compiler is
    installed, the kernel is then compiled, and any error of Numba's passes through.

    Args:
        threads, blocks: each rank's grid, in up to three dimensions.
        shared_bytes: each block's dynamic shared memory.
        seeds: one for each schedule to try.
        verify: called after each schedule with the arguments as it left them, to assert on them.
        trace: where to write an SVG of the schedule that fails, or else of the first.
        atomic_scope: "sys", as `launch` compiles `cuda.atomic`, or "gpu", as Numba alone does
            below sm_100.
        timeout: seconds that one schedule may run.

    Raises:
        Fault: for the first race, deadlock, divergent barrier, index out of bounds or timeout.
    """
    job = make_job(kernel, arguments, make_shape(blocks, threads, shared_bytes), timeout)
    seeds = _check_seeds(seeds)
    if atomic_scope not in ("sys", "gpu"):
        raise ValueError(f'atomic_scope must be "sys" or "gpu", not {atomic_scope!r}')
    if not (verify is None or callable(verify)):
        raise TypeError(f"verify must be a function of the kernel's arguments, not {verify!r}")
    if trace is not None:
        check_writable(Path(trace))

    for seed in seeds:
        schedule, fault, passed = Schedule(job, seed, atomic_scope), None, False
        recording = None if trace is None else schedule.record()
        try:
            if fault := schedule.run():
                raise fault
            if verify:
                _verify(verify, schedule, seed)
            passed = True
        finally:
            if trace is not None and recording and (seed == seeds[0] or not passed):
                recording.fault = fault
                write_atomically(Path(trace), to_svg(recording).encode())
    check_compiles(job)  # Last, so that Python which is there only to debug a fault gets to run.


def _choose_devices(given: Any, ranks: int) -> list[int]:
    if given is None:
        try:
            return [default_device(0)] * ranks
        except YaliError:  # There is no GPU, no driver, or no package to reach them by.
            return [CPU] * ranks
    devices = [parse_device(device) for device in check_devices(given)]
    if len(devices) != ranks:
        raise ValueError(f"devices lists {len(devices)} ranks, but the arrays have {ranks}")
    return devices


def _check_seeds(seeds: Any) -> list[int]:
    if not isinstance(seeds, Iterable):
        raise TypeError(f"seeds must list integers, as range(100) or [7] does, not {seeds!r}")
    if listed := [whole_number("a seed", seed, 0, 2**64 - 1) for seed in seeds]:
        return listed
    raise ValueError("seeds is empty, so nothing would be checked")


def _verify(verify: Callable[..., Any], schedule: Schedule, seed: int) -> None:
    try:
        verdict = verify(*schedule.arguments)
    except Exception as error:
        error.add_note(f"after the schedule with seed {seed}")
        raise
    if verdict is not None:  # A False that nobody looked at would pass for a check.
        raise TypeError(f"verify must raise if the result is wrong, and not return {verdict!r}")
