"""Tiny programs whose verdicts PTX fixes. They pin the model itself."""

import numpy as np
import pytest

from yali_numba.emulator.checker.areas import Area
from yali_numba.emulator.checker.faults import BadAddress, Deadlock, Divergence, Fault, Race
from yali_numba.emulator.checker.model import Model
from yali_numba.emulator.checker.order import Assumptions
from yali_numba.emulator.checker.primitives import CheckedPrimitives
from yali_numba.emulator.checker.scheduler import CheckedScheduler
from yali_numba.emulator.cuda.threads import Threads
from yali_numba.emulator.scheduler import Grid

SEEDS = range(40)
LETTER_OF_PTX = Assumptions(False, False)

cuda = Threads()


class Machine:
    """Three zeroed vectors x, y and z, and the launches queued on them."""

    def __init__(self, seed, assumptions):
        model = Model(seed, assumptions)
        self.scheduler = CheckedScheduler(seed, model)
        self.ptx = CheckedPrimitives(self.scheduler, model)
        self._memory = np.zeros(128, np.uint8)
        self.x = self._memory.ctypes.data + 16 & -16
        self.y, self.z = self.x + 16, self.x + 32
        model.areas.add(Area(self.x, 48, "the test's memory"))
        self.seen = {}

    def launch(self, rank, *blocks, overlaps=False):
        """Each block is a function, or a list with one for each thread."""
        blocks = [block if isinstance(block, list) else [block] for block in blocks]

        def body():
            blocks[cuda.blockIdx.x][cuda.threadIdx.x]()

        self.scheduler.enqueue(rank, Grid(body, len(blocks), len(blocks[0]), 32, 1, None, overlaps))

    def place(self, apart, first, second):
        if apart == "gpus":
            self.launch(0, first)
            self.launch(1, second)
        else:
            self.launch(0, *([first, second] if apart == "blocks" else [[first, second]]))

    def wait(self, address, order="acquire", scope="sys", until=1):
        while self.ptx.load(address, order, scope) < until:
            self.ptx.sleep_ns(1)

    def write_x(self):
        self.ptx.store_vector(self.x, (1, 1))

    def read_x(self):
        self.seen["x"] = self.ptx.load_vector(self.x)[0]


def outcomes(program, assumptions=LETTER_OF_PTX, seeds=SEEDS):
    """Over many schedules: each kind of fault, and each tuple of values seen, in order of name."""
    found = set()
    for seed in seeds:
        machine = Machine(seed, assumptions)
        program(machine, machine.ptx)
        try:
            machine.scheduler.run()
            found.add(tuple(value for _, value in sorted(machine.seen.items())))
        except Fault as fault:
            found.add(type(fault))
    return found


def message_passing(store, load, apart="gpus"):
    def program(m, ptx):
        m.place(
            apart,
            lambda: (m.write_x(), ptx.store(m.y, 1, *store.split("."))),
            lambda: (m.wait(m.y, *load.split(".")), m.read_x()),
        )

    return program


@pytest.mark.parametrize(
    ("store", "load", "apart", "verdict"),
    [
        ("release.sys", "acquire.sys", "gpus", (1,)),
        ("relaxed.sys", "acquire.sys", "gpus", Race),
        ("release.sys", "relaxed.sys", "gpus", Race),
        ("release.gpu", "acquire.sys", "gpus", Race),
        ("release.sys", "acquire.gpu", "gpus", Race),
        ("release.gpu", "acquire.sys", "blocks", (1,)),
        ("release.cta", "acquire.gpu", "blocks", Race),
        ("release.cta", "acquire.cta", "threads", (1,)),
        ("relaxed.cta", "relaxed.cta", "threads", Race),
    ],
)
def test_message_passing_needs_release_and_acquire_in_scope(store, load, apart, verdict):
    assert outcomes(message_passing(store, load, apart)) == {verdict}


def test_neither_assumption_lets_a_relaxed_flag_publish_its_own_kernels_writes():
    assert outcomes(message_passing("relaxed.sys", "acquire.sys"), Assumptions()) == {Race}


def test_a_release_does_not_cover_a_later_write():
    def program(m, ptx):
        m.launch(0, lambda: (m.write_x(), ptx.store(m.y, 1, "release", "sys"), m.write_x()))
        m.launch(1, lambda: (m.wait(m.y), m.read_x()))

    assert outcomes(program) == {Race}


