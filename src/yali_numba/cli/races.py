"""`yali races`: play the checker's scenarios on the shipped kernels, under many schedules."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..emulator.checker.faults import Fault
from ..emulator.checker.scenarios import Scenario, scenarios
from ..emulator.trace.svg import to_svg
from ..emulator.trace.timeline import Timeline
from ..util.files import check_writable, write_atomically


def races(
    schedules: Annotated[int, Option(min=1, help="How many to try for each scenario.")] = 20,
    seed: Annotated[int, Option(min=0, help="The first schedule; the rest count on.")] = 0,
    scenario: Annotated[
        str | None, Option(help="Only the one of this name, or else those with it in their names.")
    ] = None,
    svg_path: Annotated[Path | None, Option("--svg", help="Draw the first fault here.")] = None,
) -> None:
    """Run the race checker's scenarios on the emulator. Exits with 1 if any shows a fault."""
    chosen, seeds = _choose(scenario), range(seed, seed + schedules)
    if svg_path:
        check_writable(svg_path)
    failed = 0
    for each in chosen:
        fault = next(filter(None, (each.fault(each.harness(seed)) for seed in seeds)), None)
        print(f"{'FAULT' if fault else 'ok':7}{each.name}", flush=True)
        if fault:
            replay = f"--scenario {shlex.quote(each.name)} --seed {fault.seed} --schedules 1"
            print(fault, f"To replay and draw it: yali races {replay} --svg fault.svg", sep="\n")
            if svg_path and not failed:
                _draw(each, fault, svg_path)
            failed += 1
    print(f"Scenarios with a fault: {failed} of {len(chosen)}, in seeds {seed} to {seeds[-1]}")
    if failed:
        raise typer.Exit(1)


def _choose(text: str | None) -> list[Scenario]:
    every = list(scenarios())
    # One name may begin another, and a replay must run only its own.
    chosen = [each for each in every if each.name == text]
    if chosen := chosen or [each for each in every if (text or "") in each.name]:
        return chosen
    raise ValueError(f"no scenario has {text!r} in its name; `yali races --schedules 1` lists them")


def _draw(scenario: Scenario, fault: Fault, path: Path) -> None:
    """Recording is slow, so only the schedule that went wrong is played again for it."""
    timeline = Timeline(scenario.name, scenario, scenario.harness(fault.seed or 0))
    write_atomically(path, to_svg(timeline).encode())
    print(f"wrote {path}")
