"""Shuffles, votes and `syncwarp`."""

import numpy as np
import pytest
from numba import cuda

from yali_numba import lab

FULL = 0xFFFFFFFF
pytestmark = pytest.mark.usefixtures("no_compiler")


def test_a_shuffle_reads_another_lane_of_its_own_warp(launch):
    @cuda.jit
    def kernel(rank, values, out):
        i = cuda.threadIdx.x
        value, row = values[rank, i], out[rank, i]
        row[0] = cuda.shfl_sync(FULL, value, 3 * i)
        row[1] = cuda.shfl_up_sync(FULL, value, 5)
        row[2] = cuda.shfl_down_sync(FULL, value, 5)
        row[3] = cuda.shfl_xor_sync(FULL, np.int64(i) << 33, 9) >> 33
        if cuda.laneid < 16:  # The halves of a warp go their own ways.
            row[4] = cuda.shfl_xor_sync(0xFFFF, i, 1)
        else:
            row[4] = cuda.shfl_sync(0xFFFF0000, i, 31)
        for distance in (16, 8, 4, 2, 1):
            value += cuda.shfl_xor_sync(FULL, value, distance)
        row[5] = value

    values = np.random.default_rng(0).integers(0, 1000, (2, 64)).astype(np.float32)
    out = np.zeros((2, 64, 6))
    launch(kernel, values, out, threads=64)
    for rank, i in np.ndindex(2, 64):
        warp, lane = values[rank, i & 32 :][:32], i % 32
        up, down = lane - 5 if lane >= 5 else lane, lane + 5 if lane < 27 else lane
        moved = warp[3 * i % 32], warp[up], warp[down], i ^ 9, i ^ 1 if lane < 16 else i | 31
        assert out[rank, i].tolist() == [*moved, warp.sum()]


def test_a_vote_counts_the_lanes_of_its_mask_that_exist_and_have_not_ended(launch):
    @cuda.jit
    def kernel(rank, out):
        i = cuda.threadIdx.x
        if i == 1:
            return
        row, ballot = out[rank, i], cuda.ballot_sync(FULL, i % 2)
        row[0], row[1] = ballot, cuda.popc(ballot & cuda.lanemask_lt())
        row[2], row[3] = cuda.all_sync(FULL, i > 2), cuda.any_sync(FULL, i == 7)
        row[4], row[5] = cuda.eq_sync(FULL, i < 9), cuda.warpsize

    out = np.zeros((1, 36, 6), np.int64)
    launch(kernel, out, threads=36)
    assert out[0, 8].tolist() == [0xAAAAAAA8 - 2**32, 3, 0, 1, 0, 32]
    assert out[0, 35].tolist() == [0b1010, 1, 1, 0, 1, 32]


@cuda.jit
def neighbours(rank, out, step, distance):
    i, tile = cuda.threadIdx.x, cuda.shared.array(64, np.int32)
    tile[i] = i
    if step == 1:
        cuda.syncwarp()
    elif step == 2:
        cuda.shfl_sync(FULL, i, 0)
    out[rank, i] = tile[i ^ distance]


def test_syncwarp_passes_on_what_its_lanes_wrote(launch):
    out = np.zeros((1, 64), np.int32)
    lab.check(neighbours, out, 1, 1, threads=64, seeds=range(3))
    launch(neighbours, out, 1, 1, threads=64)
    assert np.array_equal(out[0], np.arange(64) ^ 1)


@pytest.mark.parametrize(("step", "distance"), [(0, 1), (2, 1), (1, 32)])
def test_only_syncwarp_orders_memory_and_only_within_its_warp(step, distance):
    with pytest.raises(lab.Fault, match=r"two accesses to tile\[\d+\] are unordered"):
        lab.check(neighbours, np.zeros((1, 64), np.int32), step, distance, threads=64)


def test_a_shuffle_from_a_lane_outside_the_mask_gives_garbage():
    @cuda.jit
    def kernel(rank, x):
        x[rank, cuda.threadIdx.x] = cuda.shfl_down_sync(3, x[rank, cuda.threadIdx.x], 1)

    x = np.array([[1.0, 2.0]])
    lab.launch(kernel, x, threads=2, devices=["cpu"])
    np.testing.assert_equal(x, [[2, np.nan]])


@pytest.mark.parametrize(
    ("mask", "told"),
    [(FULL, "of the mask 0xffffffff never call cuda.any_sync"), (2, "leaves out the lane that")],
)
def test_a_mask_that_does_not_match_the_lanes_that_call_is_a_fault(mask, told):
    @cuda.jit
    def kernel(rank, x):
        if cuda.threadIdx.x == 0:
            cuda.any_sync(mask, 1)
        cuda.syncthreads()

    with pytest.raises(lab.Fault, match=f"(?s){told}.*in kernel: cuda.any_sync") as caught:
        lab.check(kernel, np.zeros(1), threads=2)
    assert caught.value.kind == "divergent barrier"


def test_a_warp_may_vote_on_what_its_lanes_poll():
    @cuda.jit
    def kernel(rank, flags, count):
        i = cuda.threadIdx.x
        if rank == 0 and i < count:
            cuda.atomic.exch(flags, (1, i), 1)
        while rank == 1 and not cuda.all_sync(FULL, cuda.atomic.add(flags, (1, i), 0)):
            pass

    lab.check(kernel, np.zeros((2, 4), np.int32), 4, threads=4)
    with pytest.raises(lab.Fault, match="deadlock"):
        lab.check(kernel, np.zeros((2, 4), np.int32), 3, threads=4)
