"""Calls on CPU tensors: gloo makes them, and we add what it lacks.

That is: strided views, copies of any dtype and shape, and `avg`. A call that needs none of these
goes to gloo untouched.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import operations
from .on_comm import has_equal_parts
from .operations import Call, c10d
from .tensors import with_dense_tensors
from .work import Joined

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_GLOO_DTYPES = {*_FLOATS, torch.int8, torch.uint8, torch.int32, torch.int64}


def run(gloo: Any, call: Call) -> Any:
    """`gloo` is a plain process group that has gloo for the CPU."""
    return _WAYS.get(call.operation, _make)(gloo, call)


def _make(gloo: Any, call: Call, *, as_bytes: bool = False) -> Any:
    dense, copy_back = with_dense_tensors(call, gloo.rank())
    if as_bytes:
        dense = dense.with_tensors(_bytes_of)
    work = dense.make_on(gloo)
    return work if dense is call else Joined([work], call.outputs, copy_back)


def _bytes_of(tensor: Tensor) -> Tensor:
    # Not view(-1): that may keep the stride of a single element, which no other dtype can view.
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _broadcast(gloo: Any, call: Call) -> Any:
    return _make(gloo, call, as_bytes=call.outputs[0].dtype not in _GLOO_DTYPES)


def _allgather_to_list(gloo: Any, call: Call) -> Any:
    first = call.tensors[0]
    fits = first.dtype in _GLOO_DTYPES and all(each.shape == first.shape for each in call.tensors)
    return _make(gloo, call, as_bytes=not fits and has_equal_parts(call))


def _allgather(gloo: Any, call: Call) -> Any:
    pairs = _pairs(call, call.outputs, call.inputs, gloo.size())
    works = [
        _make(gloo, Call(operations.ALLGATHER_SINGLE, pair, call.opts), as_bytes=True)
        for pair in pairs
        if pair[0].numel()
    ]
    return Joined(works, call.outputs)


def _pairs(
    call: Call, wholes: list[Tensor], parts: list[Tensor], world: int
) -> list[tuple[Tensor, Tensor]]:
    pairs = list(zip(wholes, parts, strict=True))
    for whole, part in pairs:
        if whole.numel() != world * part.numel() or whole.dtype != part.dtype:
            raise ValueError(
                f"{call.operation.name} among {world} ranks, with parts of {part.numel()} "
                f"{part.dtype} elements, needs {world * part.numel()} of them in the whole "
                f"tensor, which has {whole.numel()} {whole.dtype}"
            )
    return pairs


def _allreduce(gloo: Any, call: Call) -> Any:
    tensors = call.outputs
    if call.operation is operations.ALLREDUCE and len(tensors) > 1:  # gloo reduces them together.
        return _make(gloo, call)
    if call.op != "avg" and len({tensor.dtype for tensor in tensors}) == 1:
        return _make(gloo, call)
    return Joined([_reduce(gloo, call, each, each, slice(None)) for each in tensors], tensors)


def _reduce_scatter(gloo: Any, call: Call) -> Any:
    """An all-reduce and a slice, like gloo's own, but with the future that DDP's hooks need."""
    wholes, rank = call.inputs, gloo.rank()
    if call.operation is operations.REDUCE_SCATTER:
        if not has_equal_parts(call):
            return _make(gloo, call)
        wholes = [torch.cat([part.detach().reshape(-1) for part in wholes])]
    works = [
        _reduce(gloo, call, whole, part, slice(rank * part.numel(), (rank + 1) * part.numel()))
        for whole, part in _pairs(call, wholes, call.outputs, gloo.size())
    ]
    return Joined(works, call.outputs)


def _reduce(gloo: Any, call: Call, send: Tensor, recv: Tensor, wanted: slice) -> Joined:
    """Reduce all ranks' `send`, and put the `wanted` elements in `recv`."""
    averages, opts = call.op == "avg" and send.dtype in _GLOO_DTYPES, c10d.AllreduceOptions()
    opts.reduceOp = c10d.ReduceOp.SUM if averages else call.opts.reduceOp
    opts.timeout = call.opts.timeout
    # A sum of float16 may overflow where the average does not.
    dtype = torch.float32 if averages and send.dtype is torch.float16 else send.dtype
    values = send.detach().to(dtype, copy=send is not recv).contiguous().view(-1)
    world, result = gloo.size(), values[wanted]

    def finish() -> None:
        if averages:
            result.div_(world, rounding_mode=None if dtype.is_floating_point else "trunc")
        recv.detach().copy_(result.view(recv.shape))

    return Joined([gloo.allreduce([values], opts)], [recv], finish)


_WAYS: dict[operations.Operation, Callable[[Any, Call], Any]] = {
    operations.ALLREDUCE: _allreduce,
    operations.ALLREDUCE_COALESCED: _allreduce,
    operations.BROADCAST: _broadcast,
    operations.ALLGATHER: _allgather_to_list,
    operations.ALLGATHER_SINGLE: _allgather,
    operations.ALLGATHER_COALESCED: _allgather,
    operations.REDUCE_SCATTER: _reduce_scatter,
    operations.REDUCE_SCATTER_SINGLE: _reduce_scatter,
    operations.REDUCE_SCATTER_COALESCED: _reduce_scatter,
}
