"""Capture an all-reduce and the work around it in a CUDA graph, and replay it on new inputs.

    python examples/cuda_graph.py

Two ranks share GPU 0, so that one graph holds both. With a process per rank, each captures its own.
"""

import sys

import torch

import yali_numba as yali

if not torch.cuda.is_available():
    sys.exit("CUDA graphs need a GPU; examples/simple.py runs without one")

inputs = torch.zeros(2, 4096, device=0)

with yali.Comm([0, 0]) as comm:
    comm.warmup("float32")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        partials = list(inputs * 2)
        comm.allreduce(partials)
        output = partials[0] + 1

    for step in range(3):
        inputs.normal_()
        graph.replay()
        assert torch.equal(output, inputs[0] * 2 + inputs[1] * 2 + 1)
        print(f"replay {step} is exact")
    comm.check()
