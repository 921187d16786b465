"""Tells a slow rank from one that will never come. See Note [Waiting]."""

# Note [Waiting]
# The training thread waits for other ranks in one place, `Watch.until`. While it waits, it asks its neighbours how they
# are, and their listening threads answer. A rank that answers is slow, which is no fault. The faults are a closed
# connection, no answer within the time limit, and an answer which shows that the rank can never arrive. Whoever finds
# a fault tells every rank.

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm import stack
from zeroshard.comm.mailbox import Mailbox
from zeroshard.errors import ZeroshardError

_FIRST_PROBE, _PROBE_EVERY = 0.25, 1.0  # seconds
_SURELY_STUCK = 2.5  # seconds in the same collective, which this rank has not entered
SAME_LINES = (
    "Every rank must reach the same backward passes, optimizer steps and edits of weights or gradients, in the same "
    "order. If the ranks have unequal numbers of batches, even them out, as DistributedSampler does."
)


@dataclass
class _Peer:
    asked: float | None = None  # when an unanswered probe went out
    meeting: list[Any] | None = None
    collective: dict[str, Any] | None = None
    courtesy: int | None = None
    since: float = 0.0  # when it was first seen in that collective
    answered: float = 0.0
    last_seen: str = ""


class Watch:
    """One rank's knowledge of the others' health."""

    def __init__(self, group: dist.ProcessGroup, backend: Any, neighbours: Sequence[int], timeout: float) -> None:
        self.group, self.neighbours, self.timeout = group, neighbours, timeout
        self.rank, self.names = group.rank(), dist.get_process_group_ranks(group)
        self.changed = threading.Condition()
        self.meeting: tuple[int, str] | None = None  # where this rank waits
        self.courtesy: int | None = None  # the model whose gradients this rank waits for, though it need not
        self.failure: str | None = None
        self.left: dict[int, int] = {}  # finished their scripts after so many meetings, and still serve
        self.gone: set[int] = set()  # dead or unreachable
        self._peers: dict[int, _Peer] = {}
        self._thread = threading.get_ident()
        self._skew = {group.group_name: _compat.collectives_issued(group)}
        self.mailbox = Mailbox(backend, self.closed, self._on_error)
        self.mailbox.on("probe", self._on_probe)
        self.mailbox.on("status", self._on_status)
        self.mailbox.on("fail", self._on_fail)
        self.mailbox.on("refused", self.closed)

    def name(self, peer: int) -> str:
        return f"rank {self.names[peer]}"

    def notify(self, *_: Any) -> None:
        with self.changed:
            self.changed.notify_all()

    def until(self, done: Callable[[], Any], doing: str, peers: Sequence[int] = (), alone: bool = False) -> bool:
        """Wait for `done()`, or raise. While `courtesy` is set, return False instead once a peer is held up elsewhere.

        A wait that this rank makes `alone` needs only the background threads of `peers`, so it outlasts a failure.
        """
        self._thread = threading.get_ident()
        start = time.monotonic()
        probe_at, suspects = start + _FIRST_PROBE, {*self.neighbours, *peers} - {self.rank}
        while True:
            with self.changed:
                if self.changed.wait_for(lambda: done() or self._lost(peers, alone), probe_at - time.monotonic()):
                    if done():
                        return True
                    break
            if self._examine(suspects, doing, start, alone) and self.courtesy is not None:
                return False
            probe_at = time.monotonic() + min(_PROBE_EVERY, self.timeout / 4, (time.monotonic() - start) / 2)
        raise self.error(doing)

    def linger(self, peer: int, doing: str) -> None:
        """Wait until `peer` has finished too, or is gone. Nothing here is an error for this rank."""
        start = time.monotonic()
        while True:
            with self.changed:
                if self.changed.wait_for(lambda: peer in self.left or peer in self.gone, _PROBE_EVERY):
                    return
            self._examine({peer}, doing, start, alone=False)
            if self.failure and self._peers[peer].collective:
                self.gone.add(peer)  # it would wait for us in turn; a closed connection frees it

    def error(self, doing: str) -> ZeroshardError:
        """Why this rank cannot go on. If it is the first to know, it tells the others."""
        if self.failure is None and self.gone:
            self._fail_for_death(min(self.gone), doing)
        if self.failure is None:
            self.fail(
                f"{self.name(min(self.left))} has left its loop and finished its script, "
                f"but {self.name(self.rank)} waits for it in {doing}. {SAME_LINES}"
            )
        return ZeroshardError(self.failure)

    def fail(self, message: str) -> ZeroshardError:
        """End the job for every rank. The first failure is the one that counts."""
        if self.failure is None:
            self.failure = message
            self.tell_all("fail", message)
            self.notify()
        return ZeroshardError(self.failure)

    def tell_all(self, kind: str, *fields: Any) -> None:
        for peer in range(len(self.names)):
            if peer != self.rank and peer not in self.gone:
                self.mailbox.send(peer, kind, *fields)

    def mismatch(self, peer: int, theirs: str, ours: str) -> ZeroshardError:
        (first, one), (second, other) = sorted([(peer, theirs), (self.rank, ours)])
        return self.fail(f"{self.name(first)} is in {one}, but {self.name(second)} is in {other}. {SAME_LINES}")

    def closed(self, peer: int) -> None:
        self.gone.add(peer)
        self.notify()

    def _lost(self, peers: Sequence[int], alone: bool) -> bool:
        if alone:
            return not self.gone.isdisjoint(peers)
        return bool(self.failure or self.gone or (self.meeting and self._left_before(self.meeting[0])))

    def _left_before(self, meeting: int) -> bool:
        return any(attended <= meeting for attended in list(self.left.values()))

    def _examine(self, suspects: set[int], doing: str, start: float, alone: bool) -> bool:
        """Judge the answers given during this wait, and ask again. Returns whether a peer is held up."""
        held_up, now = bool(self.left), time.monotonic()
        for peer in sorted(suspects - self.gone):
            state = self._peers.setdefault(peer, _Peer())
            if state.asked is None:
                if state.answered > start:
                    held_up |= bool(state.meeting or state.collective) or state.courtesy not in (None, self.courtesy)
                    if not alone and self.meeting:
                        self._judge(peer, state, doing, start)
                state.asked = now
                self.mailbox.send(peer, "probe")
            elif now - max(state.asked, start) > self.timeout:
                self.gone.add(peer)
                self.fail(
                    f"{self.name(peer)} is unreachable{state.last_seen}: it has not answered for {self.timeout:g} "
                    f"seconds, while {self.name(self.rank)} waited in {doing}. Check its host and the network, "
                    "or raise the `timeout` option."
                )
        return held_up

    def _judge(self, peer: int, state: _Peer, doing: str, start: float) -> None:
        assert self.meeting is not None
        if state.meeting and state.meeting[0] == self.meeting[0] and state.meeting[1] != self.meeting[1]:
            self.mismatch(peer, state.meeting[1], doing)
        theirs = state.collective
        if theirs and state.answered - max(state.since, start) > _SURELY_STUCK:
            if theirs["partner"] is not None:
                needs_us = theirs["partner"] == self.names[self.rank]
            else:
                needs_us = _compat.find_group(theirs["group"]) is not None
            if needs_us:
                self.mismatch(peer, theirs["text"], doing)

    def _fail_for_death(self, peer: int, doing: str) -> None:
        self.fail(
            f"{self.name(peer)} has died{self._peers.get(peer, _Peer()).last_seen}: its connection closed while "
            f"{self.name(self.rank)} was in {doing}. Look in its output for the cause, such as a lack of memory."
        )

    def _on_error(self, peer: int, error: Exception) -> None:
        """A message is lost, and whoever needs it would wait for ever. End the job, and both ranks' reads."""
        self.fail(
            f"{self.name(self.rank)} could not handle a message from {self.name(peer)}: "
            f"{type(error).__name__}: {error}. This is a fault in zeroshard. Resume from a checkpoint."
        )
        if peer not in self.gone:
            self.closed(peer)
            self.mailbox.send(peer, "refused")

    def _on_probe(self, sender: int) -> None:
        meeting, collective, line = self.meeting, None, stack.UNKNOWN_LINE
        # The training thread runs on while we look at it. An answer without details still shows that this rank lives.
        with contextlib.suppress(Exception):
            line = stack.line_of(sys._current_frames().get(self._thread))
            collective = None if meeting else stack.users_collective(self._thread, self.group)
        if collective:
            collective["issued"] -= self._skew.get(collective["group"], 0)
        self.mailbox.send(sender, "status", meeting, collective, self.courtesy, line)

    def _on_status(self, sender: int, meeting: Any, collective: Any, courtesy: int | None, line: str) -> None:
        state, now = self._peers.setdefault(sender, _Peer()), time.monotonic()
        if collective and self._has_issued(collective):
            collective = None  # the peer is only behind. On NCCL, any slow line looks like a wait for its last one.
        if collective != state.collective:
            state.since = now
        state.meeting, state.collective, state.courtesy, state.answered = meeting, collective, courtesy, now
        state.last_seen, state.asked = f" (last seen at {line})", None

    def _has_issued(self, collective: dict[str, Any]) -> bool:
        """Whether this rank has already done its part in a peer's collective."""
        group = _compat.find_group(collective["group"])
        if group is None or collective["partner"] is not None:
            return False
        return _compat.collectives_issued(group) - self._skew.get(collective["group"], 0) >= collective["issued"]

    def _on_fail(self, sender: int, message: str) -> None:
        first, self.failure = self.failure is None, self.failure or message
        self.notify()
        if first and (collective := stack.users_collective(self._thread, self.group)):
            threading.Timer(0.5, self._interrupt, [collective]).start()

    def _interrupt(self, collective: dict[str, Any]) -> None:
        if stack.users_collective(self._thread, self.group) == collective:
            stack.interrupt(self._thread, _compat.find_group(collective["group"]), str(self.failure))
