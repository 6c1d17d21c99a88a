"""PREMUL_SUM as a multiplication and then a sum. On bfloat16, torch's NCCL multiplies by 0."""

import torch
from torch import Tensor

from .operations import REDUCE, Call, c10d

PREMUL_SUM = "premul_sum"


def as_plain_sum(call: Call, rank: int) -> Call:
    """Multiplies now, on the current stream. Any other call comes back as it is."""
    if not call.operation.reduces or call.op != PREMUL_SUM:
        return call
    _, factor = call.opts.reduceOp.__getstate__()
    if isinstance(factor, Tensor):
        factor = factor.detach().reshape(())
        if factor.is_cuda:  # The caller may drop it before an asynchronous call has read it.
            factor.record_stream(torch.cuda.current_stream(factor.device))
    for tensor in call.inputs:
        if not tensor.is_floating_point():
            raise TypeError(f"PREMUL_SUM takes tensors of floats, and not of {tensor.dtype}")
    opts = call.operation.options()
    for name in "rootRank", "rootTensor", "timeout", "asyncOp", "config":
        if hasattr(opts, name):
            setattr(opts, name, getattr(call.opts, name))
    opts.reduceOp = c10d.ReduceOp.SUM
    if call.inputs is call.outputs and not (call.operation is REDUCE and rank != opts.rootRank):
        for tensor in call.outputs:
            tensor.detach().mul_(factor)
        return Call(call.operation, call.arguments, opts)
    # These inputs are only read, so they are multiplied into copies.
    scaled = call.with_tensors(lambda each: each.detach() * factor, len(call.operation.depths) - 1)
    return Call(call.operation, scaled.arguments, opts)
