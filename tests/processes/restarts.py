"""Torch groups whose ranks leave, or that are made again on a store that lives on.

These need fresh processes. Every timeout is far longer than `raises_soon` allows.
"""

import os
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import yali_numba as yali
import yali_numba.torch
from processes.common import raises_soon
from yali_numba.engine.internals import Internals
from yali_numba.protocol.layout import ALARM, OVERLAPPED, WORD

LONG = timedelta(seconds=100)


def _sum_of_ranks(me, group=None, term=1.0):
    x = torch.full((4,), term * (1 + me.rank), device=me.device)
    dist.all_reduce(x, group=group)
    dist.barrier(group)
    assert x.tolist() == [term * me.world * (me.world + 1) / 2] * 4


def _is_named(me, group):
    with raises_soon(yali.CommTimeout, f"rank {me.world - 1} ") as caught:
        _sum_of_ranks(me, group)
    assert caught.value.ranks == (me.world - 1,)


def a_rank_that_destroys_a_group_before_a_call_is_named(me):
    for calls_before in 1, 0:
        group = dist.new_group(timeout=LONG, backend="yali")
        for _ in range(calls_before):
            _sum_of_ranks(me, group)
        me.barrier()
        if me.is_last:
            time.sleep(0.2)  # until the others are waiting
        else:
            _is_named(me, group)
        dist.destroy_process_group(group)
        me.barrier()


def a_rank_killed_before_a_groups_first_call_is_named(me):
    group = dist.new_group(timeout=LONG, backend="yali")
    me.barrier()
    if me.is_last:
        me.die()
    _is_named(me, group)
    with raises_soon(yali.CommTimeout, f"rank {me.world - 1} is gone"):
        me.comm(meet=False)


def a_group_is_made_again_whichever_rank_is_late(me):
    dist.destroy_process_group()
    store = dist.FileStore(str(me.folder / "again"), -1)
    for attempt in range(6):
        time.sleep(0.1 * (me.rank == attempt % me.world))
        dist.init_process_group("yali", None, LONG, me.world, me.rank, store)
        _sum_of_ranks(me, term=attempt)
        dist.destroy_process_group()


def _killed_while_waiting(set_up):
    if not (child := os.fork()):
        threading.Timer(0.2, os._exit, [0]).start()
        set_up()
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def set_up_works_after_a_rank_was_killed_in_the_middle_of_one(me):
    """The others come first, and so find the dead rank's keys."""
    dist.destroy_process_group()

    def with_the_backend(store):
        dist.init_process_group("yali", None, LONG, me.world, me.rank, store)
        _sum_of_ranks(me)

    def with_a_comm(store):
        dist.init_process_group("fake", None, LONG, me.world, me.rank, store)
        with yali.Comm.from_torch(device="cpu", timeout=100) as comm:
            assert comm.allreduce(torch.ones(1)) == me.world

    __import__("torch.testing._internal.distributed.fake_pg")  # It keeps no keys of its own.
    for set_up in with_the_backend, with_a_comm:
        for victim in 0, 1:
            store = dist.FileStore(str(me.folder / f"{set_up.__name__}{victim}"), -1)
            if me.rank == victim:
                _killed_while_waiting(lambda: set_up(store))  # noqa: B023
            me.barrier()
            time.sleep(0.1 * (me.rank == victim))
            set_up(store)
            dist.destroy_process_group()


def destroying_a_group_raises_only_its_own_unseen_failure_and_lets_it_be_made_again(me):
    dist.destroy_process_group()
    store = dist.FileStore(str(me.folder / "unseen"), -1)
    for in_a_subgroup in False, True:
        dist.init_process_group("yali", None, LONG, me.world, me.rank, store)
        group = dist.new_group() if in_a_subgroup else dist.group.WORLD
        _sum_of_ranks(me, group)
        me.barrier()
        if me.rank == 0:  # As a kernel would, after its call has returned.
            words = Internals(group._comm_for(torch.device(me.device))).runtime.board.words
            words[OVERLAPPED // WORD] = words[ALARM // WORD] = 1
        me.barrier()
        if me.rank == 0:
            with pytest.raises(yali.YaliError, match="ran at once"):
                dist.destroy_process_group()
        else:
            dist.destroy_process_group()
        assert not dist.is_initialized() and sys.exception() is None
    dist.init_process_group("yali", None, LONG, me.world, me.rank, store)
    _sum_of_ranks(me)
