"""From set-up's times to a table's entries: only those that beat the shipped table by a tenth.

The two sides of each comparison are timed afresh, one after the other. A measured size speaks for
those that are nearer to it than to the next, by ratio.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from ..collectives import COLLECTIVES, Message
from ..dispatch.plan import NCCL, Plan, nccl_plan
from ..kernels import KERNELS
from ..util.sizes import KiB, MiB, round_up
from .timer import Busy, SetUpTimer
from .tuner import Entry, Timed, Tuning

GAIN = 1.1
# A plan's time that is this far off when it is taken again shows other work on the GPU.
_DRIFT = 1.3
_SPEAKS_FOR_ALL_ABOVE = 8 * MiB  # The link alone decides the time of such a call.
FOR_NCCL = "allreduce", "allreduce_rmsnorm", "reduce_scatter", "allgather"

Sections = dict[str, list[Entry]]


def for_ordinary_arrays(plan: Plan) -> Plan:
    """Most users' arrays are ones that peers cannot address."""
    return plan.fallback or plan


def changes(timer: SetUpTimer, tuning: Tuning) -> Sections:
    sections: Sections = {}
    repeats: list[float] = []
    for collective in dict.fromkeys(spec.collective for spec in KERNELS.values()):
        for nbytes, span in _spans(list(tuning.best)):
            message = timer.message(collective, nbytes)
            able = COLLECTIVES[collective].kernels
            row = {name: best for name, best in tuning.best[nbytes].items() if name in able}
            shipped = timer.chooser.choose(message, {})
            plan = _best_plan(timer, nbytes, shipped, row, repeats)
            if (plan, plan.fallback) != (shipped, shipped.fallback):
                for section, entry in _entries(message, plan, span):
                    sections.setdefault(section, []).append(entry)
    if 3 * sum(not 1 / _DRIFT < ratio < _DRIFT for ratio in repeats) > len(repeats):
        raise Busy("times did not repeat, so other work is using a GPU")
    return sections


def _best_plan(
    timer: SetUpTimer, nbytes: int, shipped: Plan, row: Mapping[str, Timed], repeats: list[float]
) -> Plan:
    def contest(holder: Timed, rival: Timed) -> Timed:
        again = timer.time(nbytes, rival.plan)
        repeats.append(again / rival.microseconds)
        return Timed(rival.plan, again) if again * GAIN < holder.microseconds else holder

    def timed(plan: Plan) -> Timed:
        return Timed(plan, timer.time(nbytes, plan))

    fastest = sorted(row.values(), key=lambda best: best.microseconds)
    own = next(best for best in fastest if not KERNELS[best.plan.kernel].direct)
    own = contest(timed(for_ordinary_arrays(shipped)), own)
    direct = next((best for best in fastest if KERNELS[best.plan.kernel].direct), None)
    if direct is None:
        return shipped if own.plan == for_ordinary_arrays(shipped) else own.plan
    if shipped.fallback:  # A direct kernel holds this size, and so must lose by a tenth.
        direct = contest(timed(shipped), direct)
        if own.microseconds * GAIN < direct.microseconds:
            return own.plan
    elif contest(own, direct) is own:
        return own.plan
    if not KERNELS[own.plan.kernel].ring_per_lane:
        return replace(direct.plan, fallback=own.plan)
    # Such a fallback runs on the direct kernel's grid, and ordinary arrays come first.
    return replace(own.plan, kernel=direct.plan.kernel, fallback=own.plan)


def _entries(message: Message, plan: Plan, span: Entry) -> Iterator[tuple[str, Entry]]:
    plans = [plan, plan.fallback] if plan.fallback else [plan]
    capacity = min(KERNELS[each.kernel].capacity(message) for each in plans)
    conditions = {"collectives": [message.collective], **span}
    if capacity < span.get("up_to", 1 << 40):
        conditions["up_to"] = capacity
    kernels = zip(("use", "fallback"), (each.kernel for each in plans), strict=False)
    yield "kernel", conditions | dict(kernels)
    for each in plans:
        settings = {name: getattr(each, name) for name in KERNELS[each.kernel].settings}
        yield each.kernel, conditions | settings


def nccl_entries(timer: SetUpTimer) -> Iterator[Entry]:
    """For the ranges in which NCCL beats the plans of the timer's chooser."""
    theirs = nccl_plan("")
    for collective in FOR_NCCL:
        for nbytes, span in _spans(timer.sizes):
            ours = for_ordinary_arrays(timer.chooser.choose(timer.message(collective, nbytes), {}))
            timer.warm_nccl(collective, nbytes, theirs)
            if timer.time(nbytes, theirs, collective) * GAIN < timer.time(nbytes, ours, collective):
                yield {"collectives": [collective], **span, "use": NCCL}


def _spans(sizes: Sequence[int]) -> Iterator[tuple[int, Entry]]:
    """Each size, with the conditions that pick out its range."""
    edges = [round_up(math.isqrt(below * above), KiB) for below, above in pairwise(sizes)]
    if sizes[-1] < _SPEAKS_FOR_ALL_ABOVE:
        edges.append(2 * sizes[-1])
    for index, nbytes in enumerate(sizes):
        span = {"from": edges[index - 1] + 1} if index else {}
        yield nbytes, span | ({"up_to": edges[index]} if index < len(edges) else {})
