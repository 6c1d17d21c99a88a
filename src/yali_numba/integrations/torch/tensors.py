"""Giving a Comm, gloo and NCCL the plain, contiguous tensors that they need."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch

from .operations import BROADCAST, Call


def dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_contiguous() else tensor.detach().contiguous()


def copy_back(tensors: Sequence[torch.Tensor], copies: Sequence[torch.Tensor]) -> None:
    for tensor, copy in zip(tensors, copies, strict=True):
        if copy is not tensor:
            tensor.detach().copy_(copy)


def with_dense_tensors(call: Call, rank: int) -> tuple[Call, Callable[[], None] | None]:
    """The call on contiguous tensors and, if any is a copy, what brings the results back.

    gloo takes a strided view for a contiguous tensor, and so overwrites what lies between.
    """
    for tensor in call.tensors:
        if not tensor.is_contiguous():
            break
    else:
        return call, None
    copied = call.with_tensors(dense)
    # The root's tensor may be an expanded one, which cannot be written.
    if call.operation is BROADCAST and call.opts.rootRank == rank:
        return copied, None
    return copied, partial(copy_back, call.outputs, copied.outputs)


@cache
def _has_own_data(kind: type) -> bool:
    """False for a class like DTensor or FakeTensor, which only torch's dispatcher can serve."""
    return getattr(kind, "__torch_dispatch__", None) is torch.Tensor.__torch_dispatch__


def are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    for tensor in tensors:
        is_wrapper = type(tensor) is not torch.Tensor and not _has_own_data(type(tensor))
        if is_wrapper or tensor.layout is not torch.strided:
            return False
    return True


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside a functional collective's result, once that is ready; or else the same."""
    wait = getattr(tensor, "trigger_wait", None)
    return tensor if wait is None else wait()
