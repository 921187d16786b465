"""Tells a slow rank from one that will never come. See Note [Waiting]."""

# Note [Waiting]
# The training thread waits for other ranks in one place, `Watchdog.until`. While it waits, it asks its neighbours how
# they are, and their listening threads answer. A rank that answers is slow, which is no fault. The faults are a closed
# connection, no sign of life within the time limit, and an answer which shows that the rank can never arrive (see
# Note [Evidence]). Whoever finds a fault tells every rank. Any other wait goes on, with a warning once a minute.

from __future__ import annotations

import contextlib
import math
import threading
import time
import warnings
from collections.abc import Callable, Sequence

import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.channels import worker
from zeroshard.comm.channels.mailbox import Json, Mailbox
from zeroshard.comm.health import blocking_calls, stack
from zeroshard.comm.health.advice import advice_for
from zeroshard.comm.health.blocking_calls import Blocked
from zeroshard.comm.health.peers import PROBE_EVERY, Agreement, Peer, Status
from zeroshard.comm.health.user_collectives import Issued, UserCollectives, is_ahead
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.process import forks

_FIRST_PROBE = 0.25  # seconds
_EAGER_PROBE = 0.002  # seconds, for a wait that may be given up, if another has been of late
_OF_LATE = 10.0
_POLL_EVERY = (0.0002, 0.01)  # seconds, at least and at most: a sixteenth of the wait so far
_SURELY_STUCK = 2.5  # seconds in the same collective, which this rank has not entered
_SURELY_STALLED = 4.0  # seconds in which a compute stream has not moved
_WARN_EVERY = 60.0
_SIGNS_OF_LIFE = 16  # each is good for one time limit
_SECONDS_TO_FIND_A_DEATH = 2.0
_SECONDS_FOR_A_WAITER = 3.0  # to name a failure on a thread, having first looked for a death
_SECONDS_FOR_LAST_WORDS = 0.25  # a rank that exits because of another's death says so first
_SECONDS_FOR_THE_STORE = 1.0
_USERS_CALL = "a call of torch.distributed"


