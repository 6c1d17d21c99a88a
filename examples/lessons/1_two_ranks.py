"""Lesson 1: an all-reduce of two ranks. Each writes to the other, raises a flag, and waits.

    python 1_two_ranks.py [trace.svg]

Delete any fence or barrier and run it again: the checker names the two lines that then race, and
the fix. The release may also come before the barrier, if every thread makes it.
"""

import sys

import numpy as np
from numba import cuda

from yali_numba import lab

THREADS = 8


@cuda.jit
def allreduce(rank, data, inbox, flag):
    """Both ranks run this at once. Row r of an array is rank r's memory, which both can reach."""
    i, peer = cuda.threadIdx.x, 1 - rank
    inbox[peer, i] = data[rank, i]
    cuda.syncthreads()  # Thread 0 speaks for the block, so all must have written.
    if i == 0:
        cuda.threadfence_system()  # Release: the flag must not overtake the data.
        cuda.atomic.exch(flag, peer, 1)
        while cuda.atomic.add(flag, rank, 0) == 0:  # A plain read would be made only once.
            pass
        cuda.threadfence_system()  # Acquire: our reads must not overtake the flag.
    cuda.syncthreads()  # The other threads wait for thread 0.
    data[rank, i] += inbox[rank, i]


# Below sm_100, Numba's atomics are atomic only within one GPU, so `lab` widens them to the system.
# Give `check` atomic_scope="gpu" to see the race that Numba alone would leave between two GPUs.
if __name__ == "__main__":
    data = np.arange(2 * THREADS, dtype=np.float32).reshape(2, THREADS)
    arrays, total = (data, np.zeros_like(data), np.zeros(2, np.int32)), data.sum(axis=0)
    lab.check(allreduce, *arrays, threads=THREADS, trace=sys.argv[1] if sys.argv[1:] else None)
    devices = lab.launch(allreduce, *arrays, threads=THREADS)
    assert (data == total).all()
    print(f"no race, and on {devices} both ranks have {total}")
