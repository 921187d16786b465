"""The ranks of one process group, and the meetings at which they agree. See Note [Meetings]."""

# Note [Meetings]
# Whatever changes a shard happens right after a meeting: each rank says what it is about to do, and goes on once all
# have said the same. Each such change starts a new epoch. Reading needs no meeting: a request names the reader's epoch,
# and the owner's background thread answers it once the owner has reached that epoch. The owner cannot be past it, since
# that would have taken a meeting with the reader. So one rank alone can read, and it sees the values of its own step.

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from zeroshard.comm.lane import Lane
from zeroshard.comm.mailbox import hang_up
from zeroshard.comm.streams import SideStream
from zeroshard.comm.watch import Watch
from zeroshard.errors import ZeroshardError

Merge = Callable[[Any, Any], Any]
PREPARING = "zeroshard.prepare()"
_FAN_OUT = 8


def first(ours: Any, theirs: Any) -> Any:
    return ours


def if_alike(ours: Any, theirs: Any) -> Any:
    """A merge that gives None unless every rank brought the same."""
    return ours if ours == theirs else None


class Session:
    """Meetings go up a tree of the ranks and come down again, so each costs a rank a few messages at any scale.

    With no `backend` there is nobody to meet: the group has one rank, or is torch's fake one.
    """

    def __init__(self, group: dist.ProcessGroup, store: dist.Store, backend: Any, timeout: float) -> None:
        self.group, self.store = group, store
        self.rank, self.size = group.rank(), group.size()
        self.parent = (self.rank - 1) // _FAN_OUT if self.rank else None
        self.children = self._children_of(self.rank)
        self.epoch = self.meetings = self.steps = 0
        self.settle: Callable[[], None] = lambda: None  # ends a backward pass that raised
        self.serving = SideStream(torch.device("cpu"))  # for reads by other ranks; see Note [Streams]
        self.written: torch.Event | None = None  # follows the last change to shards on an accelerator
        self.host_read: torch.Event | None = None  # follows an accelerator's last copy of a shard on the host
        self.pending: set[Pending] = set()
        self.backends: list[Any] = []
        self.lanes: weakref.WeakSet[Lane] = weakref.WeakSet()  # each is kept alive by its thread
        self._serial = 0
        self._arrivals: dict[tuple[int, int], tuple[str, Any]] = {}
        self._results: dict[int, Any] = {}
        self._closed = False
        self._failure: str | None = None
        self.watch: Watch | None = None
        if backend is not None:
            above = [] if self.parent is None else [self.parent, *self._children_of(self.parent)]
            self.watch = Watch(group, backend, [*above, *self.children], timeout)
            handlers = {"up": self._on_up, "down": self._on_down, "left": self._on_left, "bye": self._on_bye}
            for kind, handler in handlers.items():
                self.watch.mailbox.on(kind, handler)

    def _children_of(self, rank: int) -> list[int]:
        return list(range(rank * _FAN_OUT + 1, min(self.size, (rank + 1) * _FAN_OUT + 1)))

    @property
    def usable(self) -> bool:
        return not (self._closed or self._failure) and (
            self.watch is None or not (self.watch.failure or self.watch.gone)
        )

    def serial(self) -> int:
        """A new number. All ranks draw at the same points, so it names the same thing on each."""
        self._serial += 1
        return self._serial

    def meet(self, doing: str, payload: Any = None, merge: Merge = first) -> Any:
        """Wait until every rank is `doing` the same. Returns the ranks' payloads, merged; they must be plain JSON."""
        self.settle()
        watch, number = self.watch, self.meetings
        if watch is None:
            if self._failure:
                raise ZeroshardError(self._failure)
            self.meetings += 1
            return payload
        if watch.failure:
            raise watch.error(doing)
        watch.meeting = number, doing
        try:
            watch.until(lambda: all((number, child) in self._arrivals for child in self.children), doing)
            for child in self.children:
                their_doing, theirs = self._arrivals.pop((number, child))
                if their_doing != doing:
                    raise watch.mismatch(child, their_doing, doing)
                payload = merge(payload, theirs)
            if self.parent is not None:
                watch.mailbox.send(self.parent, "up", number, doing, payload)
                watch.until(lambda: number in self._results, doing)
                payload = self._results.pop(number)
            for child in self.children:
                watch.mailbox.send(child, "down", number, payload)
        finally:
            watch.meeting = None
        self.meetings += 1
        return payload

    def collect(self, doing: str, payload: Any) -> list[Any]:
        """Meet, and return every rank's payload in rank order."""
        pairs = self.meet(doing, [[self.rank, payload]], lambda ours, theirs: ours + theirs)
        by_rank = dict(map(tuple, pairs))
        return [by_rank.get(rank, payload) for rank in range(self.size)]

    @contextlib.contextmanager
    def all_or_none(self, doing: str) -> Iterator[None]:
        """Run a block on each rank, then meet. If it raised on any rank, raise on all. The job can go on."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, ZeroshardError) else f"{type(error).__name__}: {error}"
            if self.usable:
                self.meet(doing, f"{cause} (on {self.name(self.rank)}, in {doing})", _either)
            raise
        if cause := self.meet(doing, None, _either):
            raise ZeroshardError(cause)

    @contextlib.contextmanager
    def failing_together(self, doing: str) -> Iterator[None]:
        """If the block raises, the other ranks cannot go on either. Tell them why."""
        try:
            yield
        except Exception as error:
            self.fail(f"{self.name(self.rank)} failed in {doing}: {type(error).__name__}: {error}")
            raise

    @contextlib.contextmanager
    def writing(self, doing: str, payload: Any = None, merge: Merge = first) -> Iterator[Any]:
        """Meet with no read in flight; then the block may change shards. Gives the merged payload."""
        self.settle()
        self._drain(doing)
        merged = self.meet(doing, payload, merge)
        self._drain(doing)  # what other ranks asked of this one on their way here
        host_read, self.host_read = self.host_read, None
        if host_read is not None:
            host_read.synchronize()  # the copy is only queued, and the block may overwrite what it reads
        try:
            yield merged
        finally:
            self.written = self.serving.mark()
            self.epoch += 1
            if self.watch:
                self.watch.notify()

    def _drain(self, doing: str) -> None:
        for pending in self.due():
            pending.wait(doing)

    def due(self) -> list[Pending]:
        """The background work of this epoch. A rank that is past the next meeting may have asked for more already."""
        return [pending for pending in list(self.pending) if pending.epoch <= self.epoch]

    def await_epoch(self, epoch: int) -> None:
        """For a background thread: wait until this rank has made the changes that a reader has seen begin."""
        if self.watch:
            with self.watch.changed:
                self.watch.changed.wait_for(lambda: self.epoch >= epoch or self._closed)

    def wait(self, future: Future[Any], doing: str, peers: Sequence[int] = (), alone: bool = False) -> Any:
        """The result of background work, or the reason why there will be none."""
        if self.watch is None:
            return future.result()
        if not future.done():
            future.add_done_callback(self.watch.notify)
            self.watch.until(future.done, doing, peers, alone=alone)
        error = future.exception()
        if isinstance(error, ZeroshardError):
            raise self.fail(f"{error} (on {self.name(self.rank)}, in {doing})") from error
        if error is not None:
            raise self._explain(error, doing) from error
        return future.result()

    def wait_while_useful(self, future: Future[Any], doing: str, model: int) -> bool:
        """Wait for a model's background work unless a peer is held up elsewhere. Returns whether it is done."""
        if self.watch is None or future.done():
            return True
        future.add_done_callback(self.watch.notify)
        self.watch.courtesy = model
        try:
            return self.watch.until(future.done, doing)
        finally:
            self.watch.courtesy = None

    def _explain(self, error: BaseException, doing: str) -> ZeroshardError:
        """A transfer broke, most likely because a rank died. Find out which."""
        assert self.watch is not None
        self.watch.tell_all("probe")
        with self.watch.changed:
            if self.watch.changed.wait_for(lambda: self.watch and (self.watch.gone or self.watch.failure), 2.0):
                return self.watch.error(doing)
        return self.fail(f"{self.name(self.rank)} failed in {doing}: {type(error).__name__}: {error}")

    def fail(self, message: str) -> ZeroshardError:
        """End the job on every rank."""
        self._failure = message
        return self.watch.fail(message) if self.watch else ZeroshardError(message)

    def name(self, rank: int) -> str:
        return self.watch.name(rank) if self.watch else f"rank {rank}"

    def lane(self, name: str) -> Lane:
        self.lanes.add(lane := Lane(name))
        return lane

    def leave(self, linger: bool = True) -> None:
        """Say that this rank is done, serve the others until they are too, and stop every thread."""
        watch = self.watch
        if self._closed:
            return
        if watch is not None and linger:
            watch.tell_all("left", self.meetings)
            self._linger(watch)
        self._closed = True
        if watch is not None:
            watch.notify()
            together = linger and len(watch.left) == self.size - 1
            watch.mailbox.close((self.rank + 1) % self.size if together else None)
            for backend in self.backends:
                if isinstance(backend, dist.ProcessGroupGloo):
                    hang_up(backend)
                else:
                    backend.shutdown() if together and not watch.failure else backend.abort()
        for lane in list(self.lanes):
            lane.close(5)

    def _linger(self, watch: Watch) -> None:
        doing = "its exit, having finished its script"
        watch.meeting = None if watch.failure else (self.meetings, doing)
        while staying := set(range(self.size)) - {self.rank, *watch.left, *watch.gone}:
            watch.linger(min(staying), doing)
        watch.meeting = None

    def _on_up(self, sender: int, number: int, doing: str, payload: Any) -> None:
        self._arrivals[number, sender] = doing, payload
        self._notify()

    def _on_down(self, sender: int, number: int, payload: Any) -> None:
        self._results[number] = payload
        self._notify()

    def _on_left(self, sender: int, attended: int) -> None:
        assert self.watch is not None
        self.watch.left[sender] = attended
        self._notify()

    def _on_bye(self, sender: int) -> None:
        for peer in set(range(self.size)) - {self.rank}:  # nobody says it before all have left
            self._on_left(peer, self.meetings)

    def _notify(self) -> None:
        assert self.watch is not None
        self.watch.notify()


class Pending:
    """Background work on buffers, which it keeps alive until it has been waited for."""

    def __init__(
        self, session: Session, future: Future[Any], peers: Sequence[int] = (), alone: bool = False, holds: Any = None
    ) -> None:
        self.session, self.future, self.peers, self.alone, self.holds = session, future, peers, alone, holds

    def tracked(self, epoch: int = 0) -> Pending:
        """Have the session wait for it before any shard changes, from `epoch` on."""
        self.epoch = epoch
        self.session.pending.add(self)
        return self

    def result(self, doing: str) -> Any:
        """Block until the background thread has done its part. On an accelerator that is to launch the work."""
        return self.session.wait(self.future, doing, self.peers, self.alone)

    def wait(self, doing: str) -> None:
        try:
            event = self.result(doing)
        finally:
            self.session.pending.discard(self)
        if isinstance(event, torch.Event):  # on an accelerator the work is only queued; order our stream after it
            torch.accelerator.current_stream(event.device).wait_event(event)
        self.holds = None


def _either(ours: Any, theirs: Any) -> Any:
    return ours or theirs
