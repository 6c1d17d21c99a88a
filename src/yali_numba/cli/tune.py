"""`yali tune`: find the fastest plans on this machine, and write them as a tuning table."""

import math
import textwrap
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..dispatch.table import parse_table, parse_value
from ..dispatch.table_writer import format_table
from ..measure.machine import describe_machine, name_devices
from ..measure.testbed import ask_for_hardware_queues, open_testbed
from ..measure.tuning import (
    TestbedTimer,
    describe_times,
    describe_tuning,
    load_kernels,
    sizes_to_tune,
    table_entries,
)
from ..tuning.tuner import Tuner, Tuning
from ..util.files import check_writable, write_atomically
from ..util.sizes import KiB
from .launcher import detect_launcher, open_job
from .options import Device, Register, Transport, note, on_leader, size_option


def tune(
    path: Annotated[Path, Argument(help="The table to write.")],
    ranks: Annotated[
        str | None, Option("-g", "--ranks", help="World sizes to measure, such as 2,4,8.")
    ] = None,
    budget: Annotated[float, Option(help="Seconds of measuring, compilation aside.")] = 60,
    maxbytes: Annotated[str | None, Option("-e", "--maxbytes", help="Largest size.")] = None,
    register: Register = 0,
    device: Device = None,
    transport: Transport = "auto",
) -> None:
    """Measure kernels and plans here, and write a table for tuning= or YALI_TUNING."""
    if not 0 < budget < math.inf:
        raise ValueError(f"--budget must be a positive number of seconds, not {budget}")
    largest = None if maxbytes is None else size_option("--maxbytes", maxbytes)
    if largest is not None and largest < KiB:
        raise ValueError("--maxbytes must be at least 1K")
    worlds: list[Any] = [None]
    if ranks is not None:
        worlds = sorted({parse_value("ranks", one, "--ranks")[0] for one in ranks.split(",")})
    if len(worlds) > 1 and detect_launcher():
        raise ValueError("a launcher fixes the world size; leave --ranks out")

    ask_for_hardware_queues()
    tunings: dict[int, Tuning] = {}
    findings: list[str] = []
    left = budget
    for index, world in enumerate(worlds):
        with open_job(world, device) as job, open_testbed(job, transport=transport) as testbed:
            on_leader(job, partial(check_writable, path))
            sizes = sizes_to_tune(testbed, largest)
            testbed.reserve(sizes[-1], shared=bool(register))
            note(job, f"{job.description}: loading kernels")
            load_kernels(testbed, sizes[-1])

            start, timer = time.monotonic(), TestbedTimer(testbed, left / (len(worlds) - index))
            tuning = tunings[job.world_size] = Tuner(timer, partial(note, job)).run(sizes)
            spent = time.monotonic() - start
            left -= spent
            note(job, f"{len(timer.verified)} candidates verified and timed in {spent:.1f} s")
            machine, over = describe_machine(testbed), testbed.transport
            findings += ["", *describe_tuning(job.description, tuning)]
    if not job.leads:
        return

    method = describe_times(job.emulated, max(max(tuning.best) for tuning in tunings.values()))
    origin = (
        f"Measured by `yali tune` {machine['versions']['yali_numba']} on {machine['date']}, on "
        f"{name_devices(machine)}, over transport {over}. {method}"
    )
    table = format_table(table_entries(tunings), [*textwrap.wrap(origin, 98), *findings])
    parse_table(str(path), table)  # Never replace a table with one that does not load.
    write_atomically(path, table.encode())
    print(f"Wrote {path}. Pass it to Comm as tuning=, or name it in YALI_TUNING.")