class Watchdog:
    """One rank's knowledge of the others' health. It has no thread: the waiting thread asks, and listeners answer."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        store: dist.Store,
        backend: _compat.Backend,
        neighbours: Sequence[int],
        timeout: float,
    ) -> None:
        self.group = group
        self._store = store
        self.neighbours = neighbours
        self.timeout = timeout  # seconds for which a rank may stay silent
        self.time_limit = _compat.time_limit(group)  # seconds after which torch gives up on a collective of the group
        self.rank = group.rank()
        self.changed = threading.Condition()

        self.agreement: Agreement | None = None  # the one that this rank waits in
        self.agreements = 0  # that it has passed
        # The serial of a model, while this rank waits for its gradients only to bound memory. That wait is abandoned if
        # a peer is blocked elsewhere.
        self.optional_wait: int | None = None
        self.launched = 0  # collectives of the agreed order; see Note [The agreed order]
        self.priority = 0  # of the meeting that this rank waits for; see Note [Meetings]
        self.may_give_up = False  # whether it can go on alone instead
        self.waited = 0.0  # seconds, in all
        self.waits_given_up = 0
        self.last_served = 0.0  # when another rank last asked for a shard
        self.failure: str | None = None
        self.loop_knows = False  # whether the training thread has been given the failure, or has finished its script
        self.has_lost_a_rank = False  # after any other failure, all may prepare a model again
        self.left: dict[int, int] = {}  # ranks that finished their scripts after so many agreements, and still serve
        self.gone: set[int] = set()  # dead or unreachable
        self.linked: tuple[Watchdog, ...] = ()  # this rank's others for the same model, which fail with this one

        self.world_ranks = dist.get_process_group_ranks(group)
        self._peers: dict[int, Peer] = {}
        self.issued = UserCollectives(self.world_ranks)
        self._threads = {False: threading.get_ident()}  # that run the loop: outside backward, and within it
        self._gave_up_at = -math.inf
        self._first_gone: int | None = None
        self._is_closed = False
        self._calls = blocking_calls.BlockingCalls(self._explain_to_user)
        forks.call_in_child(self, lambda watchdog: setattr(watchdog, "changed", threading.Condition()))

        self.mailbox = Mailbox(backend, self.closed, self._on_error, self._on_lost_messages)
        self.mailbox.on("probe", self._on_probe)
        self.mailbox.on("status", self._on_status)
        self.mailbox.on("fail", self._on_fail)
        self.mailbox.on("refused", self.closed)
        self.mailbox.on("sign taken", lambda sender: self.mailbox.post_signs_of_life(sender, 1))

    def open(self) -> None:
        """Start to listen, once every handler is there."""
        # Any rank may come to wait for this one, for a read, and its first message may find the listener held up.
        for peer in range(len(self.world_ranks)):
            if peer != self.rank:
                self.mailbox.post_signs_of_life(peer, _SIGNS_OF_LIFE)
        self.mailbox.open()

    def close(self, in_order: bool) -> None:
        """Stop listening. With `in_order`, every rank has left or is gone."""
        self._is_closed = True
        self.linked = ()
        self.notify()
        self.mailbox.close((self.rank + 1) % len(self.world_ranks) if in_order else None, self.timeout)

    @property
    def is_healthy(self) -> bool:
        """Whether no rank has failed or died, as far as this one knows."""
        return not (self._is_closed or self.failure or self.gone)

    def name(self, peer: int) -> str:
        return f"rank {self.world_ranks[peer]}"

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
        give_up: Callable[[Status], bool] | None = None,
        deadline: float = math.inf,
        postpone: Callable[[], float] | None = None,
    ) -> bool:
        """Block until `done()` and return True, or raise the reason why that will never be.

        Args:
            done: Unless the wait is `polled`, whatever makes this true must call `notify`.
            operation: What this rank is doing, for errors.
            peers: The ranks that the wait needs, besides this rank's neighbours.
            alone: Whether it needs only the background threads of `peers`. It then outlasts a failure of the job.
            give_up: With this, return False at the `deadline`, or once this holds for a peer's answer to a probe.
            postpone: Gives a new deadline, after each round of probes.
        """
        if not alone:
            self._threads[_compat.in_backward()] = threading.get_ident()
        start = warned_at = time.monotonic()
        probe_at = start + _FIRST_PROBE
        if give_up is not None and start < self._gave_up_at + _OF_LATE:
            probe_at = start + _EAGER_PROBE  # the peer is probably still elsewhere
        try:
            while True:
                with self.changed:
                    is_lost = self._is_lost(peers, alone)  # first, since a peer may do its part and then leave
                    if done():
                        return True
                    now = time.monotonic()
                    seconds = min(probe_at, deadline) - now
                    if seconds > 0 and not is_lost:
                        if polled:
                            seconds = min(max((now - start) / 16, _POLL_EVERY[0]), _POLL_EVERY[1])
                        self.changed.wait(seconds)
                        continue
                if is_lost:
                    raise self.error(operation)

                answers = self._examine({*self.neighbours, *peers} - {self.rank}, operation, start, alone)
                now = time.monotonic()
                if postpone is not None:
                    deadline = postpone()
                if give_up is not None and (self.left or now >= deadline or any(map(give_up, answers))):
                    self._gave_up_at = now
                    self.waits_given_up += 1
                    return False
                if now - warned_at > _WARN_EVERY and self._warn(operation, now - start, {*self.neighbours, *peers}):
                    warned_at = now
                probe_at = now + min(PROBE_EVERY, self.timeout / 4, (now - start) / 2)
        finally:
            self.waited += time.monotonic() - start

    def may_need_this_rank(self, peer: Status) -> bool:
        """Say whether a peer has made a call of the user's that this rank has not, and so may be waiting in it."""
        if peer.blocked is not None or is_ahead(peer.on_nccl, self.issued.on_nccl()):
            return True
        # gloo blocks the host, so a peer that waits in a meeting of ours is past its calls.
        return not peer.priority and is_ahead(peer.on_gloo, self.issued.on_gloo())

    def has_a_stuck_stream(self, peer: Status) -> bool:
        """Say whether a peer's device surely waits in a collective of the user's that this rank has not issued."""
        return peer.stalled_for > _SURELY_STALLED and is_ahead(peer.on_nccl, self.issued.on_nccl())

    def most_wait_with(self, priority: int, since: float) -> bool:
        """Say whether over half of this rank and its neighbours wait for a meeting, going by their answers `since`."""
        others = set(self.neighbours) - {self.rank}
        answers = [self._peers[peer] for peer in others if peer in self._peers]
        waiting = 1 + sum(state.answered_at > since and state.status.priority == priority for state in answers)
        return 2 * waiting > 1 + len(others)

    def look_around(self, operation: str, start: float, peers: Sequence[int] | None = None) -> None:
        """For a background thread: probe the neighbours, or `peers`, once, as a wait that began at `start` would."""
        self._examine(set(self.neighbours if peers is None else peers) - {self.rank}, operation, start, alone=True)

    def look_after_users_call(self, earlier: int | None) -> int | None:
        """For a background thread: if the loop is still in the user's call with this serial, probe the neighbours.

        Returns the serial of the call that it is in now.
        """
        threads = [*self._threads.values()]
        serial = self._calls.serial(threads)
        if serial is not None and serial == earlier:
            self.look_around(_USERS_CALL, time.monotonic())
            if self.failure or self.gone - self.left.keys():
                self._calls.free_soon(threads, str(self.error(_USERS_CALL)))
        return serial

    def linger(self, peer: int, operation: str) -> None:
        """Block until `peer` has finished too, or is gone. Nothing here is an error for this rank."""
        start = warned_at = time.monotonic()
        while True:
            with self.changed:
                if self.changed.wait_for(lambda: peer in self.left or peer in self.gone, PROBE_EVERY):
                    return
            self._examine({peer}, operation, start, alone=False)
            if self.failure and self.may_need_this_rank(self._peers.get(peer, Peer()).status):
                self.gone.add(peer)  # it would wait for us in turn; a closed connection frees it
            now = time.monotonic()
            if now - warned_at > _WARN_EVERY and self._warn(operation, now - start, {peer} & {*self.neighbours}):
                warned_at = now

    def _warn(self, operation: str, seconds: float, peers: set[int]) -> bool:
        """Say where these ranks are, unless all of them only wait with this one."""
        states = {peer: self._peers[peer] for peer in sorted(peers - {self.rank, *self.left}) if peer in self._peers}
        if all(self.agreement is not None and state.status.agreement == self.agreement for state in states.values()):
            return False
        places = "; ".join(f"{self.name(peer)} {state.place}" for peer, state in states.items())
        warnings.warn(
            f"{self.name(self.rank)} has waited {seconds:.0f} seconds in {operation}, at "
            f"{stack.line_of_thread(self._threads[False])}, and goes on waiting: {places}.",
            ZeroshardWarning,
            stacklevel=2,
        )
        return True

    def _is_lost(self, peers: Sequence[int], alone: bool) -> bool:
        """Say whether the wait can no longer end well."""
        if alone:
            return not self.gone.isdisjoint(peers)
        if self.failure or self.gone:
            return True
        agreement = self.agreement
        return agreement is not None and any(count <= agreement.number for count in list(self.left.values()))

    def _examine(self, suspects: set[int], operation: str, start: float, alone: bool) -> list[Status]:
        """Judge the answers given since `start`, and ask again. Returns those answers."""
        answers = []
        for state in list(self._peers.values()):
            if (blocked := state.status.blocked) is not None and state.answered_at > start:
                suspects = suspects | self._ranks_in(blocked)
        for peer in sorted(suspects - self.gone - {self.rank}):
            state = self._peers.setdefault(peer, Peer())
            if state.silent_for is not None:
                self._count_silence(peer, state, operation)
                continue
            if state.answered_at > start:
                answers.append(state.status)
                if not alone and self.agreement is not None:
                    self._judge(peer, state, self.agreement, start)
            state.silent_for = 0.0
            state.examined_at = time.monotonic()
            self.mailbox.send(peer, "probe", self.issued.on_nccl())
        return answers

    def _count_silence(self, peer: int, state: Peer, operation: str) -> None:
        """Add to a peer's silence. A long gap since the last look does not count: the job may have been suspended."""
        now = time.monotonic()
        with self.changed:
            if state.silent_for is None:
                return
            silent_for = state.silent_for + min(now - state.examined_at, 2 * PROBE_EVERY, self.timeout / 2)
            state.silent_for = silent_for
            state.examined_at = now
        if silent_for > _FIRST_PROBE:
            self.mailbox.send(peer, "knock")  # only a send shows that a connection has closed
        sign = state.sign_of_life
        if sign is None and silent_for > self.timeout / 4:
            state.sign_of_life = self.mailbox.take_sign_of_life(peer)
            self.mailbox.send(peer, "sign taken")
        elif sign is not None and sign.done() and sign.exception() is None:
            state.sign_of_life = None
            with self.changed:
                if state.silent_for is not None:
                    state.silent_for -= self.timeout
        elif silent_for > self.timeout:
            self._fail_as_unreachable(peer, operation)

    def _ranks_in(self, collective: Blocked) -> set[int]:
        needed = {need.rank for need in collective.needs}
        return {peer for peer, rank in enumerate(self.world_ranks) if rank in needed}

    def _is_hopeless(self, collective: Blocked, ours: Agreement, start: float) -> bool:
        """Say whether a peer's call needs ranks that have not done their parts, and wait for that peer."""

        def never_comes(need: blocking_calls.Need) -> bool:
            if need.rank == self.world_ranks[self.rank]:
                return not (need.is_met(counts) or self._calls.is_made_elsewhere(need, [*self._threads.values()]))
            other = self._peers.get(self.world_ranks.index(need.rank)) if need.rank in self.world_ranks else None
            if other is None or other.answered_at < start:
                return False
            status = other.status
            return (
                status.agreement is not None
                and status.agreement.number == ours.number
                and not need.is_met(status.counts)
            )

        counts = self._calls.counts()
        return bool(collective.needs) and (all if collective.any_will_do else any)(map(never_comes, collective.needs))

    def _judge(self, peer: int, state: Peer, ours: Agreement, start: float) -> None:
        """Fail the job if the peer's answer shows that it can never come to our agreement."""
        status = state.status
        theirs = status.agreement
        if theirs is not None and theirs.number == ours.number and theirs.operation != ours.operation:
            self.mismatch(peer, theirs.operation, ours.operation)
        is_stuck = state.answered_at - max(state.blocked_since, start) > _SURELY_STUCK
        if status.blocked is not None and is_stuck and self._is_hopeless(status.blocked, ours, start):
            self.mismatch(peer, status.blocked.text, ours.operation)
        if state.answered_at - start > _SURELY_STALLED and self.has_a_stuck_stream(status):
            self.mismatch(peer, f"a collective on its device, issued at or before {status.line}", ours.operation)

    # Failing

    def error(self, operation: str) -> ZeroshardError:
        """Return why this rank cannot go on. If it is the first to know, it tells the others."""
        self.loop_knows |= threading.get_ident() in self._threads.values()
        if self.failure is None and self._first_gone is not None:
            with self.changed:
                self.changed.wait_for(lambda: self.failure, _SECONDS_FOR_LAST_WORDS)
            self._fail_for_death(self._first_gone, operation)
        if self.failure is None:
            self.fail(
                f"{self.name(min(self.left))} has left its loop and finished its script, "
                f"but {self.name(self.rank)} waits for it in {operation}. "
                f"{advice_for(operation)}"
            )
        return ZeroshardError(self.failure)

    def find_failure(self, operation: str, seconds: float = _SECONDS_TO_FIND_A_DEATH) -> ZeroshardError | None:
        """Block for a moment to find out whether a rank has died, since a transfer has broken."""
        self._look_for_a_death(lambda: self.gone or self.failure, seconds)
        return self.error(operation) if self.gone or self.failure else None

    def on_thread_failure(self, thread: str, error: BaseException) -> None:
        """End the job soon, unless a death explains the error, or whoever waits for the thread has ended it by then.

        That one can say what the rank was doing. It does not block. See Note [Failures on threads].
        """
        message = self._failure_on(thread, error)

        def end_the_job() -> None:
            try:
                self._look_for_a_death(lambda: self.gone or self.failure, _SECONDS_FOR_A_WAITER)
            finally:
                if not (self.gone or self._is_closed):
                    self.fail(message)

        if self.is_healthy:
            try:
                worker.run_apart("verdict", end_the_job)
            except RuntimeError:  # the process can start no more threads
                self.fail(message)

    def has_gone(self, peer: int) -> bool:
        """Block for a moment to say whether this peer's connection has closed, since a transfer to it has broken."""
        self._look_for_a_death(lambda: peer in self.gone, _SECONDS_TO_FIND_A_DEATH)
        return peer in self.gone or self._is_closed

    def _look_for_a_death(self, is_found: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_found() and time.monotonic() < deadline:
            self.tell_all("knock")
            with self.changed:
                self.changed.wait_for(is_found, _FIRST_PROBE)

    def _failure_on(self, thread: str, error: BaseException) -> str:
        return f"{self.name(self.rank)} failed on its `{thread}` thread: {type(error).__name__}: {error}"

    def _explain_to_user(self) -> str | None:
        error = None if self._is_closed else self.find_failure(_USERS_CALL)
        return None if error is None else str(error)

    def fail(self, message: str, is_a_death: bool = False) -> ZeroshardError:
        """End the job for every rank. The first failure is the one that counts."""
        self.loop_knows |= threading.get_ident() in self._threads.values()
        if self.failure is None or (is_a_death and not self.has_lost_a_rank):
            self.has_lost_a_rank |= is_a_death
            self.failure = self.failure or message
            self.tell_all("fail", self.failure, is_a_death)
            self._fail_linked(self.failure)
            self.notify()
        return ZeroshardError(self.failure)

    def _fail_linked(self, message: str) -> None:
        for other in self.linked:
            if not other._is_closed:
                other.fail(message)

    def mismatch(self, peer: int, theirs: str, ours: str) -> ZeroshardError:
        """End the job because two ranks are in different operations."""
        (first, one), (second, other) = sorted([(peer, theirs), (self.rank, ours)])
        fix = advice_for(one, other)
        return self.fail(f"{self.name(first)} is in {one}, but {self.name(second)} is in {other}. {fix}")

    def tell_all(self, kind: str, *fields: Json) -> None:
        for peer in range(len(self.world_ranks)):
            if peer != self.rank and peer not in self.gone:
                self.mailbox.send(peer, kind, *fields)

    def closed(self, peer: int) -> None:
        """Note that the connection to a peer has closed."""
        if self._first_gone is None:
            self._first_gone = peer
        self.gone.add(peer)
        self.notify()

    def _fail_for_death(self, peer: int, operation: str) -> None:
        self._blame(
            f"{self.name(peer)} has died{self._peers.get(peer, Peer()).last_seen}: its connection closed while "
            f"{self.name(self.rank)} was in {operation}. Look in its output for the cause, such as a lack of memory."
        )

    def _fail_as_unreachable(self, peer: int, operation: str) -> None:
        self._blame(
            f"{self.name(peer)} is unreachable{self._peers[peer].last_seen}: it has not answered for {self.timeout:g} "
            f"seconds, while {self.name(self.rank)} waited in {operation}. Check its host and the network, "
            "or raise the `timeout` option."
        )
        self.closed(peer)

    def _blame(self, message: str) -> None:
        """A rank that is lost in mid-message leaves its receiver deaf. So the first verdict is in the store as well."""
        verdict = worker.run_apart("verdict", lambda: self._store.compare_set("verdict", "", message).decode())
        has_answered = worker.is_done_within(verdict, _SECONDS_FOR_THE_STORE) and verdict.exception() is None
        self.fail(verdict.result() if has_answered else message, is_a_death=True)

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

    def _on_lost_messages(self, thread: str, error: BaseException) -> None:
        """This rank can no longer count on hearing or being heard. End the job, and all reads by it and from it."""
        if self._is_closed:
            return
        self.fail(f"{self._failure_on(thread, error)}. It has lost touch with the other ranks.")
        self.tell_all("refused")
        for peer in range(len(self.world_ranks)):
            if peer != self.rank:
                self.closed(peer)

    def _on_probe(self, sender: int, senders_counts: Issued) -> None:
        status = Status(
            self.agreement, self.optional_wait, self.launched, self.priority, self.may_give_up, stack.UNKNOWN_LINE
        )
        threads = [*self._threads.values()]
        # The loop runs on while we look at it. An answer without details still shows that this rank lives.
        with contextlib.suppress(Exception):
            line = stack.line_of_thread(self._threads[False])
            status = status._replace(line=line, on_nccl=self.issued.on_nccl(), on_gloo=self.issued.on_gloo())
            if status.agreement is None:
                status = status._replace(blocked=self._calls.blocked(threads, self.world_ranks[sender]))
            else:
                status = status._replace(counts=self._calls.report(threads))
            if is_ahead(status.on_nccl, senders_counts):
                status = status._replace(stalled_for=self.issued.stalled_for())
        self.mailbox.send(sender, "status", status)

    def _on_status(self, sender: int, fields: Json) -> None:
        state = self._peers.setdefault(sender, Peer())
        now = time.monotonic()
        status = Status.from_json(fields)
        if status.blocked is not None and self._has_done_its_part(status.blocked):
            status = status._replace(blocked=None)  # the peer is only behind
        earlier = state.status.blocked
        if (status.blocked and status.blocked.serial) != (earlier and earlier.serial):
            state.blocked_since = now
        with self.changed:
            state.status = status
            state.answered_at = now
            state.silent_for = None
            if state.sign_of_life is not None and state.sign_of_life.done():
                state.sign_of_life = None

    def _has_done_its_part(self, collective: Blocked) -> bool:
        counts = self._calls.counts()
        own = [need for need in collective.needs if need.rank == self.world_ranks[self.rank]]
        return bool(own) and all(need.is_met(counts) for need in own)

    def _on_fail(self, sender: int, message: str, is_a_death: bool) -> None:
        self.has_lost_a_rank |= is_a_death
        if self.failure is None:
            self._fail_linked(message)
            self.failure = message
            self.notify()
            self._calls.free_soon([*self._threads.values()], message)
