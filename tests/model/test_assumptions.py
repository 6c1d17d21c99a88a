"""Exactly which accesses rest on each assumption: those that race once it is switched off."""

from types import SimpleNamespace

import pytest

from yali_numba.emulator.checker.order import Assumptions
from yali_numba.emulator.checker.scenarios import Exercise, plain_scenario
from yali_numba.emulator.loader import shipped_code
from yali_numba.kernels.spec import source_of

from support.reference import COLLECTIVES, WITH_SLOTS, kernels_for

CALLS = [
    *[(2, "allreduce", in_place) for in_place in ((), (0,), (0, 1))],
    (3, "allreduce", (1,)),
    *[(3, collective, ()) for collective in COLLECTIVES],
]


def races(world, exercises, transport, assumptions):
    """Each race as the memory that it is in, and the two sides: who, and whether they write."""
    scenario = plain_scenario(world, *exercises, transport=transport)
    harness = scenario.harness(0, assumptions=assumptions)
    harness.model.tolerated = []
    scenario.play(harness)
    found = set()
    for race in harness.model.tolerated:
        first, second = race.accesses
        assert first.rank != second.rank
        assert first.thread.block.kernel is not second.thread.block.kernel
        area = harness.model.areas.at_or_before(first.address)
        sides = [
            f"{'kernel' if access.thread.block.grid.overlaps else 'caller'} "
            f"{'writes' if access.writes else 'reads'}"
            for access in (first, second)
        ]
        found.add(("array" if area.is_array else area.name.split()[-1], *sides))
    return found


@pytest.mark.parametrize("transport", ["peer", "host"])
@pytest.mark.parametrize(
    ("world", "collective", "in_place", "kernel"),
    [(*call, kernel) for call in CALLS for kernel in kernels_for(call[1], "float32")],
)
def test_only_a_flash_that_just_reads_its_peers_needs_loads_to_stay(
    world, collective, in_place, kernel, transport
):
    exercise = Exercise(kernel, 72 if kernel in WITH_SLOTS else 12, collective, in_place=in_place)
    only_reads = collective in ("allreduce", "reduce_scatter", "alltoall") and not in_place
    needs = kernel == "flash" and transport == "peer" and only_reads
    found = races(world, [exercise], transport, Assumptions(finished_loads_stay=False))
    assert found == ({("array", "kernel reads", "caller writes")} if needs else set())


@pytest.mark.parametrize(
    ("kernel", "transport", "calls", "dependent"),
    [
        ("packet", "peer", 2, set()),
        ("stream", "peer", 1, set()),
        ("flash", "host", 1, set()),
        # A peer reads the send that the caller's last kernel wrote.
        ("flash", "peer", 1, {("array", "caller writes", "kernel reads")}),
        # A packet lands where the receiver zeroed one, two calls ago.
        ("packet", "peer", 3, {("mailboxes", "kernel writes", "kernel writes")}),
        ("push", "peer", 2, set()),
        ("push", "peer", 3, {("mailboxes", "kernel writes", "kernel writes")}),
        # The next call's barriers come between a slot's last read and its next filling.
        ("staged", "peer", 3, set()),
        # A slot is filled again, though its last use returned no credit.
        ("stream", "peer", 3, {("rings", "kernel reads", "kernel writes")}),
    ],
)
def test_only_work_of_earlier_kernels_needs_their_end_to_release(
    kernel, transport, calls, dependent
):
    exercises = [Exercise(kernel, 12)] * calls
    assert (
        races(2, exercises, transport, Assumptions(False, False))
        - {
            ("array", "kernel reads", "caller writes")  # the other assumption's
        }
        == dependent
    )


@pytest.mark.parametrize("assumed", [False, True])
def test_a_relaxed_credit_is_a_race_unless_loads_are_assumed_to_stay(assumed):
    """Which is why the mutation suite does not assume that of the rings."""

    def code(module):
        if module != "yali_numba.device.ring":
            return shipped_code(module)
        source = source_of(module).read_text()
        both = 'ptx.store_pair(counters(call, call.rank, peer), both, "release", "sys")'
        apart = (
            'ptx.store(counters(call, call.rank, peer) + CREDIT, both[1], "relaxed", "sys"); '
            'ptx.store(counters(call, call.rank, peer) + SEQUENCE, both[0], "release", "sys")'
        )
        assert both in source
        return compile(source.replace(both, apart), str(source_of(module)), "exec")

    scenario = plain_scenario(2, Exercise("stream", 512, "broadcast"), finished_loads_stay=assumed)
    assert (scenario.fault(scenario.harness(0, SimpleNamespace(code=code))) is None) == assumed
