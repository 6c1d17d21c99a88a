"""Entries of a table that load, and cannot mean what their writer meant."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from ..collectives import COLLECTIVES
from ..kernels import KERNELS
from ..protocol.dtypes import REDUCIBLE, as_dtype, misreading

Entry = Mapping[str, Any]
_LISTS = ("ranks", "collectives", "dtypes")
_CONDITIONS = (*_LISTS, "from", "up_to")
_MOST_COMPARED = 200  # earlier entries, so that a long table takes no more than linear time


def split_list(written: object) -> list[Any]:
    """A list may come as one string with commas."""
    if not isinstance(written, str) or "," not in written:
        return [written]
    return [part.strip() for part in written.strip(", ").split(",")]


def doubts(sections: Mapping[str, Sequence[Entry]], written: Mapping[str, Any]) -> Iterator[str]:
    for section, entries in sections.items():
        for index, entry in enumerate(entries):
            where = f"{section} entry {index + 1}"
            given = {key.lower(): v for key, v in written[section][index].items()}.get("dtypes", [])
            for item in given if isinstance(given, list) else [given]:
                for doubt in filter(None, map(misreading, split_list(item))):
                    yield f"{where}: {doubt}"
            if why := _why_unused(section, entry, entries[: min(index, _MOST_COMPARED)]):
                yield f"{where} never applies: {why}"


def _why_unused(section: str, entry: Entry, earlier: Sequence[Entry]) -> str | None:
    dtypes = [dtype for dtype in map(_known, entry.get("dtypes", ())) if dtype]
    if "dtypes" in entry and not dtypes:
        return f"{', '.join(entry['dtypes'])} is not a type of number"
    specs = [COLLECTIVES[name] for name in entry.get("collectives", COLLECTIVES)]
    calls = product(specs, dtypes or REDUCIBLE)
    calls_made = [(spec, dtype) for spec, dtype in calls if spec.takes(dtype)]
    if not calls_made:
        return "none of its collectives takes any of its dtypes"
    kernel = KERNELS.get(entry.get("use") or entry.get("fallback") or section)
    if kernel and not (calls_made := [call for call in calls_made if kernel.runs(*call)]):
        return f"{kernel.name} runs none of its collectives with any of its dtypes"
    settings = entry.keys() - set(_CONDITIONS)
    for number, other in enumerate(earlier, 1):
        if covers(other, entry):
            settings -= {name for name in other if _serves(name, other[name], calls_made)}
            if not settings:
                return f"entry {number} comes first wherever it would; put this one above"
    return None


def _known(name: str) -> Any:
    try:
        dtype = as_dtype(name)
    except (TypeError, ValueError):
        return None
    return None if dtype.numpy.kind in "SU" or dtype.numpy.subdtype else dtype


def _serves(setting: str, value: Any, calls: Sequence[Any]) -> bool:
    """Whether this setting settles all these calls, so that no later entry is looked at."""
    if setting not in ("use", "fallback") or value not in KERNELS:
        return True
    kernel = KERNELS[value]
    return all(kernel.runs(*call) for call in calls) and (setting == "use" or kernel.ring_per_lane)


def covers(wide: Entry, narrow: Entry) -> bool:
    return (
        all(name not in wide or set(narrow.get(name, [None])) <= set(wide[name]) for name in _LISTS)
        and wide.get("from", 0) <= narrow.get("from", 0)
        and wide.get("up_to", float("inf")) >= narrow.get("up_to", float("inf"))
    )
