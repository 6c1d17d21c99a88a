"""Which way a call goes: our kernels, NCCL, or both in stages. All ranks decide alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..dispatch.chooser import Chooser
from ..dispatch.overrides import Override
from ..dispatch.plan import NCCL, Plan, nccl_plan
from ..dispatch.table import Message
from ..kernels.layout import VECTOR


@dataclass(frozen=True)
class Routes:
    chooser: Chooser  # this machine's
    hosts: Sequence[Sequence[int]]
    per_host: int  # the ranks on this machine

    @property
    def has_stages(self) -> bool:
        """Whether each rank has one counterpart on every other machine, and company on its own."""
        even = all(len(host) == self.per_host for host in self.hosts)
        return len(self.hosts) > 1 and even and self.per_host > 1

    def staged_bytes(self, nbytes: int) -> int:
        """The part of an array that splits into aligned shares. NCCL takes the few bytes left."""
        return nbytes - nbytes % (self.per_host * VECTOR)

    def plan(self, message: Message, arguments: Mapping[str, Override]) -> Plan:
        """Across machines, a plan for one of our kernels is that of both stages."""
        # A table's `ranks` are those of one machine.
        reason = self.chooser.why_nccl(message._replace(world=self.per_host), arguments)
        if reason is None and len(self.hosts) > 1:
            reason = self._why_no_stages(message, arguments)
        if reason is not None:
            for setting, override in arguments.items():
                if (setting, override.value) != ("kernel", NCCL):
                    raise ValueError(
                        f"{override} does not apply, because NCCL takes this call ({reason}); "
                        "leave it out"
                    )
            return nccl_plan(reason)
        if len(self.hosts) == 1:
            return self.chooser.choose(message, arguments)
        plan = self.chooser.choose(self.stage("reduce_scatter", message), arguments)
        return replace(
            plan,
            reason=f"reduce-scatter and all-gather inside each of {len(self.hosts)} machines, "
            f"with NCCL between them, or NCCL alone for avg; {plan.reason}",
        )

    def stage(self, collective: str, message: Message) -> Message:
        return Message(collective, message.dtype, self.staged_bytes(message.nbytes), self.per_host)

    def _why_no_stages(self, message: Message, arguments: Mapping[str, Override]) -> str | None:
        if message.collective != "allreduce":
            return f"{message.collective} across {len(self.hosts)} machines"
        if len({len(host) for host in self.hosts}) > 1:
            return "the machines hold different numbers of ranks"
        if self.per_host == 1:
            return "each machine holds one rank"
        if not arguments and not self.staged_bytes(message.nbytes):
            return "too small to share among a machine's ranks"
        return None
