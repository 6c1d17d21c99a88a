"""However many Comms are open on a GPU, the blocks of all their calls fit on it together."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from fractions import Fraction
from itertools import product

import pytest

import yali_numba as yali
from yali_numba.engine.internals import Internals
from yali_numba.gpu.blocks import Capacity, resident_blocks
from yali_numba.group.sockets import SocketGroup, listen
from yali_numba.kernels import KERNELS
from yali_numba.protocol.dtypes import REDUCIBLE

from support.standin import stand_in

pytest.importorskip("cuda.bindings")
from yali_numba.gpu import block_budget

from support.standin import driver as standin_driver

H100 = Capacity(132, 2048, 32, 65536, 233472)
LIMIT = 12


@pytest.fixture
def machine(monkeypatch):
    """Three H100s. Gives a function that opens a Comm, which closes with the test."""
    monkeypatch.setitem(standin_driver._ATTRIBUTES, "MULTIPROCESSOR_COUNT", H100.multiprocessors)
    with stand_in(3), ExitStack() as undo:
        yield lambda devices: undo.enter_context(yali.Comm(devices, transport="host"))


def part_of_gpu(comm, ranks_on_it=1):
    """The most that one of its calls can take."""
    return ranks_on_it * max(
        Fraction(blocks, resident_blocks(H100, KERNELS[name], comm.world_size))
        for name, blocks in Internals(comm).runtime.most_blocks.items()
    )


def test_the_first_comm_has_half_and_all_together_leave_room_for_the_largest_block(machine):
    parts = [part_of_gpu(machine([0, 0]), 2) for _ in range(LIMIT)]
    assert parts[0] == Fraction(1, 2)
    for kernel, world in product(KERNELS.values(), range(2, 9)):
        threads = kernel.threads(world)
        variant = kernel.variant("allreduce", REDUCIBLE[0], "sum", world)
        block = max(
            Fraction(threads, H100.threads),
            Fraction(threads * kernel.registers(world), H100.registers),
            Fraction(kernel.shared_bytes(variant) + 1024, H100.shared_bytes),
        )
        assert sum(parts) + block <= 1, f"a block of {kernel.name} at {world} ranks is too large"


def test_a_comm_past_the_limit_is_refused_until_another_closes(machine):
    first, *_ = [machine([0, 1]) for _ in range(LIMIT)]
    with pytest.raises(yali.YaliError, match=f"rank 1 already has {LIMIT} open Comms") as refusal:
        machine([2, 1])
    assert list(refusal.value.ranks) == [1]
    assert part_of_gpu(machine([2, 2]), 2) == Fraction(1, 2)
    first.close()
    assert part_of_gpu(machine([0, 1])) == Fraction(1, 2)


def test_a_comm_whose_ranks_would_get_no_block_is_refused(machine):
    with pytest.raises(yali.YaliError, match=r"other open Comms .* too small for 8 ranks; close"):
        for opened in range(LIMIT):  # noqa: B007
            machine([0] * 8)
    assert opened >= 3


def test_a_share_with_no_room_for_a_norms_extra_block_runs_it_staged(machine):
    first, *_, last = [machine([0, 0, 0]) for _ in range(LIMIT)]
    plans = [comm.plan(4096, "bf16", collective="allreduce_rmsnorm") for comm in (first, last)]
    assert [plan.kernel for plan in plans] == ["push_norm", "staged_norm"]


def test_the_busiest_gpu_sets_the_share_and_the_others_keep_what_is_not_used(machine):
    machine([0, 0])
    assert part_of_gpu(machine([0, 1])) == Fraction(1, 16)
    assert part_of_gpu(machine([1, 2])) == Fraction(1, 2)


def test_a_grid_that_a_lone_comm_could_run_is_cut_to_a_later_comms_share(machine):
    first, later = machine([0, 1]), [machine([0, 1]) for _ in range(3)][-1]
    assert first.plan(1 << 24, "fp32", kernel="stream", lanes=128).lanes == 128
    assert later.plan(1 << 24, "fp32", kernel="stream", lanes=128).lanes < 128
    with pytest.raises(ValueError, match="ctas_per_lane"):
        later.plan(1 << 24, "fp32", kernel="flash", lanes=128, ctas_per_lane=8)


def test_comms_of_one_rank_take_no_share(machine):
    for _ in range(LIMIT + 1):
        machine([0])
    assert part_of_gpu(machine([0, 1])) == Fraction(1, 2)


def test_a_failed_set_up_keeps_no_share():
    with stand_in(1) as driver:
        with yali.Comm([0, 0]) as comm:
            alone = Internals(comm).runtime.most_blocks
        driver.fail_next("cuMemCreate", "OUT_OF_MEMORY")
        with pytest.raises(yali.YaliError, match="OUT_OF_MEMORY"):
            yali.Comm([0, 0])
        with yali.Comm([0, 0]) as comm:
            assert Internals(comm).runtime.most_blocks == alone


@pytest.mark.skipif(sys.platform != "linux", reason="one process per rank needs Linux")
def test_threads_that_each_drive_a_rank_hold_one_share_until_the_last_lets_go(machine):
    from yali_numba.gpu.device import open_gpu

    gpu, listeners, holds = open_gpu(0), [listen() for _ in range(4)], []
    names = {rank: name for rank, (_, name) in enumerate(listeners)}

    def take(rank):
        holds.append(undo := ExitStack())
        with listeners[rank][0] as listener:
            group = SocketGroup(rank, names, listener, 60)
        undo.callback(group.close)
        return block_budget.take_share(group, [gpu], undo)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(take, range(4))) == [2] * 4
    for undo in holds:
        with machine([0, 0]) as comm:
            assert part_of_gpu(comm, 2) == Fraction(1, 16)
        undo.close()
    assert part_of_gpu(machine([0, 0]), 2) == Fraction(1, 2)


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
