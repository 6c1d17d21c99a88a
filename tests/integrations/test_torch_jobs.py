"""Whole training jobs give the same numbers on "yali" as on "nccl", or without a GPU on "gloo"."""

import copy

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402

from support.hybrid import each_process_is_a_host_to_nccl  # noqa: E402
from support.launch import launch  # noqa: E402
from support.torch_groups import EMULATOR, default_group, run_forked  # noqa: E402

WIDTH, STEPS = 16, 3


def _device(rank):
    return torch.device("cpu") if rank.device == "cpu" else torch.device("cuda", rank.device)


def _on_each_backend(rank, job):
    """No sum below has more than two terms, so that any order of adding gives the same bits."""
    on_gpu, results = rank.device != "cpu", {}
    if on_gpu:
        torch.cuda.set_device(rank.device)  # Or a mesh would give each rank a GPU of its own.
    for backend in "nccl" if on_gpu else "gloo", "yali":
        # A mesh then splits the group, which crashes torch's own NCCL once it has been made anew.
        bound = _device(rank) if on_gpu and backend == "yali" else None
        with default_group(rank, backend, device_id=bound):
            torch.manual_seed(0)
            results[backend] = job(backend)
            dist.barrier()
    ours = results.pop("yali")
    torch.testing.assert_close(ours, *results.values(), rtol=0, atol=0)


def _layer(rank):
    layers = nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH)
    return nn.Sequential(*layers).to(_device(rank))


def _batch(rank, seed, rows=8):
    values = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed))
    return values.to(_device(rank))


def _descend(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
    model.zero_grad()


def a_pipeline_schedule_agrees(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    # On a GPU, a message is too large for a send to end before its receive begins.
    rows = 8 if rank.device == "cpu" else 1 << 19

    def job(backend):
        layer, losses = [_layer(rank) for _ in range(rank.world)][rank.rank], []
        before = copy.deepcopy(layer)
        stage = PipelineStage(layer, rank.rank, rank.world, _device(rank))
        schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
        for step in range(2):
            inputs = [_batch(rank, step, rows)] if rank.rank == 0 else []
            ends = {"target": _batch(rank, 9, rows), "losses": losses} if rank.is_last else {}
            schedule.step(*inputs, **ends)
            _descend(layer)
        assert not torch.equal(layer[0].weight, before[0].weight)
        return layer.state_dict(), losses

    _on_each_backend(rank, job)


def _sharded_model(rank, backend):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    shape = rank.world // 2, 2
    # DTensor would take a mesh with the same names for the last backend's, whose groups are gone.
    dp, tp = f"dp_{backend}", f"tp_{backend}"
    mesh = init_device_mesh(_device(rank).type, shape, mesh_dim_names=(dp, tp))
    model = nn.Sequential(_layer(rank), _layer(rank))
    for layer in model:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(layer, mesh[tp], plan)
        fully_shard(layer, mesh=mesh[dp])
    return fully_shard(model, mesh=mesh[dp]), mesh


def _train(rank, model, mesh):
    losses = []
    for step in range(STEPS):
        batch = _batch(rank, 10 * step + mesh.get_local_rank(0))
        losses.append(nn.functional.mse_loss(model(batch), batch.flip(1)))
        losses[-1].backward()
        _descend(model)
    return torch.stack(losses).detach()


def _whole(model):
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def fsdp2_with_tensor_parallelism_and_its_checkpoint_agree(rank):
    """Each backend loads the checkpoint that the first saved, and its own."""
    import torch.distributed.checkpoint as checkpoint

    saved = []

    def job(backend):
        model, mesh = _sharded_model(rank, backend)
        losses, trained = _train(rank, model, mesh), _whole(model)
        if backend == "yali":
            assert all(_device(rank).type in mesh.get_group(n)._comms for n in (0, 1))
        saved.append(rank.folder / backend)
        checkpoint.save(model.state_dict(), checkpoint_id=saved[-1])
        for folder in saved:
            _train(rank, model, mesh)
            assert not torch.equal(_whole(model)["0.0.weight"], trained["0.0.weight"])
            state = model.state_dict()
            checkpoint.load(state, checkpoint_id=folder)
            model.load_state_dict(state)
            torch.testing.assert_close(_whole(model), trained, rtol=0, atol=0)
        return losses, trained

    _on_each_backend(rank, job)


def ddp_with_uneven_inputs_agrees(rank):
    def job(backend):
        pair = [dist.new_group([first, first + 1]) for first in range(0, rank.world, 2)]
        model = nn.parallel.DistributedDataParallel(
            _layer(rank), process_group=pair[rank.rank // 2], find_unused_parameters=True
        )
        with model.join():
            for step in range(1 + 2 * (rank.rank % 2)):
                model(_batch(rank, 10 * step + rank.rank)).square().mean().backward()
                _descend(model)
        return model.state_dict()

    _on_each_backend(rank, job)


def some_ranks_may_exchange_once_all_have_made_a_call(rank):
    """With "nccl", that call has connected NCCL, which takes every rank."""
    torch.cuda.set_device(rank.device)
    ours, theirs = _batch(rank, rank.rank), _batch(rank, 9)
    for first_call in dist.barrier, lambda: dist.all_reduce(theirs):
        with default_group(rank, "yali"):
            first_call()
            if rank.rank < 2:
                peer = 1 - rank.rank
                batch = [dist.P2POp(dist.isend, ours, peer), dist.P2POp(dist.irecv, theirs, peer)]
                dist.batch_isend_irecv(batch)[0].wait()
                assert torch.equal(theirs, _batch(rank, peer))
            rank.barrier()


JOBS = [
    a_pipeline_schedule_agrees,
    fsdp2_with_tensor_parallelism_and_its_checkpoint_agree,
    ddp_with_uneven_inputs_agrees,
]


@pytest.mark.slow
def test_jobs_on_the_emulator_agree_with_gloo(tmp_path):
    imports = [f"torch.distributed.{name}" for name in ("pipelining", "fsdp", "checkpoint")]
    run_forked(4, JOBS, tmp_path, imports=imports, env=EMULATOR)


@pytest.mark.gpu
def test_jobs_on_a_gpu_agree_with_nccl(tmp_path):
    scenarios = [*JOBS, some_ranks_may_exchange_once_all_have_made_a_call]
    launch("torchrun", 4, [each_process_is_a_host_to_nccl, *scenarios], tmp_path, device=0).check()
