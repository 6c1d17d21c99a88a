"""`yali info`: the machine, and what a Comm would do on it."""

from collections.abc import Iterator

from ..comm import Comm
from ..dispatch.table_writer import format_entry
from ..engine.internals import Internals
from ..measure.job import Job
from ..measure.machine import versions
from ..util.sizes import format_size
from .launcher import count_gpus, open_job
from .options import Device, Ranks, Transport

_SIZES = (4 << 10, 1 << 20, 128 << 20)


def info(ranks: Ranks = None, device: Device = None, transport: Transport = "auto") -> None:
    """Show the GPUs, their links, versions, and the transport and table that would be used."""
    with open_job(ranks, device) as job:
        describe_job(job)
        with job.comm(transport=transport) as comm:
            describe_comm(job, comm)
            for nbytes in _SIZES:
                say(job, format_size(nbytes), str(comm.plan(nbytes // 4, "float32")))


def say(job: Job, label: str, text: str) -> None:
    if job.leads:
        print(f"{label:<10} {text}", flush=True)


def describe_job(job: Job) -> None:
    """Collective. It needs no Comm, so the user sees this even if set-up then fails."""
    say(job, "Versions", ", ".join(f"{name} {number}" for name, number in versions().items()))
    say(job, "Ranks", job.description)
    views = job.allgather(list(_describe_gpus()))
    masked = any(view != views[0] for view in views)
    for rank, view in enumerate(views if masked else views[:1]):
        if masked:
            say(job, f"Rank {rank}", "sees:")
        for label, text in view:
            say(job, label, text)


def describe_comm(job: Job, comm: Comm) -> None:
    inside = Internals(comm)
    if inside.links:
        say(job, "Links", inside.links)
    why = f" ({inside.why_transport})" if inside.why_transport else ""
    say(job, "Transport", f"{inside.transport}{why}")
    say(job, "Table", f"{inside.table.name} ({inside.why_table})")
    for section, entry in inside.table.own_entries() if inside.table.extends else ():
        say(job, "", f"{section} {format_entry(entry)}")


def _describe_gpus() -> Iterator[tuple[str, str]]:
    count, why_none = count_gpus()
    if not count:
        yield "GPUs", f"none ({why_none})"
        return
    from ..gpu.device import visible_gpus
    from ..gpu.driver import driver_version
    from ..gpu.nvlink import describe_links
    from ..gpu.topology import can_reach

    yield "Driver", driver_version()
    gpus = visible_gpus()
    for gpu in gpus:
        facts = [f"{gpu.name} {gpu.uuid[:8]}", f"sm_{gpu.arch}"]
        facts += [f"{gpu.capacity.multiprocessors} SMs", describe_links(gpu.uuid)]
        if count > 1:
            peers = [str(peer.index) for peer in gpus if peer is not gpu and can_reach(gpu, peer)]
            facts.append(f"peer access to GPU {' '.join(peers)}" if peers else "no peer access")
        yield f"GPU {gpu.index}", "; ".join(facts)
