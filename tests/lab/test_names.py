"""Numba's names mean on the emulator what they mean on a GPU, or it says that it lacks them."""

import sys
import types

import numba
import numpy as np
import pytest
from numba import cuda
from numba.cuda import blockIdx, grid, syncthreads

from yali_numba import lab
from yali_numba.emulator.loader import Kernels
from yali_numba.emulator.primitives import Primitives
from yali_numba.emulator.scheduler import Grid, Scheduler
from yali_numba.kernels import KERNELS


def test_a_thread_knows_its_place(launch):
    @cuda.jit
    def kernel(rank, out):
        row = out[rank, cuda.grid(1)]
        row[0], row[1], row[2] = rank, cuda.blockIdx.x, cuda.threadIdx.x
        row[3], row[4], row[5] = cuda.gridDim.x, cuda.blockDim.x, cuda.gridsize(1)
        row[6], row[7] = cuda.grid(2)[1] + cuda.threadIdx.y, cuda.gridsize(3)[2] * cuda.blockDim.z

    out = np.zeros((2, 6, 8), np.int16)
    launch(kernel, out, blocks=2, threads=3)
    places = np.ndindex(2, 2, 3)
    assert out.reshape(-1, 8).tolist() == [[*place, 2, 3, 6, 0, 1] for place in places]


