"""Any mix of calls on one Comm, under the checker, with ranks running calls ahead of each other.

For the long profile: pytest tests/model/test_schedules.py --hypothesis-profile long
"""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import yali_numba as yali
from yali_numba.emulator.checker.faults import Race
from yali_numba.emulator.checker.harness import Harness
from yali_numba.emulator.checker.mutants import all_mutants
from yali_numba.emulator.loader import shipped_code
from yali_numba.engine.internals import Internals

from support import reference
from support.internals import launch_of

TABLE = Path(__file__).with_name("every_fallback.toml")
LONG_SCHEDULES = 10_000
counts = Counter()
# Hypothesis favours a few integers, so each round has seeds of its own.
SEEDS = st.integers(0, 2**32).map(lambda seed: seed + (counts["rounds"] << 33))
histories = set()  # Hypothesis repeats the start of an example, and a repeat is no new schedule.


class Arrays:
    """Every rank's send and recv for one shape of call, and what each send must hold by now."""

    def __init__(self, harness, world, rng):
        self.collective = str(rng.choice(reference.COLLECTIVES, p=[0.48, *[0.13] * 4]))
        reduces = self.collective in ("allreduce", "reduce_scatter")
        self.dtype = str(rng.choice([*reference.DTYPES, *([] if reduces else ["uint8"])]))
        self.ops = reference.OPS if reduces else [None]
        # Mostly tiny, so that there is time for many. The largest lap a ring within one call.
        most = rng.choice([48, 300, 1600], p=[0.62, 0.3, 0.08]) * 2 // world
        count = int(rng.integers(most // 2 if most > 48 else 0, most + 1))
        count //= np.dtype(self.dtype).itemsize
        send_count = count * world if self.collective in ("reduce_scatter", "alltoall") else count
        recv_count = count * world if self.collective in ("allgather", "alltoall") else count
        self.whole = max(send_count, recv_count)
        self.sends, self.recvs, self.in_place, self.inputs = [], [], [], None
        in_place, misaligned = rng.choice([0, 0.5, 1]), rng.random() < 0.3
        in_place *= self.collective != "alltoall"

        def array(rank, name, size):
            offset = int(rng.integers(4)) * misaligned
            return harness.array(f"rank {rank}'s {name}", size, self.dtype, offset)

        for rank in range(world):
            self.in_place.append(rng.random() < in_place or self.collective == "broadcast")
            if self.in_place[-1]:
                both = array(rank, "array", self.whole)
                part = both[rank * count :][:count] if self.whole > count else both
                self.sends.append(both if send_count == self.whole else part)
                self.recvs.append(both if recv_count == self.whole else part)
            else:
                self.sends.append(array(rank, "send", send_count))
                self.recvs.append(array(rank, "recv", recv_count))


class Calls(RuleBasedStateMachine):
    """Hypothesis picks the steps. A seeded generator picks the details, far more cheaply."""

    comm = None
    code = staticmethod(shipped_code)

    @initialize(seed=SEEDS)
    def open(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.world = int(rng.choice([1, 2, 3, 4, 5, 8], p=[0.02, 0.72, 0.19, 0.05, 0.01, 0.01]))
        self.transport = str(rng.choice(["peer", "host"], p=[0.7, 0.3]))
        self.comm = yali.Comm(
            ["cpu"] * self.world, transport=self.transport, timeout=1, tuning=TABLE
        )
        self.harness = Harness(
            Internals(self.comm).runtime, int(rng.integers(2**32)), code=self.code
        )
        self.history, self.tally = [self.harness.seed], []
        self.arrays, self.checks, self.queued = None, [], 0

    def teardown(self):
        if self.comm:
            if self.queued:
                self.run_and_check()
            self.comm.close()

    def choose_launch(self, arrays, kernel):
        rng, settings = self.rng, {"lanes": int(self.rng.choice([1, 2, 3], p=[0.65, 0.3, 0.05]))}
        if kernel not in reference.kernels_for(arrays.collective, arrays.dtype):
            kernel = str(rng.choice(reference.kernels_for(arrays.collective, arrays.dtype)))
        if kernel in reference.WITH_SLOTS:
            settings["slot_bytes"] = int(rng.choice([256, 512, 768], p=[0.7, 0.2, 0.1]))
        if kernel in reference.WITH_CTAS:
            settings["ctas_per_lane"] = 1 + int(rng.random() < 0.1)
        collective, dtype = arrays.collective, arrays.dtype
        plan = self.comm.plan(arrays.whole, dtype, collective=collective, kernel=kernel, **settings)
        op = arrays.ops[rng.integers(len(arrays.ops))]
        root = int(rng.integers(self.world)) if collective == "broadcast" else 0
        nbytes = max(arrays.sends[0].nbytes, arrays.recvs[0].nbytes)
        return launch_of(self.comm, collective, dtype, nbytes, op, root, plan)

    def queue(self, kernel, reuse, ranks=None):
        harness, rng = self.harness, self.rng
        if not (reuse and self.arrays):
            self.arrays = Arrays(harness, self.world, rng)
        arrays = self.arrays
        if arrays.inputs is None or rng.random() < 0.5:
            size = arrays.sends[0].size
            arrays.inputs = [reference.random_values(rng, size, arrays.dtype) for _ in arrays.sends]
            for rank, values in enumerate(arrays.inputs):
                harness.write(rank, arrays.sends[rank], values)
        launch = self.choose_launch(arrays, kernel)
        results = reference.expected(arrays.collective, arrays.inputs, launch.op, launch.root)
        for rank in range(self.world) if ranks is None else ranks:
            harness.launch(
                rank, launch, arrays.sends[rank], arrays.recvs[rank], private=rng.random() < 0.2
            )
        # An allreduce's result can be checked through the next one's, with no kernel between them.
        for rank in range(self.world):
            if rng.random() < 0.7:
                self.checks.append((harness.read(rank, arrays.recvs[rank]), results[rank]))
        self.last = arrays, results
        if any(arrays.in_place):
            chains = arrays.sends[0].size == arrays.recvs[0].size
            kept = zip(results, arrays.inputs, arrays.in_place, strict=True)
            arrays.inputs = [new if over else old for new, old, over in kept] if chains else None
        self.queued += 1
        self.history.append((kernel, reuse))
        self.tally += [
            "calls",
            launch.plan.kernel,
            arrays.collective,
            self.transport,
            f"{self.world} ranks",
        ]

    @rule(kernel=st.sampled_from(reference.KERNELS), reuse=st.booleans())
    def call(self, kernel, reuse):
        self.queue(kernel, reuse)
        if self.queued == 4 or self.rng.random() < 0.55:
            self.run_and_check()

    @rule(kernel=st.sampled_from(reference.KERNELS), rank=st.integers(0, 7))
    def stall_and_call(self, kernel, rank):
        self.harness.stall(rank % self.world)
        self.history.append(rank % self.world)
        self.tally.append("stalls")
        self.call(kernel, reuse=True)

    def run(self):
        self.queued = 0
        self.harness.run()
        if hash(tuple(self.history)) not in histories:
            histories.add(hash(tuple(self.history)))
            counts.update(["schedules", *self.tally])
        self.tally = []

    def run_and_check(self):
        self.run()
        self.comm.check()
        arrays, results = self.last
        for found, wanted in [*self.checks, *zip(arrays.recvs, results, strict=True)]:
            reference.assert_same_bits(found, wanted)
        self.checks = []

    @precondition(lambda self: self.comm and self.world > 1)
    @rule(kernel=st.sampled_from(reference.KERNELS), seed=SEEDS)
    def fail_now_and_then(self, kernel, seed):
        """The failure is reported, queued calls drain, and a separate send is left alone."""
        harness, rng = self.harness, self.rng
        if rng.random() < 0.7:
            return self.call(kernel, reuse=False)
        cause = str(rng.choice(["abort", "absence", "lateness", "disagreement"]))
        odd, everyone = int(rng.integers(self.world)), range(self.world)
        if cause == "abort":
            harness.abort(accesses=int(rng.integers(600)))
        elif cause == "lateness":
            harness.oversleep(odd)
        elif cause == "absence":
            harness.scheduler.timeouts_allowed = 1
        elif cause == "disagreement":
            stray = harness.array("a stray array", 5, "uint16")
            launch = launch_of(self.comm, "broadcast", "uint16", stray.nbytes)
            harness.launch(odd, launch, stray, stray)
        ranks = [rank for rank in everyone if rank != odd or cause != "absence"]
        self.queue(kernel, False, ranks)
        arrays, sends = self.arrays, self.arrays.inputs
        self.queue(str(rng.choice(reference.KERNELS)), False, ranks)
        harness.watch_board()
        self.tally.append(cause)
        self.run()

        errors = {"abort": yali.YaliError, "disagreement": yali.RankMismatch}
        with pytest.raises(yali.YaliError) as raised:
            self.comm.check()
        assert type(raised.value) is type(harness.diagnosis) is errors.get(cause, yali.CommTimeout)
        assert cause == "abort" or f"rank {odd}" in str(raised.value)
        for rank in everyone:
            if sends and not arrays.in_place[rank]:
                reference.assert_same_bits(arrays.sends[rank], sends[rank], any_nan=False)
        self.comm.close()
        self.open(seed)


@pytest.mark.timeout(0 if settings.get_current_profile_name() == "long" else 600)
def test_any_mix_of_calls_is_free_of_races(capsys):
    long = settings.get_current_profile_name() == "long"
    each_round = settings(max_examples=10, stateful_step_count=12)
    counts.clear()
    histories.clear()
    while counts["schedules"] < (LONG_SCHEDULES if long else 100):
        run_state_machine_as_test(Calls, settings=each_round)
        counts["rounds"] += 1
    assert all(counts[name] for name in (*reference.KERNELS, *reference.COLLECTIVES, "host"))
    if long:
        del counts["rounds"]
        with capsys.disabled():
            print(
                "\nno fault in:", *[f"{name}: {counts[name]}" for name in sorted(counts)], sep="\n"
            )


def test_the_mix_finds_a_race_that_is_there():
    class Weakened(Calls):
        code = staticmethod(all_mutants()["publish.release-to-relaxed"].code)

    first_fault = settings(max_examples=100, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(Race):
        run_state_machine_as_test(Weakened, settings=first_fault)
