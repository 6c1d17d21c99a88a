"""Names for Comms, for what can hold a string but not an object, as a traced graph can.

A graph may be saved or cached, and run in another process. So a name says which ranks its Comm has,
and counts only the Comms that the process made of those same ranks.
"""

import hashlib
import itertools
import weakref
from collections import defaultdict
from typing import Any

from ..errors import CommClosed

_MOST_RANKS_SHOWN = 8

_comms: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_counters: defaultdict[str, "itertools.count[int]"] = defaultdict(lambda: itertools.count(1))


def group_of(carrier: Any) -> str:
    """Its ranks, by their numbers in the whole job, where the carrier knows those."""
    launcher, ranks = getattr(carrier, "job_ranks", ("a private group's", range(carrier.size)))
    listed = ", ".join(map(str, ranks))
    if len(ranks) > _MOST_RANKS_SHOWN:
        listed = f"{ranks[0]} to {ranks[-1]} ({hashlib.sha256(listed.encode()).hexdigest()[:16]})"
    return f"{launcher} ranks {listed}"


def register(comm: Any, group: str) -> str:
    name = f"Comm {next(_counters[group])} of {group}"
    _comms[name] = comm
    return name


def comm_named(name: str) -> Any:
    comm = _comms.get(name)
    if comm is None:
        raise CommClosed(
            f"this graph was made with {name}, which is gone or was never made in this process; "
            "make a Comm of the same ranks and keep a reference to it, or trace the graph again"
        )
    return comm
