"""The op by which the graphs that a server compiles and caches reach the fused norm."""

from typing import Any

import torch
from torch import Tensor

from ...errors import CommClosed
from .service import SERVICES, new_results


@torch.library.custom_op("yali::served_rmsnorm", mutates_args=())
def served_rmsnorm(
    send: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    group: str,
    weight_bias: float,
    scale: Tensor | None,
    per_token: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """What `Service.norm` gives, and then the scales of the rows: none unless `per_token`."""
    if (service := SERVICES.get(group)) is None:
        raise CommClosed(f"this graph needs a Comm for the group {group}, which has none here")
    of_rows = _new_scales(send, per_token)
    scales = scale, of_rows if per_token else None
    return *service.norm(send, residual, weight, eps, weight_bias, *scales), of_rows


@served_rmsnorm.register_fake
def _trace(send: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, scale, per_token = arguments
    return *new_results(send, is_fp8=per_token or scale is not None), _new_scales(send, per_token)


def _new_scales(send: Tensor, per_token: bool) -> Tensor:
    return send.new_empty((*send.shape[:-1], 1) if per_token else 0, dtype=torch.float32)
