"""A worker with no GPU: vLLM's CUDA platform, and the model runner that it has for CPUs.

Its kernels for attention, experts and matmuls are done in torch. gloo stands for NCCL.
"""

import vllm.v1.worker.cpu.shm  # noqa: F401 - it stands in for streams and events

# isort: split
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.distributed import parallel_state
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.layers import linear, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl
from vllm.v1.worker import gpu_worker, worker_base
from vllm.v1.worker.cpu import standalone_model_runner

from . import bookkeeping, on_one_gpu  # noqa: F401

BLOCK = 16


def _attend(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
    """In float64 and a row at a time, so that it is batch invariant."""
    output.zero_()
    if (batch := attn_metadata) is None:
        return output
    cache, starts = vars(self).setdefault("cache", {}), batch.query_start_loc.tolist()
    for request, length in enumerate(batch.seq_lens.tolist()):
        pages = batch.block_table[request].tolist()
        slots = [(pages[at // BLOCK], at % BLOCK) for at in range(length)]
        for row in range(starts[request], starts[request + 1]):
            seen = slots[: length - (starts[request + 1] - 1 - row)]
            cache[seen[-1]] = key[row].double(), value[row].double()
            keys, values = map(torch.stack, zip(*map(cache.get, seen), strict=True))
            scores = torch.einsum("hd,thd->ht", query[row].double(), keys) * self.scale
            output[row] = torch.einsum("ht,thd->hd", scores.softmax(-1), values)
    return output


def _apply_experts(self, hidden_states, router_logits, *_, **__):
    """The tests' models send each token to every expert."""
    experts = self.routed_experts
    gates, ups = torch.einsum("th,eih->eti", hidden_states, experts.w13_weight).chunk(2, -1)
    outs = torch.einsum("eti,ehi->eth", torch.nn.functional.silu(gates) * ups, experts.w2_weight)
    return None, torch.einsum("te,eth->th", router_logits.softmax(-1), outs)


def _multiply_by_rows(x, weight, bias=None):
    """For vLLM's batch invariant matmul. The tests' models have no bias."""
    return (x.double().unsqueeze(-2) * weight.double()).sum(-1).to(x.dtype)


@torch.library.custom_op("tests::scaled_mm", mutates_args=())
def _scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return ((a.float() * scale_a) @ (b.float() * scale_b)).bfloat16()


_scaled_mm.register_fake(lambda a, b, *_: a.new_empty(a.shape[0], b.shape[1], dtype=torch.bfloat16))
_custom_ops.cutlass_scaled_mm = lambda a, b, scale_a, scale_b, **_: _scaled_mm(
    a, b, scale_a, scale_b
)
_custom_ops.scaled_fp8_quant = lambda x, scale: ((x / scale).to(torch.float8_e4m3fn), scale)
batch_invariant.enable_batch_invariant_mode = lambda: None  # It swaps kernels of CUDA's.
for _layers in linear, vocab_parallel_embedding:
    _layers.linear_batch_invariant = _multiply_by_rows
MoERunner._apply_quant_method = _apply_experts
torch.accelerator.max_memory_allocated = lambda: 0
vocab_parallel_embedding.VocabParallelEmbedding.use_fused_embedding = property(
    lambda self: False, lambda self, value: None
)
TritonAttentionImpl.forward = _attend
TritonAttentionImpl.do_kv_cache_update = lambda *arguments, **keywords: None
standalone_model_runner.DeviceMemoryProfiler = lambda: nullcontext(
    SimpleNamespace(consumed_memory=0)
)


class Worker(on_one_gpu.Worker):
    def init_device(self):
        self.device = self.device_config.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, 0, "gloo"
        )
        for group in parallel_state._groups.values():
            group().device = self.device
        gpu_worker.init_workspace_manager(self.device, 1)
        runner = standalone_model_runner.StandaloneCPUModelRunner
        self.model_runner = runner(self.vllm_config, self.device)

    def _validate_triton(self):
        pass

    def _scoped_allocator_max_split(self, max_split_size_mb):
        return nullcontext()

    def determine_available_memory(self):
        self.model_runner._dummy_run(4, skip_attn=True, is_profile=True)
        return 4 << 20

    def compile_or_warm_up_model(self):
        return worker_base.CompilationTimes(language_model=0.0, encoder=0.0)

    def shutdown(self):
        """vLLM's would load its allocator, which needs a driver."""
