"""A GPU for each process, played by the stand-in for the driver."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import yali_numba as yali
from processes.common import terms, total
from yali_numba.util import torch_private
from yali_numba.util.log import logger

from support.reference import KERNELS
from support.standin import stand_in


@contextmanager
def _machine(me, **faults):
    with stand_in(me.world, alone=False, **faults) as driver:
        yield driver
        me.barrier()  # Peers may still have our arrays open.


def _allreduce(me, comm, array, kernel="flash"):
    count = array.values.size
    array.values[:] = terms(me.rank, count)
    comm.allreduce(array, plan=comm.plan(count, "f32", kernel=kernel, lanes=1, ctas_per_lane=1))
    comm.sync()
    assert array.values.tolist() == total(me.world, count)


def _goes_direct(me, driver, comm, array):
    before = driver.hardware.foreign_reads
    _allreduce(me, comm, array)
    return any(me.allgather(driver.hardware.foreign_reads > before))  # A share may be empty.


def gpus_are_told_apart_however_they_are_numbered(me):
    everyone = list(range(me.world))
    for visible, device in (
        (everyone, None),
        ([me.rank], None),
        (everyone[me.rank :] + everyone[: me.rank], 0),
    ):
        with _machine(me, visible=visible) as driver, me.comm(device=device) as comm:
            assert driver.contexts == {me.rank}
            assert "table nvlink" in comm.plan(1, "f32").reason
            for kernel in KERNELS:
                _allreduce(me, comm, driver.array(visible.index(me.rank), terms(0, 200)), kernel)
    with _machine(me, visible=[0]), me.comm(device=None) as comm:
        assert "table shared-gpu" in comm.plan(1, "f32").reason


@contextmanager
def _torch_on(current, contexts):
    """A torch that has started CUDA, which its builds for the CPU cannot do."""
    cuda = SimpleNamespace(is_initialized=lambda: True, current_device=lambda: current)
    with pytest.MonkeyPatch.context() as patch, mock.patch.object(logger, "warning") as warn:
        patch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
        patch.setitem(vars(torch_private), "cuda_hasPrimaryContext", contexts.__contains__)
        yield warn


def no_rank_lands_on_gpu_0_silently(me):
    backwards = me.world - 1 - me.rank
    for current, contexts, device, wanted, warns in (
        (0, [], None, me.rank, False),  # Nothing was chosen.
        (backwards, [backwards], None, backwards, False),
        (0, [0], None, 0, me.rank > 0),  # It may have been, or only used.
        (0, [0], 0, 0, False),
    ):
        with _machine(me) as driver, _torch_on(current, contexts) as warn:
            me.comm(device=device).close()
            assert (driver.contexts, warn.called) == ({wanted}, warns)
    with _machine(me, visible=[0]), _torch_on(0, [0]) as warn:
        me.comm(device=None).close()
        assert not warn.called


def _subgroups_spread_over_the_gpus_with_no_launcher_to_say_so(me):
    group = me.subgroup([[rank] for rank in range(me.world)])
    with _machine(me) as driver, me.comm(group, device=None):
        assert driver.contexts == {me.rank}


WITHOUT_A_LAUNCHER = [_subgroups_spread_over_the_gpus_with_no_launcher_to_say_so]


def all_move_to_host_or_raise_when_one_pair_fails(me):
    pair = [(me.world - 1, 0)]
    for faults, cause in (
        ({"unlinked": pair}, "no peer access"),
        ({"unlinked": pair, "visible": [me.rank]}, "opening memory to peers"),
        ({"lossy": pair}, "did not arrive"),
    ):
        with _machine(me, **faults) as driver:
            with pytest.raises(yali.YaliError, match=cause):
                me.comm(device=None, transport="peer")
            assert not driver.held()
            with me.comm(device=None) as comm:
                assert "table host" in comm.plan(1, "f32").reason
                assert not _goes_direct(me, driver, comm, driver.adopt(comm.empty(200, "f32")))


def gpus_of_different_sizes_agree_on_plans(me):
    with _machine(me, small=[1]), me.comm(device=None) as comm:
        assert len(set(me.allgather(str(comm.plan(1 << 24, "f32"))))) == 1


def out_of_memory_on_one_rank_raises_on_all(me):
    with _machine(me) as driver:
        for name in ("cuMemAlloc", "cuMemCreate", "cuMemImportFromShareableHandle", "cuMemMap"):
            if me.is_last:
                driver.fail_next(name, "OUT_OF_MEMORY")
            with pytest.raises(yali.YaliError, match="OUT_OF_MEMORY"):
                me.comm(device=None)
            assert not driver.held(), name
        with me.comm(device=None) as comm:
            before = driver.held()
            if me.is_last:
                driver.fail_next("cuMemCreate", "OUT_OF_MEMORY")
            with pytest.raises(yali.YaliError, match="OUT_OF_MEMORY"):
                comm.empty(200, "f32")
            assert driver.held() == before
            assert _goes_direct(me, driver, comm, driver.adopt(comm.empty(200, "f32")))


def only_registered_arrays_are_read_by_peers(me):
    with _machine(me) as driver, me.comm(device=None) as comm:
        zeros = np.zeros(1000, "float32")
        whole = driver.array(me.rank, zeros)
        first, second = whole.part(me.rank, me.rank + 200), whole.part(500, 700)
        assert not _goes_direct(me, driver, comm, first)
        comm.register(first)
        comm.register(second)
        assert _goes_direct(me, driver, comm, first.part(3, 190))
        assert not _goes_direct(me, driver, comm, whole.part(100, 300))
        comm.unregister(first)
        assert _goes_direct(me, driver, comm, second)
        assert not _goes_direct(me, driver, comm, first)

        pooled = driver.array(me.rank, zeros[:200], "pool" if me.is_last else "plain")
        with pytest.raises(ValueError, match=f"array of rank {me.world - 1} cannot be shared"):
            comm.register(pooled)
        assert not _goes_direct(me, driver, comm, pooled)
