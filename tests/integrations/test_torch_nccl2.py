"""From torch 2.15, NCCL's backend has a GPU from the start, and must not connect on a guess.

These need a CUDA build of such a torch, and no driver: the real backend is made, and any attempt to
connect it raises. Freeing it would abort, so each scenario ends by killing its process.
"""

import os
from types import SimpleNamespace
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import yali_numba.torch  # noqa: E402, F401
from yali_numba.util.log import logger  # noqa: E402

from support.launch import launch  # noqa: E402

dist = torch.distributed
pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.15" or not dist.is_nccl_available() or torch.cuda.is_available(),
    reason="needs no GPU, and a CUDA build of torch 2.15 or later: see `make test-torch`",
)


def _with_gpus(count):
    return mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: count,
        get_device_properties=lambda index: SimpleNamespace(uuid=index),
    )


def _nccl_of(group):
    return group._get_backend(torch.device("cuda"))


def _end(rank):
    rank.barrier()
    rank.die()


def a_pair_waits_for_its_first_call_and_takes_that_calls_gpu(rank):
    os.environ["LOCAL_RANK"] = str(7 - rank.rank)
    with _with_gpus(8):
        group = dist.new_group([0, 2], backend="yali")
    if rank.rank != 1:
        assert group.bound_device_id is None  # Or torch would connect every subgroup at once.
        assert _nccl_of(group).bound_device_id.index == 7 - rank.rank
        with pytest.raises(AttributeError):  # There is no tensor on a GPU to make a call with.
            group._on_nccl(None, 3)
        assert _nccl_of(group).bound_device_id.index == 3
    _end(rank)


def more_ranks_connect_as_the_group_is_made_unless_they_share_a_gpu(rank):
    """A send between two of them could not connect it: this NCCL needs every rank for that."""
    os.environ["LOCAL_RANK"] = str(rank.rank)
    for gpus, tries in (3, True), (2, False):
        with _with_gpus(gpus), mock.patch.object(logger, "warning") as warn:
            dist.new_group(backend="yali")
        assert ("NCCL did not connect" in str(warn.call_args)) == tries
    _end(rank)


def a_named_gpu_is_the_one_that_nccl_gets(rank):
    options, gpu = dist.ProcessGroupNCCL.Options(), torch.device("cuda", 5 + rank.rank)
    options.lazy_init = True
    with _with_gpus(8):
        group = dist.new_group(backend="yali", pg_options=options, device_id=gpu)
    assert group.bound_device_id == _nccl_of(group).bound_device_id == gpu
    _end(rank)


def test_nccl_is_made_as_by_torch_and_connects_only_where_it_can(tmp_path):
    scenarios = [
        a_pair_waits_for_its_first_call_and_takes_that_calls_gpu,
        more_ranks_connect_as_the_group_is_made_unless_they_share_a_gpu,
        a_named_gpu_is_the_one_that_nccl_gets,
    ]
    launch("bare", 3, scenarios, tmp_path, timeout=60).check()
