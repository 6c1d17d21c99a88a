"""A rank's process ends in a group that spans machines. These need four fresh processes."""

import socket
import time

import numpy as np
import pytest

import yali_numba as yali
from processes.common import raises_soon, wait_until_gone
from yali_numba.engine import startup
from yali_numba.group import join

from support.hybrid import on_hosts


def every_machine_names_a_killed_rank(me, layout="aabb", victim=3):
    comm = on_hosts(me, layout)
    assert comm.allreduce(np.ones(16, "float32")).tolist() == [4] * 16
    me.barrier()
    if me.rank == victim:
        time.sleep(0.2)  # until the others are in the call
        me.die()
    with raises_soon(yali.CommTimeout, f"rank {victim} is gone") as caught:
        comm.allreduce(np.ones(16, "float32"))
    assert caught.value.ranks == (victim,)


def machines_with_networks_of_their_own_find_rank_0_by_name(me):
    join._network_stack = lambda: f"stack {me.rank}"
    socket.gethostname = lambda: "localhost"
    every_machine_names_a_killed_rank(me, "aabb", 2)


def a_machine_that_cannot_reach_rank_0_still_works(me):
    def refuse(*arguments):
        raise ConnectionRefusedError

    warnings = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "create_connection", refuse)
        patch.setattr("yali_numba.group.lifelines.logger.warning", lambda *a: warnings.append(a))
        comm = on_hosts(me, "aabb")
    assert comm.allreduce(np.ones(16, "float32")).tolist() == [4] * 16
    assert [words[1] for words in warnings] == ["rank 2"] * (me.rank == 0)


def every_machine_names_a_rank_killed_in_set_up(me):
    if me.is_last:
        startup.Chooser = lambda *arguments: me.die()
    with raises_soon(yali.CommTimeout, "rank 3") as caught:
        on_hosts(me, "aabb")
    assert caught.value.ranks == (3,)


def machines_that_close_in_good_order_are_no_failure(me):
    comm = on_hosts(me, "abab")
    comm.allreduce(np.ones(16, "float32"))
    wait_until_gone(me, [0, 3], me.leave)
    comm.check()


def every_machine_names_a_rank_that_left_before_a_call(me, layout="aabb", leaver=3):
    comm = on_hosts(me, layout)
    assert comm.allreduce(np.ones(16, "float32")).tolist() == [4] * 16
    me.barrier()
    if me.rank == leaver:
        time.sleep(0.2)  # until the others are in the call
        comm.close()
        return me.wait_for_others()
    with raises_soon(yali.CommTimeout, f"rank {leaver} ") as caught:
        comm.allreduce(np.ones(16, "float32"))
    assert caught.value.ranks == (leaver,)
