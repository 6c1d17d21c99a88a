"""What a process group's call hands back to torch.distributed."""

import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...comm import Comm
from ...errors import CommClosed, CommTimeout, YaliError
from ...util import torch_private as private
from ...util.waiting import nap
from .observers import hide_from_dynamo
from .side_stream import SideStream

_NAP_SECONDS = 0.0002


class Work(dist.Work):
    """A call that is over, or queued on the caller's stream. `comm` is None if NCCL has it."""

    def __init__(self, comm: Comm | None, results: list[Tensor]) -> None:
        super().__init__()
        self._comm, self._results = comm, results

    @hide_from_dynamo
    def wait(self, timeout: timedelta | None = None) -> bool:
        """As with NCCL, streams wait. Only with a timeout does the host wait too."""
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise CommTimeout(f"the call did not end within {timeout.total_seconds():g} s")
                nap(_NAP_SECONDS)
        self.synchronize()
        if error := self.exception():
            raise error
        return True

    def synchronize(self) -> None:
        """The call is already on the caller's stream, so there is nothing to wait for."""

    def block_current_stream(self) -> None:
        self.synchronize()

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        try:
            if self._comm is not None:
                self._comm.check()
        except CommClosed:  # Closing waited for this call.
            pass
        except YaliError as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> Any:
        return _future_of(self._results)


def _future_of(results: list[Tensor]) -> Any:
    # A future that knows its device marks the current stream when it gets its result, and has
    # every stream that uses the result wait for that mark.
    devices: Any = list({tensor.device for tensor in results if tensor.is_cuda})
    future: Any = torch.futures.Future(devices=devices)
    future.set_result(results)
    return future


class SideWork(Work):
    """A call on the group's side stream, which is over once the event `done` is.

    It holds the call's tensors until a stream waits for it, as NCCL's does. Telling the allocator
    of the side stream at every call would keep their memory from being reused at once.
    """

    def __init__(
        self,
        comm: Comm | None,
        results: list[Tensor],
        held: Sequence[Tensor],
        side: SideStream,
        done: Any,
    ) -> None:
        dist.Work.__init__(self)
        self._comm, self._results, self._held = comm, results, held
        self._side, self._done = side, done

    def __del__(self) -> None:
        for tensor in self._held:
            if tensor.is_cuda:
                tensor.record_stream(self._side.stream)

    def synchronize(self) -> None:
        self._side.wait(self._done)
        self._held = ()

    def is_completed(self) -> bool:
        return bool(self._done.query())

    def get_future(self) -> Any:
        # `torch.cuda.stream` alone would make a context on the current GPU as it goes back to it.
        with torch.cuda.device(self._side.index), torch.cuda.stream(self._side.stream):
            return _future_of(self._results)


@private.overrides
class Joined(Work):
    """Several works as one. `finish` runs once after them, on the first thread to see them done."""

    def __init__(
        self, works: list[Any], results: list[Tensor], finish: Callable[[], None] | None = None
    ) -> None:
        dist.Work.__init__(self)
        self._works, self._results, self._finish = works, results, finish
        self._lock = threading.RLock()

    def _finish_once(self) -> None:
        with self._lock:
            finish, self._finish = self._finish, None
            if finish is not None:
                # The call may have been made in inference mode, and this thread need not be in it.
                inference = any(tensor.is_inference() for tensor in self._results)
                with torch.inference_mode(inference or torch.is_inference_mode_enabled()):
                    finish()

    @hide_from_dynamo
    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self._works:
            if not (work.wait(timeout) if timeout else work.wait()):
                return False
        self._finish_once()
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if not all(work.is_completed() for work in self._works):
            return False
        self._finish_once()
        return True

    def is_success(self) -> bool:
        return all(work.is_success() for work in self._works)

    def exception(self) -> Any:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def source_rank(self) -> int:
        return int(private.source_rank_of(self._works[0]))

    def get_future(self) -> Any:
        futures = [work.get_future() for work in self._works]

        def finish(_: Any) -> list[Tensor]:
            for future in futures:
                future.wait()  # Raises its error, if any.
            self._finish_once()
            return self._results

        if any(tensor.is_cuda for tensor in self._results):  # Streams wait for those, not hosts.
            return _future_of(finish(None))
        return torch.futures.collect_all(futures).then(finish)
