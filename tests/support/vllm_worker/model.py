"""A model of vLLM's layers and no attention, which vLLM compiles as it does its own."""

import torch
from torch import nn
from vllm.compilation.decorators import support_torch_compile
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

from .groups import HIDDEN


@support_torch_compile
class Blocks(nn.Module):
    """Each block takes its own input, so that one's rounding does not grow in the next."""

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.norms = nn.ModuleDict(
            {
                "llama": RMSNorm(HIDDEN, eps=0.25),
                "gemma": GemmaRMSNorm(HIDDEN),
                "fp8": RMSNorm(HIDDEN),
                "fp8_per_token": RMSNorm(HIDDEN),
                "no_residual": GemmaRMSNorm(HIDDEN),
                "sum_used_again": RMSNorm(HIDDEN),
                "no_weight": RMSNorm(HIDDEN, has_weight=False),
                "wider_weight": RMSNorm(HIDDEN, dtype=torch.float32),
                "part_of_the_row": RMSNorm(HIDDEN, var_hidden_size=HIDDEN // 2),
            }
        )
        self.project = RowParallelLinear(HIDDEN, HIDDEN, bias=False, return_bias=False)
        self.quantize = QuantFP8(static=True, group_shape=GroupShape.PER_TENSOR)
        self.quantize_rows = QuantFP8(static=False, group_shape=GroupShape.PER_TOKEN)
        self.register_buffer("scale", torch.tensor([0.01], dtype=torch.float32))

    def forward(self, x: torch.Tensor, residual: torch.Tensor):
        results = []
        for index, (name, norm) in enumerate(self.norms.items()):
            total = self.project(x[:, index])
            if name == "sum_used_again":
                results.append(2 * total)
            if name == "no_residual":
                results += [2 * total, norm(total)]
                continue
            out, residual = norm(total, residual)
            if name == "fp8_per_token":
                results += self.quantize_rows(out)
            else:
                results.append(self.quantize(out, self.scale)[0] if name == "fp8" else out)
        return *results, residual


@support_torch_compile
class OddUses(nn.Module):
    """Sums that go to no norm, to nothing at all, and to a norm and then to something else."""

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.project = RowParallelLinear(HIDDEN, HIDDEN, bias=False, return_bias=False)
        self.norm = GemmaRMSNorm(HIDDEN)

    def forward(self, x: torch.Tensor, residual: torch.Tensor):
        self.project(x)
        joined = torch.cat([self.project(x * 2), residual])
        twice = self.project(-x)
        added = residual + self.project(x).view(-1, HIDDEN)
        normed = self.norm(added)
        again = self.project(x * 3)
        return joined, twice, added, normed, self.norm(again, residual)[1], again, self.project(x)


@support_torch_compile
class Independent(nn.Module):
    """No call needs another's result, two results are never used, and the rest only at the end."""

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.norm = RMSNorm(HIDDEN)

    def forward(self, x: torch.Tensor):
        group = get_tp_group()
        group.all_reduce(x + 1)
        gathered = group.all_gather(x * 2)
        normed, _ = self.norm(group.all_reduce(x - 1), x * 5)
        group.reduce_scatter(x + 2)
        last = group.all_reduce(x * 3) + normed.isnan()
        return gathered + 1, last
