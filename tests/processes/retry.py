"""A set-up that failed spoils no later one, and none disturbs the launcher's own messages."""

import time

import numpy as np
import pytest

import yali_numba as yali
from processes.common import held, put, raises_soon
from yali_numba.engine import startup

from support.calls import Case, run_case
from support.hybrid import check_exactly, on_hosts


def _only(me, ranks, group, **options):
    """These ranks try to make a Comm, and the rest stay away."""
    me.barrier()
    if me.rank in ranks:
        with raises_soon(yali.CommTimeout, "did not reach set-up") as caught:
            me.comm(group, meet=False, **options)
        return caught.value


def a_rank_that_misses_set_up_is_named_and_a_retry_works(me):
    group, last = me.subgroup([list(range(me.world))]), me.world - 1
    for _ in ("the group's first set-up", "a later one"):
        before = held()
        if error := _only(me, range(last), group, timeout=1):
            assert held()[1] <= before[1]
            assert error.ranks == (last,) and str(error).startswith(f"rank {last} did not")
        run_case(me.comm(group), me.device, 50)


def a_retry_works_however_often_each_rank_has_failed(me):
    group = me.subgroup([list(range(me.world))])
    for _ in ("the group's first set-up", "a later one"):
        for rank in (0, 0, me.world - 1, 0):
            _only(me, [rank], group, timeout=0.05)
        run_case(me.comm(group), me.device, 50)


def a_patient_rank_meets_anothers_retry(me):
    me.barrier()
    if me.rank == 0:
        with pytest.raises(yali.CommTimeout):
            me.comm(meet=False, timeout=0.2)
        (me.folder / "gave up").touch()
    while me.is_last and not (me.folder / "gave up").exists():
        time.sleep(0.01)
    run_case(me.comm(meet=False), me.device, 50)


def _a_retry_meets_a_machine_that_is_still_in_the_last_attempt(me):
    chooser, layout = startup.Chooser, "abcd"

    def late(*arguments):
        me.barrier()
        return chooser(*arguments)

    if me.is_last:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(startup, "Chooser", late)
            with raises_soon(yali.CommTimeout, "rank 0.* gave up this set-up"):
                on_hosts(me, layout)
    else:
        with raises_soon(yali.CommTimeout, f"rank {me.world - 1} did not reach"):
            on_hosts(me, layout, timeout=2)
        me.barrier()
    check_exactly(on_hosts(me, layout, meet=False), me.device, Case(50))


def _a_wildcard_receive_gets_only_the_programs_message(me):
    from mpi4py import MPI

    group, inbox = MPI.COMM_WORLD.Dup(), np.zeros(1000, "uint8")
    receive = group.Irecv(inbox, MPI.ANY_SOURCE, MPI.ANY_TAG)
    for layout in ("aaaa", "abab"):
        check_exactly(on_hosts(me, layout, group=group, timeout=20), me.device, Case(50))
    assert not any(me.allgather(receive.Test()))
    group.Send(np.full(1000, me.rank + 1, "uint8"), (me.rank + 1) % me.world)
    receive.Wait()
    assert (inbox == (me.rank - 1) % me.world + 1).all()


def _a_wait_of_ours_lets_a_peers_send_end(me):
    from mpi4py import MPI

    comm, world, halo = (
        me.comm(timeout=20),
        MPI.COMM_WORLD,
        np.zeros(1 << 14),
    )  # too large to buffer
    array = put(me, np.ones(4, "float32"))
    comm.warmup()
    for step, wait in enumerate([lambda: comm.allreduce(array), lambda: comm.empty(4, "int8")], 1):
        me.barrier()
        request = world.Irecv(halo, 1) if me.rank == 0 else MPI.REQUEST_NULL
        if me.rank == 1:
            time.sleep(0.1)  # until rank 0 is waiting
            world.Send(halo + step, 0)
        wait()
        comm.sync()
        request.Wait()
        assert me.rank or (halo == step).all()


def _freeing_a_communicator_frees_our_duplicate(me):
    """MPICH has room for 2048."""
    from mpi4py import MPI

    from yali_numba.group.mpi import MpiCarrier

    for turn in range(2100 if MPI.get_vendor()[0] == "MPICH" else 10):
        group = MPI.COMM_SELF.Dup()
        assert MpiCarrier(group).allgather(b"%d" % turn, 20) == [b"%d" % turn]
        group.Free()


ON_THE_CPU = [_a_retry_meets_a_machine_that_is_still_in_the_last_attempt]
UNDER_MPI = [
    _a_wait_of_ours_lets_a_peers_send_end,
    _a_wildcard_receive_gets_only_the_programs_message,
    _freeing_a_communicator_frees_our_duplicate,
]
