"""Sum an array over two ranks that one process drives.

    python examples/simple.py

The ranks take a GPU each, share a lone one, or run on the emulator if there is none.
"""

import torch

import yali_numba as yali

gpus = torch.cuda.device_count()
devices = [rank % gpus if gpus else "cpu" for rank in range(2)]
arrays = [torch.full((1024,), rank + 1.0, device=device) for rank, device in enumerate(devices)]

with yali.Comm(devices) as comm:
    comm.allreduce(arrays)
    comm.sync()

assert all((array == 3).all() for array in arrays)
print(f"on {devices}, 1 + 2 = {arrays[0][0]:g}")
