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
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, Self, TypeVar

import torch
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.channels.worker import Worker
from zeroshard.comm.control.gate import Gate
from zeroshard.comm.control.votes import NO_VOTE, Json, Merge, Vote, first
from zeroshard.comm.health.launches import Launches
from zeroshard.errors import ZeroshardError
from zeroshard.memory.shard import Shard
from zeroshard.process import signals, streams
from zeroshard.process.streams import SideStream

PREPARING = "zeroshard.prepare()"
Result = TypeVar("Result")
AnyVote = TypeVar("AnyVote", bound=Vote)


class Passes(Protocol):
    """Collectives that the ranks have promised each other for the running pass. See Note [The tape]."""

    def end(self) -> None:
        """Launch those that are left."""

    def before_mutation(self) -> None:
        """Every rank has launched them all. Make the compute stream wait for those that read shards."""

    def let_go_of_transfers(self) -> None:
        """Drop those that are over and that nobody will use. Any thread may call this."""


class Session(abc.ABC):
    """One rank's side of a process group. All the models that are prepared on the group share it.

    Unless a method says otherwise, the training thread calls it. An `operation` says in the user's words what the rank
    is doing: ranks compare it when they agree, and errors quote it.
    """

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
        self.host_read: torch.Event | None = None  # follows an accelerator's last copy of a shard on the host
        self.in_flight: set[Work] = set()
        self.launches = Launches()
        self.passes: Passes | None = None
        self.join: Any = None  # within DistributedDataParallel.join(); see Note [Joining]
        self.look_for_edits: Callable[[Iterable[Shard]], None] | None = None  # in copies of them that the user holds
        self.spoiled = False  # whether collectives were aborted, so that the shards on the device may hold anything
        self.closed = threading.Event()
        self.backends: list[Any] = []  # further process groups, which end with the session

        self._before_agreeing: list[Callable[[], None]] = []
        self._shared: dict[object, Any] = {}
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
    def wait_unless_peer_blocked(self, future: Future[Any], operation: str, model: int) -> bool:
        """Block for a model's background work, but give up if a peer is blocked elsewhere. Returns if it is done."""

    def poll(self, done: Callable[[], bool], operation: str, patience: float | None = None) -> bool:
        """Block until the device has finished work that needs other ranks. With none, there is no reason to.

        With `patience`, return False after so many seconds, or once a peer is held up by a collective of the user's.
        """
        return True

    @property
    def waited(self) -> float:
        """The seconds that this rank has spent waiting for others."""
        return 0.0

    def explain(self, error: BaseException, operation: str) -> BaseException:
        """The error to raise for a transfer that broke, most likely because a rank died. It blocks to find out."""
        return error

    def death_behind(self, error: BaseException, operation: str) -> ZeroshardError | None:
        """An accelerator raises a collective's error from any later call. It blocks to see if a rank has died."""
        return None

    @contextlib.contextmanager
    def naming_deaths(self, operation: str) -> Iterator[None]:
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

    def let_go_of_transfers(self) -> None:
        """Drop those that are over, with their buffers. Any thread may call this."""
        for work in list(self.in_flight):
            if work.is_over():
                self.in_flight.discard(work)
        if self.passes is not None:
            self.passes.let_go_of_transfers()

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
        """As `agree`, for a payload that knows how to merge. Every rank calls this, and it blocks."""
        from_fields: Callable[..., AnyVote] = type(vote)

        def merge(ours: Json, theirs: Json) -> AnyVote:
            return from_fields(*ours).merge(from_fields(*theirs))

        return from_fields(*self.agree(operation, vote, merge))

    def collect(self, operation: str, payload: Json) -> list[Json]:
        """Agree, and return every rank's payload in rank order. Every rank calls this, and it blocks."""
        pairs = self.agree(operation, [[self.rank, payload]], lambda ours, theirs: ours + theirs)
        by_rank = dict(pairs)
        return [by_rank.get(rank, payload) for rank in range(self.size)]

    @contextlib.contextmanager
    def mutation(self, operation: str, vote: AnyVote = NO_VOTE) -> Iterator[AnyVote]:  # type: ignore[assignment]
        """Within it shards may change, and a new version starts at its end. It gives the ranks' merged vote.

        Every rank enters it. Entering blocks until all have come, and no read is in flight.
        """
        if not _compat.in_backward():
            self._loop_thread = threading.get_ident()
        self.finish_failed_backward()
        with self.uninterrupted(operation), self.gate.mutating():
            for work in list(self.in_flight):
                work.wait(operation)
            merged = self.vote(operation, vote)
            if self.passes is not None:
                self.passes.before_mutation()
            self.finish_transfers(operation)
            try:
                yield merged
            finally:
                self.written = self.serving.mark()
                self.version += 1
                self._version_changed()

    def uninterrupted(self, operation: str) -> signals.Held:
        """A context for an exchange with other ranks, which must not be left half done. See Note [Signals]."""
        return signals.Held(operation, self._on_interruption)

    def _on_interruption(self, operation: str, error: BaseException) -> None:
        self.fail(
            f"{self.name(self.rank)} was interrupted by {type(error).__name__} from a signal handler, in the middle of "
            f"{operation}, so the ranks cannot go on or save. Resume from a checkpoint. {signals.USE_STOP_SIGNAL}"
        )

    def on_the_loops_thread(self) -> bool:
        """Whether this is the thread that last changed shards, or autograd's."""
        return threading.get_ident() == self._loop_thread or _compat.in_backward()

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """For any thread of the user's: within it, no shard changes."""
        return contextlib.nullcontext() if self.on_the_loops_thread() else self.gate.reading()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def refuse_forks(self, operation: str) -> None:
        """A forked process has our connections, and none of the threads that serve them."""
        if self.is_forked and self.size > 1:
            raise ZeroshardError(
                f"{operation} needs the other ranks, but this is a forked process, such as a DataLoader's worker. Give "
                "it a copy.deepcopy of the module, made beforehand, or use num_workers=0."
            )

    def finish_transfers(self, operation: str) -> None:
        """Before shards change: wait for the transfers that read them, which may be only queued on a device."""
        for work in list(self.in_flight):
            work.wait(operation)
        streams.block_for(self.host_read)
        self.host_read = None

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
        """If the block raises, the other ranks cannot go on either. Tell them why."""
        try:
            yield
        except Exception as error:
            if (death := self.death_behind(error, operation)) is not None:
                raise death from error
            self.fail(f"{self.name(self.rank)} failed in {operation}: {type(error).__name__}: {error}")
            raise

    def call_before_agreeing(self, callback: Callable[[], None]) -> None:
        """Add to what `finish_failed_backward` runs."""
        self._before_agreeing.append(callback)

    def finish_failed_backward(self) -> None:
        """If a backward pass raised, send what it still owes, so that the ranks' messages pair up. That blocks."""
        signals.refuse_reentry("to use the model")
        self.refuse_if_spoiled()
        if self.on_the_loops_thread():
            for callback in self._before_agreeing:
                callback()

    def refuse_if_spoiled(self) -> None:
        if self.spoiled:
            raise self.fail("A collective was aborted.")  # the first failure is the one that is named

    def before_use(self, shards: Iterable[Shard]) -> None:
        """These are about to be read or edited. Bring them up to date, which may block."""
        if self.look_for_edits is not None:
            self.look_for_edits(shards)
        self.finish_failed_backward()

    def end_pass(self) -> None:
        """This rank is leaving forward or backward. Launch what other ranks still count on."""
        if self.passes is not None:
            with self.uninterrupted("the end of a pass"):
                self.passes.end()

    # What involves no other rank

    def serial(self) -> int:
        """A new number. All ranks draw at the same points, so it names the same thing on each."""
        self._serial += 1
        return self._serial

    def name(self, rank: int) -> str:
        """A rank of the group, as the user numbers it."""
        return f"rank {self.world_ranks[rank]}"

    def worker(self, name: str) -> Worker:
        """A new background thread, which ends with the session at the latest."""
        worker = Worker(name)
        self._workers.add(worker)
        return worker

    def shared(self, cls: Callable[[Self], Result]) -> Result:
        """The session's one instance of a class, made as `cls(session)` at first use.

        Higher layers keep here what all the models of a group have in common.
        """
        if cls not in self._shared:
            self._shared[cls] = cls(self)
        return self._shared[cls]


class LocalSession(Session):
    """For a group with no other process in it: one of a single rank, or torch's fake one. Nothing here waits."""

    _failure: str | None = None

    @property
    def usable(self) -> bool:
        return not self.closed.is_set() and self._failure is None

    def agree(self, operation: str, payload: Json = None, merge: Merge = first) -> Json:
        self.finish_failed_backward()
        if self._failure is not None:
            raise ZeroshardError(self._failure)
        self.agreements += 1
        return payload

    def wait(self, future: Future[Result], operation: str, peers: Sequence[int] = (), alone: bool = False) -> Result:
        return future.result()

    def wait_unless_peer_blocked(self, future: Future[Any], operation: str, model: int) -> bool:
        return True

    def fail(self, message: str) -> ZeroshardError:
        self._failure = message
        return ZeroshardError(message)


class Work(abc.ABC):
    """A transfer that has been started."""

    session: Session

    def tracked(self) -> Self:
        """Have the session wait for this before any shard changes."""
        self.session.in_flight.add(self)
        return self

    def is_over(self) -> bool:
        """Whether a device has finished it. It does not block."""
        return False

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
