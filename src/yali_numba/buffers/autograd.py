"""Telling torch's autograd of the tensors that a call writes, which it cannot see for itself.

Their versions go up, so a backward pass that saved one raises. And where a gradient could flow
through the call, its results get a history that raises if one does. A call that is never
differentiated, such as that of a loss for the log, goes on working.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from ..collectives import Collective
from ..util import torch_private as private


def has_history(tensor: Any) -> bool:
    """Whether autograd computed it. Writing a leaf only sets its value, as an optimiser does."""
    base = private.base_of(tensor)
    return bool(base.requires_grad and not base.is_leaf)


class Autograd:
    """For a Comm of a process that has imported torch."""

    def __init__(self, ranks: Sequence[int], *, refuses_gradients: bool = True) -> None:
        self._torch: Any = sys.modules["torch"]
        self._ranks, self._refuses_gradients = ranks, refuses_gradients
        self.bump_versions: Callable[[Sequence[Any]], None] = private.increment_version

    def after_call(self, spec: Collective, given: Sequence[Any], root: int) -> bool:
        """Returns True if no tensor needs a gradient, so a repeat need only bump the versions."""
        written, sources, tensor_type = [], [], self._torch.Tensor
        for array, argument in zip(spec.arrays, given):  # noqa: B905 - strict= costs 0.2 us
            index = 0
            for one in argument if isinstance(argument, (list, tuple)) else (argument,):
                if isinstance(one, tensor_type):
                    if spec.writes(array, self._ranks[index], root):
                        written.append(one)
                    if one.requires_grad and self._refuses_gradients:
                        sources.append(one)
                index += 1  # noqa: SIM113 - and so does enumerate
        self.bump_versions(written)
        if sources and self._torch.is_grad_enabled():
            _refuse_gradients(spec.name, written, sources)
        return not sources


def _refuse_gradients(collective: str, written: Sequence[Any], sources: Sequence[Any]) -> None:
    # Whole arrays, since torch refuses to give some views a history once their base is written.
    bases = {id(base): base for base in map(private.base_of, written)}
    sources = list(map(private.base_of, sources))
    for base in bases.values():
        if not (base.is_floating_point() or base.is_complex()) or base.is_inference():
            continue
        # One refusal is enough. More would keep the graph of every step for as long as the tensor.
        is_refused = hasattr(base.grad_fn, "yali_collective")
        if not is_refused and (has_history(base) or not base.requires_grad):
            _refusal().apply(collective, base, *sources)


@cache
def _refusal() -> Any:
    class WrittenByYali(sys.modules["torch"].autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, collective: str, written: Any, *sources: Any) -> Any:
            ctx.yali_collective = collective
            ctx.mark_dirty(written)
            return written

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> None:
            raise RuntimeError(
                f"Comm.{ctx.yali_collective} wrote a tensor on the way to this gradient, and has "
                "no gradient itself; use the ops in yali_numba.torch, which have one, or make the "
                "call under torch.no_grad(), on detached tensors or in an autograd.Function"
            )

    return WrittenByYali
