"""Running a piece of Python in a fresh process."""

import subprocess
import sys
import textwrap

from .launch import environment


def run_python(source, *, prefix=(), timeout=300, **variables):
    """Returns what it printed. Fails, showing that, unless it exits with 0."""
    done = subprocess.run(
        [*prefix, sys.executable, "-c", textwrap.dedent(source)],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
