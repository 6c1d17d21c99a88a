"""`yali report`: describe, test and time this machine, in one file that is safe to publish."""

import json
import math
import os
import shlex
import signal
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from typer import Argument, Option

from ..measure.machine import versions
from ..protocol.layout import MAX_RANKS
from ..util.files import check_writable, write_atomically
from ..util.sizes import format_size
from .anonymous import anonymised
from .children import run_yali
from .launcher import Placement, detect_launcher, read_placement

FORMAT = 1
# A model server's calls: bfloat16 in CUDA graphs, from a fraction of a token to a long prompt.
_SWEEP = "bench -d bfloat16 -b 2K -e 128M -f 2 -G 5 -n 100"
_EMULATED_SWEEP = "bench -d bfloat16 -b 256 -e 4K -f 4"
_MOST_LINES = 300  # of each process's output; NCCL_DEBUG=INFO makes thousands

Record = dict[str, Any]


class Step(NamedTuple):
    name: str
    command: str
    devices: tuple[str, ...] = ()  # of a process for each rank; none for one process with all
    sweeps: bool = False
    skipped: str | None = None  # why


def report(
    path: Annotated[Path, Argument(help="The file to write. It must not exist.")] = Path(
        "yali-report.json"
    ),
    ranks: Annotated[
        int | None,
        Option("-g", "--ranks", min=2, max=MAX_RANKS, help="By default, one per GPU."),
    ] = None,
    timeout: Annotated[float, Option(help="Seconds that each step may take.")] = 900,
) -> None:
    """Run info, check and bench beside NCCL, and write one file to attach to an issue."""
    if not 0 < timeout < math.inf:
        raise ValueError(f"--timeout must be a positive number of seconds, not {timeout}")
    if launcher := detect_launcher():
        raise ValueError(
            f"report starts a process per GPU itself; run it without {launcher.name}, "
            f"or unset {launcher.variable}"
        )
    _claim(path)
    document = _new_document()

    def save() -> None:
        write_atomically(path, json.dumps(document, indent=1).encode() + b"\n")

    # As Ctrl-C does, so that the step's processes are stopped too.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        save()
        for record in _run_all(document, f" -g {ranks}" if ranks else "", timeout):
            document["steps"].append(record)
            save()  # After each step, in case the next takes the machine down.
        document["finished"] = True
        save()
    except KeyboardInterrupt:
        print(f"\nStopped. {path} has the steps that had ended.")
        raise
    finally:
        signal.signal(signal.SIGTERM, handler)

    print(*_summary(document), f"Wrote {path}. Read it, and then attach it to an issue.", sep="\n")
    if any(step["status"] not in ("ok", "skipped") for step in document["steps"]):
        raise typer.Exit(1)


def _claim(path: Path) -> None:
    check_writable(path)
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise ValueError(f"{str(path)!r} exists; move it, or name another file") from None
    except OSError as error:
        raise ValueError(f"cannot write {str(path)!r}: {error.strerror}") from None


def _new_document() -> Record:
    return {
        "format": FORMAT,
        "date": datetime.now(UTC).date().isoformat(),
        "versions": versions(),
        # These change the figures. Their values may name a host or a folder.
        "variables": sorted(name for name in os.environ if name.startswith(("YALI_", "NCCL_"))),
        **dict.fromkeys(["world_size", "gpus", "emulated", "shared_gpu"]),
        "finished": False,
        "steps": [],
    }


def _run_all(document: Record, ranks_flag: str, timeout: float) -> Iterator[Record]:
    # Even counting the GPUs is left to a step, since a broken driver can hang in that.
    first, output = _run(Step("info", f"info{ranks_flag}"), timeout)
    if placement := read_placement(output):
        document |= placement._asdict()
        document |= {"emulated": not placement.gpus, "shared_gpu": placement.shares}
    yield first
    for step in _steps(placement) if placement else ():
        yield _run(step, timeout)[0]


def _steps(placement: Placement) -> Iterator[Step]:
    world, gpus = placement
    # Each is told its GPU: a LOCAL_RANK that it inherited would be the same for all.
    apart = tuple(str(rank % gpus) if gpus else "cpu" for rank in range(world))
    yield Step("check_one_process", f"check -g {world}")
    yield Step("check", "check --full", apart)

    sweep, no_nccl = _SWEEP, None
    if not gpus:
        sweep, no_nccl = _EMULATED_SWEEP, "NCCL needs GPUs"
    elif placement.shares:  # Processes would take turns on the GPU, and their times mean nothing.
        sweep, apart, no_nccl = f"{_SWEEP} -g {world}", (), "NCCL needs a GPU for each rank"
    yield Step("ordinary", sweep, apart, sweeps=True)
    one_process = None if apart else "in one process, peers can address any array"
    yield Step("addressable", f"{sweep} -R 1", apart, sweeps=True, skipped=one_process)
    yield Step("nccl", f"{sweep} --kernel nccl", apart, sweeps=True, skipped=no_nccl)


def _run(step: Step, timeout: float) -> tuple[Record, str]:
    """The step's record, and its first process's output as it was."""
    record: Record = {"name": step.name, "command": f"yali {step.command}"}
    print(f"{step.name:19}", end="", flush=True)
    if step.skipped:
        print(f"skipped: {step.skipped}")
        return record | {"status": "skipped", "reason": step.skipped}, ""

    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        sweep = Path(folder) / "sweep.json"
        words = shlex.split(step.command) + (["--json", str(sweep)] if step.sweeps else [])
        commands = [[*words, "--device", device] for device in step.devices] or [words]
        outcome = run_yali(commands, timeout)
        figures = json.loads(sweep.read_bytes()) if sweep.exists() else None
    passed = all(code == 0 for code in outcome.exit_codes)
    outputs = [output.splitlines()[-_MOST_LINES:] for output in outcome.outputs]
    record |= {
        "status": "ok" if passed else "timed out" if outcome.timed_out else "failed",
        "seconds": round(time.monotonic() - start, 1),
        "exit_codes": outcome.exit_codes,
        "outputs": anonymised(outputs),
        "bench": anonymised(figures),
    }
    print(f"{record['status']} ({record['seconds']} s)")
    for line in () if passed else dict.fromkeys(lines[-1] for lines in outputs if lines):
        print(f"  {line}")
    return record, outcome.outputs[0]


def _summary(document: Record) -> Iterator[str]:
    times = {
        step["name"]: {row["bytes"]: row["in_place"]["median_us"] for row in step["bench"]["rows"]}
        for step in document["steps"]
        if step["status"] == "ok" and step["bench"]
    }
    if times:
        yield "\nMicroseconds per all-reduce of bfloat16, in place"
        yield f"{'size':>9}" + "".join(f"{name:>13}" for name in times)
        for nbytes in next(iter(times.values())):
            cells = (f"{column[nbytes]:13.2f}" for column in times.values())
            yield f"{format_size(nbytes):>9}{''.join(cells)}"
    if document["emulated"]:
        yield "The ranks were EMULATED, so no time is a GPU's."
    elif document["shared_gpu"]:
        yield "Ranks SHARED a GPU, so the times say nothing of the links."
