"""Launching a call through NCCL: whole, or between machines with our kernels on either side."""

import threading
from dataclasses import replace
from functools import partial
from typing import Any

from ..buffers.arrays import CPU, Arrays, Buffer
from ..dispatch.plan import NCCL
from ..dispatch.routes import Routes
from ..group.join import Membership
from ..group.lifelines import Lifelines
from ..runtime.base import Runtime
from ..runtime.launch import Launch, Launcher
from .library import Library, Team, TeamCall
from .norm import SumThenNorm


class NcclRoute:
    """It connects when it is first needed, which every rank finds at the same call."""

    def __init__(self, members: Membership, routes: Routes, runtime: Runtime) -> None:
        self._members, self._routes, self._runtime = members, routes, runtime
        self._lifelines = members.lifelines or Lifelines()
        self._local_rank = members.group.local_ranks[0]
        self._whole = Team("whole", members.everyone.members)
        self._library: Library | None = None
        self._lock = threading.RLock()  # Another thread's call must not come between two stages.

    @property
    def _rail(self) -> Team:
        """This rank and its counterparts on the other machines."""
        return Team("rail", tuple(host[self._local_rank] for host in self._members.hosts))

    def connect(self) -> Library:
        """Collective, the first time."""
        runtime: Any = self._runtime
        with self._lock:
            # Imported here, so that each needs only its own libraries.
            if self._library is None and CPU in runtime.devices:
                from .stand_in import StandIn

                self._library = StandIn(self._members, runtime.board)
            elif self._library is None:
                from .gpu import Nccl

                teams = [self._whole, self._rail] if self._routes.has_stages else [self._whole]
                self._library = Nccl(self._members.everyone, teams, runtime)
            return self._library

    def prepare(self, launch: Launch) -> Launcher:
        return partial(self._make_call, self._stages_of(launch))

    def _make_call(self, launcher: Launcher, arrays: Arrays, stream: Any) -> None:
        with self._lock:
            self._lifelines.count_calls(1)
            try:
                launcher(arrays, stream)
            except (TypeError, ValueError):  # A refused call counts as not made.
                self._lifelines.count_calls(-1)
                raise

    def _stages_of(self, launch: Launch) -> Launcher:
        runtime, message = self._runtime, launch.message
        call = TeamCall(self._whole, message.spec, launch.op, launch.root)
        whole = partial(self._run, self.connect(), call)
        if message.spec.epilogues:
            return SumThenNorm(launch, whole, runtime)
        if launch.plan.kernel == NCCL:
            return whole
        scatter, gather = (launch._replace(message=stage) for stage in self._routes.stages(message))
        gather = gather._replace(
            op=None, plan=self._routes.gather_plan(gather.message, launch.plan)
        )
        runtime.load([scatter.variant, gather.variant])
        between = partial(self._run, self.connect(), call._replace(team=self._rail))
        stages = runtime.prepare(scatter), between, runtime.prepare(gather), whole
        return partial(self._run_stages, *stages)

    def _run(self, library: Library, call: TeamCall, arrays: Arrays, stream: Any) -> None:
        self._runtime.board.check()  # On "cpu" a failed stage is known at once.
        library.run(call, arrays[0], arrays[1], stream)
        self._runtime.board.check()

    def _run_stages(
        self,
        scatter: Launcher,
        between: Launcher,
        gather: Launcher,
        whole: Launcher,
        arrays: Arrays,
        stream: Any,
    ) -> None:
        """Every stage works in the rank's own share of `recv`, so no scratch memory is needed."""
        (send,), (recv,) = arrays
        # Later stages send from `recv`, but belong on the same stream as the first.
        recv = replace(recv, current_stream=lambda _: send.current_stream(send))
        body = self._routes.staged_bytes(send.nbytes)
        size = body // self._routes.per_host
        share = _part(recv, self._local_rank * size, size)
        scatter((_part(send, 0, body), share), stream)
        try:
            between((share, share), stream)
            gather((share, _part(recv, 0, body)), stream)
            if rest := send.nbytes - body:
                whole((_part(send, body, rest), _part(recv, body, rest)), stream)
        except BaseException:
            self._runtime.board.abort()  # The call is half made.
            raise

    def wait(self) -> None:
        """With a deadline, which the runtime's own wait for NCCL's kernels would lack."""
        if self._library is not None:
            self._library.wait()
            self._runtime.board.check()

    def close(self) -> None:
        if self._library is not None:
            self._library.close()


def _part(buffer: Buffer, offset: int, nbytes: int) -> list[Buffer]:
    return [replace(buffer, address=buffer.address + offset, nbytes=nbytes)]