@pytest.mark.parametrize(
    ("store", "load", "seen"),
    [("relaxed", "relaxed", {(0,), (1,)}), ("release", "acquire", {(1,)})],
)
def test_atomic_data_may_be_stale_behind_a_relaxed_flag(store, load, seen):
    def program(m, ptx):
        m.launch(0, lambda: (ptx.store(m.x, 1, "relaxed", "sys"), ptx.store(m.y, 1, store, "sys")))
        m.launch(1, lambda: (m.wait(m.y, load), m.seen.update(x=ptx.load(m.x, "relaxed", "sys"))))

    assert outcomes(program) == seen


def test_store_buffering_lets_both_sides_read_the_old_value():
    def program(m, ptx):
        def side(ours, theirs):
            ptx.store(ours, 1, "release", "sys")
            m.seen[ours] = ptx.load(theirs, "acquire", "sys")

        m.place("gpus", lambda: side(m.x, m.y), lambda: side(m.y, m.x))

    assert outcomes(program, seeds=range(400)) == {(0, 0), (0, 1), (1, 0), (1, 1)}


def test_two_reads_of_one_word_never_go_back():
    def program(m, ptx):
        m.launch(0, lambda: ptx.store(m.x, 1, "relaxed", "sys"))
        m.launch(1, lambda: m.seen.update({n: ptx.load(m.x, "relaxed", "sys") for n in (0, 1)}))

    assert outcomes(program, seeds=range(200)) == {(0, 0), (0, 1), (1, 1)}


def test_the_words_of_a_pair_may_be_seen_apart():
    def program(m, ptx):
        m.launch(0, lambda: ptx.store_pair(m.x, (1, 1), "relaxed", "sys"))
        m.launch(1, lambda: m.seen.update(enumerate(ptx.load_pair(m.x, "relaxed", "sys"))))

    assert outcomes(program, seeds=range(200)) == {(0, 0), (0, 1), (1, 0), (1, 1)}


@pytest.mark.parametrize(("middle", "verdict"), [("release", (1,)), ("relaxed", Race)])
def test_causality_passes_through_a_third_gpu(middle, verdict):
    def program(m, ptx):
        m.launch(0, lambda: (m.write_x(), ptx.store(m.y, 1, "release", "sys")))
        m.launch(1, lambda: (m.wait(m.y), ptx.store(m.z, 1, middle, "sys")))
        m.launch(2, lambda: (m.wait(m.z), m.read_x()))

    assert outcomes(program) == {verdict}


def test_a_release_carries_on_through_an_atomic_add():
    def program(m, ptx):
        m.launch(0, lambda: (m.write_x(), ptx.add(m.y, 1, "release", "sys")))
        m.launch(1, lambda: ptx.add(m.y, 1, "relaxed", "sys"))
        m.launch(2, lambda: (m.wait(m.y, until=2), m.read_x()))

    assert outcomes(program) == {(1,)}


@pytest.mark.parametrize(("looks", "verdict"), [(True, ()), (False, Race)])
def test_an_atomic_write_may_only_replace_one_that_it_follows(looks, verdict):
    def program(m, ptx):
        m.launch(0, lambda: ptx.store(m.y, 1, "relaxed", "sys"))
        m.launch(1, lambda: (looks and m.wait(m.y, "relaxed"), ptx.store(m.y, 2, "relaxed", "sys")))

    assert outcomes(program) == {verdict}


@pytest.mark.parametrize(("barrier", "verdict"), [(True, (1,)), (False, Race)])
def test_one_thread_releases_for_its_block_only_after_a_barrier(barrier, verdict):
    def program(m, ptx):
        def writer():
            if cuda.threadIdx.x == 0:
                m.write_x()
            if barrier:
                cuda.syncthreads()
            if cuda.threadIdx.x == 1:
                ptx.store(m.y, 1, "release", "sys")

        def reader():
            if cuda.threadIdx.x == 0:
                m.wait(m.y)
            cuda.syncthreads()
            m.read_x()

        m.launch(0, [writer] * 2)
        m.launch(1, [reader] * 2)

    assert outcomes(program) == {verdict}


def test_a_barrier_does_not_order_two_blocks():
    def program(m, ptx):
        m.launch(
            0, lambda: (m.write_x(), cuda.syncthreads()), lambda: (cuda.syncthreads(), m.read_x())
        )

    assert outcomes(program) == {Race}


@pytest.mark.parametrize(
    ("overlaps", "waits", "verdict"),
    [(False, False, (1,)), (True, True, (1,)), (True, False, Race)],
)
def test_a_launch_that_overlaps_the_last_must_wait_for_it(overlaps, waits, verdict):
    def program(m, ptx):
        m.launch(0, lambda: (ptx.admit_next_kernel(None), m.write_x()))
        m.launch(
            0, lambda: (waits and ptx.wait_for_last_kernel(None), m.read_x()), overlaps=overlaps
        )

    assert outcomes(program) == {verdict}