def test_a_grid_has_up_to_three_dimensions(launch):
    @cuda.jit
    def kernel(rank, out):
        x, y, z = cuda.grid(3)
        block, thread, row = cuda.blockIdx, cuda.threadIdx, out[rank, z, y, x]
        row[0], row[1], row[2] = block.z, block.y, block.x
        row[3], row[4], row[5] = thread.z, thread.y, thread.x
        row[6], row[7], row[8] = cuda.laneid, cuda.gridsize(2)[1], cuda.gridDim.y * cuda.blockDim.z

    out = np.zeros((1, 2, 15, 8, 9), np.int16)
    launch(kernel, out, blocks=(2, 3), threads=(4, 5, 2))
    for z, y, x in np.ndindex(2, 15, 8):
        lane = (20 * z + y % 5 * 4 + x % 4) % 32
        assert out[0, z, y, x].tolist() == [0, y // 5, x // 4, z, y % 5, x % 4, lane, 15, 6]


def test_all_dynamic_shared_arrays_start_at_one_address(launch):
    @cuda.jit
    def kernel(rank, out):
        floats, words = cuda.shared.array(0, np.float32), cuda.shared.array(0, np.uint64)
        i = cuda.threadIdx.x
        floats[-2:][i] = 1 + i + 2 * cuda.blockIdx.x
        cuda.syncthreads()
        out[rank, cuda.grid(1)] = words[-1] if i else np.uint64(len(floats) + words.size)

    out, grid = np.zeros((1, 4), np.uint64), {"blocks": 2, "threads": 2, "shared_bytes": 50_000}
    launch(kernel, out, **grid)
    assert out[0, ::2].tolist() == [12_500 + 6_250] * 2
    assert np.array_equal(out[0, 1::2], np.float32([1, 2, 3, 4]).view(np.uint64))


def test_a_barrier_gives_the_blocks_vote(launch):
    @cuda.jit
    def kernel(rank, out):
        vote = cuda.int32(cuda.threadIdx.x < rank)
        out[rank, cuda.threadIdx.x] = 10 * cuda.syncthreads_and(vote) + cuda.syncthreads_or(vote)
        out[rank, cuda.threadIdx.x] += 100 * cuda.syncthreads_count(vote)

    out = np.zeros((3, 2), np.int32)
    launch(kernel, out, threads=2)
    assert out.tolist() == [[0, 0], [101, 101], [211, 211]]


def test_each_atomic_gives_the_old_value_and_leaves_the_new(launch):
    @cuda.jit
    def kernel(rank, words, floats, old):
        w, f, old = words[0], floats[0], old[0]
        old[0], old[1] = cuda.atomic.add(w, 0, 3), cuda.atomic.sub(w, 1, 7)
        old[2], old[3] = cuda.atomic.max(w, 2, 9), cuda.atomic.min(w, 3, 2)
        old[4], old[5] = cuda.atomic.and_(w, 4, 3), cuda.atomic.or_(w, 5, 3)
        old[6], old[7] = cuda.atomic.xor(w, 6, 3), cuda.atomic.exch(words, (0, 7), 3)
        old[8], old[9] = cuda.atomic.cas(w, 8, 6, 1), cuda.atomic.cas(w, 9, 5, 1)
        old[10], old[11] = cuda.atomic.inc(w, 10, 6), cuda.atomic.inc(w, 11, 7)
        old[12], old[13] = cuda.atomic.dec(w, 12, 4), cuda.atomic.dec(w, 13, 6)
        old[14] = cuda.atomic.compare_and_swap(w[14:], 6, 8)
        cuda.atomic.add(f, 0, 0.5)
        cuda.atomic.nanmax(f, 1, 2.0)
        cuda.atomic.nanmin(f, 2, np.nan)

    words, floats = np.full((1, 15), 6, np.uint32), np.array([[1, np.nan, 1]], np.float32)
    old = np.zeros((1, 15), np.int64)
    launch(kernel, words, floats, old)
    assert words[0].tolist() == [9, 2**32 - 1, 9, 2, 2, 7, 5, 3, 1, 6, 0, 7, 4, 5, 8]
    assert floats.tolist() == [[1.5, 2, 1]] and (old == 6).all()


def test_a_shared_array_is_a_blocks_and_a_local_one_a_threads(launch):
    @cuda.jit
    def kernel(rank, out):
        ours, count = cuda.shared.array((2, 1), numba.int64), cuda.shared.array(1, np.int32)
        mine = cuda.local.array(2, numba.float32)
        mine[:] = cuda.grid(1)
        ours[cuda.threadIdx.x, 0] = cuda.grid(1)
        if cuda.threadIdx.x == 0:
            count[0] = 0
        cuda.syncthreads()
        cuda.atomic.add(count, 0, 1)
        cuda.syncthreads()
        out[rank, cuda.grid(1)] = 100 * count[0] + 10 * ours[1 - cuda.threadIdx.x, 0] + mine[1]

    out = np.zeros((1, 4))
    lab.check(kernel, out, blocks=2, threads=2, seeds=range(3))
    launch(kernel, out, blocks=2, threads=2)
    assert out.tolist() == [[210, 201, 232, 223]]


def test_arrays_index_and_convert_as_numbas_do(launch):
    @cuda.jit
    def kernel(rank, small, out, scale, wanted):
        row = small[rank]
        out[0, 0], out[0, 1] = row[0] + row[-1], small.shape[1] * len(small) + row.size
        for value in row[1::2]:
            out[0, 2] += value
        out[0, 3:5] = row[:2][1]
        out[0, 5] = numba.int32(2.9) * scale if wanted else 0
        row[0] = 300

    small, out = np.array([[100, 1, 2, 100]], np.int8), np.zeros((1, 12))[:, ::2]
    launch(kernel, small, out, 1.5, True)
    assert out.tolist() == [[200, 8, 101, 1, 1, 3]] and small[0, 0] == 300 - 256


def test_an_array_that_is_passed_twice_is_one_array(launch):
    @cuda.jit
    def kernel(rank, send, recv, empty):
        recv[rank] += 1
        recv[rank] += send[rank] + empty.shape[1]

    array = np.array([1, 2])
    launch(kernel, array, array, np.zeros((2, 0)))
    assert array.tolist() == [4, 6]


def test_numbas_names_are_found_however_they_were_imported(launch, monkeypatch):
    helpers = types.ModuleType("helpers")
    monkeypatch.setitem(sys.modules, "helpers", helpers)
    exec("from numba import cuda\nplace = cuda.jit(lambda: cuda.threadIdx.x)", vars(helpers))

    @cuda.jit(device=True)
    def inner():
        return numba.cuda.gridDim.x

    @cuda.jit
    def kernel(rank, out):
        syncthreads()
        out[rank, grid(1)] = 100 * inner() + 10 * cuda.blockIdx.x + helpers.place()

    out = np.zeros((1, 4), np.int32)
    launch(kernel, out, blocks=2, threads=2)
    assert out.tolist() == [[200, 201, 210, 211]]
    assert kernel.py_func.__globals__["cuda"] is helpers.cuda is cuda


@pytest.mark.parametrize(
    ("body", "error", "told"),
    [
        (lambda rank, x: cuda.activemask(), AttributeError, "does not support cuda.activemask"),
        (lambda rank, x: cuda.shfl_sync(1, np.uint32(1), 0), TypeError, "float64, not uint32"),
        (lambda rank, x: x[0, 0] >> 1, TypeError, "Numba has no rshift for float64 and int64"),
        (lambda rank, x: cuda.atomic.load(x), AttributeError, "does not support cuda.atomic.load"),
        (lambda rank, x: blockIdx.x, TypeError, "write cuda.blockIdx"),
        (lambda rank, x: x.ravel(), AttributeError, "does not support an array's ravel"),
        (
            lambda rank, x: cuda.shared.array(0, np.int32),
            ValueError,
            "give its size as shared_bytes",
        ),
        (lambda rank, x: cuda.local.array(0, np.int32), ValueError, "shape of positive constants"),
        (lambda rank, x: cuda.syncthreads_and(rank == 0), TypeError, r"cuda\.int32\(vote\)"),
        (lambda rank, x: cuda.grid(4), ValueError, "1, 2 or 3 dimensions"),
        (lambda rank, x: cuda.atomic.exch(x, (0, 0), 1), TypeError, "and not float64"),
        (lambda rank, x: cuda.atomic.add(x, 0, 1), TypeError, r"x\[0\] is an array"),
        (lambda rank, x: cuda.atomic.add(x[0, 0], 1, 1), TypeError, "an array, an index, and a"),
        (lambda rank, x: x[0, 1 / 2], TypeError, r"x\[0, 0.5\] must be integers"),
        (lambda rank, x: x[0, 0, 0], TypeError, "too many indices"),
        (lambda rank, x: x.__setitem__(0, x[0]), TypeError, "takes a number, not Array"),
        (lambda rank, x: x[0, 0], TypeError, "a kernel returns nothing"),
    ],
)
def test_what_the_emulator_lacks_or_numba_refuses_is_an_error_that_says_so(body, error, told):
    with pytest.raises(error, match=told):
        lab.launch(cuda.jit(body), np.zeros((1, 2)), threads=1, devices=["cpu"])


def test_a_shipped_kernel_may_use_numbas_names():
    source = """
from numba import cuda

@cuda.jit
def flash(seen):
    seen.append(cuda.threadIdx.x)
    cuda.syncthreads()
    arrived = len(seen)
    vote = cuda.syncthreads_and(cuda.int32(cuda.threadIdx.x <= cuda.blockIdx.x))
    seen.append((arrived, cuda.blockIdx.x, cuda.gridDim.x, vote))
"""
    scheduler, seen = Scheduler(0, alone=True), ([], [])
    codes = {KERNELS["flash"].module: compile(source, "flash.py", "exec")}
    kernel = Kernels(Primitives(scheduler), codes.__getitem__).module(*codes).flash
    scheduler.enqueue(0, Grid(lambda: kernel(seen[scheduler.thread.block.index]), 2, 2, 0, 1))
    scheduler.run()
    assert [sorted(block[:2]) for block in seen] == [[0, 1]] * 2
    assert [block[2:] for block in seen] == [[(2, 0, 2, 0)] * 2, [(2, 1, 2, 1)] * 2]
