"""The JSON files of a run: one for each section, so that a section can be measured again alone."""

import json
from pathlib import Path
from typing import Any

from yali_numba.util.files import write_atomically

FORMAT = 1

# A name, and either an error or a value with its unit. Most have a target, or lie on a curve.
Figure = dict[str, Any]


def number(value: float) -> str:
    """Three significant digits, or the whole part if that has more."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def summary(figure: Figure) -> str:
    if "error" in figure:
        return f"{figure['name']:62} FAILED: {figure['error']}"
    line = f"{figure['name']:62} {number(figure['value']):>6} {figure['unit']:3}"
    if "target" in figure:
        line += f" {figure['value'] / figure['target']:5.2f} x target {number(figure['target']):>6}"
    return f"{line}  {figure.get('plan') or figure.get('at', '')}".rstrip()


def save(folder: Path, section: str, machine: dict[str, Any], figures: list[Figure]) -> None:
    document = {"format": FORMAT, "section": section, "machine": machine, "figures": figures}
    write_atomically(folder / f"{section}.json", json.dumps(document, indent=1).encode() + b"\n")


def load(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {str(path)!r}: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{str(path)!r} is not a result of format {FORMAT}; measure it again")
    return document
