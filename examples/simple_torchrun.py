"""Sum an array with one process per rank, joined by torch.distributed.

    torchrun --standalone --nproc-per-node 2 examples/simple_torchrun.py

The group only introduces the ranks to each other, so gloo serves as well as NCCL.
"""

import os

import torch
import torch.distributed as dist

import yali_numba as yali

dist.init_process_group("gloo")
gpus = torch.cuda.device_count()
device = int(os.environ["LOCAL_RANK"]) % gpus if gpus else "cpu"

with yali.Comm.from_torch(device=device) as comm:
    array = torch.full((1024,), comm.rank + 1.0, device=device)
    comm.allreduce(array)
    comm.sync()
    assert (array == comm.world_size * (comm.world_size + 1) / 2).all()
    print(f"rank {comm.rank} of {comm.world_size} has {array[0]:g}")

dist.destroy_process_group()
