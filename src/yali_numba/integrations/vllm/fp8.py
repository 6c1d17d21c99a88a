"""Finding where vLLM's graphs turn a tensor into fp8, in the two ways that our kernels can."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from ...util.torch_private import CallFunction, KeywordArg, Match

aten, FP8 = torch.ops.aten, torch.float8_e4m3fn
_LIMITS = torch.finfo(FP8)


class Quantiser(NamedTuple):
    """It has one of the two scales."""

    out: fx.Node
    scale: fx.Node | None
    token_scales: fx.Node | None


def cast(source: Any, dtype: torch.dtype) -> CallFunction:
    return CallFunction(torch.ops.prims.convert_element_type.default, source, dtype)


def match(pattern: CallFunction, node: fx.Node) -> dict[str, Any]:
    """A node inside a pattern matches only if nothing else uses it."""
    found = pattern.match(node)
    return found.kwargs if isinstance(found, Match) else {}


def _divided_into_fp8(wide: Any, scale: Any) -> CallFunction:
    scaled = CallFunction(aten.mul.Tensor, wide, CallFunction(aten.reciprocal.default, scale))
    floored = CallFunction(aten.clamp_min.default, scaled, _LIMITS.min)
    return cast(CallFunction(aten.clamp_max.default, floored, _LIMITS.max), FP8)


def _scale_from(largest: Any) -> CallFunction:
    wide = cast(CallFunction(aten.unsqueeze.default, largest, -1), torch.float32)
    scale = CallFunction(aten.div.Tensor, wide, _LIMITS.max)
    return CallFunction(aten.clamp_min.default, scale, KeywordArg("floor"))


_QUANTISED = _divided_into_fp8(cast(KeywordArg("rows"), torch.float32), KeywordArg("scale"))
_FLATTENED = CallFunction(
    [aten.view.default, aten.reshape.default], KeywordArg("source"), KeywordArg("shape")
)
_MAGNITUDES = CallFunction(aten.abs.default, KeywordArg("rows"))
_PER_TOKEN = (  # The second is that of vLLM 0.26.
    _scale_from(CallFunction(aten.amax.default, _MAGNITUDES, [-1])),
    _scale_from(CallFunction(operator.getitem, CallFunction(aten.max.dim, _MAGNITUDES, -1), 0)),
)


def quantisers(graph: fx.Graph) -> dict[fx.Node | None, Quantiser]:
    """By the tensor that each reads. Only those are given whose tensor nothing else uses."""
    found: dict[fx.Node | None, Quantiser] = {}
    for node in graph.nodes:
        if not (parts := match(_QUANTISED, node)):
            continue
        rows, scale = parts["rows"], parts["scale"]
        if _is_static(scale) and len(rows.users) == 1:
            found[rows] = Quantiser(node, scale, None)
        elif len(rows.users) == 2 and any(
            match(each, scale).get("rows") is rows for each in _PER_TOKEN
        ):
            found[rows] = Quantiser(node, None, scale)
    # The models of Transformers have a batch dimension, which a linear layer drops first.
    sources = {match(_FLATTENED, rows).get("source"): rows for rows in found if rows}
    return found | {one: found[rows] for one, rows in sources.items() if _has_same_rows(one, rows)}


def _has_same_rows(source: fx.Node | None, flattened: fx.Node) -> bool:
    if source is None or len(source.users) > 1:
        return False
    before, after = source.meta["val"], flattened.meta["val"]
    return bool(after.dim() == 2 and after.shape[1] == before.shape[-1])


def _is_static(scale: fx.Node) -> bool:
    """One float32 that is an input of the graph, and so exists before the norm runs."""
    value = scale.meta["val"]
    lone = value.dim() <= 1 and value.numel() == 1
    return scale.op == "placeholder" and lone and value.dtype == torch.float32
