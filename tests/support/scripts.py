"""Running a piece of Python in a fresh process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import yali_numba

_IMPORT_PATH = os.pathsep.join(
    [
        str(Path(yali_numba.__file__).parent.parent),
        str(Path(__file__).parent.parent),
        *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)),
    ]
)


def run_python(source, *, prefix=(), timeout=300, **variables):
    """Returns what it printed. Fails, showing that, unless it exits with 0."""
    done = subprocess.run(
        [*prefix, sys.executable, "-c", textwrap.dedent(source)],
        env={**os.environ, "PYTHONPATH": _IMPORT_PATH, **variables},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
