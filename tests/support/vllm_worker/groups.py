"""Setting vLLM's groups up as its worker does."""

import json
import logging
from contextlib import ExitStack, contextmanager
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import torch
from vllm import ModelRegistry, distributed
from vllm.config import (
    CompilationConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.utils.torch_utils import set_default_torch_dtype

HIDDEN = 32
_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": HIDDEN}

# Given by name alone, it would be inspected in a new process, which has no extension modules.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)


def configure(me, *, level=2, mode=None, passes=None, tokens=64, **parallel):
    folder = me.folder / f"model{me.rank}"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_LLAMA))
    parallel = {"tensor_parallel_size": me.world, **parallel}
    return VllmConfig(
        model_config=ModelConfig(str(folder), dtype="bfloat16", skip_tokenizer_init=True),
        parallel_config=ParallelConfig(
            distributed_executor_backend="external_launcher", **parallel
        ),
        compilation_config=CompilationConfig(
            mode=mode, cudagraph_mode="NONE", pass_config=passes or {}, custom_ops=["none"]
        ),
        scheduler_config=SchedulerConfig.default_factory(
            max_num_batched_tokens=tokens, max_num_seqs=4, max_model_len=64
        ),
        optimization_level=level,
    )


@contextmanager
def worker(me, config=None):
    """Yields the `config`, the tensor-parallel `group` and the `log` of our plugin."""
    config, log = config or configure(me), BufferingHandler(100)
    with ExitStack() as stack:
        logging.getLogger("yali_numba").addHandler(log)
        stack.callback(logging.getLogger("yali_numba").removeHandler, log)
        stack.enter_context(set_current_vllm_config(config))
        # Its own kernels and NCCL refuse ranks that share a GPU, so gloo takes what vLLM keeps.
        distributed.set_custom_all_reduce(False)
        distributed.init_distributed_environment(me.world, me.rank, local_rank=0, backend="gloo")
        sizes = config.parallel_config
        stack.callback(distributed.destroy_model_parallel)
        distributed.initialize_model_parallel(
            sizes.tensor_parallel_size, sizes.pipeline_parallel_size
        )
        lines = [record.getMessage() for record in log.buffer]
        stack.enter_context(set_default_torch_dtype(torch.bfloat16))
        stack.enter_context(torch.device(me.device))
        stack.enter_context(torch.inference_mode())
        yield SimpleNamespace(config=config, group=distributed.get_tp_group(), log=lines)
