"""Writing files so that a failure never costs the file that was there, or a finished run."""

import os
import tempfile
from pathlib import Path


def check_writable(path: Path) -> None:
    """Call before measuring."""
    target = path.resolve()
    if target.is_dir():
        raise ValueError(f"cannot write {str(path)!r}: it is a folder; name a file")
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {str(path)!r}: its folder does not exist; make it first")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise ValueError(f"cannot write {str(path)!r}: permission denied; name another file")


def write_atomically(path: Path, content: bytes) -> None:
    try:
        if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
            path.write_bytes(content)
            return
        target = path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            draft = Path(scratch) / target.name
            draft.write_bytes(content)
            draft.replace(target)
    except OSError as error:
        raise ValueError(f"cannot write {str(path)!r}: {error.strerror}") from None
