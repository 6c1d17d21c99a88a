"""Random inputs with known results, quick to write and to check at any size.

An array repeats one random block. The block's length is prime, so data that lands a tile, a slot
or a share away from its place is seen. Every element of a result is compared, bit for bit.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..protocol.dtypes import Dtype
from ..util.sizes import MiB
from .endpoint import Endpoint

PERIOD = 8191
POISON = 0xFF  # NaN in every float type
CHUNK_BYTES = 8 * MiB  # the most that is read back at once
READING_THREADS = min(8, os.cpu_count() or 1)
_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}

Block = np.ndarray[Any, Any]


def random_block(
    rng: np.random.Generator, dtype: Dtype, op: str | None, world: int, count: int = PERIOD
) -> Block:
    """Values that combine without rounding, so that NCCL's order of ranks gives our bits too."""
    if not dtype.is_float:
        # Odd, or a product would lose its low bits.
        bits: Block = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype.numpy)
        return bits | int(op == "prod")
    if op == "prod":
        return rng.choice([-2, -1, -0.5, 0.5, 1, 2], count).astype(dtype.numpy)
    limit = max(1, 2 ** _SIGNIFICANT_BITS[dtype.name] // world)
    return rng.integers(-limit, limit, count, endpoint=True).astype(dtype.numpy)


def tile(endpoint: Endpoint, address: int, count: int, block: Block) -> None:
    """Write `count` elements of the repeated block, doubling what is there at each step."""
    nbytes = count * block.itemsize
    done = min(nbytes, block.nbytes)
    if done:
        endpoint.write(address, block.view(np.uint8)[:done])
    while done < nbytes:
        endpoint.copy(address + done, address, min(done, nbytes - done))
        done *= 2


def count_wrong(endpoint: Endpoint, address: int, count: int, block: Block) -> int:
    """How many of `count` elements differ from the repeated block."""
    wanted = block.view(f"u{block.itemsize}")
    step = CHUNK_BYTES // block.nbytes * block.size

    def in_chunk(start: int) -> int:
        length = min(step, count - start)
        with endpoint.read(address + start * block.itemsize, length * block.itemsize) as raw:
            whole, rest = np.split(raw.view(wanted.dtype), [length - length % block.size])
            wrong = np.count_nonzero(whole.reshape(-1, block.size) != wanted)
            return int(wrong + np.count_nonzero(rest != wanted[: rest.size]))

    if count <= step:
        return in_chunk(0) if count else 0
    with ThreadPoolExecutor(READING_THREADS) as pool:
        return sum(pool.map(in_chunk, range(0, count, step)))
