"""Large calls of flash, which reduce a head apart so that their tiles start on a line."""

from unittest import mock

import numpy as np
import pytest

import yali_numba as yali
from yali_numba.emulator.checker.scenarios import Exercise, plain_scenario
from yali_numba.emulator.primitives import Primitives
from yali_numba.emulator.runtime import THREADS
from yali_numba.kernels import KERNELS
from yali_numba.protocol.layout import VECTOR

from support.calls import run_case

TILES_FOR_A_HEAD = 2048  # as in flash.py, which cannot be imported without Numba
ALIKE = [(3, 3, False), (3, 3, True)]
DIFFERENTLY = [(1, 2, False), (5, 0, True), (0, 0, False)]
OFF_THE_LINE = [(16, 48, False), (32, 0, True)]


def count_with_a_head(device, dtype, world):
    threads = THREADS if device == "cpu" else KERNELS["flash"].threads(world)
    return TILES_FOR_A_HEAD * threads * VECTOR // np.dtype(dtype).itemsize + 5


@pytest.mark.parametrize("places", [ALIKE, DIFFERENTLY, OFF_THE_LINE])
@pytest.mark.parametrize(
    ("collective", "dtype", "op", "world"),
    [
        ("allreduce", "float16", "sum", 2),
        ("allreduce", "float32", "sum", 3),
        ("reduce_scatter", "float32", "sum", 2),
        ("allgather", "bfloat16", None, 2),
        ("broadcast", "uint8", None, 4),
    ],
)
def test_head_body_and_tail_make_the_whole_result(device, collective, dtype, op, world, places):
    call = {"collective": collective, "dtype": dtype, "op": op, "places": places}
    count = count_with_a_head(device, dtype, world)
    with yali.Comm([device] * world, timeout=30) as comm:
        run_case(comm, device, count, plan={"kernel": "flash"}, **call)


def test_arrays_that_are_misaligned_alike_move_as_vectors():
    count = count_with_a_head("cpu", "float32", 2)
    with (
        mock.patch.object(
            Primitives, "load_elements", autospec=True, side_effect=Primitives.load_elements
        ) as spy,
        yali.Comm(["cpu"] * 2) as comm,
    ):
        run_case(comm, "cpu", count, plan={"kernel": "flash"}, places=ALIKE)
    # Each thread of one block on each rank loads elements from two sources, for a head and a tail.
    assert 0 < spy.call_count <= THREADS * 2 * 2 * 2


def test_heads_race_with_nothing_though_each_rank_has_its_own():
    exercise = Exercise("flash", count_with_a_head("cpu", "float32", 2), lanes=2)
    harness = plain_scenario(2).harness(seed=0)
    arrays = [harness.array("array", exercise.count, "float32", offset) for offset in (1, 5)]
    for rank, array in enumerate(arrays):
        harness.write(rank, array, rank + 1)
        harness.launch(rank, exercise.launch(2), array, array)
    results = [harness.read(rank, array) for rank, array in enumerate(arrays)]
    harness.run()
    assert all((result == 3).all() for result in results)
