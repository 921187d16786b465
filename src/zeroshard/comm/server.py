"""Reading other ranks' shards without their training threads' help. See Note [Agreements]."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass

import torch

from zeroshard.comm.channels import worker
from zeroshard.comm.channels.mailbox import Json
from zeroshard.comm.channels.worker import Worker
from zeroshard.comm.control.session import BackgroundWork, Session, Work
from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.p2p import P2P, finish_all
from zeroshard.comm.shm import Finish
from zeroshard.memory.shard import Key, Shard, merge_norms, partial_norms

READ_TAGS = 2**24  # reads take the tags below this, and transports those above
_SECONDS_TO_FREE = 0.5
_POLL_EVERY = 0.001  # seconds
READING = "a read of sharded weights or gradients"


@dataclass
class _Request:
    """The one that the serving thread is answering."""

    peer: int
    seconds: float | None = None  # that it has taken since it was first seen


class Server:
    """Reads parts of sharded tensors. One rank alone may call any method. This class reaches only its own shards."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._caught_up: dict[Sequence[int], int] = {}  # with these ranks, at this version

    def read(self, shard: Shard, ranks: Sequence[int], start: int, into: torch.Tensor) -> Work:
        """Start to fill the host tensor `into` with the whole tensor's elements from `start` on.

        `ranks` hold the tensor's shards. This rank's own part is filled in before it returns.
        """
        parts = {
            ranks[shard_rank]: (low, high) for shard_rank, low, high in shard.split.owners(start, start + into.numel())
        }
        own = parts.pop(self.session.rank, None)
        if own is not None:  # first, so that no copy from a device is writing to `into` when the other parts arrive
            low, high = own
            into[low - start : high - start].copy_(shard.read(low, high))
        remote = {peer: (low, into[low - start : high - start]) for peer, (low, high) in parts.items()}
        with self.session.uninterrupted(READING):
            future = self._request_values(shard.key, remote)
            return BackgroundWork(self.session, future, list(remote), alone=True).tracked()

    def norms(self, shards: Sequence[Shard], ranks: Sequence[int], order: float) -> list[float]:
        """Block for the merged partial norms of these shards' tensors. Every rank sums them in rank order."""
        peers = [peer for peer in ranks if peer != self.session.rank]
        with self.session.uninterrupted(READING):
            answers = self._request_norms([shard.key for shard in shards], peers, order)
        own = partial_norms(shards, order)
        by_rank = [
            self.session.wait(answers[rank], READING, [rank], alone=True) if rank in answers else own for rank in ranks
        ]
        merge = functools.partial(merge_norms, order)
        return [functools.reduce(merge, terms) for terms in zip(*by_rank, strict=True)]

    def catch_up(self, ranks: Sequence[int]) -> None:
        """Block until these ranks have made every change that this one has. Any answer from them shows that."""
        version = self.session.version
        if self._caught_up.get(ranks) != version:
            self.norms([], ranks, 2)
            self._caught_up[ranks] = version

    def model_dropped(self) -> None:
        """The garbage collector, on whichever thread it runs, is freeing a model."""

    def state_dropped(self, serial: int) -> None:
        """A tensor of an optimizer's state is being freed, on any thread."""

    def wait_for_freeing(self) -> None:
        """Block for a moment, if state that this rank has dropped stays only because another rank may still read it."""

    def _request_values(self, key: Key, parts: dict[int, tuple[int, torch.Tensor]]) -> Future[None]:
        """`parts` has, for each peer, the first element to ask it for and the tensor to fill."""
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _request_norms(self, keys: list[Key], peers: list[int], order: float) -> dict[int, Future[list[float]]]:
        return {}


