"""What we do as a worker loads its model: time the groups, and reach the norms."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial, wraps
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from vllm import distributed
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig, set_current_vllm_config

from ..serving.contest import Rival, choose_sizes, variables
from ..serving.service import ALLGATHER, ALLREDUCE, NORM, REDUCE_SCATTER, SERVICES, before_step
from . import names
from .graphs import compile_apart
from .uncompiled import fuse_in_helper, fuse_in_layers


@cache
def install_hooks() -> None:
    _wrap(names.LOAD_MODEL, _load_model)
    _wrap(names.STEP, before_step)
    for helper, weight_bias in names.HELPERS.items():
        _wrap(helper, partial(fuse_in_helper, weight_bias))


def _wrap(target: str, around: Callable[..., Any]) -> None:
    """`around` gets the original first. Modules that have imported it by name are changed too."""
    original = resolve_name(target)

    @wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return around(original, *arguments, **keywords)

    owner, _, name = target.replace(":", ".").rpartition(".")
    modules = [module for each, module in list(sys.modules.items()) if each.startswith("vllm.")]
    for holder in resolve_name(owner), *modules:
        if getattr(holder, "__dict__", {}).get(name) is original:
            setattr(holder, name, wrapper)


def _load_model(original: Callable[..., Any], worker: Any, **keywords: Any) -> Any:
    """By now every group exists, the GPU is still empty, and nothing has been compiled."""
    config = worker.vllm_config
    with set_current_vllm_config(config):
        time_groups(config)
    result = original(worker, **keywords)
    if config.compilation_config.mode == CompilationMode.NONE:
        fuse_in_layers(worker.get_model())
    return result


def time_groups(config: VllmConfig) -> None:
    groups = [distributed.get_tp_group(), distributed.get_dp_group()]
    groups += [distributed.get_ep_group()] if config.model_config.is_moe else []
    for group in groups:
        if service := SERVICES.get(group.unique_name):
            choose_sizes(service, _rival(group, config))
            if NORM in service.gains:
                compile_apart(config, service.gains[NORM])


def _rival(group: Any, config: VllmConfig) -> Rival:
    parallel, model = config.parallel_config, config.model_config
    has_graphs = config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    # The other groups carry the batches of all replicas together.
    batches = 1 if group is distributed.get_tp_group() else parallel.data_parallel_size
    return Rival(
        calls={
            ALLREDUCE: group.all_reduce,
            ALLGATHER: partial(group.all_gather, dim=0),
            REDUCE_SCATTER: partial(group.reduce_scatter, dim=0),
            NORM: partial(_their_norm, group),
        },
        # Outside its captures, vLLM's kernel copies its input first.
        capturing=group.graph_capture if has_graphs else nullcontext,
        hidden=model.get_hidden_size(),
        most_tokens=config.scheduler_config.max_num_batched_tokens * batches,
        quantised=model.quantization is not None,
        settings={
            "version": names.VLLM.version,
            "options": [has_graphs, parallel.disable_custom_all_reduce],
            "variables": variables("VLLM_ALLREDUCE_", "VLLM_FLASHINFER_", "VLLM_USE_NCCL_"),
        },
    )


def _their_norm(group: Any, send: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    if resolve_name(names.HAS_FLASHINFER_PATH)(send, group.world_size)[0]:
        norm = SimpleNamespace(weight=weight, variance_epsilon=eps)
        resolve_name(names.GEMMA_HELPER)(send, residual, norm)
    else:  # Not the layer, which outside a compiled graph may be many of torch's kernels.
        resolve_name(names.NORM_KERNEL)(group.all_reduce(send), residual, weight, eps)
