"""Compile kernels into the copy of yali_numba that Python imports. `make dist` runs this."""

import shutil
import sys
from itertools import groupby
from typing import Annotated

import typer
from cuda.bindings import nvjitlink

from yali_numba import YaliError
from yali_numba.cli.compile import targets_for
from yali_numba.compile import cache

# Across machines an all-reduce is a reduce-scatter and an all-gather, and vLLM warms up all four.
COLLECTIVES = "allreduce,allreduce_rmsnorm,reduce_scatter,allgather"


def ship(
    arch: Annotated[str, typer.Option()],
    ranks: str = "2,4,8",
    datatype: str = "float32,float16,bfloat16",
    collective: str = COLLECTIVES,
    only: Annotated[list[str] | None, typer.Option(help="Skip all but these kernels.")] = None,
) -> None:
    """Replace the shipped kernels. The options take lists with commas, as in `yali compile`."""
    targets = targets_for(arch, ranks, datatype, "sum", collective)
    if only:
        if unknown := set(only) - {str(variant) for variant, _ in targets}:
            raise ValueError(f"--only {min(unknown)} is not among the kernels of the other options")
        targets = [(variant, arch) for variant, arch in targets if str(variant) in only]
    cuda_major, _ = nvjitlink.version()
    shutil.rmtree(cache.SHIPPED, ignore_errors=True)
    # A worker's memory grows with each kernel, so each batch gets new workers.
    for (number, world), group in groupby(sorted(targets, key=_batch), _batch):
        batch = list(group)
        print(f"{len(batch)} kernels for sm_{number} and {world} ranks", flush=True)
        cache.fill_in_parallel(batch, cache.usable_processors())
        for target in batch:
            cache.write(cache.shipped_path(*target, cuda_major), cache.cubin_for(*target))
            if cache.shipped(*target, cuda_major) is None:
                raise YaliError(f"cannot write to {cache.SHIPPED}")
    print(f"All {len(targets)} are in {cache.SHIPPED}")


def _batch(target: cache.Target) -> tuple[int, int]:
    variant, arch = target
    return arch, variant.world


if __name__ == "__main__":
    try:
        typer.run(ship)
    except (ValueError, YaliError) as error:
        sys.exit(str(error))
