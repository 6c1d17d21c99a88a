"""Telling that a call's torch tensors would be read as an earlier call's were.

Tensors come bare or in lists. Keys are nested tuples, which are quicker to build than long ones.
"""

import sys
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any
from weakref import ref

from .arrays import ABSENT, Buffer

_fields = attrgetter("nbytes", "dtype", "requires_grad")


def listed(arguments: Sequence[Any]) -> list[Sequence[Any]]:
    return [given if type(given) is list else (given,) for given in arguments]


def tensor_key(arguments: Sequence[Any]) -> Hashable:
    """All that reading these tensors depends on. Other arrays raise."""
    key: Hashable = None
    last = None
    for given in arguments:
        if given is last or given is None:  # in place, or left out
            key = key, given is None, None
            continue
        last = given
        tensors = given if type(given) is list else (given,)
        key = key, len(tensors)
        for one in tensors:
            readable = one.is_contiguous() and not one.is_neg()
            key = key, one.data_ptr(), _fields(one), one.get_device(), readable
    return key


def follow_from_key(arguments: Sequence[Any], buffers: Sequence[Buffer]) -> bool:
    """Whether any tensors with the same `tensor_key` would be read as these buffers."""
    torch = sys.modules.get("torch")
    # A complex tensor may be lazily conjugated, which its key does not show.
    if torch is None or any("complex" in buffer.dtype.name for buffer in buffers):
        return False
    # A functional collective's result must be waited for, and its key shows no address.
    if any(hasattr(one, "trigger_wait") for given in listed(arguments) for one in given):
        return False
    return all(one is ABSENT or torch.Tensor in type(one.array).__mro__ for one in buffers)


class SameTensors:
    """Knows these very tensors again, over this very memory, and keeps neither alive.

    That takes fewer questions to torch than `tensor_key` does, and they are most of a call's cost.
    """

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._key: Hashable = None
        # Once one is gone, another object may have its id, or another allocation its address.
        self._gone: list[Any] = []
        self._watchers = [
            ref(watched, self._gone.append)
            for given in listed(arguments)
            for one in given
            if one is not None
            for watched in (one, one.untyped_storage())
        ]
        self.are(arguments)

    def are(self, arguments: Sequence[Any]) -> bool:
        """By which objects these are, and what torch's in-place operations can change of them."""
        key: Hashable = None
        last = None
        try:
            for given in arguments:
                if given is last or given is None:  # in place, or left out
                    key = key, given is None
                elif type(last := given) is list:
                    for one in given:
                        key = key, id(one), one.data_ptr(), _fields(one), one.is_contiguous()
                    key = (key,)
                else:
                    key = key, id(given), given.data_ptr(), _fields(given), given.is_contiguous()
        except (AttributeError, RuntimeError, TypeError):
            return False
        if self._key is None:
            self._key = key
        return key == self._key and not self._gone
