"""Processes that each see their own part of the machine still agree on links, tables and grids."""

import os
import time
from contextlib import contextmanager
from unittest import mock

import pytest

import yali_numba as yali
from yali_numba.engine.internals import Internals
from yali_numba.gpu import verify

from support.timed_standin import timed_stand_in


@contextmanager
def _machine(me, **options):
    with timed_stand_in(me.world, visible=[me.rank], alone=False, **options) as driver:
        yield driver
        me.barrier()


def the_slowest_rank_decides_the_transport_for_all(me):
    times = {"peer": 900 if me.is_last else 100, "host": 300}
    with _machine(me, microseconds=times) as driver:
        with me.comm(device=None) as comm:
            assert Internals(comm).transport == "host"
            assert "host memory was faster" in Internals(comm).why_transport
        assert any(driver.kept.iterdir()) == (me.rank == 0)
        driver.timed.clear()
        with me.comm(device=None) as comm:  # All take rank 0's copy, though they have none.
            assert Internals(comm).table.name == "host as measured here" and not driver.timed


def all_keep_peer_access_when_one_cannot_pin_host_memory(me):
    with _machine(me, microseconds={"peer": 900, "host": 100}) as driver:
        if me.is_last:
            driver.fail_next("cuMemHostRegister", "OUT_OF_MEMORY", skip=1)  # after the board
        with me.comm(device=None) as comm:
            assert Internals(comm).transport == "peer"


def a_host_that_stalls_does_not_cost_the_job_its_link(me):
    launch = verify.Links._launch

    def stall_and_launch(*arguments):
        time.sleep(2 * verify.FLAG_SECONDS * me.is_last)
        return launch(*arguments)

    with (
        _machine(me),
        mock.patch.object(verify.Links, "_launch", stall_and_launch),
        me.comm(device=None) as comm,
    ):
        assert Internals(comm).transport == "peer"


def one_ranks_variable_keeps_all_from_peer_access(me):
    variables = {"NCCL_P2P_LEVEL": "LOC"} if me.is_last else {}
    with _machine(me), mock.patch.dict(os.environ, variables), me.comm(device=None) as comm:
        assert Internals(comm).transport == "host"


def all_raise_when_host_memory_fails_too(me):
    last = me.world - 1
    with (
        _machine(me, windowed=[(last, 0), (last, None)]),
        pytest.raises(yali.YaliError, match=f'"host", writes from rank {last} to'),
    ):
        me.comm(device=None)


def ranks_must_agree_on_exact(me):
    with _machine(me), pytest.raises(yali.RankMismatch, match="exact is False on rank"):
        me.comm(device=None, exact=not me.is_last)
