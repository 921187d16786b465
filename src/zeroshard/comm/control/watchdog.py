"""Tells a slow rank from one that will never come. See Note [Waiting]."""

# Note [Waiting]
# The training thread waits for other ranks in one place, `Watchdog.until`. While it waits, it asks its neighbours how
# they are, and their listening threads answer. A rank that answers is slow, which is no fault. The faults are a closed
# connection, no answer within the time limit, and an answer which shows that the rank can never arrive. Whoever finds
# a fault tells every rank.

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.control import stack, users
from zeroshard.comm.control.mailbox import Mailbox
from zeroshard.comm.control.stack import UsersCollective
from zeroshard.comm.control.votes import Json
from zeroshard.errors import ZeroshardError

_FIRST_PROBE = 0.25  # seconds
_PROBE_EVERY = 1.0
_EAGER_PROBE = 0.002  # seconds, for a wait that may be given up, if another has been of late
_OF_LATE = 10.0
_POLL_EVERY = (0.0002, 0.01)  # seconds, at least and at most: a sixteenth of the wait so far
_SURELY_STUCK = 2.5  # seconds in the same collective, which this rank has not entered
_SURELY_STALLED = 4.0  # seconds in which a compute stream has not moved
SAME_LINES = (
    "Every rank must reach the same backward passes, optimizer steps and edits of weights or gradients, in the same "
    "order. If the ranks have unequal numbers of batches, even them out, as DistributedSampler does."
)


class Agreement(NamedTuple):
    """Where a rank waits for the others."""

    number: int
    operation: str


@dataclass
class Peer:
    """What another rank said in its last answer to a probe."""

    agreement: Agreement | None = None
    collective: UsersCollective | None = None
    optional_wait: int | None = None
    launched: int = 0
    priority: int = 0
    issued: users.Issued = field(default_factory=dict)
    stalled_for: float = 0.0
    line: str = ""
    asked_at: float | None = None  # when an unanswered probe went out
    answered_at: float = 0.0
    in_collective_since: float = 0.0

    @property
    def last_seen(self) -> str:
        return self.line and f" (last seen at {self.line})"


