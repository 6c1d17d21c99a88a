"""Process groups of the "yali" backend, for the scenarios of `support.launch`."""

import inspect
import itertools
import os
import runpy
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from importlib import import_module
from unittest import mock

import torch
import torch.distributed as dist

import yali_numba.torch  # noqa: F401

from support.launch import launch

EMULATOR = {"YALI_TORCH_CPU": "emulator"}
_stores = itertools.count()

for _name in os.environ.get("IMPORT_BEFORE_FORKING", "").split():
    import_module(_name)


def _in_turn(rank, steps):
    load = cache(runpy.run_path)
    for path, name in steps:
        load(path)[name](rank)
        rank.barrier()


def run_forked(world, scenarios, folder, *, imports=(), env=None, timeout=300):
    """On the CPU, in ranks that are forks of one process, so that torch is imported only once.

    Importing takes longer than most scenarios do. The first failure ends the run.
    """
    steps = [(inspect.getfile(scenario), scenario.__name__) for scenario in scenarios]
    modules = " ".join(["yali_numba.integrations.torch.backend", *imports])
    env = {"CUDA_VISIBLE_DEVICES": "", "IMPORT_BEFORE_FORKING": modules, **(env or {})}
    launch("bare", world, [(_in_turn, {"steps": steps})], folder, env=env, timeout=timeout).check()


@contextmanager
def yali_group(rank, ranks=None, seconds=60):
    group = dist.new_group(ranks, timedelta(seconds=seconds), "yali")
    try:
        yield group
    finally:
        dist.destroy_process_group(group)


def _start_anew(rank, backend, **options):
    rank.barrier()  # gloo fails a rank that is still connecting when its peer leaves.
    if dist.is_initialized():
        dist.destroy_process_group()
    store = dist.FileStore(str(rank.folder / f"default{next(_stores)}"), -1)
    options |= {"rank": rank.rank, "world_size": rank.world, "timeout": timedelta(seconds=60)}
    dist.init_process_group(backend, store=store, **options)


@contextmanager
def default_group(rank, backend, **options):
    """In place of the launcher's gloo group, which is then made again."""
    _start_anew(rank, backend, **options)
    yield dist.group.WORLD
    _start_anew(rank, "gloo")


@contextmanager
def expect_kernels(group, ran=True):
    """A right answer alone would not tell our kernels from gloo or NCCL."""
    with mock.patch.object(group, "_comm_for", wraps=group._comm_for) as asked_for_a_comm:
        yield
    assert asked_for_a_comm.called == ran


def values(rank, owner, count=6, dtype=torch.float32):
    return (torch.arange(count) % 5 + 1 + 2 * owner).to(rank.device, dtype)


def everyones(rank, *arguments):
    return torch.stack([values(rank, owner, *arguments) for owner in range(rank.world)])


def same(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0, check_stride=False, equal_nan=True)
