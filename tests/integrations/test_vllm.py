"""The plugin under vLLM's own Python, in two processes. `make test-vllm` installs that."""

import os
import re
import sys
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch

import yali_numba as yali
from yali_numba.engine.internals import Internals

from support.launch import launch, scenarios_in
from support.scripts import run_python
from support.torch_groups import same

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: run `make test-vllm`")

OFFLINE = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
NO_NCCL = {"VLLM_DISABLE_PYNCCL": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}

if "YALI_VLLM" in os.environ:  # Only in the launched processes, as vLLM changes torch for good.
    from support.vllm_worker.groups import HIDDEN, calls_on_comms, configure, worker
    from support.vllm_worker.model import Blocks, Independent

    # isort: split
    from vllm.compilation.passes import pass_manager
    from vllm.distributed import get_pp_group
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers import linear
    from vllm.platforms import current_platform
    from vllm.utils.import_utils import resolve_obj_by_qualname


def _whole_numbers(seed, *shape, dtype=torch.bfloat16):
    """The same on every rank, and so small that no sum or product here is rounded."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randint(-2, 3, shape, generator=generator, device="cpu")
    return drawn.to(torch.get_default_device(), dtype)


def _load(layer, weight):
    layer.weight.weight_loader(layer.weight, weight)
    return layer


def _passes(config):
    manager = resolve_obj_by_qualname(current_platform.get_pass_manager_cls())()
    manager.configure(config)
    return [type(each).__name__ for each in manager.passes]


def the_platform_is_ours_and_still_cuda(me):
    assert type(current_platform).__name__ == "YaliPlatform"
    assert current_platform.is_cuda() and not current_platform.is_out_of_tree()
    config = configure(me)
    assert config.parallel_config.worker_cls == "vllm.v1.worker.gpu_worker.Worker"
    config.parallel_config.enable_elastic_ep = True
    with pytest.raises(ValueError, match=r"elastic-ep .* unset YALI_VLLM"):
        current_platform.check_and_update_config(config)


def parallel_layers_equal_unsharded_ones(me):
    with worker(me), calls_on_comms() as calls:
        up, down = _whole_numbers(0, 64, HIDDEN), _whole_numbers(1, 64, HIDDEN)
        options = {"bias": False, "return_bias": False}
        column = _load(linear.ColumnParallelLinear(HIDDEN, 64, gather_output=True, **options), up)
        row = _load(
            linear.RowParallelLinear(64, HIDDEN, input_is_parallel=False, **options), down.T
        )
        x, wide = _whole_numbers(2, 5, HIDDEN), _whole_numbers(3, 5, 64)
        same(column(x), x @ up.T)
        same(row(wide), wide @ down)
        assert calls == ["allgather", "allreduce"]


def collectives_take_any_dimension_and_layout(me):
    with worker(me) as vllm, calls_on_comms() as calls:
        for rows in 2, 0:
            everyones = _whole_numbers(0, me.world, 4, 6, rows).transpose(1, 3)
            ours, total = everyones[me.rank], everyones.sum(0)
            before, result = ours.clone(), vllm.group.all_reduce(ours)
            same(result, total)
            assert not rows or result.stride() == ours.stride()
            for dim in 0, 1, 2, -1:
                gathered = vllm.group.all_gather(ours, dim)
                same(gathered, torch.cat(list(everyones), dim))
                part = vllm.group.reduce_scatter(ours, dim)
                same(part, total.tensor_split(me.world, dim)[me.rank])
                assert gathered.is_contiguous() and part.is_contiguous()
            same(ours, before)
        assert calls == ["allreduce", *["allgather", "reduce_scatter"] * 4] * 2
        with pytest.raises(ValueError, match=r"dimension 1 of \(2, 3\) evenly among 2 ranks"):
            vllm.group.reduce_scatter(torch.ones(2, 3))


def other_dtypes_and_large_gathers_go_to_vllm(me):
    with worker(me) as vllm, calls_on_comms() as calls:
        for dtype in torch.int32, torch.float16:
            same(vllm.group.all_reduce(torch.ones(4, dtype=dtype)), torch.full([4], 2, dtype=dtype))
        half = torch.ones((1 << 18) + 1)
        same(vllm.group.all_gather(half), half.repeat(2))
        with mock.patch.object(CudaCommunicator, "reduce_scatter", return_value=half):
            assert vllm.group.reduce_scatter(half.repeat(2)) is half
        assert not calls


def one_rank_that_wants_batch_invariance_lifts_the_scatter_limit_for_all(me):
    config = configure(me)
    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT=str(me.rank)), worker(me, config) as vllm:
        assert vllm.group.device_communicator.service.takes(
            "reduce_scatter", torch.float32, 1 << 30
        )


def no_call_loads_a_kernel_that_set_up_did_not(me):
    with yali.Comm([me.device]) as comm:
        runtime = type(Internals(comm).runtime)
    loaded, load = set(), runtime.load

    def note(self, variants):
        loaded.update(variants := list(variants))
        load(self, variants)

    with mock.patch.object(runtime, "load", note), worker(me) as vllm:
        at_set_up, comm = set(loaded), vllm.group.device_communicator.comm
        for dtype in torch.bfloat16, torch.float32:
            x = torch.ones(2, HIDDEN, dtype=dtype)
            vllm.group.reduce_scatter(vllm.group.all_gather(vllm.group.all_reduce(x)))
            comm.allreduce_rmsnorm(x, x.clone(), x[0].clone())
        assert loaded == at_set_up != set()


def a_group_that_we_cannot_serve_stays_with_vllm(me):
    def check(reason, config=None):
        with worker(me, config) as vllm, calls_on_comms() as calls:
            group = vllm.group if vllm.group.world_size > 1 else get_pp_group()
            same(group.all_reduce(torch.ones(4)), torch.full([4], 2.0))
            line = f"group {group.unique_name} of ranks [0, 1] stays with vLLM: {reason}"
            assert not calls and any(each.startswith(line) for each in vllm.log) == (me.rank == 0)

    config = configure(me, tensor_parallel_size=1)
    config.parallel_config.pipeline_parallel_size = 2
    check("it is not the tensor-parallel group", config)
    with mock.patch.dict(os.environ, YALI_HOSTID=str(me.rank)):
        check("it spans 2 machines")
    with mock.patch("yali_numba.integrations.vllm.service.MAX_RANKS", 1):
        check("it has more than 1 ranks")
    config = configure(me)
    config.parallel_config.enable_dbo = True
    check("micro-batches overlap", config)
    config = configure(me)
    config.additional_config = mock.Mock()
    check("additional_config is not a dict", config)


def a_failure_is_raised_even_by_a_call_that_vllm_would_take(me):
    with worker(me) as vllm:
        with pytest.raises(yali.RankMismatch):
            vllm.group.all_reduce(torch.ones(4 + me.rank))
            vllm.group.device_communicator.comm.sync()
        with pytest.raises(yali.RankMismatch):
            vllm.group.all_gather(torch.ones(4, dtype=torch.int32))


def the_comm_has_the_groups_timeout_and_is_closed_with_it(me):
    with worker(me, configure(me, distributed_timeout_seconds=77)) as vllm:
        comm = vllm.group.device_communicator.comm
        assert Internals(comm).runtime.board.timeout == 77
    with pytest.raises(yali.CommClosed):
        comm.check()


def graphs_are_cached_apart_from_those_of_vllm_alone(me):
    config = configure(me)
    key = getattr(config, "compile_factors", None) or config.compute_hash  # By vLLM's version.
    alone = deepcopy(key())
    with mock.patch.dict(os.environ, YALI_HOSTID=str(me.rank)), worker(me, config):
        assert key() == alone
    with worker(me, config):
        assert key() != alone


def our_pass_takes_the_place_of_vllms_where_we_serve(me):
    theirs = pass_manager.AllReduceFusionPass
    with mock.patch.dict(os.environ, YALI_HOSTID=str(me.rank)), worker(me) as vllm:
        unserved = _passes(vllm.config)
        assert theirs.__name__ in unserved
        ours = ["YaliFusionPass" if name == theirs.__name__ else name for name in unserved]
        with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
            assert _passes(vllm.config) == ours
    with worker(me) as vllm:
        assert _passes(vllm.config) == ours
    assert pass_manager.AllReduceFusionPass is theirs
    for off in configure(me, passes={"fuse_allreduce_rms": False}), configure(me, level=1):
        with worker(me, off) as vllm:
            assert "YaliFusionPass" not in _passes(off) and "rmsnorm" not in "".join(vllm.log)


def a_compiled_model_is_fused_and_keeps_its_results(me):
    with worker(me) as vllm:
        model = Blocks(vllm_config=vllm.config)
        _load(model.project, _whole_numbers(0, HIDDEN, HIDDEN))
        for seed, weight in enumerate(model.norms.parameters()):
            weight.copy_(_whole_numbers(seed, HIDDEN) / 2)
        x = _whole_numbers(me.rank, 5, len(model.norms), HIDDEN // me.world)
        residual = _whole_numbers(9, 5, HIDDEN)
        with set_forward_context(None, vllm.config), torch.compiler.set_stance("force_eager"):
            wanted = model.forward(x, residual.clone())
        with set_forward_context(None, vllm.config):
            model(x, residual.clone())
            with calls_on_comms() as calls:
                results = model(x, donated := residual.clone())
            fewer = model(x[3:], residual[3:].clone())

        assert calls == ["allreduce_rmsnorm"] * 2 + ["allreduce_rmsnorm to fp8"] + ["allreduce"] * 4
        for result, unfused, of_fewer in zip(results, wanted, fewer, strict=True):
            assert result.dtype == unfused.dtype
            step = torch.finfo(result.dtype).eps
            torch.testing.assert_close(result.float(), unfused.float(), rtol=2 * step, atol=0)
            same(of_fewer.float(), result[3:].float())
        same(results[-1], wanted[-1])
        assert not donated.equal(residual), "the op got a copy, which costs a launch"


def the_compiler_neither_drops_nor_reorders_a_call(me):
    with worker(me) as vllm:
        model = Independent(vllm_config=vllm.config)
        x = _whole_numbers(me.rank, 5, HIDDEN)
        with set_forward_context(None, vllm.config), calls_on_comms() as calls:
            first, last = model(x)
        assert calls == [
            "allreduce",
            "allgather",
            "allreduce_rmsnorm",
            "reduce_scatter",
            "allreduce",
        ]
        total = sum(_whole_numbers(rank, 5, HIDDEN) for rank in range(me.world))
        same(last, 3 * total)
        same(first[:, :HIDDEN], _whole_numbers(0, 5, HIDDEN) * 2 + 1)


def _replays_in_vllms_capture(me):
    with worker(me) as vllm, calls_on_comms() as calls:
        x, graph = torch.ones(8, HIDDEN), torch.cuda.CUDAGraph()
        with vllm.group.graph_capture() as capture, torch.cuda.graph(graph, stream=capture.stream):
            y = vllm.group.reduce_scatter(vllm.group.all_gather(vllm.group.all_reduce(x), 0), 0)
        for value in 1, 3:
            x.fill_(value)
            graph.replay()
            same(y, 4 * x)
        assert calls == ["allreduce", "allgather", "reduce_scatter"]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param(0, marks=pytest.mark.gpu)]
)
def test_the_plugin_in_two_workers(device, tmp_path):
    scenarios = scenarios_in(sys.modules[__name__])
    scenarios += [] if device == "cpu" else [_replays_in_vllms_capture]
    caches = {name: str(tmp_path / name) for name in ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR")}
    env = {"YALI_VLLM": "1", **OFFLINE, **NO_NCCL, **caches}
    env |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    outcomes = launch("torchrun", 2, scenarios, tmp_path, device=device, env=env, timeout=500)
    outcomes.check()
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    line = re.search(r"(?m)^yali: group tp:0 .*", page)[0]
    assert outcomes.process.stderr.count(line) == 1, outcomes.log


@pytest.mark.slow
def test_without_the_variable_vllm_finds_the_plugin_and_keeps_its_own_platform():
    source = """
    import sys
    from vllm.platforms import resolve_current_platform_cls_qualname as chosen
    assert chosen().startswith("vllm.platforms.")
    assert "yali_numba.integrations.vllm_entry" in sys.modules
    assert not {"yali_numba.comm", "yali_numba.integrations.vllm"} & set(sys.modules)
    """
    run_python(source, **OFFLINE)
