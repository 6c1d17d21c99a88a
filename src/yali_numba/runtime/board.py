"""The host's side of the board: raising the alarm, and turning kernels' reports into an error."""

import copy
import time
from collections.abc import Callable, Iterable
from itertools import product, starmap

from ..dispatch.plan import Plan
from ..errors import CommTimeout, RankMismatch, YaliError
from ..group.base import Group, is_local, name_ranks
from ..group.lifelines import rank_lost
from ..group.pages import Pages, share_pages
from ..protocol import layout
from ..protocol.dtypes import as_dtype
from .signature import Signature

# Time for other ranks' waits to notice the alarm and report whom they were waiting for.
_SETTLE_SECONDS = 0.1
_LOST = layout.LOST // layout.WORD


class Board:
    def __init__(self, group: Group, timeout: float, *, synchronous: bool = False) -> None:
        self.pages = share_pages(group, "board", layout.BOARD_BYTES)
        self.words = self.pages.view.cast("q")
        self.timeout = timeout
        self.other_cause: Callable[[], str] = str  # what else a timeout may be due to
        self._members, self._local_ranks = group.members, group.local_ranks
        self._reports_may_be_late = not (synchronous and is_local(group))
        self._cause: YaliError | None = None  # of a failure that only this host knows of
        self._raised: YaliError | None = None
        self._has_left = False  # If so, a later failure is not that of one of our calls.
        self.failed_here = False  # once released: whether a call of a rank driven here had failed

    @property
    def timeout_ns(self) -> int:
        return max(1, int(min(self.timeout * 1e9, 1 << 62)))

    @property
    def alarmed(self) -> bool:
        return bool(self.words[layout.ALARM // layout.WORD])

    @property
    def unseen_failure(self) -> YaliError | None:
        """A failure that `check` has not raised, and that was not our own `abort`."""
        ours = (
            self._cause is None and self.words[layout.ABORTED // layout.WORD + self._local_ranks[0]]
        )
        return None if self._raised or ours or self._has_left else self.failure()

    def release(self) -> None:
        """Let go of the shared pages, once no kernel uses them. A late abort() is then harmless."""
        ours = [self._members[local_rank] for local_rank in self._local_ranks]
        reports = product(ours, self._members, (layout.WAITED, layout.DISAGREED))
        overlapped = set(ours).intersection(self._flagged(layout.OVERLAPPED))
        self.failed_here = bool(overlapped) or any(starmap(self._report, reports))
        self.pages = Pages(layout.BOARD_BYTES)
        self.words = self.pages.view.cast("q")

    def abort(self) -> None:
        """End every rank's waits. An earlier failure stays the reported one."""
        if not self.alarmed:
            for local_rank in self._local_ranks:
                self.words[layout.ABORTED // layout.WORD + local_rank] = 1
            self.words[layout.ALARM // layout.WORD] = 1

    def leave(self, local_ranks: Iterable[int]) -> None:
        """Once these ranks' calls are done: fail any later call of their peers at once."""
        if not self.alarmed:  # An earlier failure stays the reported one.
            self._has_left = True
            for local_rank in local_ranks:
                self.words[layout.LEFT // layout.WORD + local_rank] = 1

    def fail(self, cause: YaliError) -> None:
        """Abort for a reason that the host has found, which `check` then gives."""
        self._cause = self._cause or copy.copy(cause)
        self.abort()

    def lose(self, rank: int) -> None:
        """End every rank's waits, as `rank`, of whichever machine, is gone."""
        # NCCL may have noticed first, but cannot say who it was.
        unexplained = self._cause is not None and not self._cause.ranks
        if unexplained or not self.alarmed:
            self.words[_LOST] = rank + 1
            self.words[layout.ALARM // layout.WORD] = 1
            self._cause = None

    def check(self) -> None:
        """Raise if the alarm is up: the same error every time, with a traceback of its own."""
        self._raised = self._raised or self.failure()
        if self._raised:
            raise copy.copy(self._raised)

    def failure(self) -> YaliError | None:
        return self._cause or self.diagnose() if self.alarmed else None

    def diagnose(self) -> YaliError:
        """The cause of the alarm. Every rank reads the same board, so all name the same cause."""
        ranks = self._members
        pairs = [(rank, peer) for rank in ranks for peer in ranks]
        # First, since calls that overlap on one rank can look like a disagreement to another.
        if overlapped := self._flagged(layout.OVERLAPPED):
            return YaliError(
                f"two calls of {name_ranks(overlapped)} ran at once, and a Comm runs one at a "
                "time; order each graph's replay against the Comm's other replays and calls, as "
                "by putting them on one stream, or give each stream its own Comm",
                ranks=overlapped,
            )
        for rank, peer in pairs:
            if self._report(rank, peer, layout.DISAGREED):
                return self._mismatch(rank, peer)
        if lost := self.words[_LOST]:
            return rank_lost(lost - 1)
        if aborted := self._flagged(layout.ABORTED):
            message = f"the Comm was aborted by {name_ranks(aborted)}; make a new one"
            return YaliError(message, ranks=aborted)

        if self._reports_may_be_late:
            time.sleep(_SETTLE_SECONDS)
        waits = [pair for pair in pairs if self._report(*pair, layout.WAITED)]
        waiting, awaited = {rank for rank, _ in waits}, {peer for _, peer in waits}
        if left := awaited.intersection(self._flagged(layout.LEFT)):
            return CommTimeout(
                f"{name_ranks(left)} {'has' if len(left) == 1 else 'have'} left, by closing the "
                "Comm or exiting, before a call that others made; look at its log, and make the "
                "same calls on every rank",
                ranks=left,
            )
        # Blame the ranks that were waited for, unless they were waiting too.
        culprits = awaited - waiting or awaited
        return CommTimeout(
            f"{name_ranks(culprits)} kept {name_ranks(waiting)} waiting for more than "
            f"{self.timeout:g} s; check that every rank is alive and makes the same calls, "
            f"or pass a longer timeout{self.other_cause()}",
            ranks=culprits,
        )

    def _flagged(self, flags: int) -> list[int]:
        first = flags // layout.WORD
        return [
            rank for local_rank, rank in enumerate(self._members) if self.words[first + local_rank]
        ]

    def _report(self, rank: int, peer: int, field: int) -> int:
        report = layout.report_offset(self._members.index(rank), self._members.index(peer))
        return self.words[(report + field) // layout.WORD]

    def _mismatch(self, rank: int, peer: int) -> RankMismatch:
        def signature(field: int) -> Signature:
            return Signature.unpack(
                *(self._report(rank, peer, field + at) for at in (0, layout.WORD))
            )

        sides = [(rank, signature(layout.OUR_SIGNATURE)), (peer, signature(layout.THEIR_SIGNATURE))]
        first, second = (_aspects(call) for _, call in (sides if rank < peer else sides[::-1]))
        differing = [name for name in first if first[name] != second[name]]
        # A plan follows from the rest, so it is the cause only when nothing else differs.
        causes = [name for name in differing if name != "plan"] or differing
        if "collective" in causes and "hidden size" in causes:
            causes.remove("hidden size")
        shown = [name for name in ("op", "root", "hidden size", "plan") if name in causes]

        def passed(who: int, aspects: dict[str, str]) -> str:
            details = "".join(f" with {name} {aspects[name]}" for name in shown if aspects[name])
            what = f"{aspects['count']} {aspects['dtype']} to {aspects['collective']}"
            return f"rank {who} passed {what}{details}"

        return RankMismatch(
            f"{passed(max(rank, peer), second)} and {passed(min(rank, peer), first)}; "
            f"every rank must use the same {' and '.join(causes)}",
            ranks={rank, peer},
        )


def _aspects(call: Signature) -> dict[str, str]:
    nbytes = call.nbytes
    plan = Plan(
        kernel=call.kernel,
        lanes=call.lanes,
        ctas_per_lane=call.ctas_per_lane,
        slot_bytes=call.slot_bytes,
    )
    return {
        "collective": call.collective,
        "count": str(nbytes // as_dtype(call.dtype).itemsize if call.dtype else nbytes),
        "dtype": f"{call.dtype} elements" if call.dtype else "bytes",
        "op": call.op or "",
        "root": str(call.root),
        "hidden size": str(call.hidden or ""),
        "plan": f"({plan})",
    }
