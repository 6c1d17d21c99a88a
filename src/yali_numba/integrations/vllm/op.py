"""The ops by which the graphs that vLLM compiles and caches reach a Comm."""

import weakref
from typing import Any

import torch
from torch import Tensor, fx

from ...comm import Comm
from ...errors import CommClosed
from ..torch.effects import keep_in_order

# By vLLM's name for the group, which its own ops hold too. It caches graphs by rank and by layout.
COMMS: "weakref.WeakValueDictionary[str, Comm]" = weakref.WeakValueDictionary()


@torch.library.custom_op("yali::vllm_allreduce_rmsnorm", mutates_args=("residual",))
def _allreduce_rmsnorm(
    send: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    group: str,
    weight_bias: float,
    scale: Tensor | None,
) -> Tensor:
    """A new tensor with the norm, which is fp8 if there is a scale."""
    if (comm := COMMS.get(group)) is None:
        raise CommClosed(f"this graph needs a Comm for vLLM's group {group}, which has none here")
    arrays = send.contiguous(), residual, weight.contiguous(), _new_out(send, scale)
    comm.allreduce_rmsnorm(*arrays, eps=eps, weight_bias=weight_bias, scale=scale)
    return arrays[-1]


def _new_out(send: Tensor, scale: Tensor | None) -> Tensor:
    return send.new_empty(send.shape, dtype=send.dtype if scale is None else torch.float8_e4m3fn)


_allreduce_rmsnorm.register_fake(lambda *arguments: _new_out(arguments[0], arguments[-1]))


def keep_collectives(compilation_config: Any) -> None:
    """Have the compiler neither drop nor reorder any of these calls, on whichever rank.

    They are not given an effect, as our own ops are: vLLM's patterns would no longer match them.
    """
    ops = torch.ops.vllm.all_reduce, torch.ops.vllm.all_gather, torch.ops.vllm.reduce_scatter
    for op in *ops, torch.ops.yali.vllm_allreduce_rmsnorm:
        fx.node.has_side_effect(op)
        fx.node.has_side_effect(op.default)
        keep_in_order(op.default)
    # This pass moves a step down to its first user, past any other.
    compilation_config.inductor_compile_config["reorder_for_locality"] = False
