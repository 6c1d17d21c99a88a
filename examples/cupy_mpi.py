"""Reduce CuPy arrays with one process per rank, joined by MPI.

    mpiexec -n 2 python examples/cupy_mpi.py

It needs the `mpi` extra, and for GPUs CuPy and the `cu13` or `cu12` extra. The MPI need not be
CUDA-aware. Without CuPy or a GPU, the same calls run on NumPy arrays and the emulator.
"""

import numpy as np
from mpi4py import MPI

import yali_numba as yali

rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
try:
    import cupy as xp

    device = rank % xp.cuda.runtime.getDeviceCount()
    xp.cuda.Device(device).use()
except (ImportError, RuntimeError):  # CuPy raises the second if there is no GPU.
    xp, device = np, "cpu"

with yali.Comm.from_mpi(MPI.COMM_WORLD, device=device) as comm:
    mine = xp.full(1024, rank + 1, "float32")

    # As mpi4py's Allreduce(mine, total), which leaves `mine` as it is.
    total = comm.allreduce(mine, xp.empty_like(mine))
    # Calls run on CuPy's current stream, so CuPy's next operation sees the result with no sync().
    assert (total == size * (size + 1) / 2).all() and (mine == rank + 1).all()

    # As Allreduce(MPI.IN_PLACE, mine, MPI.MAX). With one array, the result replaces it.
    comm.allreduce(mine, op=MPI.MAX)
    assert (mine == size).all()

print(f"rank {rank} of {size} has {float(total[0]):g} in a {xp.__name__} array")
