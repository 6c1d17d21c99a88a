"""Learning at once that a rank's process has died, whatever this one is busy with.

A lifeline is a socket that stays silent until its rank says its last word: that it leaves in good
order, or which rank it knows to have died. One that closes without a word belonged to a dead rank.
A goodbye tells how many calls the rank made through NCCL, which would wait for ever for one more.

Ranks on a machine all hold each other's. Between machines, each one's first rank has a TCP
connection to rank 0, so the news takes at most three hops.
"""

import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from ..errors import CommTimeout
from ..util.log import logger
from .base import Group, Note, gather, is_local, name_ranks
from .sockets import not_inherited, readable

_WORD = struct.Struct("!q")  # a dead rank; or as a goodbye, ~calls, which is below 0
_HELLO = struct.Struct("!16si")  # rank 0's secret, and the caller's rank
_CONNECT_SECONDS = 5.0
_KEEPALIVE_SECONDS = 60  # so that no firewall takes a silent connection for a forgotten one


def rank_lost(rank: int) -> CommTimeout:
    return CommTimeout(
        f"rank {rank} is gone: its process was killed, crashed or left in mid-run; "
        "look at its log, and make a new Comm",
        ranks=[rank],
    )


class Lifelines:
    def __init__(self) -> None:
        self._lost: int | None = None
        self._calls = 0
        self._goodbyes: list[tuple[int, int]] = []  # the calls that a rank made, and that rank
        self._on_loss: Callable[[int], None] = lambda rank: None
        self._heard_on: dict[socket.socket, int] = {}  # with the rank at the other end
        self._told_on: list[socket.socket] = []
        self._sockets = ExitStack()
        self._watcher: threading.Thread | None = None

    def tie_within_machine(self, group: Group) -> None:
        """Collective. All peers share the far end of one pair, so they only ever peek at it."""
        if is_local(group):
            return
        near, far = socket.socketpair()
        self._told_on.append(self._keep(near))
        with far:
            notes = group.exchange("lifelines", [Note(None, (far.fileno(),))])
        for rank, note in zip(group.members, notes, strict=True):
            if rank not in group.ranks:
                self._heard_on[self._keep(socket.socket(fileno=note.descriptors[0]))] = rank

    def tie_between_machines(
        self, everyone: Group, firsts: Sequence[int], one_network_stack: bool
    ) -> None:
        """Collective. `firsts` has each machine's first rank. One out of reach is only logged."""
        (rank,) = everyone.ranks
        with ExitStack() as undo:
            listener, address = None, None
            if rank == 0:
                with suppress(OSError):
                    listener = undo.enter_context(_listen(one_network_stack, len(firsts)))
                    host = "127.0.0.1" if one_network_stack else socket.gethostname()
                    address = host, listener.getsockname()[1], secrets.token_hex(16)
            address = gather(everyone, "lifelines: address", [address])[0]
            called = bool(address) and rank in firsts[1:] and self._call_rank_0(rank, *address)
            everyones = gather(everyone, "lifelines: called", [called])
            if listener and address:
                callers = {first for first in firsts if everyones[first]}
                self._answer(listener, bytes.fromhex(address[2]), callers)
        if rank == 0 and (missing := set(firsts[1:]) - set(self._heard_on.values())):
            logger.warning(
                "%s cannot connect to rank 0 at %s, so a rank's death may reach other machines "
                "only at the timeout; let every machine resolve and reach that name",
                name_ranks(missing),
                socket.gethostname(),
            )

    def _call_rank_0(self, rank: int, host: str, port: int, secret: str) -> bool:
        try:
            line = self._keep(socket.create_connection((host, port), _CONNECT_SECONDS))
            line.sendall(_HELLO.pack(bytes.fromhex(secret), rank))
        except OSError:
            return False
        self._add_connection(line, 0)
        return True

    def _answer(self, listener: socket.socket, secret: bytes, callers: set[int]) -> None:
        """The callers have connected already. Anyone else may have too, and is turned away."""
        deadline, strangers = time.monotonic() + _CONNECT_SECONDS, list[socket.socket]()
        while callers and time.monotonic() < deadline:
            for line in readable([listener, *strangers], deadline - time.monotonic()):
                with suppress(OSError, struct.error):
                    if line is listener:
                        strangers.append(self._keep(listener.accept()[0]))
                        continue
                    strangers.remove(line)
                    theirs, rank = _HELLO.unpack(line.recv(_HELLO.size))
                    if secrets.compare_digest(theirs, secret) and rank in callers:
                        callers.remove(rank)
                        self._add_connection(line, rank)

    def _add_connection(self, line: socket.socket, rank: int) -> None:
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
        self._heard_on[line] = rank
        self._told_on.append(line)

    def _keep(self, line: socket.socket) -> socket.socket:
        return self._sockets.enter_context(not_inherited(line))

    def watch(self) -> None:
        """The thread makes no CUDA call, so it neither waits for kernels nor upsets a capture."""
        if self._heard_on:
            self._stop, stopped = map(self._keep, socket.socketpair())
            watcher = threading.Thread(
                target=self._watch, args=[stopped], name="yali-lifelines", daemon=True
            )
            watcher.start()
            self._watcher = watcher

    def _watch(self, stopped: socket.socket) -> None:
        lines, ready = dict(self._heard_on), list[socket.socket]()
        while stopped not in ready:
            ready = readable([stopped, *lines], float("inf"))
            for line in filter(lines.__contains__, ready):
                rank = lines.pop(line)
                if (word := _last_word(line, rank)) >= 0:
                    self._lose(word)
                    return
                self._goodbyes.append((~word, rank))
                self._lose_any_that_left_early()

    def count_calls(self, more: int) -> None:
        """Of those through NCCL. A rank that has left after fewer is lost to the last of them."""
        self._calls += more
        self._lose_any_that_left_early()

    def _lose_any_that_left_early(self) -> None:
        if self._goodbyes and (first := min(self._goodbyes))[0] < self._calls:
            self._lose(first[1])

    def _lose(self, rank: int) -> None:
        if self._lost is None:
            self._say(rank)
            self._lost = rank
            self._on_loss(rank)

    def _say(self, word: int) -> None:
        lines, self._told_on = self._told_on, []
        for line in lines:
            with suppress(OSError):
                line.send(_WORD.pack(word), socket.MSG_NOSIGNAL)

    def on_loss(self, action: Callable[[int], None]) -> None:
        """Have `action` called with the first rank to die, even if that is past; perhaps twice."""
        self._on_loss = action
        if self._lost is not None:
            action(self._lost)

    def failure(self) -> CommTimeout | None:
        return None if self._lost is None else rank_lost(self._lost)

    def close(self, *, in_good_order: bool = True) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            self._stop.send(b"\0")
            watcher.join()
        if in_good_order:
            self._say(~self._calls)
        self._sockets.close()


def _listen(loopback: bool, backlog: int) -> socket.socket:
    both = not loopback and socket.has_dualstack_ipv6()
    return socket.create_server(
        ("127.0.0.1" if loopback else "", 0),
        family=socket.AF_INET6 if both else socket.AF_INET,
        backlog=backlog + 64,
        dualstack_ipv6=both,
    )


def _last_word(line: socket.socket, rank: int) -> int:
    """A goodbye, or a dead rank: the line's own, if it has closed without a word."""
    try:
        return int(_WORD.unpack(line.recv(_WORD.size, socket.MSG_PEEK))[0])
    except (OSError, struct.error):
        return rank
