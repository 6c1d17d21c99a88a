"""The bound on calls in flight, under the checker, on GPUs that hold only so many blocks."""

from collections import Counter, defaultdict

import numpy as np
import pytest

from yali_numba.collectives import RMSNORM, Message
from yali_numba.dispatch.plan import Plan
from yali_numba.emulator.checker import harness
from yali_numba.emulator.checker.areas import Area
from yali_numba.emulator.checker.faults import Deadlock
from yali_numba.emulator.checker.scheduler import CheckedScheduler
from yali_numba.emulator.runtime import EmulatorRuntime
from yali_numba.group.base import LocalGroup
from yali_numba.kernels import KERNELS
from yali_numba.protocol import layout
from yali_numba.protocol.dtypes import as_dtype
from yali_numba.runtime.launch import Launch

block_budget = pytest.importorskip("yali_numba.gpu.block_budget", reason="needs cuda-bindings")
HIDDEN = 32


class Seated(CheckedScheduler):
    """Rank r is on GPU r. A free seat goes to any launch, and a launch's blocks start in order."""

    seats = 0

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._seated, self._standing = set(), defaultdict(dict)

    def _make_ready(self, thread, delay=0.0):
        block = thread.block
        if block in self._seated or not block.grid.overlaps:  # The caller's own work takes none.
            super()._make_ready(thread, delay)
        else:
            self._standing[block.kernel].setdefault(block, []).append(thread)

    def _run_one(self):
        self._seated = {block for block in self._seated if block.running}
        taken = Counter(block.kernel.rank for block in self._seated)
        while able := [
            k for k, left in self._standing.items() if left and taken[k.rank] < self.seats
        ]:
            kernel = self._random.choice(able)
            block = next(iter(self._standing[kernel]))
            self._seated.add(block)
            taken[kernel.rank] += 1
            for thread in self._standing[kernel].pop(block):
                self._make_ready(thread)
        super()._run_one()


def run(world, seats, blocks, comms, seed, monkeypatch):
    """Each Comm has another late rank, and the kernels take turns by seed."""
    monkeypatch.setattr(harness, "CheckedScheduler", Seated)
    monkeypatch.setattr(Seated, "seats", seats)
    runtimes = [EmulatorRuntime(LocalGroup(range(world)), 1.0, seed) for _ in range(comms)]
    bench, specs, checks = harness.Harness(runtimes[0], seed), list(KERNELS.values()), []
    for index, runtime in enumerate(runtimes):
        if index:
            _adopt(bench, runtime)
        bench.runtime, bench.stream = runtime, index
        spec = specs[(seed * comms + index) % len(specs)]
        launch = _launch_of(spec, world, blocks)
        count = launch.message.nbytes // 4
        bench.stall(index % world)
        for rank in range(world):
            send, total, weight = (bench.array("x", n, "float32") for n in (count, count, HIDDEN))
            send[:] = np.arange(count) + rank + index
            norm = [send, send, total, total, weight, None, None]
            bench.launch(rank, launch, *(norm if launch.message.hidden else (send, total)))
            checks.append((total, world * (np.arange(count) + index) + sum(range(world))))
    bench.run()
    assert all((total == wanted).all() for total, wanted in checks)


def _adopt(bench, runtime):
    runtime.scheduler, runtime.kernels = bench.scheduler, bench.runtime.kernels
    areas = bench.model.areas
    areas.add(Area(runtime.board.pages.address, layout.BOARD_BYTES, "a board"))
    for rank, state in enumerate(runtime.states):
        areas.add(Area(state.address, layout.STATE_BYTES, "a state"))
        areas.add_workspace(rank, runtime.workspaces.address + rank * layout.WORKSPACE_BYTES)


def _launch_of(spec, world, blocks):
    has_rows, lanes = spec.collective == RMSNORM.name, blocks - spec.header_blocks
    slots = layout.SLOT_UNIT * ("slot_bytes" in spec.settings)
    fallback = Plan(kernel="stream", lanes=lanes, ctas_per_lane=1, slot_bytes=slots)
    plan = Plan(
        **{"kernel": spec.name, "lanes": lanes, "ctas_per_lane": 1, "slot_bytes": slots},
        fallback=fallback if spec.direct else None,
    )
    nbytes = blocks * layout.SLOT_UNIT * (1 if spec.one_shot else world)
    message = Message(spec.collective, as_dtype("float32"), nbytes, world, HIDDEN * has_rows)
    launch = Launch(message, "sum", 0, plan, scalars=RMSNORM.scalars() if has_rows else ())
    assert launch.blocks(layout.MAX_RANKS) == blocks
    return launch


MACHINES = [(2, 7), (3, 9), pytest.param(6, 11, marks=pytest.mark.slow)]


@pytest.mark.parametrize(("world", "seats"), MACHINES)
def test_calls_of_six_comms_end_whichever_ranks_are_late(world, seats, monkeypatch):
    blocks = block_budget.seats_for(seats, world)
    for seed in range(3 if world < 6 else 1):
        run(world, seats, blocks, block_budget.IN_FLIGHT, seed, monkeypatch)


@pytest.mark.parametrize(("world", "seats"), MACHINES)
@pytest.mark.parametrize(("more_blocks", "more_comms"), [(1, 0), (0, 3)])
def test_larger_grids_or_more_comms_can_deadlock(
    world, seats, more_blocks, more_comms, monkeypatch
):
    blocks = block_budget.seats_for(seats, world) + more_blocks
    with pytest.raises(Deadlock):
        for seed in range(20):
            run(world, seats, blocks, block_budget.IN_FLIGHT + more_comms, seed, monkeypatch)
