"""Finding an all-reduce and the norm of its result in vLLM's graphs, and making them one call."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from vllm.compilation.passes.inductor_pass import get_pass_context
from vllm.compilation.passes.vllm_inductor_pass import VllmInductorPass

from ...util.torch_private import CallFunction, KeywordArg
from ..serving.service import NORM, SERVICES
from .fp8 import Quantiser, cast, match, quantisers

aten, ir = torch.ops.aten, torch.ops.vllm_ir
_BIASED = CallFunction(
    aten.add.Tensor, cast(KeywordArg("weight"), torch.float32), KeywordArg("weight_bias")
)
# Kernels of vLLM's that its own pass puts in the same launch as the norm, and ours cannot.
_FUSED_BY_THEM = "static_scaled_fp8_quant", "scaled_fp4_quant"


class _Arguments(NamedTuple):
    """Those of our op, in its order."""

    send: fx.Node
    residual: fx.Node | None
    weight: fx.Node
    eps: float
    group: str
    weight_bias: float = 0.0
    scale: fx.Node | None = None
    per_token: bool = False


class YaliFusionPass(VllmInductorPass):
    def __init__(self, their_class: Any, config: Any) -> None:
        super().__init__(config)
        self.theirs = their_class and their_class(config)

    def uuid(self) -> str:
        fused = {
            name: each.gains[NORM].won() for name, each in SERVICES.items() if NORM in each.gains
        }
        return str(self.hash_source(self, quantisers, str(fused)))

    def __call__(self, graph: fx.Graph) -> None:
        tokens = get_pass_context().compile_range
        they_fuse = self.theirs and self.theirs.is_applicable_for_range(tokens)
        found, replaced = quantisers(graph), []
        for norm in list(graph.nodes):
            arguments = _arguments(norm)
            if arguments is None or not _wins(arguments, tokens):
                continue
            total: Any = norm.args[0]
            if arguments.residual is None:
                # The sum may have users ahead of the norm, so the call stays where it is.
                place, out, residual = total, norm, total
            else:
                results = {user.args[1]: user for user in norm.users}
                place, out, residual = norm, results.get(0), results.get(1)
            if they_fuse and out and any(map(_is_fused_by_them, out.users)):
                continue
            _fuse(place, arguments, out, residual, found.get(out))
            replaced.append(total)
        graph.eliminate_dead_code()  # It leaves every all-reduce, used or not.
        for total in replaced:
            graph.erase_node(total)


def _arguments(norm: fx.Node) -> _Arguments | None:
    """None unless the node is a norm of a sum, and one that the op would accept."""
    given = _given(norm)
    if norm.target is ir.rms_norm.default:
        given.insert(1, None)
    elif norm.target is not ir.fused_add_rms_norm.default:
        return None
    total, residual, weight, eps, *part_of_the_row = given
    if total.target is not torch.ops.vllm.all_reduce.default or any(part_of_the_row) or not weight:
        return None
    send, group = _given(total)
    biased = match(_BIASED, weight)
    if not isinstance(biased.get("weight_bias"), float):
        biased = {"weight": weight}
    found = _Arguments(send, residual, eps=eps, group=group, **biased)
    # With a residual, the sum is not among our results. With none, the call cannot move down.
    is_sole_use = len(total.users) == 1 and residual is not total
    is_in_reach = is_sole_use if residual else found.weight.op == "placeholder"
    given_to_op: Any = fx.map_arg(found[:4], lambda node: node.meta["val"])
    service = SERVICES.get(group)
    return found if is_in_reach and service and service.can_norm(*given_to_op) else None


def _given(node: fx.Node) -> list[Any]:
    return [*node.args, *node.kwargs.values()]


def _wins(arguments: _Arguments, tokens: Any) -> bool:
    row_bytes = int(arguments.weight.meta["val"].nbytes)
    gains = SERVICES[arguments.group].gains[NORM]
    return gains.cover(tokens.start * row_bytes, tokens.end * row_bytes)


def _is_fused_by_them(node: fx.Node) -> bool:
    """A kernel that writes its arguments is the first argument of the node that calls it."""
    return any(name in str((node.target, node.args[:1])) for name in _FUSED_BY_THEM)


def _fuse(
    place: fx.Node,
    arguments: _Arguments,
    out: fx.Node | None,
    residual: fx.Node | None,
    quantiser: Quantiser | None,
) -> None:
    olds = [out, residual]
    if quantiser:
        arguments = arguments._replace(scale=quantiser.scale, per_token=quantiser.scale is None)
        olds = [quantiser.out, residual, quantiser.token_scales]
    fused = _insert(place, torch.ops.yali.served_rmsnorm.default, *arguments)
    for index, old in enumerate(olds):
        if old is None:
            continue
        new = _insert(place, operator.getitem, fused, index)
        if new.meta["val"].dim() != old.meta["val"].dim():  # The quantiser read it flattened.
            new = _insert(place, aten.reshape.default, new, [-1, int(old.meta["val"].shape[-1])])
        old.replace_all_uses_with(new)


def _insert(before: fx.Node, target: Any, *arguments: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments)
    node.meta["val"] = target(*fx.map_arg(arguments, lambda given: given.meta["val"]))
    return node
