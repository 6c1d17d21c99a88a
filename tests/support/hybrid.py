"""For paths through NCCL: inputs whose results no order of combining or rounding can change."""

import os
from unittest import mock

import numpy as np

from yali_numba.engine.internals import Internals
from yali_numba.protocol.layout import TICKET

from support import reference
from support.calls import Prepared

STAGE_KERNELS = reference.kernels_for("reduce_scatter", "float32")


def exact_values(rng, count, dtype):
    """Up to four ranks' sums, products and averages of these fit even bfloat16. None is zero."""
    return rng.choice([-3, -2, -1, 1, 2, 3], count).astype(np.int64).astype(dtype)


def prepare_exactly(comm, device, case):
    with mock.patch.object(reference, "random_values", exact_values):
        return Prepared(comm, device, case)


def check_exactly(comm, device, case):
    prepared = prepare_exactly(comm, device, case)
    try:
        prepared.call()
        comm.sync()
        prepared.verify()
    except Exception as error:
        error.add_note(f"in {case}")
        raise
    return prepared


def own_calls(comm):
    """A number that grows with each launch of our kernels on a "cpu" Comm, from 0."""
    return int(np.frombuffer(Internals(comm).runtime.states[0].view, np.int64)[TICKET // 8])


def assert_all_passed(outcomes):
    """Reports every scenario that failed, so that the first does not hide the rest."""
    failures = []
    for name in outcomes.names:
        try:
            outcomes.of(name)
        except AssertionError as error:
            failures.append(str(error).replace(outcomes.log, ""))
    assert not failures and outcomes.process.returncode == 0, "\n".join([*failures, outcomes.log])


def on_hosts(rank, layout, variables=(), stages=True, **options):
    """A Comm whose rank r is on the machine named layout[r]. A named table asks for stages."""
    table = "emulator" if options.get("device", rank.device) == "cpu" else "shared-gpu"
    ours = {"YALI_HOSTID": layout[rank.rank], "YALI_TUNING": table * stages, **dict(variables)}
    with mock.patch.dict(os.environ, ours):
        return rank.comm(**options)


def each_process_is_a_host_to_nccl(rank):
    """Else NCCL refuses ranks that share a GPU. It reads this once, so it comes first."""
    os.environ.update(NCCL_HOSTID=f"host{rank.rank}", NCCL_IB_DISABLE="1")
