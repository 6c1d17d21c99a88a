"""The host's side of the board: raising the alarm, and turning kernels' reports into an error."""

import time

from .dispatch.plan import Plan
from .dtypes import as_dtype
from .errors import CommTimeout, RankMismatch, YaliError
from .group.base import Group, is_local, name_ranks
from .group.pages import Pages, share_pages
from .kernels import layout
from .kernels.signature import Signature

# Time for other ranks' waits to notice the alarm and report whom they were waiting for.
_SETTLE_SECONDS = 0.1


class Board:
    def __init__(self, group: Group, timeout: float) -> None:
        self.pages = share_pages(group, "board", layout.BOARD_BYTES)
        self.words = self.pages.view.cast("q")
        self.timeout = timeout
        self._ranks, self._world, self._local = group.ranks, group.world_size, is_local(group)

    @property
    def timeout_ns(self) -> int:
        return max(1, int(min(self.timeout * 1e9, 1 << 62)))

    @property
    def alarmed(self) -> bool:
        return bool(self.words[layout.ALARM // layout.WORD])

    @property
    def aborted_here(self) -> bool:
        return bool(self.words[layout.ABORTED // layout.WORD + self._ranks[0]])

    def release(self) -> None:
        """Let go of the shared pages, once no kernel uses them. A late abort() is then harmless."""
        self.pages = Pages(layout.BOARD_BYTES)
        self.words = self.pages.view.cast("q")

    def abort(self) -> None:
        """End every rank's waits. An earlier failure stays the reported one."""
        if not self.alarmed:
            for rank in self._ranks:
                self.words[layout.ABORTED // layout.WORD + rank] = 1
            self.words[layout.ALARM // layout.WORD] = 1

    def failure(self) -> YaliError | None:
        return self.diagnose() if self.alarmed else None

    def diagnose(self) -> YaliError:
        """The cause of the alarm. Every rank reads the same board, so all name the same cause."""
        ranks = range(self._world)
        pairs = [(rank, peer) for rank in ranks for peer in ranks]
        for rank, peer in pairs:
            if self._report(rank, peer, layout.DISAGREED):
                return self._mismatch(rank, peer)
        aborted = [rank for rank in ranks if self.words[layout.ABORTED // layout.WORD + rank]]
        if aborted:
            return YaliError(f"the Comm was aborted by {name_ranks(aborted)}; make a new one")

        if not self._local:
            time.sleep(_SETTLE_SECONDS)
        waits = [pair for pair in pairs if self._report(*pair, layout.WAITED)]
        waiting, awaited = {rank for rank, _ in waits}, {peer for _, peer in waits}
        # A rank that was itself waiting is a link in the chain, not its cause.
        culprits = awaited - waiting or awaited
        return CommTimeout(
            f"{name_ranks(culprits)} kept {name_ranks(waiting)} waiting for more than "
            f"{self.timeout:g} s; check that every rank is alive and makes the same calls, "
            "or pass a longer timeout"
        )

    def _report(self, rank: int, peer: int, field: int) -> int:
        report = layout.REPORTS + (rank * layout.MAX_RANKS + peer) * layout.REPORT_BYTES
        return self.words[(report + field) // layout.WORD]

    def _mismatch(self, rank: int, peer: int) -> RankMismatch:
        sides = sorted(
            (who, self._report(rank, peer, size), Signature.unpack(self._report(rank, peer, word)))
            for who, size, word in (
                (rank, layout.OUR_NBYTES, layout.OUR_SIGNATURE),
                (peer, layout.THEIR_NBYTES, layout.THEIR_SIGNATURE),
            )
        )
        first, second = (_aspects(nbytes, signature) for _, nbytes, signature in sides)
        differing = [name for name in first if first[name] != second[name]]
        # A plan follows from the rest, so it is the cause only when nothing else differs.
        causes = [name for name in differing if name != "plan"] or differing
        shown = [name for name in ("op", "root", "plan") if name in causes]

        def passed(who: int, aspects: dict[str, str]) -> str:
            details = "".join(f" with {name} {aspects[name]}" for name in shown if aspects[name])
            what = f"{aspects['count']} {aspects['dtype']} to {aspects['collective']}"
            return f"rank {who} passed {what}{details}"

        return RankMismatch(
            f"{passed(sides[1][0], second)} and {passed(sides[0][0], first)}; "
            f"every rank must use the same {' and '.join(causes)}"
        )


def _aspects(nbytes: int, call: Signature) -> dict[str, str]:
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
        "plan": f"({plan})",
    }
