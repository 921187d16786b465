"""The ranks of one process group, and how they agree before any shard changes. See Note [Agreements]."""

# Note [Agreements]
# Whatever changes a shard happens right after an agreement: each rank says which operation it is about to run, and goes
# on once all have named the same. Each such change starts a new version. Reading needs no agreement. A request names
# the reader's version, and the owner's background thread answers it once the owner has reached that version. The owner
# cannot be past it, since that would have taken an agreement with the reader. So one rank alone can read, and it sees
# the values of its own step.

from __future__ import annotations

import abc
import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.channels.mailbox import Json
from zeroshard.comm.channels.worker import Worker
from zeroshard.comm.control.gate import Gate
from zeroshard.comm.control.meetings import Meetings
from zeroshard.comm.control.votes import NO_VOTE, Merge, Vote, first
from zeroshard.comm.health.launches import Launches
from zeroshard.errors import ZeroshardError
from zeroshard.memory.shard import Shard
from zeroshard.process import signals, streams
from zeroshard.process.streams import SideStream

Result = TypeVar("Result")
AnyVote = TypeVar("AnyVote", bound=Vote)


class Session(abc.ABC):
    """One rank's side of a process group. All the models that are prepared on the group share it.

    Unless a method says otherwise, the training thread calls it. An `operation` says in the user's words what the rank
    is doing: ranks compare it when they agree, and errors quote it.
    """

    has_peers: bool  # whether the group has another process in it
    meetings: Meetings
    timeout = math.inf  # seconds for which a rank may stay silent
    time_limit = math.inf  # seconds after which torch gives up on a collective of the group

    def __init__(self, group: dist.ProcessGroup, store: dist.Store) -> None:
        self.group = group
        self.store = store
        self.rank = group.rank()
        self.size = group.size()
        self.world_ranks = dist.get_process_group_ranks(group)  # a session outlives destroy_process_group()
        self.parent: int | None = None  # in the tree of ranks that messages follow
        self.children: list[int] = []

        self.version = 0
        self.agreements = 0
        self.steps = 0
        self.bytes_copied = 0  # between an accelerator and the host, for offloaded shards

        self.serving = SideStream(torch.device("cpu"))  # for reads by other ranks, which wait only for `written`
        self.written: torch.Event | None = None  # follows the last change to shards on an accelerator
        self.device_read: torch.Event | None = None  # follows a side stream's last copy of a shard
        self.host_read: torch.Event | None = None  # the same, for a shard on the host
        self.in_flight: set[Work] = set()  # transfers that every rank has started, or that need no other rank's loop
        self.abandoned: list[Work] = []  # all-gathers of the agreed order that nobody will use, oldest first
        self.launches = Launches()
        self.runs_ahead = (
            False  # whether a stream may wait for the running pass's collectives. See Note [Running ahead]
        )
        self.closed = threading.Event()
        self.backends: list[Any] = []  # further process groups, which end with the session

        # What higher layers have begun, and not finished. Between the parts of a steady step, both are empty.
        self.pending: dict[object, Callable[[], None]] = {}  # see `finish_pending`
        self.end_pass: Callable[[], None] | None = None  # launches what other ranks count on, before an agreement

        self._workers: weakref.WeakSet[Worker] = weakref.WeakSet()  # each is kept alive by its thread
        self._serial = 0
        self._process = os.getpid()
        self._loop_thread = threading.get_ident()
        self.gate = Gate()

    # What depends on whether there are other processes

    @property
    @abc.abstractmethod
    def usable(self) -> bool:
        """Whether the ranks can still agree: none has failed, died or left."""

    @abc.abstractmethod
    def agree(self, operation: str, payload: Json = None, merge: Merge = first) -> Json:
        """Block until every rank has called this for the same operation. Returns the ranks' payloads, merged."""

    @abc.abstractmethod
    def wait(self, future: Future[Result], operation: str, peers: Sequence[int] = (), alone: bool = False) -> Result:
        """Block for the result of background work, or raise the reason why there will be none.

        Work that this rank does `alone` needs only the background threads of `peers`, so it outlasts a failure.
        """

    @abc.abstractmethod
    def wait_unless_peer_blocked(self, future: Future[Any], operation: str, model: int, for_good: bool = False) -> bool:
        """Block for a model's background work, but give up if a peer is blocked elsewhere. Return whether it is done.

        With `for_good`, a peer does not count as blocked in a wait that it will give up by itself.
        """

    def wait_for_all_ranks(self, future: Future[Any], operation: str) -> bool:
        """Block for work that every rank has begun. Return False if it outlasts the process group's time limit."""
        return True

    def poll(self, done: Callable[[], bool], operation: str, timeout: float | None = None) -> bool:
        """Block until the device has finished work that needs other ranks. With none, there is no reason to.

        With `timeout`, return False after so many seconds, or once a peer is held up by a collective of the user's.
        """
        return True

    @property
    def waited(self) -> float:
        """The seconds that this rank has spent waiting for others."""
        return 0.0

    @property
    def waits_given_up(self) -> int:
        """How often this rank has stopped waiting for a meeting or a transfer."""
        return 0

    def users_calls(self, of_subgroups: bool = False) -> tuple[int, ...]:
        """On an accelerator, return how many calls each backend of the user's groups has had. Any thread may ask."""
        return ()

    def explain(self, error: BaseException, operation: str) -> BaseException:
        """Return the error to raise for a transfer that broke, most likely since a rank died. It blocks to see."""
        return error

    def death_behind(self, error: BaseException, operation: str) -> ZeroshardError | None:
        """Block to see whether a rank has died. An accelerator raises a collective's error from any later call."""
        return None

    @contextlib.contextmanager
    def naming_deaths(self, operation: str) -> Iterator[None]:
        """Replace an error of the backend's by one that names the rank which has died, if one has."""
        try:
            yield
        except RuntimeError as error:
            if (death := self.death_behind(error, operation)) is not None:
                raise death from error
            raise

    @abc.abstractmethod
    def fail(self, message: str) -> ZeroshardError:
        """End the job on every rank, from any thread. Returns the error to raise."""

    def publish(self, serial: int, shards: Sequence[Shard], owner: object) -> None:  # noqa: B027
        """Let other ranks read `shards`, whose keys are (serial, index), for as long as `owner` lives on any rank."""

    def unpublish(self, serials: Sequence[int]) -> None:  # noqa: B027
        """Within a mutation: free these shards now, though their owners still live."""

    def free_completed_transfers(self) -> None:
        """Drop the transfers that are over, with their buffers. Any thread may call this."""
        for work in list(self.in_flight):
            if work.is_over():
                self.in_flight.discard(work)
        for work in list(self.abandoned):
            if work.is_over():
                work.holds = None

    def use_device(self, device: torch.device) -> None:
        """Set up for collectives on this accelerator. It is called once, when the first model there is prepared."""
        self.serving = SideStream(device)

    def fail_with(self, others: Sequence[Session]) -> None:  # noqa: B027
        """From now on, let a failure of this session end these too."""

    def has_died(self, rank: int, operation: str) -> bool | None:
        """Probe a rank, as the world numbers it, and say whether it is known to be dead. Any thread may call this.

        Return None if this session cannot ask it. Ask again to learn more.
        """
        return None

    def lost_rank(self, operation: str) -> ZeroshardError | None:
        """Return the error for a rank that has died or is unreachable. After any other failure, the ranks may go on."""
        return None

    def announce_exit(self, error: BaseException | None) -> None:  # noqa: B027
        """Tell the other ranks that this one has finished its script, or dies of `error`. It does not wait for them."""

    def wake_others(self) -> None:  # noqa: B027
        """End the futures that the other ranks have from `woken`."""

    def woken(self) -> Future[None]:
        """Return a future that ends when another rank next calls `wake_others`."""
        return Future()

    def await_version(self, version: int) -> None:  # noqa: B027
        """For a background thread: block until this rank has made the changes that a reader has seen begin."""

    def set_timeout(self, seconds: float) -> None:  # noqa: B027
        """Set how long a rank may stay silent before it counts as unreachable."""

    def _version_changed(self) -> None:  # noqa: B027
        """Wake the threads in `await_version`."""

    def leave(self, linger: bool = True) -> None:
        """Stop every thread. With `linger`, first serve the other ranks until they are done too, which blocks."""
        self.closed.set()
        for worker in list(self._workers):
            worker.close(5)

    # Agreeing

    def vote(self, operation: str, vote: AnyVote) -> AnyVote:
        """Agree, and return the ranks' votes, merged. Every rank calls this, and it blocks."""
        cls: Callable[..., AnyVote] = type(vote)  # a vote travels as a list of its fields
        return cls(*self.agree(operation, vote, lambda ours, theirs: cls(*ours).merge(cls(*theirs))))

    def collect(self, operation: str, payload: Json) -> list[Json]:
        """Agree, and return every rank's payload in rank order. Every rank calls this, and it blocks."""
        pairs = self.agree(operation, [[self.rank, payload]], lambda ours, theirs: ours + theirs)
        by_rank = dict(pairs)
        return [by_rank.get(rank, payload) for rank in range(self.size)]

    @contextlib.contextmanager
    def mutation(self, operation: str, vote: AnyVote = NO_VOTE) -> Iterator[AnyVote]:  # type: ignore[assignment]
        """Agree, give the ranks' merged vote, and let the block change shards. A new version starts at its end.

        Every rank enters it. Entering blocks until all have come, and no read is in flight.
        """
        if not _compat.in_backward():
            self._loop_thread = threading.get_ident()
        self.finish_pending()
        with self.uninterrupted(operation), self.gate.mutating():
            # This rank's reads must be over before it votes, since their owners may change the shards after that.
            for work in list(self.in_flight):
                work.wait(operation)
            merged = self.vote(operation, vote)
            # Only now is every rank known to have launched these, so that a stream may safely wait for them.
            self.finish_abandoned()
            self.finish_transfers(operation)
            try:
                yield merged
            finally:
                self.written = self.serving.mark_current()
                self.version += 1
                self._version_changed()

    def uninterrupted(self, operation: str) -> signals.Held:
        """Return a context for an exchange with other ranks, which must not be left half done. See Note [Signals]."""
        return signals.Held(operation, self._on_interruption)

    def _on_interruption(self, operation: str, error: BaseException) -> None:
        self.fail(
            f"{self.name(self.rank)} was interrupted by {type(error).__name__} from a signal handler, in the middle of "
            f"{operation}, so the ranks cannot go on or save. Resume from a checkpoint. {signals.USE_STOP_SIGNAL}"
        )

    def on_the_loops_thread(self) -> bool:
        """Say whether this is the thread that last changed shards, or autograd's."""
        return threading.get_ident() == self._loop_thread or _compat.in_backward()

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Return a context within which no shard changes, for any thread of the user's."""
        return contextlib.nullcontext() if self.on_the_loops_thread() else self.gate.reading()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def refuse_forks(self, operation: str) -> None:
        """Raise in a forked process, which has our connections but none of the threads that serve them."""
        if self.size > 1 and os.getpid() != self._process:
            raise ZeroshardError(
                f"{operation} needs the other ranks, but this is a forked process, such as a DataLoader's worker. Give "
                "it a copy.deepcopy of the module, made beforehand, or use num_workers=0."
            )

    def finish_abandoned(self) -> None:
        """Within a mutation: free the buffers of the all-gathers that nobody will use."""
        while self.abandoned:
            self.abandoned.pop().wait("an all-gather for other ranks")

    def finish_transfers(self, operation: str) -> None:
        """Wait for the transfers that read shards, which are about to change. On a device they may be only queued."""
        for work in list(self.in_flight):
            work.wait(operation)
        streams.join(self.device_read)
        streams.block_for(self.host_read)
        self.device_read = self.host_read = None

    @contextlib.contextmanager
    def all_or_none(self, operation: str) -> Iterator[None]:
        """Run a block on every rank, then agree. If it raised on any rank, raise on all. The job can go on."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, ZeroshardError) else f"{type(error).__name__}: {error}"
            if self.usable:
                self.agree(operation, f"{cause} (on {self.name(self.rank)}, in {operation})", _first_cause)
            raise
        other_cause = self.agree(operation, None, _first_cause)
        if other_cause:
            raise ZeroshardError(other_cause)

    @contextlib.contextmanager
    def failing_together(self, operation: str) -> Iterator[None]:
        """Run a block, and if it raises, end the job on every rank with that cause."""
        try:
            yield
        except Exception as error:
            if (death := self.death_behind(error, operation)) is not None:
                raise death from error
            self.fail(f"{self.name(self.rank)} failed in {operation}: {type(error).__name__}: {error}")
            raise

    def finish_pending(self) -> None:
        """Deal with what the user's earlier lines have left, before this rank reads a shard or agrees. It may block.

        An entry of `pending` takes itself out once it has nothing more to do. There are three sorts:

        - A pass has raised, and still owes the other ranks its collectives and its agreement.
        - `a.data = b.data` has tied two weights, which is refused unless it turns out to be half of a swap.
        - A batch of the user's sends holds whole copies until it has been launched.
        """
        signals.refuse_reentry("to use the model")
        self.refuse_if_aborted()
        if self.pending and self.on_the_loops_thread():
            for finish in list(self.pending.values()):
                finish()

    def refuse_if_aborted(self) -> None:
        """Raise if our collectives were aborted, since they end then as if they had succeeded."""
        if self.launches.were_aborted:
            raise self.fail("A collective was aborted.")  # the first failure is the one that is named

    # What involves no other rank

    def serial(self) -> int:
        """Draw a new number. All ranks draw at the same points, so it names the same thing on each."""
        self._serial += 1
        return self._serial

    def name(self, rank: int) -> str:
        """Name a rank of the group as the user numbers it."""
        return f"rank {self.world_ranks[rank]}"

    def worker(self, name: str) -> Worker:
        """Start a background thread, which ends with the session at the latest."""
        worker = Worker(name, self._on_thread_failure)
        self._workers.add(worker)
        return worker

    def _on_thread_failure(self, thread: str, error: BaseException) -> None:  # noqa: B027
        """Tell the other ranks, which may wait for what the thread was to send. See Note [Failures on threads]."""


class LocalSession(Session):
    """For a group with no other process in it: one of a single rank, or torch's fake one. Nothing here waits."""

    has_peers = False

    def __init__(self, group: dist.ProcessGroup, store: dist.Store) -> None:
        super().__init__(group, store)
        self.meetings = Meetings()
        self._failure: str | None = None

    @property
    def usable(self) -> bool:
        return not self.closed.is_set() and self._failure is None

    def agree(self, operation: str, payload: Json = None, merge: Merge = first) -> Json:
        self.finish_pending()
        if self._failure is not None:
            raise ZeroshardError(self._failure)
        self.agreements += 1
        return payload

    def wait(self, future: Future[Result], operation: str, peers: Sequence[int] = (), alone: bool = False) -> Result:
        return future.result()

    def wait_unless_peer_blocked(self, future: Future[Any], operation: str, model: int, for_good: bool = False) -> bool:
        return True

    def fail(self, message: str) -> ZeroshardError:
        self._failure = message
        return ZeroshardError(message)


