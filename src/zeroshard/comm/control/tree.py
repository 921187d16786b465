"""A session of several processes. Agreements go up a tree of the ranks and come down again."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zeroshard.comm.channels.mailbox import Json, hang_up
from zeroshard.comm.control.meetings import TreeMeetings
from zeroshard.comm.control.session import Result, Session
from zeroshard.comm.control.votes import Merge, first, if_alike
from zeroshard.comm.health import user_collectives
from zeroshard.comm.health.monitor import CallMonitor, DeviceMonitor
from zeroshard.comm.health.peers import Agreement, Status
from zeroshard.comm.health.watchdog import Watchdog
from zeroshard.errors import ZeroshardError
from zeroshard.memory.shard import Key, Shard

_FAN_OUT = 8
_SECONDS_TO_FIND_A_CAUSE = 0.5


class _Ballot(NamedTuple):
    """What a rank sends up the tree for itself and the ranks below it, and what comes down for all."""

    operation: str
    payload: Json
    unused: list[int]  # the serials of published shards that none of these ranks needs any more
    issued: user_collectives.Issued | None  # the user's collectives so far; None once two ranks differ


class TreeSession(Session):
    """An agreement costs each rank a few messages at any scale.

    A shard stays published until every rank has dropped its tensor, since another may still read it. Each agreement
    finds out which are unused everywhere, and frees them.
    """

    has_peers = True

    def __init__(self, group: dist.ProcessGroup, store: dist.Store, backend: Any, timeout: float) -> None:
        super().__init__(group, store)
        self.children = self._children_of(self.rank)
        neighbours = list(self.children)
        if self.rank > 0:
            self.parent = (self.rank - 1) // _FAN_OUT
            neighbours += [self.parent, *self._children_of(self.parent)]

        self._from_children: dict[tuple[int, int], _Ballot] = {}  # by the agreement's number and the child
        self._from_parent: dict[int, _Ballot] = {}
        self._published: dict[int, Sequence[Shard]] = {}
        self.unused: set[int] = set()  # the serials of those that this rank no longer needs
        self._woken: Future[None] = Future()
        self._agreeing = threading.Lock()

        self.watchdog = Watchdog(group, store, backend, neighbours, timeout)
        self.mailbox = self.watchdog.mailbox
        self.meetings = TreeMeetings(self.watchdog, self.parent, self.children)
        self.timeout = timeout
        self.time_limit = self.watchdog.time_limit
        self.mailbox.on("wake up", self._on_wake_up)
        self.mailbox.on("up", self._on_up)
        self.mailbox.on("down", self._on_down)
        self.mailbox.on("farewell", self._on_farewell)

    def _children_of(self, rank: int) -> list[int]:
        start = rank * _FAN_OUT + 1
        return list(range(start, min(self.size, start + _FAN_OUT)))

    def open(self, check_reads: Callable[[float], None]) -> None:
        """Start to listen and to watch the other ranks, once every handler of a message is there."""
        self.watchdog.open()
        self._start(CallMonitor(self.watchdog, check_reads))

    def use_device(self, device: torch.device) -> None:
        super().use_device(device)
        self.watchdog.issued.stream = torch.accelerator.current_stream(device)
        self._start(DeviceMonitor(self.watchdog, self.launches, self.backends))

    def _start(self, monitor: CallMonitor | DeviceMonitor) -> None:
        self.worker(monitor.name).submit(functools.partial(monitor.run, self.closed))

    @property
    def usable(self) -> bool:
        return not (self.closed.is_set() or self.watchdog.failure or self.watchdog.gone)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = self.watchdog.timeout = seconds

    def fail(self, message: str) -> ZeroshardError:
        return self.watchdog.fail(message)

    def fail_with(self, others: Sequence[Session]) -> None:
        watchdogs = {other.watchdog for other in others if isinstance(other, TreeSession) and other is not self}
        self.watchdog.linked = tuple({*self.watchdog.linked, *watchdogs})

    def _on_thread_failure(self, thread: str, error: BaseException) -> None:
        self.watchdog.on_thread_failure(thread, error)

    def has_died(self, rank: int, operation: str) -> bool | None:
        if rank not in self.world_ranks or self.closed.is_set():
            return None
        peer = self.world_ranks.index(rank)
        self.watchdog.look_around(operation, time.monotonic(), [peer])
        return peer in self.watchdog.gone

    def lost_rank(self, operation: str) -> ZeroshardError | None:
        if self.usable or self.closed.is_set():
            return None
        error = self.watchdog.error(operation)
        return error if self.watchdog.has_lost_a_rank else None

    # Agreeing

    def agree(self, operation: str, payload: Json = None, merge: Merge = first) -> Json:
        self.refuse_forks(operation)
        with self.uninterrupted(operation):
            self.finish_pending()
            if self.end_pass is not None:  # a peer may need this rank's collectives in order to get here
                self.end_pass()
            ballot = self._exchange(operation, payload, merge)
            if ballot.issued is None:
                self._rule_out_stuck_streams(operation)
        return ballot.payload

    def _rule_out_stuck_streams(self, operation: str) -> None:
        """Wait for this rank's stream and agree again, since some rank has issued a collective that another has not.

        If that rank's stream waits for it, ours must not follow. It then never comes, and is judged as usual.
        """
        stream = self.watchdog.issued.stream
        if stream is not None:
            self.poll(stream.record_event().query, operation)
        self._exchange(operation, None, first)
        self.watchdog.issued.restart_nccl_counts()

    def _exchange(self, operation: str, payload: Json, merge: Merge) -> _Ballot:
        """Merge the children's ballots with this rank's, send that up, and pass down what comes back."""
        watchdog = self.watchdog
        if watchdog.failure:
            raise watchdog.error(operation)
        if not self._agreeing.acquire(blocking=False):
            raise self.fail(
                f"One thread of {self.name(self.rank)} began {operation} while another was in an exchange with the "
                "other ranks. Other threads may read and evaluate. Leave training, edits and saving to one."
            )
        number = self.agreements
        watchdog.agreement = Agreement(number, operation)
        try:
            ballot = _Ballot(operation, payload, list(self.unused), watchdog.issued.enter_agreement())
            watchdog.until(lambda: all((number, child) in self._from_children for child in self.children), operation)
            for child in self.children:
                theirs = self._from_children.pop((number, child))
                if theirs.operation != operation:
                    raise watchdog.mismatch(child, theirs.operation, operation)
                unused = list(set(ballot.unused).intersection(theirs.unused))
                issued = if_alike(ballot.issued, theirs.issued)
                ballot = _Ballot(operation, merge(ballot.payload, theirs.payload), unused, issued)

            if self.parent is not None:
                self.mailbox.send(self.parent, "up", number, ballot)
                watchdog.until(lambda: number in self._from_parent, operation)
                ballot = self._from_parent.pop(number)
            for child in self.children:
                self.mailbox.send(child, "down", number, ballot)
            self.agreements = watchdog.agreements = number + 1
        finally:
            watchdog.agreement = None
            self._agreeing.release()
        if ballot.unused:
            self.unpublish(ballot.unused)
        return ballot

    # Shards that other ranks may read

    def publish(self, serial: int, shards: Sequence[Shard], owner: object) -> None:
        if serial not in self._published:
            self._published[serial] = shards
            weakref.finalize(owner, self.unused.add, serial).atexit = False

    def unpublish(self, serials: Sequence[int]) -> None:
        for serial in serials:
            self.unused.discard(serial)
            self._published.pop(serial, None)

    def published(self, key: Key) -> Shard:
        """Return this rank's shard of the tensor that another rank asks for. Any thread may call this."""
        self.watchdog.last_served = time.monotonic()
        if key.serial not in self._published:
            raise ZeroshardError(
                "Another rank reads a sharded tensor that this rank no longer has. Keep it on every rank, or clone it."
            )
        return self._published[key.serial][key.number]

    # Waiting

    def await_version(self, version: int) -> None:
        with self.watchdog.changed:
            while self.version < version and not self.closed.is_set():
                # A failure can reach one rank before the end of an agreement that another has passed.
                if not self.usable and not self.gate.is_mutating:
                    raise ZeroshardError("the job failed before it could make the reader's last change")
                self.watchdog.changed.wait(_SECONDS_TO_FIND_A_CAUSE)

    def _version_changed(self) -> None:
        self.watchdog.notify()

    def wait(self, future: Future[Result], operation: str, peers: Sequence[int] = (), alone: bool = False) -> Result:
        if not future.done():
            self.refuse_forks(operation)
            future.add_done_callback(self.watchdog.notify)
            self.watchdog.until(future.done, operation, peers, alone=alone)
        error = future.exception()
        if isinstance(error, ZeroshardError):
            raise self.fail(f"{error} (on {self.name(self.rank)}, in {operation})") from error
        if error is not None:
            raise self.explain(error, operation) from error
        return future.result()

    def wait_unless_peer_blocked(self, future: Future[Any], operation: str, model: int, for_good: bool = False) -> bool:
        if future.done():
            return True
        future.add_done_callback(self.watchdog.notify)

        def is_blocked(peer: Status) -> bool:
            in_meeting = peer.priority and not (for_good and peer.may_give_up)
            if peer.agreement or peer.blocked or in_meeting or self.watchdog.has_a_stuck_stream(peer):
                return True
            return peer.optional_wait not in (None, model)

        self.watchdog.optional_wait = model
        try:
            return self.watchdog.until(future.done, operation, give_up=is_blocked)
        finally:
            self.watchdog.optional_wait = None

    def wait_for_all_ranks(self, future: Future[Any], operation: str) -> bool:
        future.add_done_callback(self.watchdog.notify)
        deadline = time.monotonic() + max(self.time_limit, self.watchdog.timeout)
        return self.watchdog.until(future.done, operation, give_up=lambda _: False, deadline=deadline)

    def poll(self, done: Callable[[], bool], operation: str, timeout: float | None = None) -> bool:
        watchdog = self.watchdog
        try:
            if done():
                return True
            if timeout == 0:
                return False
            if timeout is None:
                is_done = watchdog.until(done, operation, polled=True)
            else:
                end = time.monotonic() + timeout
                is_done = watchdog.until(
                    done, operation, polled=True, give_up=watchdog.may_need_this_rank, deadline=end
                )
            self.refuse_if_aborted()  # a collective that is aborted ends too
            return is_done
        except ZeroshardError:
            raise
        except RuntimeError as error:
            raise self.explain(error, operation) from error

    @property
    def waited(self) -> float:
        return self.watchdog.waited

    @property
    def waits_given_up(self) -> int:
        return self.watchdog.waits_given_up

    def users_calls(self, of_subgroups: bool = False) -> tuple[int, ...]:
        return self.watchdog.issued.totals(of_subgroups)

    def explain(self, error: BaseException, operation: str) -> ZeroshardError:
        if (failure := self.watchdog.find_failure(operation)) is not None:
            return failure
        return self.fail(f"{self.name(self.rank)} failed in {operation}: {type(error).__name__}: {error}")

    def death_behind(self, error: BaseException, operation: str) -> ZeroshardError | None:
        may_be_the_backends = isinstance(error, RuntimeError) and not isinstance(error, ZeroshardError)
        return self.watchdog.find_failure(operation, _SECONDS_TO_FIND_A_CAUSE) if may_be_the_backends else None

    def wake_others(self) -> None:
        self.watchdog.tell_all("wake up")

    def woken(self) -> Future[None]:
        self._woken = Future()
        return self._woken

    # Leaving

    def announce_exit(self, error: BaseException | None) -> None:
        watchdog = self.watchdog
        watchdog.loop_knows = True
        if error is None:
            self.mailbox.say_farewell(sorted(set(range(self.size)) - {self.rank, *watchdog.gone}), self.agreements)
            return
        # A RuntimeError may be the backend's, and only follow from another rank's death. Then that one is to blame.
        if (cause := self.death_behind(error, "its script")) is not None:
            print(f"zeroshard: {cause}", file=sys.stderr, flush=True)
        elif watchdog.gone:
            watchdog.error("its script")
        watchdog.fail(f"{self.name(self.rank)} has died of {type(error).__name__}: {error}", is_a_death=True)

    def leave(self, linger: bool = True) -> None:
        if self.closed.is_set():
            return
        if linger:
            self.announce_exit(None)
            self._serve_until_all_have_left()
        self.closed.set()

        all_have_left = linger and len(self.watchdog.left) == self.size - 1
        self.watchdog.close(in_order=all_have_left)
        is_orderly = all_have_left and not self.watchdog.failure and self._collectives_end()
        for backend in self.backends:
            if isinstance(backend, dist.ProcessGroupGloo):
                hang_up(backend)
            elif is_orderly:
                backend.shutdown()
            elif not self.launches.were_aborted:
                backend.abort()
        super().leave()
        self._published.clear()

    def _collectives_end(self) -> bool:
        """Wait for the last collectives, up to the time limit. Shutting a communicator down would wait without one."""
        deadline = time.monotonic() + self.watchdog.timeout
        with contextlib.suppress(RuntimeError):  # one has failed
            while (launch := self.launches.oldest_unfinished()) is not None:
                if time.monotonic() > deadline:
                    print(f"zeroshard: {launch.describe(self.world_ranks)} has stalled.", file=sys.stderr, flush=True)
                    return False
                time.sleep(0.01)
            return True
        return False

    def _serve_until_all_have_left(self) -> None:
        watchdog = self.watchdog
        operation = "its exit, having finished its script"
        has_failed = watchdog.failure is not None
        watchdog.agreement = None if has_failed else Agreement(self.agreements, operation)
        while staying := set(range(self.size)) - {self.rank, *watchdog.left, *watchdog.gone}:
            watchdog.linger(min(staying), operation)
        watchdog.agreement = None
        if not has_failed and watchdog.gone - watchdog.left.keys():
            print(f"zeroshard: {watchdog.error(operation)}", file=sys.stderr, flush=True)

    # Handlers, which run on a listening thread

    def _on_up(self, sender: int, number: int, ballot: list[Json]) -> None:
        self._from_children[number, sender] = _Ballot(*ballot)
        self.watchdog.notify()

    def _on_down(self, sender: int, number: int, ballot: list[Json]) -> None:
        self._from_parent[number] = _Ballot(*ballot)
        self.watchdog.notify()

    def _on_wake_up(self, sender: int) -> None:
        woken = self._woken
        if not woken.done():
            woken.set_result(None)

    def _on_farewell(self, sender: int, agreements: int) -> None:
        self.watchdog.left[sender] = agreements
        self.watchdog.notify()
