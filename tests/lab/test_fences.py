"""Tiny Numba kernels whose verdicts PTX fixes. They pin the model's fences and atomics."""

import numpy as np
import pytest
from numba import cuda

from yali_numba import lab

from support.fences import BLOCK, GPU, NONE, SYSTEM, fence

pytestmark = pytest.mark.usefixtures("no_compiler")

RACE = "race"
APART = {"threads": (1, 1, 2), "blocks": (1, 2, 1), "gpus": (2, 1, 1)}  # ranks, blocks and threads


@cuda.jit(device=True)
def wait(words, index, until):
    while cuda.atomic.add(words, index, 0) < until:
        pass


def outcomes(kernel, *arguments, grid=(2, 1, 1), seeds=6, **options):
    """Over many schedules: each kind of fault, and each pair of values left in `seen`."""
    found, (ranks, blocks, threads) = set(), grid
    words, seen = np.zeros((ranks, 2), np.int32), np.zeros((ranks, 2), np.int32)

    def note(words, seen, *_):
        found.add(tuple(seen[0].tolist()))

    options |= {"blocks": blocks, "threads": threads, "verify": note}
    for seed in range(seeds):
        try:
            lab.check(kernel, words, seen, *arguments, seeds=[seed], **options)
        except lab.Fault as fault:
            found.add(fault.kind)
    return found


X, FLAG = (0, 0), (0, 1)  # the two halves of one 8-byte word


@cuda.jit
def message_passing(rank, words, seen, release, acquire):
    if rank + cuda.grid(1) == 0:
        words[X] = 1
        fence(release)
        cuda.atomic.exch(words, FLAG, 1)
    else:
        wait(words, FLAG, 1)
        fence(acquire)
        seen[X] = words[X]


@pytest.mark.parametrize(
    ("release", "acquire", "apart", "verdict"),
    [
        (SYSTEM, SYSTEM, "gpus", (1, 0)),
        (NONE, SYSTEM, "gpus", RACE),
        (SYSTEM, NONE, "gpus", RACE),
        (GPU, SYSTEM, "gpus", RACE),
        (SYSTEM, GPU, "gpus", RACE),
        (GPU, SYSTEM, "blocks", (1, 0)),
        (SYSTEM, GPU, "blocks", (1, 0)),
        (BLOCK, GPU, "blocks", RACE),
        (GPU, BLOCK, "blocks", RACE),
        (BLOCK, BLOCK, "threads", (1, 0)),
        (NONE, NONE, "threads", RACE),
    ],
)
def test_message_passing_needs_two_fences_in_each_others_scope(release, acquire, apart, verdict):
    assert outcomes(message_passing, release, acquire, grid=APART[apart]) == {verdict}


@pytest.mark.parametrize(("apart", "verdict"), [("blocks", (1, 0)), ("gpus", RACE)])
def test_numbas_own_atomics_do_not_reach_another_gpu(apart, verdict):
    found = outcomes(message_passing, SYSTEM, SYSTEM, grid=APART[apart], atomic_scope="gpu")
    assert found == {verdict}


@pytest.mark.parametrize("late_write", [True, False])
def test_a_fence_covers_neither_a_later_write_nor_a_later_poll(late_write):
    @cuda.jit
    def kernel(rank, words, seen):
        if rank == 0:
            words[X] = 1
            fence(SYSTEM)
            if late_write:
                words[X] = 2
            cuda.atomic.exch(words, FLAG, 1)
        else:
            fence(SYSTEM)
            wait(words, FLAG, 1)
            fence(SYSTEM if late_write else NONE)
            seen[X] = words[X]

    assert outcomes(kernel) == {RACE}


def test_a_write_beside_a_flag_leaves_its_release_alone():
    @cuda.jit
    def kernel(rank, words, seen):
        if rank == 0:
            words[1, 0] = 1
            fence(SYSTEM)
            cuda.atomic.exch(words, (0, 0), 1)
            words[0, 1] = 2
        else:
            wait(words, (0, 0), 1)
            fence(SYSTEM)
            seen[X] = words[1, 0]

    assert outcomes(kernel) == {(1, 0)}


