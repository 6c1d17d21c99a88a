"""Sum an array with one process per rank, joined by MPI.

    mpiexec -n 2 python examples/simple_mpi.py

The ranks take a GPU each, share the GPUs that there are, or run on the emulator if there is none.
"""

import torch
from mpi4py import MPI

import yali_numba as yali

rank, size, gpus = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, torch.cuda.device_count()
device = rank % gpus if gpus else "cpu"
array = torch.full((1024,), rank + 1.0, device=device)

with yali.Comm.from_mpi(MPI.COMM_WORLD, device=device) as comm:
    comm.allreduce(array)
    comm.sync()

assert (array == size * (size + 1) / 2).all()
print(f"rank {rank} of {size} has {array[0]:g}")
