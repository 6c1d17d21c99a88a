"""Finding all-reduce, residual add and RMSNorm in vLLM's graphs, and making them one call.

It applies to every number of tokens. With a limit, a row's bits would depend on the batch.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from vllm.compilation.passes.vllm_inductor_pass import VllmInductorPass

from ...protocol.layout import MAX_HIDDEN
from ...util.torch_private import CallFunction, KeywordArg, Match
from .op import COMMS

aten, FP8 = torch.ops.aten, torch.float8_e4m3fn


def _cast(source: Any, dtype: torch.dtype) -> CallFunction:
    return CallFunction(torch.ops.prims.convert_element_type.default, source, dtype)


def _divided_into_fp8(wide: Any, scale: Any) -> CallFunction:
    scaled = CallFunction(aten.mul.Tensor, wide, CallFunction(aten.reciprocal.default, scale))
    floored = CallFunction(aten.clamp_min.default, scaled, torch.finfo(FP8).min)
    return _cast(CallFunction(aten.clamp_max.default, floored, torch.finfo(FP8).max), FP8)


# A node inside a pattern matches only if nothing else uses it.
_NORM_OF_SUM = CallFunction(
    torch.ops.vllm_ir.fused_add_rms_norm.default,
    CallFunction(torch.ops.vllm.all_reduce.default, KeywordArg("send"), KeywordArg("group")),
    *map(KeywordArg, ("residual", "weight", "eps")),
)
_BIASED = CallFunction(
    aten.add.Tensor, _cast(KeywordArg("weight"), torch.float32), KeywordArg("weight_bias")
)
_QUANTIZED = _divided_into_fp8(_cast(KeywordArg("norm"), torch.float32), KeywordArg("scale"))


class _Arguments(NamedTuple):
    """Those of our op, in its order."""

    send: fx.Node
    residual: fx.Node
    weight: fx.Node
    eps: float
    group: str
    weight_bias: float = 0.0
    scale: fx.Node | None = None


class YaliFusionPass(VllmInductorPass):
    def __call__(self, graph: fx.Graph) -> None:
        quantized = {
            found["norm"]: (node, found["scale"])
            for node in graph.nodes
            if (found := _match(_QUANTIZED, node)) and _is_static_scale(found["scale"])
        }
        replaced = []
        for node in list(graph.nodes):
            if arguments := self._arguments(node):
                replaced.append(node.args[0])
                _fuse(node, arguments, quantized)
        graph.eliminate_dead_code()  # It leaves every all-reduce, used or not.
        for all_reduce in replaced:
            graph.erase_node(all_reduce)

    def _arguments(self, node: fx.Node) -> _Arguments | None:
        """None unless the node is a norm of a sum, and one that the op would accept."""
        found = _match(_NORM_OF_SUM, node)
        if not found or found["group"] not in COMMS or found["weight"] is None:
            return None
        biased = _match(_BIASED, found["weight"])
        if biased and isinstance(biased["weight_bias"], float):
            found |= biased
        send, residual, weight = (found[name].meta["val"] for name in _Arguments._fields[:3])
        fits = (
            send.dtype == residual.dtype == weight.dtype
            and send.dtype in (self.model_dtype, torch.float32)  # The ones that are warmed up.
            and send.shape == residual.shape
            and weight.shape == send.shape[-1:]
            and weight.numel() <= MAX_HIDDEN
            and residual.is_contiguous()
            and found["eps"] > 0
        )
        return _Arguments(**found) if fits else None


def _match(pattern: CallFunction, node: fx.Node) -> dict[str, Any]:
    match = pattern.match(node)
    return match.kwargs if isinstance(match, Match) else {}


def _is_static_scale(node: fx.Node) -> bool:
    """One float32 that is an input of the graph, and so exists before the norm runs."""
    scale: Tensor = node.meta["val"]
    lone = scale.numel() == 1 and scale.dim() <= 1
    return node.op == "placeholder" and lone and scale.dtype == torch.float32


def _fuse(
    norm: fx.Node, arguments: _Arguments, quantized: dict[fx.Node, tuple[fx.Node, fx.Node]]
) -> None:
    results = {user.args[1]: user for user in norm.users}
    old_out, old_residual = results.get(0), results.get(1)
    if old_out in quantized and len(old_out.users) == 1:
        old_out, scale = quantized[old_out]
        arguments = arguments._replace(scale=scale)

    # The op writes its residual. vLLM drops this copy wherever the original may be overwritten.
    residual = _insert(norm, aten.clone.default, arguments.residual)
    fused = torch.ops.yali.vllm_allreduce_rmsnorm.default
    out = _insert(norm, fused, *arguments._replace(residual=residual))
    for old, new in (old_out, out), (old_residual, residual):
        if old is not None:
            old.replace_all_uses_with(new)


def _insert(before: fx.Node, target: Any, *arguments: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments)
    node.meta["val"] = target(*fx.map_arg(arguments, lambda given: given.meta["val"]))
    return node
