"""Each collective on NumPy arrays, with three ranks on the emulator.

    python examples/collectives.py

This needs no GPU and no extra. The emulator runs the same kernels as a GPU does.
"""

import numpy as np

import yali_numba as yali

with yali.Comm(["cpu"] * 3) as comm:

    def empty(count: int) -> list[np.ndarray]:
        return [np.empty(count, "int32") for _ in comm.ranks]

    def show(name: str, arrays: list[np.ndarray]) -> None:
        print(f"{name:15}", *arrays)

    # This Comm drives all the ranks, so each argument is a list with an array for each.
    sends = [np.arange(3, dtype="int32") + 10 * rank for rank in comm.ranks]
    show("send", sends)
    show("allreduce", comm.allreduce(sends, empty(3)))
    show("allreduce max", comm.allreduce(sends, empty(3), op="max"))
    shares = comm.reduce_scatter(sends, empty(1))
    show("reduce_scatter", shares)
    sums = comm.allgather(shares, empty(3))  # The two together make an all-reduce.
    show("allgather", sums)
    show("alltoall", comm.alltoall(sends, empty(3)))
    assert all((array == sum(sends)).all() for array in sums)

    show("broadcast", comm.broadcast(sends, root=2))  # in place
