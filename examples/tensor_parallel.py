"""A tensor-parallel transformer block in bfloat16, replayed as a CUDA graph.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py

Each rank holds some of the attention heads and some of the MLP's hidden units, so the block needs
two all-reduces. Without a GPU, a smaller block runs on the emulator, with no graph.
"""

import os

import torch
import torch.distributed as dist
from torch.nn import functional

import yali_numba as yali
from yali_numba.torch import allreduce_

HEADS = 8
# The sharded block rounds each rank's part to bfloat16, whose steps are 2^-8 to 2^-7 of a value.
TOLERANCE = 2**-7


def make_weights(width, device):
    """The same on every rank. The first axis of each is the one that ranks divide."""
    generator = torch.Generator().manual_seed(0)
    head = width // HEADS
    shapes = {
        "qkv": (HEADS, 3 * head, width),
        "out": (HEADS, head, width),
        "up": (4 * width, width),
        "down": (4 * width, width),
    }
    return {
        name: (torch.randn(shape, generator=generator) / width**0.5).to(device, torch.bfloat16)
        for name, shape in shapes.items()
    }


def block(x, weights, combine):
    """`combine` adds up the ranks' partial results."""
    tokens, width = x.shape
    qkv = functional.layer_norm(x, [width]) @ weights["qkv"].flatten(0, 1).T
    q, k, v = qkv.view(tokens, len(weights["qkv"]), 3, -1).permute(2, 1, 0, 3)
    heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + combine(heads.transpose(0, 1).flatten(1) @ weights["out"].flatten(0, 1))
    hidden = functional.gelu(functional.layer_norm(x, [width]) @ weights["up"].T)
    return x + combine(hidden @ weights["down"])


def as_graph(step):
    """A function that replays `step`, and returns the tensor that holds its result."""
    # A first run loads every kernel, which must not happen during capture.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = step()

    def replay():
        graph.replay()
        return result

    return replay


def compare(comm, device):
    """The largest relative error against the unsharded block, over three inputs."""
    if HEADS % comm.world_size:
        raise SystemExit(f"{comm.world_size} ranks cannot share {HEADS} heads; use 1, 2, 4 or 8")
    tokens, width = (64, 1024) if device.type == "cuda" else (4, 32)
    weights = make_weights(width, device)
    shards = {name: whole.chunk(comm.world_size)[comm.rank] for name, whole in weights.items()}
    x = torch.zeros(tokens, width, dtype=torch.bfloat16, device=device)

    def step():
        return block(x, shards, lambda part: allreduce_(part, comm))

    run = as_graph(step) if device.type == "cuda" else step
    errors = []
    for seed in (1, 2, 3):
        x.copy_(torch.randn(tokens, width, generator=torch.Generator().manual_seed(seed)))
        sharded, whole = run().float(), block(x, weights, lambda part: part).float()
        errors.append((sharded - whole).norm() / whole.norm())
    error = torch.stack(errors).max().item()
    comm.sync()
    return error


def main():
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("yali")
    with yali.Comm.from_torch(device=device) as comm:
        error = compare(comm, device)
    if not error < TOLERANCE:
        raise SystemExit(f"differs from the unsharded block: relative error {error:.1e}")
    if dist.get_rank() == 0:
        how = "as a CUDA graph" if device.type == "cuda" else "on the emulator"
        print(f"matches the unsharded block {how}: relative error {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
