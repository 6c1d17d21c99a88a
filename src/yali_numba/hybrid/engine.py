"""A whole group at work: this machine's engine, and NCCL for what that does not do."""

import atexit
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..arrays import CPU, Buffer
from ..caller import Caller
from ..dispatch.overrides import from_arguments
from ..dispatch.plan import NCCL, Plan, nccl_plan
from ..dispatch.table import Message
from ..dtypes import Dtype, check_reducible
from ..engine import Engine, program_crashed
from ..errors import CommClosed, YaliError
from ..group.base import Group, agree, together
from ..group.join import Carrier, Membership
from ..kernels.variant import REDUCING
from ..log import logger
from ..runtime import Launch, Launcher
from ..startup import Options, check_timeout, shared_settings
from .library import Library, Team, TeamCall
from .routes import Routes
from .whole_group import WholeGroup

# NCCL's watchdog keeps the engine's runtime in use, so these stay open until they are closed.
_connected: list["Hybrid"] = []


@atexit.register
def _close_all() -> None:
    """Runs before the engines' own hook, which would wait for NCCL without a deadline."""
    for hybrid in list(_connected):
        if program_crashed():
            hybrid.abort()
        hybrid.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_connected.clear)


class Hybrid(Caller):
    def __init__(
        self, carrier: Carrier | None, members: Membership, devices: Sequence[Any], options: Options
    ) -> None:
        """Collective. If any rank fails, all raise, and nothing stays allocated or open."""
        hosts, group = members
        self._carrier, self._timeout = carrier, check_timeout(options.timeout)
        self._here = next(host for host in hosts if carrier is None or carrier.rank in host)
        self._spans = len(hosts) > 1
        self._everyone: Group = group
        self._whole = Team("whole", tuple(range(sum(map(len, hosts)))))
        self._library: Library | None = None
        self._failure_seen = False
        self._lock = threading.RLock()

        with ExitStack() as undo:

            def start_engine() -> None:
                with self.group_numbers():
                    self.engine: Engine = Engine(group, devices, options)
                undo.callback(self.engine.close)

            if carrier is not None and self._spans:
                self._everyone = WholeGroup(carrier, self._timeout)
                together(self._everyone, "engines", start_engine)
                agree(self._everyone, "routes", self._settings(options))
            else:
                start_engine()
            ranks = tuple(self._here[place] for place in group.ranks)
            super().__init__(ranks, len(self._whole.members), self.engine.runtime)
            self._routes = Routes(self.engine.chooser, hosts, len(self._here))
            if self._spans or self.engine.chooser.names_nccl:
                self._connect()
            undo.pop_all()

    @property
    def uses_nccl(self) -> bool:
        return self._library is not None

    def _settings(self, options: Options) -> dict[str, str]:
        """What machines must share. Each may have its own transport, and its own default table."""
        chooser = self.engine.chooser
        chosen = options.tuning is not None or os.environ.get("YALI_TUNING") or chooser.names_nccl
        table = chooser.table if chosen else None
        return shared_settings(self.engine.runtime.devices[0], table, chooser.variables)

    @property
    def _rail(self) -> Team:
        """This rank and its counterparts on the other machines."""
        place = self.engine.ranks[0]
        return Team("rail", tuple(host[place] for host in self._routes.hosts))

    def _connect(self) -> Library:
        """Collective, the first time."""
        if self._library is None:
            runtime: Any = self.runtime
            # Imported here, so that each needs only its own libraries.
            if CPU in runtime.devices:
                from .stand_in import StandIn

                self._library = StandIn(self._everyone, self._carrier, self._timeout)
            else:
                from .nccl import Nccl

                teams = [self._whole, self._rail] if self._routes.has_stages else [self._whole]
                self._library = Nccl(self._everyone, teams, runtime, self._timeout)
                _connected.append(self)
        return self._library

    @contextmanager
    def group_numbers(self) -> Iterator[None]:
        """The engine counts ranks from 0 on each machine; users know their numbers in the group."""

        def renumber(match: re.Match[str]) -> str:
            place = int(match[1])
            return f"rank {self._here[place]}" if place < len(self._here) else match[0]

        try:
            yield
        except (TypeError, ValueError, YaliError) as error:
            if self._spans:
                error.args = (re.sub(r"\brank (\d+)", renumber, str(error)),)
            raise

    def call(
        self, collective: str, send: Any, recv: Any, op: Any, root: Any, stream: Any, plan: Any
    ) -> None:
        """As `Engine.call`, with ranks and roots numbered in the whole group."""
        runtime = self.runtime
        with self._lock:  # Another thread's call must not come between the stages of this one.
            if runtime.board.alarmed:
                self.check()
            self.engine.check_open()
            launcher, sends, recvs = self._resolve(collective, send, recv, op, root, plan)
            launcher(sends, recvs, stream)
            if runtime.synchronous or runtime.board.alarmed:
                self.check()

    def _plan_for_op(self, plan: Plan, op: str | None) -> Plan:
        if op == "avg" and self._spans and plan.kernel != NCCL:
            # Dividing at each stage would round, or truncate, twice.
            return nccl_plan("avg divides once, by the whole group's size")
        return plan

    def _prepare(self, launch: Launch) -> Launcher:
        runtime, message = self.runtime, launch.message
        if launch.plan.kernel == NCCL:
            call = TeamCall(self._whole, message.collective, launch.op, launch.root)
            return partial(self._connect().run, call)
        if not self._spans:
            return runtime.prepare(launch)
        scatter = launch._replace(message=self._routes.stage("reduce_scatter", message))
        gather = launch._replace(message=self._routes.stage("allgather", message), op=None)
        runtime.load([scatter, gather])
        between, whole = (
            partial(self._connect().run, TeamCall(team, "allreduce", launch.op, 0))
            for team in (self._rail, self._whole)
        )
        stages = runtime.prepare(scatter), between, runtime.prepare(gather), whole
        return partial(self._in_stages, *stages)

    def _in_stages(
        self,
        scatter: Launcher,
        between: Launcher,
        gather: Launcher,
        whole: Launcher,
        sends: Sequence[Buffer],
        recvs: Sequence[Buffer],
        stream: Any,
    ) -> None:
        """Every stage works in the rank's own share of `recv`, so no scratch memory is needed."""
        (send,), (recv,) = sends, recvs
        # Later stages send from `recv`, but belong on the same stream as the first.
        recv = replace(recv, current_stream=lambda _: send.current_stream(send))
        body = self._routes.staged_bytes(send.nbytes)
        size = body // len(self._here)
        share = _part(recv, self.engine.ranks[0] * size, size)
        scatter(_part(send, 0, body), share, stream)
        try:
            self.check()  # On "cpu" a failed stage is known at once, and goes no further.
            between(share, share, stream)
            self.check()
            gather(share, _part(recv, 0, body), stream)
            if rest := send.nbytes - body:
                whole(_part(send, body, rest), _part(recv, body, rest), stream)
        except BaseException:
            self.abort()  # The call is half made.
            raise

    def plan(self, message: Message, **overrides: object) -> Plan:
        self.engine.check_open()
        if message.collective in REDUCING:
            check_reducible(message.dtype)
        return self._routes.plan(message, from_arguments(**overrides))

    def warmup(self, collectives: Iterable[str], dtypes: list[Dtype], ops: list[str]) -> None:
        self.check()
        if self._spans:
            staged = self._routes.has_stages and "allreduce" in collectives
            collectives = ("reduce_scatter", "allgather") if staged else ()
            ops = [op for op in ops if op != "avg"]
        self.engine.warmup(collectives, dtypes, ops)

    def check(self) -> None:
        self.engine.check_open()
        if self._library is not None and (failure := self._library.failure) is not None:
            self._failure_seen = True
            raise type(failure)(*failure.args)
        if self.runtime.board.alarmed:
            self._failure_seen = True
            with self.group_numbers():
                self.engine.check()

    def sync(self) -> None:
        if self._library is not None:
            self.engine.check_open()
            self._library.wait()
            self.check()
        with self.group_numbers():
            self.engine.sync()

    def abort(self) -> None:
        self.engine.abort()  # NCCL's watchdog watches the same alarm.

    def close(self) -> None:
        try:
            if self._library is not None:
                self._library.close()
                self._report_unseen_failure(self._library)
        finally:
            with suppress(ValueError):
                _connected.remove(self)
            self._forget_calls()
            self.engine.close()

    def _report_unseen_failure(self, library: Library) -> None:
        """In place of the engine, which knows neither NCCL's failures nor the group's numbers."""
        board, seen = self.runtime.board, self._failure_seen
        try:
            self.check()
        except CommClosed:
            pass
        except YaliError as error:
            if not seen and (library.failure or not board.aborted_here):
                logger.warning("a Comm was closed with a failure that nobody saw: %s", error)
            with suppress(YaliError):
                self.engine.check()


def _part(buffer: Buffer, offset: int, nbytes: int) -> list[Buffer]:
    return [replace(buffer, address=buffer.address + offset, nbytes=nbytes)]
