"""Joining the processes of a launcher: one exchange over its own channel finds who is where."""

import json
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import CommTimeout, YaliError
from ..protocol.layout import MAX_RANKS
from .base import Group, LocalGroup, Note, gather, name_ranks
from .carrier import Carrier, RoundCarrier
from .lifelines import Lifelines
from .sockets import SocketGroup, listen

__all__ = ["Carrier", "Membership", "host_identity", "join", "on_one_machine"]

_FIRST_STEP = "joining"


class WholeGroup(Group):
    """The ranks of all machines, for setting up. It carries values, but no descriptors."""

    def __init__(self, carrier: Carrier, timeout: float) -> None:
        super().__init__(range(carrier.size), [carrier.rank])
        self._carrier, self._timeout = carrier, timeout

    def exchange(self, step: str, notes: Sequence[Note]) -> list[Note]:
        ours = json.dumps([step, notes[0].value]).encode()
        while True:
            heard = [json.loads(raw) for raw in self._carrier.allgather(ours, self._timeout)]
            elsewhere = [rank for rank, (theirs, _) in enumerate(heard) if theirs != step]
            if not elsewhere:
                return [Note(value) for _, value in heard]
            # Some have begun a new attempt. They wait on, while the rest leave the old one.
            if step != _FIRST_STEP:
                raise CommTimeout(
                    f"{name_ranks(elsewhere)} gave up this set-up before step {step!r}; "
                    "make the Comm again, or pass a longer timeout",
                    ranks=elsewhere,
                )


class Membership(NamedTuple):
    hosts: Sequence[Sequence[int]]  # the ranks, by machine
    group: Group  # the ranks on this machine
    everyone: Group  # the same, unless there are several machines
    carrier: Carrier | None = None
    lifelines: Lifelines | None = None


def on_one_machine(group: Group) -> Membership:
    return Membership([group.members], group, group)


def host_identity() -> str:
    """Equal for processes that can reach each other's sockets. YALI_HOSTID overrides it."""
    return os.environ.get("YALI_HOSTID") or _network_stack()


def _network_stack() -> str:
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.stat('/proc/self/ns/net').st_ino}"
    return socket.gethostname()


def _allow_more_descriptors() -> None:
    """As NCCL does. A Comm of 8 ranks holds 17, and a process often starts with room for 1024."""
    import resource

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def join(carrier: Carrier, timeout: float) -> Membership:
    if sys.platform != "linux":
        raise YaliError("one process per rank needs Linux; use Comm([...]) in one process")
    _allow_more_descriptors()
    everyone: Group = WholeGroup(carrier, timeout)
    listener, name = listen()
    with listener, ExitStack() as undo:
        cards = gather(everyone, _FIRST_STEP, [(host_identity(), name, _network_stack())])
        identities, names, stacks = zip(*cards, strict=True)
        hosts: dict[str, list[int]] = {}
        for rank, host in enumerate(identities):
            hosts.setdefault(host, []).append(rank)
        if (most := max(map(len, hosts.values()))) > MAX_RANKS:
            raise ValueError(f"{most} ranks are on one machine, which holds at most {MAX_RANKS}")
        here = hosts[identities[carrier.rank]]
        group: Group = LocalGroup(here)
        if len(here) > 1:
            group = SocketGroup(carrier.rank, {r: names[r] for r in here}, listener, timeout)
        undo.callback(group.close)

        lifelines = Lifelines()
        undo.callback(lifelines.close)
        lifelines.tie_within_machine(group)
        if len(hosts) == 1:
            everyone = group
        else:
            firsts = [ranks[0] for ranks in hosts.values()]
            lifelines.tie_between_machines(everyone, firsts, len(set(stacks)) == 1)
        if isinstance(carrier, RoundCarrier):
            carrier.alarm = lifelines.failure
        lifelines.watch()
        undo.pop_all()
    return Membership(list(hosts.values()), group, everyone, carrier, lifelines)
