"""Why two accesses of a user's kernel race, and where the fix goes.

A flag orders two accesses through four links: a barrier if another thread raises it, a release
fence, an acquire fence, and a barrier if another thread polls it. This looks for the flag that was
meant to order them, which is taken to be the one with the fewest links missing.
"""

from collections.abc import Iterator
from typing import NamedTuple

from .access import Access, Stack, source_lines
from .faults import Race
from .model import Model
from .order import SCOPES, Fence
from .shadow import NO_CHAIN

_FENCES = {"cta": "threadfence_block", "gpu": "threadfence", "sys": "threadfence_system"}
_REACH = {"cta": "block", "gpu": "GPU"}


class Gap(NamedTuple):
    cause: str
    fix: str
    stack: Stack = ()  # where the fix goes


def explain(race: Race, model: Model) -> Race:
    if not race.summary.endswith(NO_CHAIN):
        return race
    first, second = race.accesses
    flags = [gaps for gaps in _flags(model, first, second) if gaps]
    gaps = min(flags, key=len, default=[_without_a_flag(first, second)])
    summary = race.summary.removesuffix(NO_CHAIN) + ", and ".join(gap.cause for gap in gaps)
    fixes = ["\n    ".join([f"fix: {gap.fix}", *source_lines(gap.stack)]) for gap in gaps]
    return Race(summary, [first, second, *fixes])


def _without_a_flag(first: Access, second: Access) -> Gap:
    if first.thread.block is second.thread.block:
        return Gap("no barrier of their block lies between them", "call cuda.syncthreads() there")
    if (first.scope or second.scope) and not (first.writes and second.writes):
        fix = "make both atomic; cuda.atomic.add(array, index, 0) reads a flag"
        return Gap("one is atomic and the other is plain", fix)
    return Gap(
        "the second has waited for no flag that was raised after the first",
        "add such a wait; if one thread waits or signals for its block, it needs a barrier too",
    )


def _flags(model: Model, first: Access, second: Access) -> Iterator[list[Gap]]:
    """The gaps of each atomic write that was made after the first access and has been seen."""
    views = model.order.views
    clock, seen = views[second.thread].clock, 0
    for thread, view in views.items():
        seen |= view.clock if thread.block is second.thread.block else 0
    writes = [(each.write, each.fenced) for word in model.versions for each in word if each.write]
    for write, before in sorted(writes, key=lambda each: each[0].event):
        follows_first = before >> first.event & 1
        is_beside = write.thread.block is first.thread.block is not second.thread.block
        if not (seen >> write.event & 1 and write.event > first.event):
            continue
        if not (follows_first or is_beside) or not (poll := _poll(model, write, second)):
            continue
        area = model.areas.at_or_before(write.address)
        assert area is not None
        flag, scope = area.describe(write.address), _scope_between(write, poll)
        if not follows_first:
            cause = f"another thread raises {flag}, with no barrier after the first"
            yield [Gap(cause, "call cuda.syncthreads() before this and its fence", write.stack)]
        elif not clock >> write.event & 1:
            cause = f"another thread waits for {flag}, with no barrier before the second"
            yield [Gap(cause, "call cuda.syncthreads() after this wait and its fence", poll.stack)]
        else:
            releases, acquires = _between(model, first, before), _between(model, write, clock)
            yield [
                *_fence_gap("release", releases, scope, f"before {flag} is raised", write.stack),
                *_fence_gap("acquire", acquires, scope, f"after the wait for {flag}", poll.stack),
            ]


def _poll(model: Model, write: Access, second: Access) -> Access | None:
    """The atomic through which the second access has most likely heard of the write."""
    views, clock = model.order.views, model.order.views[second.thread].clock

    def nearness(poll: Access) -> tuple[int, ...]:
        return clock >> poll.event & 1, -SCOPES.index(_scope_between(poll, second)), poll.event

    others = (each for each in model.atomics_on(write) if each.thread is not write.thread)
    polls = (each for each in others if views[each.thread].clock >> write.event & 1)
    return max(polls, key=nearness, default=None)


def _scope_between(one: Access, other: Access) -> str:
    if one.thread.block is other.thread.block:
        return "cta"
    return "gpu" if one.rank == other.rank else "sys"


def _between(model: Model, access: Access, clock: int) -> list[Fence]:
    fences = model.order.fences.items()
    return [each for event, each in fences if clock >> event & each.clock >> access.event & 1]


def _fence_gap(role: str, fences: list[Fence], scope: str, place: str, stack: Stack) -> list[Gap]:
    call = f"cuda.{_FENCES[scope]}()"
    if not fences:
        return [Gap(f"the {role} fence is missing", f"call {call} {place}", stack)]
    widest = max(fences, key=lambda fence: SCOPES.index(fence.scope))
    if SCOPES.index(widest.scope) >= SCOPES.index(scope):
        return []
    cause = f"the {role} fence reaches only its own {_REACH[widest.scope]}"
    return [Gap(cause, f"make this {call}", widest.stack)]
