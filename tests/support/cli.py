"""Running `yali` in this process, and reading its sweep as parsers of nccl-tests do."""

import io
import os
import shlex
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest

from yali_numba.cli import main


class Ran(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


def yali(words, *more):
    arguments = ["yali", *shlex.split(words), *map(str, more)]
    with (
        mock.patch("sys.argv", arguments),
        mock.patch.dict(os.environ),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as stop,
    ):
        main()
    status = stop.value.code
    if isinstance(status, str):
        return Ran(1, out.getvalue(), f"{err.getvalue()}{status}\n")
    return Ran(status or 0, out.getvalue(), err.getvalue())


def sweep_rows(ran):
    """The 13 fields of each row of a run that passed."""
    assert ran.returncode == 0, ran.stdout + ran.stderr
    lines = ran.stdout.splitlines()
    start = max(index for index, line in enumerate(lines) if "out-of-place" in line) + 3
    end = lines.index("# Out of bounds values : 0 OK")
    assert all(line.startswith("#") for line in lines[:start] + lines[end:])
    rows = [line.split() for line in lines[start:end]]
    assert rows and all(len(row) == 13 and row[0].isdecimal() for row in rows), ran.stdout
    return rows


def assert_refused(ran, *words):
    assert ran.returncode != 0 and ran.stdout == ""
    assert len(ran.stderr.splitlines()) == 1, ran.stderr
    assert all(word in ran.stderr for word in words), ran.stderr
