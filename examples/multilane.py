"""Spread one message over more and more lanes. The plan changes, and the bits do not.

    python examples/multilane.py

A lane of the stream kernel is a thread block with a ring of its own to each peer.
"""

import torch

import yali_numba as yali

gpus = torch.cuda.device_count()
devices = [rank % gpus if gpus else "cpu" for rank in range(2)]
count = 1 << 24 if gpus else 1 << 12
sends = [torch.randn(count, device=device) for device in devices]
wanted = sends[0].cpu() + sends[1].cpu()

with yali.Comm(devices) as comm:
    print("by default:", comm.plan(count, "float32"))
    for lanes in (1, 4, 8):
        plan = comm.plan(count, "float32", kernel="stream", lanes=lanes)
        recvs = comm.allreduce(sends, [torch.zeros_like(send) for send in sends], plan=plan)
        comm.sync()
        assert all(torch.equal(recv.cpu(), wanted) for recv in recvs)
        print("exact with:", plan)
