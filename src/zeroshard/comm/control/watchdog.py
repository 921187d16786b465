"""Tells a slow rank from one that will never come. See Note [Waiting]."""

# Note [Waiting]
# The training thread waits for other ranks in one place, `Watchdog.until`. While it waits, it asks its neighbours how
# they are, and their listening threads answer. A rank that answers is slow, which is no fault. The faults are a closed
# connection, no answer within the time limit, and an answer which shows that the rank can never arrive. Whoever finds
# a fault tells every rank.

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.control import stack
from zeroshard.comm.control.mailbox import Mailbox
from zeroshard.comm.control.stack import UsersCollective
from zeroshard.comm.control.votes import Json
from zeroshard.errors import ZeroshardError

_FIRST_PROBE = 0.25  # seconds
_PROBE_EVERY = 1.0
_SURELY_STUCK = 2.5  # seconds in the same collective, which this rank has not entered
SAME_LINES = (
    "Every rank must reach the same backward passes, optimizer steps and edits of weights or gradients, in the same "
    "order. If the ranks have unequal numbers of batches, even them out, as DistributedSampler does."
)


class Agreement(NamedTuple):
    """Where a rank waits for the others."""

    number: int
    operation: str


@dataclass
class _Peer:
    """What another rank said in its last answer to a probe."""

    agreement: Agreement | None = None
    collective: UsersCollective | None = None
    optional_wait: int | None = None
    last_seen: str = ""
    asked_at: float | None = None  # when an unanswered probe went out
    answered_at: float = 0.0
    in_collective_since: float = 0.0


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
        self.failure: str | None = None
        self.left: dict[int, int] = {}  # ranks that finished their scripts after so many agreements, and still serve
        self.gone: set[int] = set()  # dead or unreachable

        self._world_ranks = dist.get_process_group_ranks(group)
        self._peers: dict[int, _Peer] = {}
        self._training_thread = threading.get_ident()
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

    def until(self, done: Callable[[], bool], operation: str, peers: Sequence[int] = (), alone: bool = False) -> bool:
        """Block until `done()`, or raise. An optional wait returns False instead, once a peer is blocked elsewhere.

        A wait that this rank makes `alone` needs only the background threads of `peers`, so it outlasts a failure.
        """
        self._training_thread = threading.get_ident()
        start = time.monotonic()
        probe_at = start + _FIRST_PROBE
        suspects = {*self.neighbours, *peers} - {self.rank}
        while True:
            with self.changed:
                if self.changed.wait_for(lambda: done() or self._lost(peers, alone), probe_at - time.monotonic()):
                    if done():
                        return True
                    break
            peer_is_blocked = self._examine(suspects, operation, start, alone)
            if peer_is_blocked and self.optional_wait is not None:
                return False
            now = time.monotonic()
            probe_at = now + min(_PROBE_EVERY, self.timeout / 4, (now - start) / 2)
        raise self.error(operation)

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

    def _examine(self, suspects: set[int], operation: str, start: float, alone: bool) -> bool:
        """Judge the answers given since `start`, and ask again. Returns whether a peer is blocked elsewhere."""
        blocked = bool(self.left)
        now = time.monotonic()
        for peer in sorted(suspects - self.gone):
            state = self._peers.setdefault(peer, _Peer())
            if state.asked_at is not None:
                if now - max(state.asked_at, start) > self.timeout:
                    self._fail_as_unreachable(peer, operation)
                continue
            if state.answered_at > start:
                waits_for_another_model = state.optional_wait not in (None, self.optional_wait)
                if state.agreement or state.collective or waits_for_another_model:
                    blocked = True
                if not alone and self.agreement is not None:
                    self._judge(peer, state, self.agreement, start)
            state.asked_at = now
            self.mailbox.send(peer, "probe")
        return blocked

    def _judge(self, peer: int, state: _Peer, ours: Agreement, start: float) -> None:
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
            f"{self.name(peer)} has died{self._peers.get(peer, _Peer()).last_seen}: its connection closed while "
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

    def _on_probe(self, sender: int) -> None:
        agreement = self.agreement
        collective = None
        line = stack.UNKNOWN_LINE
        # The training thread runs on while we look at it. An answer without details still shows that this rank lives.
        with contextlib.suppress(Exception):
            line = stack.line_of_thread(self._training_thread)
            if agreement is None:
                collective = stack.users_collective(self._training_thread, self.group)
        if collective is not None:
            collective = collective._replace(issued=collective.issued - self._issued_at_start.get(collective.group, 0))
        self.mailbox.send(sender, "status", agreement, collective, self.optional_wait, line)

    def _on_status(
        self,
        sender: int,
        agreement_fields: list[Json] | None,
        collective_fields: list[Json] | None,
        optional_wait: int | None,
        line: str,
    ) -> None:
        state = self._peers.setdefault(sender, _Peer())
        now = time.monotonic()
        collective = None if collective_fields is None else UsersCollective(*collective_fields)
        if collective is not None and self._has_issued(collective):
            collective = None  # the peer is only behind. On NCCL, any slow line looks like a wait for its last one.
        if collective != state.collective:
            state.in_collective_since = now
        state.agreement = None if agreement_fields is None else Agreement(*agreement_fields)
        state.collective = collective
        state.optional_wait = optional_wait
        state.answered_at = now
        state.last_seen = f" (last seen at {line})"
        state.asked_at = None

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
        collective = stack.users_collective(self._training_thread, self.group)
        if collective is not None:
            threading.Timer(0.5, self._interrupt, [collective]).start()

    def _interrupt(self, collective: UsersCollective) -> None:
        """If the training thread is still in the same collective, which can never end now, free it."""
        if stack.users_collective(self._training_thread, self.group) == collective:
            stack.interrupt(self._training_thread, _compat.find_group(collective.group), str(self.failure))
