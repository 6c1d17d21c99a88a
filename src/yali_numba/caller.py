"""From a call's arguments to something that launches it, remembering what need not be redone."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

from .arguments import check_buffers, read_arrays
from .arrays import Buffer, tensor_facts, told_by_their_facts
from .dispatch.plan import Plan
from .dispatch.table import Message
from .dtypes import Dtype, check_op
from .kernels.variant import REDUCING
from .log import logger, switched_on
from .runtime import Launch, Launcher, Runtime

MOST_REMEMBERED = 4096

Resolved = tuple[Launcher, Sequence[Buffer], Sequence[Buffer]]


class Caller(ABC):
    def __init__(self, ranks: tuple[int, ...], world: int, runtime: Runtime) -> None:
        self.ranks, self.world, self.runtime = ranks, world, runtime
        self._launchers: dict[Hashable, Launcher] = {}
        # Checking four tensors takes as long as launching twice, and most programs repeat their
        # calls. The checks depend on nothing but the key. Whether peers can address an array does,
        # so that is still asked at every launch.
        self._checked: dict[Hashable, Resolved] = {}
        # A call is remembered the second time, since keeping every one would busy the collector.
        self._seen_once: dict[Hashable, None] = {}
        self._logged: set[Hashable] | None = set() if switched_on("YALI_DEBUG") else None

    @abstractmethod
    def plan(self, message: Message, **overrides: object) -> Plan: ...

    @abstractmethod
    def _prepare(self, launch: Launch) -> Launcher: ...

    def _resolve(
        self, collective: str, send: Any, recv: Any, op: Any, root: Any, plan: Any
    ) -> Resolved:
        """Raises for any bad argument but the stream. `recv` is `send` itself when in place."""
        facts: Hashable
        try:
            facts = (collective, op, root, plan, recv is send, tensor_facts(send, recv))
            if resolved := self._checked.get(facts):
                return resolved
        except (AttributeError, RuntimeError, TypeError):
            facts = None

        ranks, runtime = self.ranks, self.runtime
        sends = read_arrays("array" if collective == "broadcast" else "send", send, ranks, runtime)
        recvs = sends if recv is send else read_arrays("recv", recv, ranks, runtime)
        check_buffers(collective, sends, recvs, ranks, self.world, root)
        key = (collective, sends[0].dtype, sends[0].nbytes, recvs[0].nbytes, op, root, plan)
        try:
            launcher = self._launchers[key]
        except (KeyError, TypeError):
            launcher = None
        if launcher is None:
            launcher = self._prepare(self.launch_for(*key))
            _remember(self._launchers, key, launcher)

        if facts is not None and self._comes_again(facts) and told_by_their_facts(sends + recvs):
            for buffer in sends + recvs:
                buffer.array = None  # Remembering a tensor must not keep it alive.
            _remember(self._checked, facts, (launcher, sends, recvs))
        return launcher, sends, recvs

    def _comes_again(self, facts: Hashable) -> bool:
        mark = hash(facts)
        if mark in self._seen_once:
            return True
        _remember(self._seen_once, mark, None)
        return False

    def launch_for(
        self,
        collective: str,
        dtype: Dtype,
        send_bytes: int,
        recv_bytes: int,
        op: Any,
        root: Any,
        plan: Any,
    ) -> Launch:
        if collective in REDUCING:
            check_op(op)
        if not 0 <= root < self.world:
            raise ValueError(f"root is {root}, but the ranks are 0 to {self.world - 1}")
        if plan is not None and not isinstance(plan, Plan):
            raise TypeError(f"plan must come from comm.plan(...), not be a {type(plan).__name__}")
        message = Message(collective, dtype, max(send_bytes, recv_bytes), self.world)
        # A plan may come from another message or Comm, so see that it fits this one.
        settings = ("kernel", "lanes", "ctas_per_lane", "slot_bytes") if plan else ()
        plan = self.plan(message, **{name: getattr(plan, name) or None for name in settings})
        launch = Launch(message, op, root, self._plan_for_op(plan, op))
        if self._logged is not None and (collective, dtype, launch.plan) not in self._logged:
            self._logged.add((collective, dtype, launch.plan))
            who = f"rank {', '.join(map(str, self.ranks))} of {self.world}"
            logger.info(
                "%s, transport %s: %s: %s", who, self.runtime.transport, launch, launch.plan
            )
        return launch

    def _plan_for_op(self, plan: Plan, op: str | None) -> Plan:
        return plan

    def _forget_calls(self) -> None:
        self._launchers.clear()
        self._checked.clear()


def _remember(memory: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(memory) >= MOST_REMEMBERED:
        memory.clear()
    memory[key] = value