@pytest.mark.parametrize(
    ("release", "acquire", "writes_late", "verdict"),
    [
        (SYSTEM, SYSTEM, False, (1, 0)),
        (GPU, SYSTEM, False, RACE),
        (SYSTEM, GPU, False, RACE),
        (SYSTEM, SYSTEM, True, RACE),
    ],
)
def test_a_barrier_may_lie_between_a_fence_and_its_flag(release, acquire, writes_late, verdict):
    @cuda.jit
    def kernel(rank, words, seen):
        has_data = cuda.threadIdx.x == 1
        if rank == 0 and has_data:
            words[X] = 1
            fence(release)
            if writes_late:
                words[X] = 1
        if rank == 1 and not has_data:
            wait(words, FLAG, 1)
        cuda.syncthreads()
        if rank == 0 and not has_data:
            cuda.atomic.exch(words, FLAG, 1)
        if rank == 1 and has_data:
            fence(acquire)
            seen[X] = words[X]

    assert outcomes(kernel, grid=(2, 1, 2)) == {verdict}


@pytest.mark.parametrize(("relay", "verdict"), [(GPU, (1, 0)), (NONE, RACE)])
def test_a_fence_counts_for_another_blocks_flag_only_if_it_happens_before_it(relay, verdict):
    @cuda.jit
    def kernel(rank, words, seen):
        block = cuda.blockIdx.x
        if rank == 0 and block == 0:
            words[X] = 1
            fence(SYSTEM)
            cuda.atomic.exch(words, FLAG, 1)
        elif rank == 0:
            wait(words, FLAG, 1)
            fence(relay)
            cuda.atomic.exch(words, (1, 0), 1)
        elif block == 0:
            wait(words, (1, 0), 1)
            fence(SYSTEM)
            seen[X] = words[X]

    assert outcomes(kernel, grid=(2, 2, 1)) == {verdict}


@pytest.mark.parametrize(("relay", "verdict"), [(GPU, (1, 0)), (NONE, RACE)])
def test_a_fence_counts_for_another_blocks_poll_only_if_it_happens_after_it(relay, verdict):
    @cuda.jit
    def kernel(rank, words, seen):
        block = cuda.blockIdx.x
        if rank == 0 and block == 0:
            words[X] = 1
            fence(SYSTEM)
            cuda.atomic.exch(words, FLAG, 1)
        elif rank == 1 and block == 0:
            wait(words, FLAG, 1)
            fence(relay)
            cuda.atomic.exch(words, (1, 0), 1)
        elif rank == 1:
            wait(words, (1, 0), 1)
            fence(SYSTEM)
            seen[X] = words[X]

    assert outcomes(kernel, grid=(2, 2, 1)) == {verdict}


@pytest.mark.parametrize(
    ("release", "acquire", "totals"),
    [(SYSTEM, SYSTEM, {2}), (NONE, SYSTEM, {1, 2}), (SYSTEM, NONE, {1, 2}), (GPU, GPU, {1, 2})],
)
def test_an_allreduce_by_atomics_needs_both_fences(release, acquire, totals):
    @cuda.jit
    def kernel(rank, words, seen):
        for peer in range(2):
            cuda.atomic.add(words, (peer, 0), 1)
        fence(release)
        for peer in range(2):
            cuda.atomic.add(words, (peer, 1), 1)
        wait(words, (rank, 1), 2)
        fence(acquire)
        seen[0, rank] = cuda.atomic.exch(words, (rank, 0), 0)

    assert {total for pair in outcomes(kernel, seeds=20) for total in pair} == totals


def test_atomics_that_land_out_of_order_lose_no_update_and_give_each_ticket_once():
    @cuda.jit
    def kernel(rank, words, tickets):
        for turn in range(3):
            cuda.atomic.add(words, X, 100)
            tickets[rank, turn] = cuda.atomic.add(words, X, 1) % 100

    def verify(words, tickets):
        assert words[X] == 12 * 101 and sorted(tickets.flat) == list(range(12))

    lab.check(kernel, *np.zeros((2, 4, 3), np.int32), threads=1, verify=verify)