class RemoteServer(Server):
    """Also asks the other ranks' servers, and answers theirs from background threads."""

    session: TreeSession

    def __init__(self, session: TreeSession, p2p: P2P) -> None:
        super().__init__(session)
        self._p2p = p2p
        self._mailbox = session.mailbox
        self._tickets = itertools.count()
        self._answers: dict[int, Future[list[float]]] = {}
        self._answering: _Request | None = None
        self._serving = session.worker("serve")
        self._sending = session.worker("send")
        self._reading = session.worker("read")
        self._mailbox.on("read", functools.partial(self._serve, self._answer_read))
        self._mailbox.on("norms", functools.partial(self._serve, self._answer_norms))
        self._mailbox.on("answer", self._on_answer)
        self._unused_by: dict[int, set[int]] = {}
        self._will_tell = False  # whether the serving thread has that in its queue
        self._has_dropped_state = False
        self._mailbox.on("unused", self._on_unused)

    # Asking

    def _request_values(self, key: Key, parts: dict[int, tuple[int, torch.Tensor]]) -> Future[None]:
        if not parts:
            return super()._request_values(key, parts)
        self.session.refuse_forks(READING)
        receipts = []
        for peer, (start, into) in parts.items():
            ticket = next(self._tickets) % READ_TAGS
            receipts.append(self._irecv(peer, into, ticket))
            stop = start + into.numel()
            self._mailbox.send(peer, "read", self.session.version, key, start, stop, str(into.dtype), ticket)
        return self._transfer(self._reading, lambda: finish_all(receipts))

    def _transfer(self, queue: Worker, job: Callable[[], None]) -> Future[None]:
        """Once a rank is lost, the queue's thread may wait for it for ever. The other ranks can still be read."""
        return worker.run_apart("read", job) if self.session.watchdog.gone else queue.submit(job)

    def _irecv(self, peer: int, into: torch.Tensor, ticket: int) -> Finish:
        try:
            return self._p2p.irecv(peer, [into], ticket)
        except RuntimeError as error:
            self.session.watchdog.closed(peer)
            raise self.session.watchdog.error(READING) from error

    def _request_norms(self, keys: list[Key], peers: list[int], order: float) -> dict[int, Future[list[float]]]:
        answers: dict[int, Future[list[float]]] = {}
        for peer in peers:
            self.session.refuse_forks(READING)
            ticket = next(self._tickets)
            answers[peer] = Future()
            self._answers[ticket] = answers[peer]
            self._mailbox.send(peer, "norms", self.session.version, keys, order, ticket)
        return answers

    def _on_answer(self, sender: int, ticket: int, norms: list[float]) -> None:
        self._answers.pop(ticket).set_result(norms)

    # Answering

    def _serve(self, answer: Callable[..., None], peer: int, version: int, *request: Json) -> None:
        """On a listening thread: queue a request, to be answered once this rank has reached the reader's version."""

        def job() -> None:
            try:
                self.session.await_version(version)
                self._answering = _Request(peer)
                # The last change to the shards may still wait for a slow rank. That time is not the answer's.
                while not self._shards_are_written() and not self.session.closed.wait(_POLL_EVERY):
                    self._answering = _Request(peer)
                with self.session.serving.after(self.session.written):
                    answer(peer, *request)
            except Exception as error:
                self._refuse(peer, error)
            self._answering = None

        self._serving.submit(job)

    @property
    def _is_on_accelerator(self) -> bool:
        return self.session.watchdog.issued.stream is not None

    def _shards_are_written(self) -> bool:
        written = self.session.written
        return not self._is_on_accelerator or written is None or written.query()

    def _refuse(self, peer: int, error: Exception) -> None:
        """End the job, and free the reader. It would wait for ever, since this rank still answers its probes."""
        self.session.fail(f"{self.session.name(self.session.rank)} could not serve a read: {error}")
        self._mailbox.send(peer, "refused")

    def check_progress(self, seconds: float) -> None:
        """End the job if a copy from the accelerator never ends. A thread calls this after each so many seconds.

        CUDA loads a kernel at its first launch, under a lock, and waits for the running kernels meanwhile. If one of
        those is a collective that waits for the reader, the copy waits for that lock for ever, while all ranks live.
        """
        session = self.session
        request = self._answering
        if request is None or not self._is_on_accelerator:
            return
        request.seconds = 0.0 if request.seconds is None else request.seconds + seconds
        if request.seconds > session.watchdog.timeout:
            self._answering = None
            session.fail(
                f"{session.name(request.peer)} reads weights alone, but {session.name(session.rank)} could not copy "
                f"them from its device within {session.watchdog.timeout:g} seconds. CUDA holds copies up while it "
                "loads a kernel behind a collective that waits. Have the other ranks wait in dist.barrier() "
                "meanwhile, or set CUDA_MODULE_LOADING=EAGER."
            )
            session.watchdog.tell_all("refused")

    def _answer_read(self, peer: int, key: list[int], start: int, stop: int, dtype: str, ticket: int) -> None:
        values = self.session.published(Key(*key)).read_on_host(start, stop)
        values = values.to(getattr(torch, dtype.removeprefix("torch.")))
        try:
            finish = self._p2p.isend(peer, [values], ticket)
        except (ConnectionError, RuntimeError):
            if self.session.watchdog.has_gone(peer):  # the loop will name the reader's death
                return
            raise

        def send() -> None:
            try:
                finish()
            except Exception as error:
                may_be_a_death = isinstance(error, ConnectionError | RuntimeError)
                if not (may_be_a_death and self.session.watchdog.has_gone(peer)):
                    self._refuse(peer, error)

        self._transfer(self._sending, send)

    def _answer_norms(self, peer: int, keys: list[list[int]], order: float, ticket: int) -> None:
        shards = [self.session.published(Key(*key)) for key in keys]
        self._mailbox.send(peer, "answer", ticket, partial_norms(shards, order))

    # A model or state that all ranks have dropped. No agreement may ever follow to free it, so ranks tell each other.

    def model_dropped(self) -> None:
        _with_dropped_models.add(self)
        if _after_collecting not in gc.callbacks:
            gc.callbacks.append(_after_collecting)

    def state_dropped(self, serial: int) -> None:
        session = self.session
        if session.usable and not (session.gate.is_mutating or session.is_forked):  # a step's next agreement frees it
            session.unused.add(serial)
            self._has_dropped_state = True
            self.model_dropped()
            if not self._will_tell:
                self._will_tell = True
                self._serving.submit(self._tell_unused)

    def wait_for_freeing(self) -> None:
        deadline = time.monotonic() + 4 * _SECONDS_TO_FREE
        while self._has_dropped_state and self.session.unused and time.monotonic() < deadline:
            time.sleep(_POLL_EVERY)
        self._has_dropped_state = False

    def after_collecting(self) -> None:
        """By now the tensors of the optimizer's state have gone too. This thread may hold any lock."""
        if not self.session.usable or self.session.is_forked:
            return
        told = self._serving.submit(self._tell_unused)
        # One of our own threads would wait for itself here, and meanwhile the loop's gc.collect() would do nothing.
        if not self.session.on_the_loops_thread():
            return
        if worker.is_done_within(told, _SECONDS_TO_FREE) and told.exception() is None:
            wait(told.result(), _SECONDS_TO_FREE)

    def _tell_unused(self) -> list[Future[list[float]]]:
        """The futures end as each peer has heard, so that after gc.collect() and a barrier the memory is free."""
        self._will_tell = False
        unused = list(self.session.unused)
        self.session.watchdog.tell_all("unused", unused)
        with contextlib.suppress(RuntimeError):  # a collective that has failed
            self.session.free_completed_transfers()
        self._note_unused(self.session.rank, unused)
        peers = [peer for peer in range(self.session.size) if peer != self.session.rank]
        return list(self._request_norms([], peers, 2).values())

    def _on_unused(self, sender: int, serials: list[int]) -> None:
        self._serving.submit(functools.partial(self._note_unused, sender, serials))

    def _note_unused(self, sender: int, serials: list[int]) -> None:
        """On the serving thread, and so after the sender's last reads. Every rank frees just what all have told."""
        self._unused_by.setdefault(sender, set()).update(serials)
        if len(self._unused_by) == self.session.size:
            self.session.unpublish(list(set.intersection(*self._unused_by.values())))
            freed = self._unused_by[self.session.rank] - self.session.unused
            for told in self._unused_by.values():
                told -= freed


_with_dropped_models: set[RemoteServer] = set()


def _after_collecting(phase: str, _: object) -> None:
    while phase == "stop" and _with_dropped_models:
        _with_dropped_models.pop().after_collecting()
