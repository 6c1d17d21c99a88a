"""Any number of Comms may be open, and the calls of any six cannot keep each other off a GPU."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from fractions import Fraction

import numpy as np
import pytest

import yali_numba as yali
from yali_numba.engine.internals import Internals
from yali_numba.gpu.blocks import block_size
from yali_numba.group.sockets import SocketGroup, listen
from yali_numba.kernels import KERNELS

from support import reference
from support.standin import stand_in
from support.standin.hardware import CARDS

pytest.importorskip("cuda.bindings")
from yali_numba.gpu import block_budget
from yali_numba.gpu.device import open_gpu
from yali_numba.gpu.topology import Topology

REAL_CARDS = [card for card in CARDS if card != "small"]


@pytest.fixture
def machine():
    """Three H100s. Gives a function that opens a Comm, which closes with the test."""
    with stand_in(3, card="H100"), ExitStack() as undo:
        yield lambda devices: undo.enter_context(yali.Comm(devices))


def blocks_of(comm):
    return Internals(comm).runtime.most_blocks


def part_of_gpu(comm):
    """The most that one call takes, if all its ranks are on GPU 0."""
    capacity, world = open_gpu(0).capacity, comm.world_size
    sizes = [n * block_size(capacity, KERNELS[name], world) for name, n in blocks_of(comm).items()]
    return world * max(sizes) / capacity.multiprocessors


@pytest.mark.parametrize("card", ["T4", "H100"])
@pytest.mark.slow
def test_the_64th_comm_plans_as_the_first(card):
    with stand_in(2, card=card) as driver, ExitStack() as undo:
        comms = [undo.enter_context(yali.Comm([0, 1])) for _ in range(64)]
        for count in 1 << 10, 1 << 18, 1 << 24:
            assert len({str(comm.plan(count, "float32")) for comm in comms}) == 1
        arrays = [driver.array(gpu, np.full(4, gpu + 1, "int32")) for gpu in (0, 1)]
        comms[-1].allreduce(arrays)
        comms[-1].sync()
        assert arrays[0].values.tolist() == [3] * 4


@pytest.mark.parametrize("card", REAL_CARDS)
def test_six_stuck_calls_of_any_sizes_cannot_fill_the_gpus_that_keep_them_out(card):
    with stand_in(8, card=card):
        capacity, most, unpaired = open_gpu(0).capacity, {}, 0
        for world in range(2, 9):
            with yali.Comm(range(world), tuning="nvlink") as comm:
                most[world] = max(blocks_of(comm).values())
                plan = comm.plan(1 << 18, "float32", kernel="flash", lanes=1, ctas_per_lane=2)
                header = KERNELS[plan.fallback.kernel].header_blocks
                fallback = plan.fallback.lanes * plan.fallback.ctas_per_lane + header
                unpaired = max(unpaired, fallback, blocks_of(comm)["flash"])
    largest = max(block_size(capacity, spec, n) for spec in KERNELS.values() for n in most)
    seats = capacity.multiprocessors * int(1 / largest)
    assert 6 * unpaired <= seats
    assert 3 * max(most.values()) <= seats
    for world, blocks in most.items():
        assert all(6 * seated * blocks < (seated + 1) * seats for seated in range(1, world))


def test_past_the_bound_a_timeout_names_the_cause():
    def complaint(comm):
        driver.hardware.late.add(1)  # As if other calls kept this one off that GPU.
        comm.allreduce([driver.array(gpu, np.ones(4, "int32")) for gpu in (0, 1)])
        with pytest.raises(yali.CommTimeout) as raised:
            comm.sync()
        driver.hardware.late.clear()
        return str(raised.value)

    with stand_in(2) as driver, ExitStack() as undo:
        comms = [undo.enter_context(yali.Comm([0, 1])) for _ in range(7)]
        assert "has 7 open Comms, and calls of more than 6 at once" in complaint(comms[0])
        for comm in comms[:5]:
            comm.close()
        assert "open Comms" not in complaint(comms[5])


def test_on_separate_gpus_only_a_call_that_is_sure_of_its_seats_admits_the_next_early():
    with stand_in(2, card="H100") as driver, yali.Comm([0, 1]) as comm:
        early = {}
        for kernel, kind in ("push", "plain"), ("stream", "plain"), ("flash", "pool"):
            arrays = [driver.array(gpu, np.ones(4, "float32"), kind) for gpu in (0, 1)]
            comm.allreduce(arrays, plan=comm.plan(4, "float32", kernel=kernel))
            early[kernel] = driver.hardware.pending[-1].call.can_overlap_next_call
        assert driver.hardware.pending[-1].variant.kernel == "push"
        assert early == {"push": 1, "stream": 0, "flash": 0}


def test_a_comm_of_one_rank_holds_no_workspace():
    with stand_in(1) as driver, yali.Comm([0]) as comm:
        assert sum(mapping.nbytes for mapping in driver.hardware.mappings.values()) < 1 << 20
        for kernel in reference.KERNELS:
            send, recv = (driver.array(0, np.arange(99, dtype="float32") * n) for n in (1, 0))
            comm.allreduce(send, recv, plan=comm.plan(99, "float32", kernel=kernel))
            comm.sync()
            assert recv.values.tolist() == list(range(99))


@pytest.mark.parametrize(("card", "world"), [("H100", 2), ("H100", 4), ("RTX 4090", 2)])
def test_where_ranks_share_a_gpu_any_six_calls_fit_beside_the_largest_block(card, world):
    with stand_in(1, card=card), ExitStack() as undo:
        parts = [part_of_gpu(undo.enter_context(yali.Comm([0] * world))) for _ in range(8)]
        assert parts[0] > 8 * parts[1] and len(set(parts[1:])) == 1
        assert sum(parts[:6]) + block_budget.largest_block(open_gpu(0).capacity) <= 1


def test_the_large_part_of_a_shared_gpu_passes_on_when_its_comm_closes(machine):
    machine([0]), machine([0, 1])  # These take none of it.
    first, second = machine([0, 0]), machine([0, 0])
    assert part_of_gpu(first) == Fraction(1, 2) > part_of_gpu(second)
    first.close()
    assert part_of_gpu(machine([0, 0])) == Fraction(1, 2)


def test_a_grid_of_up_to_half_a_gpu_is_cut_to_fit_and_not_refused(machine):
    comm = machine([0, 1, 2])
    assert comm.plan(1 << 24, "fp32", kernel="stream", lanes=128).lanes == 98
    with pytest.raises(ValueError, match="ctas_per_lane"):
        comm.plan(1 << 24, "fp32", kernel="flash", lanes=128, ctas_per_lane=8)


def test_a_failed_set_up_keeps_no_part():
    with stand_in(1) as driver:
        with yali.Comm([0, 0]) as comm:
            alone = blocks_of(comm)
        driver.fail_next("cuMemCreate", "OUT_OF_MEMORY")
        with pytest.raises(yali.YaliError, match="OUT_OF_MEMORY"):
            yali.Comm([0, 0])
        with yali.Comm([0, 0]) as comm:
            assert blocks_of(comm) == alone


@pytest.mark.skipif(sys.platform != "linux", reason="one process per rank needs Linux")
def test_threads_that_each_drive_a_rank_hold_one_part_until_the_last_lets_go(machine):
    gpu, listeners, holds = open_gpu(0), [listen() for _ in range(4)], []
    names = {rank: name for rank, (_, name) in enumerate(listeners)}
    topology = Topology([gpu.uuid] * 4, [gpu.capacity] * 4)

    def take(rank):
        holds.append(undo := ExitStack())
        with listeners[rank][0] as listener:
            group = SocketGroup(rank, names, listener, 60)
        undo.callback(group.close)
        return block_budget.take_budget(group, [gpu], topology, undo).blocks

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(take, range(4))) == [block_budget.half_of_gpus(topology)] * 4
    for undo in holds:
        with machine([0, 0]) as comm:
            assert part_of_gpu(comm) < Fraction(1, 16)
        undo.close()
    assert part_of_gpu(machine([0, 0])) == Fraction(1, 2)


def test_threads_that_open_a_gpu_at_once_get_the_same_one(machine, monkeypatch):
    """Shares, queues and loaded kernels are counted by it, so a twin would go uncounted."""
    from yali_numba.gpu import device

    both_inside, count = threading.Barrier(2, timeout=60), device.device_count

    def slow_count():
        both_inside.wait()
        return count()

    monkeypatch.setattr(device, "device_count", slow_count)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(device.open_gpu, [0, 0])
    assert first is second
