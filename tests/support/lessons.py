"""The lessons, and each of them less one fence or barrier."""

import re
import runpy
import sys
from pathlib import Path
from unittest import mock

LESSONS = sorted((Path(__file__).parent.parent.parent / "examples" / "lessons").glob("*.py"))
_ORDERING = re.compile(r"^ +(cuda\.(syncthreads|threadfence)\w*|barrier|wait_for)\(")


def ordering_lines(lesson):
    """The numbers of the lines that hold a fence or a barrier, or call a function made of them."""
    lines = lesson.read_text().splitlines()
    return [number for number, line in enumerate(lines, 1) if _ORDERING.search(line)]


def without_line(lesson, number, folder):
    """A reader's copy of the lesson, with that line deleted."""
    lines = lesson.read_text().splitlines(keepends=True)
    copy = folder / f"my_{lesson.name}"
    copy.write_text("".join(lines[: number - 1] + lines[number:]))
    return copy


def run_here(script, *words):
    """As `python script words` does, but in this process. Gives the script's variables."""
    with mock.patch.object(sys, "argv", [str(script), *map(str, words)]):
        return runpy.run_path(str(script), run_name="__main__")