def test_all_readers_see_adds_land_in_one_order():
    @cuda.jit
    def kernel(rank, words, seen):
        cuda.atomic.add(words, X, 1 + rank)
        seen[0, rank] = cuda.atomic.add(words, X, 0)

    assert outcomes(kernel, seeds=60) == {(1, 3), (3, 2), (3, 3)}


def test_a_write_that_changed_nothing_still_replaces_one_that_lands_before_it():
    @cuda.jit
    def kernel(rank, words, seen):
        if rank == 0:
            cuda.atomic.or_(seen, X, 1)
            cuda.atomic.exch(seen, X, 1)
        else:
            cuda.atomic.add(seen, X, 3)

    assert outcomes(kernel, seeds=40) == {(1, 0), (4, 0)}


def test_a_counter_passes_on_every_release_whichever_add_lands_first():
    @cuda.jit
    def kernel(rank, words, seen):
        words[rank, 0] = 1
        fence(SYSTEM)
        cuda.atomic.add(words, FLAG, 1)
        if rank == 0:
            wait(words, FLAG, 4)
            fence(SYSTEM)
            seen[X] = words[1, 0] + words[2, 0] + words[3, 0]

    assert outcomes(kernel, grid=(4, 1, 1)) == {(3, 0)}


def test_an_atomic_sees_a_wider_write_that_has_covered_its_word():
    @cuda.jit
    def kernel(rank, words, seen):
        narrow, wide = cuda.shared.array(0, np.int32), cuda.shared.array(0, np.int64)
        narrow[1] = 0
        cuda.atomic.add(narrow, 1, 1)
        wide[0] = 7 << 32
        seen[X] = cuda.atomic.add(narrow, 1, 0)

    assert outcomes(kernel, grid=(1, 1, 1), shared_bytes=8) == {(7, 0)}


def test_a_release_carries_on_through_other_ranks_atomics():
    @cuda.jit
    def kernel(rank, words, seen):
        if rank == 0:
            words[X] = 1
            fence(SYSTEM)
        if rank < 2:
            cuda.atomic.add(words, FLAG, 1)
        else:
            wait(words, FLAG, 2)
            words[FLAG] = 0  # Having seen the sum, it follows both adds.
            fence(SYSTEM)
            seen[X] = words[X]

    assert outcomes(kernel, grid=(3, 1, 1), seeds=12) == {(1, 0)}


@pytest.mark.parametrize(("scope", "verdict"), [(SYSTEM, (4, 0)), (GPU, RACE)])
def test_a_spin_lock_orders_what_it_guards(scope, verdict):
    @cuda.jit
    def kernel(rank, words, seen):
        while cuda.atomic.cas(words, FLAG, 0, 1) != 0:
            pass
        fence(scope)
        seen[X] += 1
        fence(scope)
        cuda.atomic.exch(words, FLAG, 0)

    assert outcomes(kernel, grid=(2, 1, 2)) == {verdict}


@pytest.mark.parametrize(("scope", "values"), [(NONE, {(0, 0), (1, 0)}), (SYSTEM, {(1, 0)})])
def test_atomic_data_may_be_stale_behind_a_flag_without_fences(scope, values):
    @cuda.jit
    def kernel(rank, words, seen):
        if rank == 0:
            cuda.atomic.exch(words, X, 1)
            fence(scope)
            cuda.atomic.exch(words, FLAG, 1)
        else:
            wait(words, FLAG, 1)
            fence(scope)
            seen[X] = cuda.atomic.add(words, X, 0)

    assert outcomes(kernel, seeds=20) == values


@pytest.mark.parametrize(("scope", "both_miss"), [(GPU, True), (SYSTEM, False)])
def test_fences_keep_two_ranks_from_each_missing_the_others_write(scope, both_miss):
    @cuda.jit
    def kernel(rank, words, seen):
        if cuda.threadIdx.x == 0:
            cuda.atomic.exch(words, (0, rank), 1)
            fence(scope)
        cuda.syncthreads()
        if cuda.threadIdx.x == 1:
            seen[0, rank] = cuda.atomic.add(words, (0, 1 - rank), 0)

    found = outcomes(kernel, grid=(2, 1, 2), seeds=30)
    assert (0, 1) in found and ((0, 0) in found) == both_miss