class Work(abc.ABC):
    """A transfer that has been started."""

    session: Session
    holds: object = None  # the buffers that a device may still be using
    first_stage: Work | None = None  # if it has one, whose buffers are free sooner

    def tracked(self) -> Self:
        """Have the session wait for this before any shard changes."""
        self.session.in_flight.add(self)
        return self

    def abandon(self) -> None:
        """Give up the result, but keep the buffers from being used again too early."""
        self.wait("an all-gather")

    def is_over(self) -> bool:
        """Say whether a device has finished it. It does not block."""
        return False

    def is_sure_to_end(self, operation: str, timeout: float) -> bool:
        """Block until a stream may safely wait for a collective of the agreed order, or return False on giving up."""
        return True

    @abc.abstractmethod
    def wait(self, operation: str) -> None:
        """Block until the caller may use the buffers. On an accelerator only the current stream waits."""

    @abc.abstractmethod
    def wait_unless_peer_blocked(self, operation: str, model: int) -> bool:
        """Block until the transfer is over, but give up if a peer is blocked elsewhere. Returns whether it is over."""


class BackgroundWork(Work):
    """A transfer that a worker thread finishes."""

    def __init__(self, session: Session, future: Future[Any], peers: Sequence[int] = (), alone: bool = False) -> None:
        self.session = session
        self._future = future
        self._peers = peers
        self._alone = alone

    def wait(self, operation: str) -> None:
        try:
            self.session.wait(self._future, operation, self._peers, self._alone)
        finally:
            self.session.in_flight.discard(self)

    def wait_unless_peer_blocked(self, operation: str, model: int) -> bool:
        return self.session.wait_unless_peer_blocked(self._future, operation, model)


def _first_cause(ours: str | None, theirs: str | None) -> str | None:
    return ours or theirs
