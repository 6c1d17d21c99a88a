"""Which of a process group's calls our kernels take, and how each becomes calls of a Comm.

The choice rests only on what all ranks share: operation, dtype, op and sizes.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...comm import Comm
from ...protocol.dtypes import as_dtype, takes
from . import operations
from .operations import Call
from .premultiplied import PREMUL_SUM
from .tensors import dense

Body = Callable[[Comm, Call, Any], None]


def body_for(call: Call, op: str | None) -> Body | None:
    """What makes this call on a Comm, if our kernels take it."""
    body, fits = _BODIES.get(call.operation, (None, None))
    if fits is None or not fits(call):
        return None
    if call.operation.reduces:
        for tensor in call.outputs:
            if not _can_reduce(tensor.dtype, op):
                return None
    return body


@cache
def _can_reduce(dtype: torch.dtype, op: str | None) -> bool:
    if op == PREMUL_SUM:
        return dtype.is_floating_point and _can_reduce(dtype, "sum")
    return takes(as_dtype(dtype), op)


def _one_each(call: Call) -> bool:
    return len(call.outputs) == 1


def _in_pairs(call: Call) -> bool:
    return len(call.outputs) == len(call.inputs)


def _has_no_splits(call: Call) -> bool:
    """Split sizes that are equal on this rank need not be so on the others."""
    return not any(map(len, call.arguments[2:]))


def has_equal_parts(call: Call) -> bool:
    """For a call between one tensor and a list with a part for each rank."""
    if not len(call.arguments[0]) == len(call.arguments[1]) == 1:
        return False
    return len({(each.numel(), each.dtype, each.device) for each in call.tensors}) == 1


def _each(
    method: Callable[..., Any], sends: Sequence[Tensor], recvs: Sequence[Tensor], **options: Any
) -> None:
    for send, recv in zip(sends, recvs):  # noqa: B905 - strict= costs 0.2 us
        copy = dense(recv)
        method(copy if send is recv else dense(send), copy, **options)
        if copy is not recv:
            recv.detach().copy_(copy)


def _allreduce(comm: Comm, call: Call, op: str) -> None:
    for tensor in call.outputs:
        if tensor.is_contiguous():
            comm.allreduce(tensor, op=op)
        else:
            _each(comm.allreduce, [tensor], [tensor], op=op)


def _broadcast(comm: Comm, call: Call, op: None) -> None:
    (tensor,), root = call.outputs, call.opts.rootRank
    copy = comm.broadcast(dense(tensor), root=root)
    if copy is not tensor and root != comm.rank:
        tensor.detach().copy_(copy)


def _allgather(comm: Comm, call: Call, op: None) -> None:
    _each(comm.allgather, call.inputs, call.outputs)


def _allgather_to_list(comm: Comm, call: Call, op: None) -> None:
    (send,) = call.inputs
    joined = send.new_empty((len(call.outputs), send.numel()))
    comm.allgather(dense(send), joined)
    for output, part in zip(call.outputs, joined, strict=True):
        output.detach().copy_(part.view(output.shape))


def _alltoall(comm: Comm, call: Call, op: None) -> None:
    (send,), (recv,) = call.inputs, call.outputs
    if not all(each.dim() and len(each) % comm.world_size == 0 for each in (send, recv)):
        raise ValueError(
            f"{comm.world_size} ranks cannot share the first dimensions of {tuple(send.shape)} and "
            f"{tuple(recv.shape)} evenly; give all_to_all_single the split sizes"
        )
    overlaps = abs(send.data_ptr() - recv.data_ptr()) < send.nbytes
    _each(comm.alltoall, [send.detach().clone() if overlaps else send], [recv])


def _reduce_scatter(comm: Comm, call: Call, op: str) -> None:
    _each(comm.reduce_scatter, call.inputs, call.outputs, op=op)


def _reduce_scatter_from_list(comm: Comm, call: Call, op: str) -> None:
    joined = torch.cat([part.detach().reshape(-1) for part in call.inputs])
    _each(comm.reduce_scatter, [joined], call.outputs, op=op)


_BODIES: dict[operations.Operation, tuple[Body, Callable[[Call], bool]]] = {
    operations.ALLREDUCE: (_allreduce, _one_each),
    operations.ALLREDUCE_COALESCED: (_allreduce, _in_pairs),
    operations.BROADCAST: (_broadcast, _one_each),
    operations.ALLGATHER: (_allgather_to_list, has_equal_parts),
    operations.ALLGATHER_SINGLE: (_allgather, _in_pairs),
    operations.ALLGATHER_COALESCED: (_allgather, _in_pairs),
    operations.ALLTOALL_SINGLE: (_alltoall, _has_no_splits),
    operations.REDUCE_SCATTER: (_reduce_scatter_from_list, has_equal_parts),
    operations.REDUCE_SCATTER_SINGLE: (_reduce_scatter, _in_pairs),
    operations.REDUCE_SCATTER_COALESCED: (_reduce_scatter, _in_pairs),
}
