"""Showing a call to autograd, modes and the profiler, though it skips torch's dispatcher."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ...util import torch_private as private
from .operations import Call, c10d

Function = TypeVar("Function", bound=Callable[..., Any])
_KEYS = private.TorchDispatchModeKey

count_modes: Callable[[], int] = private.len_torch_dispatch_stack
is_profiling: Callable[[], bool] = private.profiler_enabled


def is_watched(call: Call) -> bool:
    """Autograd watches too: it has no gradient for these ops, and warns if one is asked of it."""
    if count_modes():
        return True
    for tensor in call.tensors:
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def profiled(call: Call) -> Any:
    """A context that the profiler shows, with the inputs' shapes."""
    name = f"yali:{call.operation.name.lstrip('_')}"
    return private.RecordFunctionFast(name, call.inputs)


class _Server(private.WithoutDynamo, private.TorchDispatchMode):  # type: ignore[misc]
    """The last mode that an op passes. It makes the call, in place of torch's own backends."""

    def __init__(self, serve: Callable[[], Any]) -> None:
        super().__init__()
        self._serve = serve
        self.works: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "c10d":  # A mode above us is computing something of its own.
            return op(*args, **kwargs or {})
        self.works.append(self._serve())
        work = (self.works[-1] or c10d.Work()).boxed()
        return (args[0], work) if len(private.schema_of(op).returns) == 2 else work


def through_modes(call: Call, plain: Any, serve: Callable[[Call], Any]) -> Any:
    """Have autograd and modes, such as CommDebugMode, see the op that `plain` would run.

    The route stays what it is without them, since other ranks may have no such mode.
    """
    if any(map(private.get_dispatch_mode, (_KEYS.FAKE, _KEYS.PROXY, _KEYS.FUNCTIONAL))):
        return call.make_on(plain)  # It is being traced, by modes that would come after ours.
    server = _Server(lambda: serve(call))
    _put_under_modes([server])
    try:
        work = call.make_on(plain)
    finally:
        _put_under_modes([], replacing=1)
    return server.works[-1] if server.works else work


def _put_under_modes(lowest: list[Any], replacing: int = 0) -> None:
    modes = [private.pop_torch_dispatch_stack(None) for _ in range(count_modes())][::-1]
    for mode in lowest + modes[replacing:]:
        private.push_on_torch_dispatch_stack(mode)


def hide_from_dynamo(function: Function) -> Function:
    """After a graph break, torch.compile would go on to compile this and all that it calls.

    `torch.compiler.disable` would import the compiler, and cost microseconds at every call.
    """
    skip = private.FrameAction.SKIP
    private.set_code_exec_strategy(function.__code__, private.FrameExecStrategy(skip, skip))
    return function
