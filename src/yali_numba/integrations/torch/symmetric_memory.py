"""Refusing torch's symmetric memory on our groups, where it would crash the process.

Its rendezvous takes the group's store from C++, and torch gives a group written in Python none.
"""

from contextlib import suppress
from functools import cache, partial
from typing import Any

from ...util import torch_private as private


@cache
def refuse(group_type: type) -> None:
    """Wraps the two functions of torch that take a group's name."""
    for name in "rendezvous", "empty_strided_p2p":
        checked = partial(_unless_ours, group_type, getattr(private.SymmetricMemory, name))
        setattr(private.SymmetricMemory, name, staticmethod(checked))


def _unless_ours(group_type: type, function: Any, *given: Any, **keywords: Any) -> Any:
    for name in (each for each in (*given, *keywords.values()) if isinstance(each, str)):
        group = None
        with suppress(RuntimeError):  # torch says itself that there is no such group.
            group = private.resolve_process_group(name)
        if isinstance(group, group_type):
            raise RuntimeError(
                'symmetric memory does not work on a group of the "yali" backend; give it one from '
                'dist.new_group(backend="nccl"), or use yali_numba.torch.mem_pool'
            )
    return function(*given, **keywords)