@pytest.mark.parametrize(("admits", "verdict"), [(True, ()), (False, Deadlock)])
def test_the_next_launch_starts_early_only_once_admitted(admits, verdict):
    def program(m, ptx):
        m.launch(0, lambda: (admits and ptx.admit_next_kernel(None), m.wait(m.y)))
        m.launch(0, lambda: ptx.store(m.y, 1, "relaxed", "gpu"), overlaps=True)

    assert outcomes(program) == {verdict}


@pytest.mark.parametrize(
    ("commits", "pending", "verdict"), [(1, 0, (1,)), (2, 1, (1,)), (1, 1, Race), (0, 0, Race)]
)
def test_an_asynchronous_copy_is_not_there_until_its_group_is_waited_for(commits, pending, verdict):
    def program(m, ptx):
        def thread():
            m.write_x()
            ptx.copy_async(None, 0, m.x, False)
            for _ in range(commits):
                ptx.commit_copies(None)
            ptx.wait_for_copies(None, pending)
            cuda.syncthreads()
            m.seen["x"] = ptx.load_shared_vector(0)[0]

        m.launch(0, thread)

    assert outcomes(program) == {verdict}


@pytest.mark.parametrize(
    ("assumed", "scope", "load", "verdict"),
    [
        (True, "sys", "acquire", (1,)),
        (False, "sys", "acquire", Race),
        (True, "sys", "relaxed", Race),
        (True, "gpu", "acquire", Race),
    ],
)
def test_kernel_end_releases_to_a_relaxed_flag_only_if_assumed(assumed, scope, load, verdict):
    def program(m, ptx):
        m.launch(0, m.write_x)
        m.launch(0, lambda: ptx.store(m.y, 1, "relaxed", scope))
        m.launch(1, lambda: (m.wait(m.y, load), m.read_x()))

    assert outcomes(program, Assumptions(assumed, False)) == {verdict}


@pytest.mark.parametrize(
    ("assumed", "steps", "verdict"),
    [
        (True, "load barrier flag", ()),
        (True, "copy wait barrier flag", ()),
        (False, "load barrier flag", Race),
        (True, "load flag", Race),
        (True, "load barrier load flag", Race),
        (True, "copy barrier flag", Race),
        (True, "store barrier flag", Race),
    ],
)
def test_only_loads_finished_before_a_barrier_are_assumed_to_stay(assumed, steps, verdict):
    def program(m, ptx):
        do = {
            "load": lambda: ptx.load_vector(m.x),
            "store": m.write_x,
            "copy": lambda: (ptx.copy_async(None, 0, m.x, False), ptx.commit_copies(None)),
            "wait": lambda: ptx.wait_for_copies(None, 0),
            "barrier": cuda.syncthreads,
            "flag": lambda: ptx.store(m.y, 1, "relaxed", "sys"),
        }
        m.launch(0, lambda: [do[step]() for step in steps.split()])
        m.launch(1, lambda: (m.wait(m.y), m.write_x()))

    assert outcomes(program, Assumptions(False, assumed)) == {verdict}


@pytest.mark.parametrize(
    "access",
    [
        lambda m, ptx: ptx.load_vector(m.x + 8),
        lambda m, ptx: ptx.load_pair(m.x + 8, "relaxed", "sys"),
        lambda m, ptx: ptx.store(m.x + 4, 1, "relaxed", "sys"),
        lambda m, ptx: ptx.store_vector(m.z + 16, (1, 1)),
        lambda m, ptx: ptx.load_vector(0),
        lambda m, ptx: ptx.store_shared(32, 1),
    ],
)
def test_a_misaligned_or_wild_access_is_stopped(access):
    assert outcomes(lambda m, ptx: m.launch(0, lambda: access(m, ptx))) == {BadAddress}


def test_all_threads_of_a_block_must_reach_the_same_barrier():
    def one_leaves(m, ptx):
        m.launch(0, [lambda: cuda.syncthreads(), tuple])

    def two_barriers(m, ptx):
        m.launch(0, [lambda: cuda.syncthreads(), lambda: (m.read_x(), cuda.syncthreads())])

    assert outcomes(one_leaves) == outcomes(two_barriers) == {Divergence}


def test_ranks_that_wait_for_each_other_are_a_deadlock():
    def program(m, ptx):
        m.launch(0, lambda: (m.wait(m.x), ptx.store(m.y, 1, "release", "sys")))
        m.launch(1, lambda: (m.wait(m.y), ptx.store(m.x, 1, "release", "sys")))

    assert outcomes(program) == {Deadlock}