class Watchdog:
    """One rank's knowledge of the others' health. It has no thread: the waiting thread asks, and listeners answer."""

    def __init__(
        self, group: dist.ProcessGroup, backend: _compat.Backend, neighbours: Sequence[int], timeout: float
    ) -> None:
        self.group = group
        self.neighbours = neighbours
        self.timeout = timeout
        self.rank = group.rank()
        self.changed = threading.Condition()

        self.agreement: Agreement | None = None
        # The serial of a model, while this rank waits for its gradients only to bound memory. That wait is abandoned if
        # a peer is blocked elsewhere.
        self.optional_wait: int | None = None
        self.launched = 0  # entries of the tape; see Note [The tape]
        self.priority = 0  # of the meeting that this rank waits for; see Note [Meetings]
        self.waited = 0.0  # seconds, in all
        self.failure: str | None = None
        self.left: dict[int, int] = {}  # ranks that finished their scripts after so many agreements, and still serve
        self.gone: set[int] = set()  # dead or unreachable

        self._world_ranks = dist.get_process_group_ranks(group)
        self._peers: dict[int, Peer] = {}
        self.users = users.UsersCollectives(self._world_ranks)
        self._threads = {False: threading.get_ident()}  # that run the loop: outside backward, and within it
        self._gave_up_at = -math.inf
        self._issued_at_start: dict[str, int] = {group.group_name: _compat.collectives_issued(group)}

        self.mailbox = Mailbox(backend, self.closed, self._on_error)
        self.mailbox.on("probe", self._on_probe)
        self.mailbox.on("status", self._on_status)
        self.mailbox.on("fail", self._on_fail)
        self.mailbox.on("refused", self.closed)

    def name(self, peer: int) -> str:
        return f"rank {self._world_ranks[peer]}"

    def notify(self, *_: object) -> None:
        """Wake whoever waits, to look again. Any thread may call this."""
        with self.changed:
            self.changed.notify_all()

    # Waiting

    def until(
        self,
        done: Callable[[], bool],
        operation: str,
        peers: Sequence[int] = (),
        *,
        alone: bool = False,
        polled: bool = False,
        give_up: Callable[[Peer], bool] | None = None,
        deadline: Callable[[], float] = lambda: math.inf,
    ) -> bool:
        """Block until `done()`, or raise. Unless it is `polled`, whatever makes it true must call `notify`.

        With `give_up`, this returns False at the `deadline`, or once that holds for a peer's answer to a probe.
        A wait that this rank makes `alone` needs only the background threads of `peers`, so it outlasts a failure.
        """
        self._threads[_compat.in_backward()] = threading.get_ident()
        start = time.monotonic()
        eager = give_up is not None and start < self._gave_up_at + _OF_LATE
        probe_at = start + (_EAGER_PROBE if eager else _FIRST_PROBE)
        try:
            while not self._sleep(lambda: done() or self._lost(peers, alone), start, min(probe_at, deadline()), polled):
                answers = self._examine({*self.neighbours, *peers} - {self.rank}, operation, start, alone)
                now = time.monotonic()
                if give_up is not None and (self.left or now >= deadline() or any(map(give_up, answers))):
                    self._gave_up_at = now
                    return False
                probe_at = now + min(_PROBE_EVERY, self.timeout / 4, (now - start) / 2)
            if done():
                return True
            raise self.error(operation)
        finally:
            self.waited += time.monotonic() - start

    def _sleep(self, awake: Callable[[], bool], start: float, stop: float, polled: bool) -> bool:
        """Sleep until `awake()`, or at most until `stop`. Returns whether it holds."""
        with self.changed:
            while not awake():
                now = time.monotonic()
                if now >= stop:
                    return False
                shortest, longest = _POLL_EVERY
                self.changed.wait(min(max((now - start) / 16, shortest), longest) if polled else stop - now)
        return True

    def look_around(self, operation: str, start: float) -> None:
        """For the monitor: probe the neighbours once, as a wait that began at `start` would."""
        self._examine(set(self.neighbours) - {self.rank}, operation, start, alone=True)

    def linger(self, peer: int, operation: str) -> None:
        """Block until `peer` has finished too, or is gone. Nothing here is an error for this rank."""
        start = time.monotonic()
        while True:
            with self.changed:
                if self.changed.wait_for(lambda: peer in self.left or peer in self.gone, _PROBE_EVERY):
                    return
            self._examine({peer}, operation, start, alone=False)
            if self.failure and self._peers[peer].collective:
                self.gone.add(peer)  # it would wait for us in turn; a closed connection frees it

    def _lost(self, peers: Sequence[int], alone: bool) -> bool:
        """Whether the wait can no longer end well."""
        if alone:
            return not self.gone.isdisjoint(peers)
        if self.failure or self.gone:
            return True
        agreement = self.agreement
        return agreement is not None and any(count <= agreement.number for count in list(self.left.values()))

    def _examine(self, suspects: set[int], operation: str, start: float, alone: bool) -> list[Peer]:
        """Judge the answers given since `start`, and ask again. Returns those answers."""
        answers = []
        now = time.monotonic()
        for peer in sorted(suspects - self.gone):
            state = self._peers.setdefault(peer, Peer())
            if state.asked_at is not None:
                if now - max(state.asked_at, start) > self.timeout:
                    self._fail_as_unreachable(peer, operation)
                continue
            if state.answered_at > start:
                answers.append(state)
                if not alone and self.agreement is not None:
                    self._judge(peer, state, self.agreement, start)
            state.asked_at = now
            self.mailbox.send(peer, "probe", self.users.issued())
        return answers

    def _judge(self, peer: int, state: Peer, ours: Agreement, start: float) -> None:
        """Fail the job if the peer's answer shows that it can never come to our agreement."""
        theirs = state.agreement
        if theirs is not None and theirs.number == ours.number and theirs.operation != ours.operation:
            self.mismatch(peer, theirs.operation, ours.operation)
        collective = state.collective
        if collective is not None and state.answered_at - max(state.in_collective_since, start) > _SURELY_STUCK:
            if collective.partner is not None:
                needs_us = collective.partner == self._world_ranks[self.rank]
            else:
                needs_us = _compat.find_group(collective.group) is not None
            if needs_us:
                self.mismatch(peer, collective.text, ours.operation)
        stalled = min(state.stalled_for, state.answered_at - start) > _SURELY_STALLED
        if stalled and users.is_ahead(state.issued, self.users.issued()):
            self.mismatch(peer, f"a collective on its device, issued at or before {state.line}", ours.operation)

    # Failing

    def error(self, operation: str) -> ZeroshardError:
        """Why this rank cannot go on. If it is the first to know, it tells the others."""
        if self.failure is None and self.gone:
            self._fail_for_death(min(self.gone), operation)
        if self.failure is None:
            self.fail(
                f"{self.name(min(self.left))} has left its loop and finished its script, "
                f"but {self.name(self.rank)} waits for it in {operation}. {SAME_LINES}"
            )
        return ZeroshardError(self.failure)

    def fail(self, message: str) -> ZeroshardError:
        """End the job for every rank. The first failure is the one that counts."""
        if self.failure is None:
            self.failure = message
            self.tell_all("fail", message)
            self.notify()
        return ZeroshardError(self.failure)

    def mismatch(self, peer: int, theirs: str, ours: str) -> ZeroshardError:
        """End the job because two ranks are in different operations."""
        (first, one), (second, other) = sorted([(peer, theirs), (self.rank, ours)])
        return self.fail(f"{self.name(first)} is in {one}, but {self.name(second)} is in {other}. {SAME_LINES}")

    def tell_all(self, kind: str, *fields: Json) -> None:
        for peer in range(len(self._world_ranks)):
            if peer != self.rank and peer not in self.gone:
                self.mailbox.send(peer, kind, *fields)

    def closed(self, peer: int) -> None:
        """The connection to a peer has closed."""
        self.gone.add(peer)
        self.notify()

    def _fail_for_death(self, peer: int, operation: str) -> None:
        self.fail(
            f"{self.name(peer)} has died{self._peers.get(peer, Peer()).last_seen}: its connection closed while "
            f"{self.name(self.rank)} was in {operation}. Look in its output for the cause, such as a lack of memory."
        )

    def _fail_as_unreachable(self, peer: int, operation: str) -> None:
        self.gone.add(peer)
        self.fail(
            f"{self.name(peer)} is unreachable{self._peers[peer].last_seen}: it has not answered for {self.timeout:g} "
            f"seconds, while {self.name(self.rank)} waited in {operation}. Check its host and the network, "
            "or raise the `timeout` option."
        )

    # Handlers, which run on a listening thread

    def _on_error(self, peer: int, error: Exception) -> None:
        """A message is lost, and whoever needs it would wait for ever. End the job, and both ranks' reads."""
        self.fail(
            f"{self.name(self.rank)} could not handle a message from {self.name(peer)}: "
            f"{type(error).__name__}: {error}. This is a fault in zeroshard. Resume from a checkpoint."
        )
        if peer not in self.gone:
            self.closed(peer)
            self.mailbox.send(peer, "refused")

    def _on_probe(self, sender: int, senders_issued: users.Issued) -> None:
        status: dict[str, Json] = {"optional_wait": self.optional_wait, "launched": self.launched}
        status |= {"priority": self.priority, "line": stack.UNKNOWN_LINE, "issued": {}, "stalled_for": 0.0}
        agreement = self.agreement
        collective = None
        # The loop runs on while we look at it. An answer without details still shows that this rank lives.
        with contextlib.suppress(Exception):
            status["line"] = stack.line_of_thread(self._threads[False])
            status["issued"] = self.users.issued()
            if agreement is None:
                _, collective = self._users_collective()
            if users.is_ahead(status["issued"], senders_issued):
                status["stalled_for"] = self.users.stalled_for()
        if collective is not None:
            collective = collective._replace(issued=collective.issued - self._issued_at_start.get(collective.group, 0))
        self.mailbox.send(sender, "status", agreement, collective, status)

    def _on_status(
        self, sender: int, agreement_fields: list[Json] | None, collective_fields: list[Json] | None, status: Json
    ) -> None:
        state = self._peers.setdefault(sender, Peer())
        now = time.monotonic()
        collective = None if collective_fields is None else UsersCollective(*collective_fields)
        if collective is not None and self._has_issued(collective):
            collective = None  # the peer is only behind
        if collective != state.collective:
            state.in_collective_since = now
        state.agreement = None if agreement_fields is None else Agreement(*agreement_fields)
        state.collective = collective
        vars(state).update(status)
        state.answered_at = now
        state.asked_at = None

    def _users_collective(self) -> tuple[int, UsersCollective | None]:
        """The collective of the user's that blocks a thread of the loop, if one does, and that thread."""
        for thread in list(self._threads.values()):
            if (collective := stack.users_collective(thread, self.group)) is not None:
                return thread, collective
        return 0, None

    def _has_issued(self, collective: UsersCollective) -> bool:
        """Whether this rank has already done its part in a peer's collective."""
        group = _compat.find_group(collective.group)
        if group is None or collective.partner is not None:
            return False
        issued = _compat.collectives_issued(group) - self._issued_at_start.get(collective.group, 0)
        return issued >= collective.issued

    def _on_fail(self, sender: int, message: str) -> None:
        if self.failure is not None:
            return
        self.failure = message
        self.notify()
        thread, collective = self._users_collective()
        if collective is not None:
            threading.Timer(0.5, self._interrupt, [thread, collective]).start()

    def _interrupt(self, thread: int, collective: UsersCollective) -> None:
        """If the thread is still in the same collective, which can never end now, free it."""
        if stack.users_collective(thread, self.group) == collective:
            stack.interrupt(thread, _compat.find_group(collective.group), str(self.failure))
