"""Writing a tuning table the way a person would: one entry to a line, sizes with their units."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..util.sizes import format_size
from .table import FORMAT

_SIZES = ("from", "up_to", "slot_bytes")


def format_table(
    sections: Mapping[str, Sequence[Mapping[str, Any]]], notes: Iterable[str], extends: str = ""
) -> str:
    """Each note becomes one line of comment, whatever it holds."""
    printable = ("".join(c if c.isprintable() else " " for c in note) for note in notes)
    lines = [f"# {note}".rstrip() for note in printable]
    lines.append(f"format = {FORMAT}")
    if extends:
        lines.append(f"extends = {json.dumps(extends)}")
    for name, entries in sections.items():
        lines += ["", f"{name} = [", *(f"  {format_entry(entry)}," for entry in entries), "]"]
    return "\n".join(lines) + "\n"


def format_entry(entry: Mapping[str, Any]) -> str:
    pairs = [
        f"{key} = {json.dumps(format_size(value).replace(' ', '') if key in _SIZES else value)}"
        for key, value in entry.items()
    ]
    return f"{{ {', '.join(pairs)} }}"
