"""Setting vLLM's compiler up for graphs that call a Comm."""

import math

import torch
from torch import fx
from vllm.config import VllmConfig

from ..._version import __version__
from ..serving import op  # noqa: F401 - a cached graph is loaded with no pass to import it
from ..serving.gains import Gains
from ..torch.effects import keep_in_order

# vLLM keys its cache of compiled graphs on additional_config. A graph made without us would bypass
# us, and one made with us needs a Comm and holds the sizes that were fused.
_KEY = "yali_numba"


def prepare_compiler(config: VllmConfig) -> None:
    """Have it neither drop nor reorder any of these calls, on whichever rank.

    They are not given an effect, as our own ops are: vLLM's patterns would no longer match them.
    """
    ops = torch.ops.vllm.all_reduce, torch.ops.vllm.all_gather, torch.ops.vllm.reduce_scatter
    for each in *ops, torch.ops.yali.served_rmsnorm:
        fx.node.has_side_effect(each)
        fx.node.has_side_effect(each.default)
        keep_in_order(each.default)
    # This pass moves a step down to its first user, past any other.
    config.compilation_config.inductor_compile_config["reorder_for_locality"] = False
    config.additional_config[_KEY] = __version__


def compile_apart(config: VllmConfig, fused: Gains) -> None:
    """Give the batches that we fuse graphs of their own, so that the rest have vLLM's graphs."""
    compilation, model = config.compilation_config, config.model_config
    row_bytes = model.get_hidden_size() * model.dtype.itemsize
    edges = {int(edge) // row_bytes for each in fused.won() for edge in each if edge != math.inf}
    if theirs := compilation.compile_ranges_endpoints:
        ours = {tokens for tokens in edges if 0 < tokens < max(theirs)}
        compilation.compile_ranges_endpoints = sorted(ours | set(theirs))
    config.additional_config[_KEY] = f"{__version__} {fused.won()}"
