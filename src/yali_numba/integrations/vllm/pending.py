"""The result of an all-reduce that has not been made yet, perhaps with a residual added."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

_RESHAPES = Tensor.view, Tensor.reshape
_ADDS = Tensor.add, Tensor.__add__, Tensor.__radd__, torch.add


class PendingSum(Tensor):
    """Any other use through torch computes it, and turns this very object into the plain result.

    Until then it has no elements, so code that goes around torch finds no numbers to misread.
    """

    send: Tensor
    residual: Tensor | None
    compute: Callable[[], Tensor]

    @classmethod
    def of(cls, send: Tensor, residual: Tensor | None, compute: Callable[[], Tensor]) -> Tensor:
        pending = send.new_empty(0)
        vars(pending).update(send=send, residual=residual, compute=compute)
        pending.__class__ = cls
        return pending

    def become(self, value: Tensor) -> None:
        vars(self).clear()
        self.__class__ = Tensor  # type: ignore[assignment]
        self.set_(value)  # type: ignore[call-overload]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Experts' blocks end by giving the sum the shape that it has.
        if function in _RESHAPES and isinstance(ours := args[0], cls) and not kwargs:
            if _are_alike(function(ours.send, *args[1:]), ours.send):
                return ours
        # The models of Transformers add the residual themselves, ahead of the norm.
        elif function in _ADDS and len(args) == 2 and not kwargs:
            ours, other = args if isinstance(args[0], cls) else args[::-1]
            if ours.residual is None and type(other) is Tensor and _are_alike(other, ours.send):
                return cls.of(ours.send, other, lambda: _settle(ours) + other)
        settle_all(args, kwargs)
        return function(*args, **kwargs or {})


def _are_alike(one: Tensor, other: Tensor) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype)


def settle_all(*values: Any) -> None:
    """Compute every pending sum among these, and in their tuples, lists and dicts."""
    fx.node.map_aggregate(values, _settle)


def _settle(value: Any) -> Any:
    if isinstance(value, PendingSum):
        value.become(value.compute())
    return value
