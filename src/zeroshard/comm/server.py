"""Reading other ranks' shards without their training threads' help. See Note [Meetings]."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch

from zeroshard.comm.nearby import Finish
from zeroshard.comm.session import Pending, Session
from zeroshard.comm.shard import Key, Shard, merge_norms, partial_norms
from zeroshard.comm.wire import Wire, finish_all
from zeroshard.errors import ZeroshardError
from zeroshard.memory.buffer import HOST

READ_TAGS = 2**24  # reads take the tags below this, and transports those above
READING = "a read of sharded weights or gradients"


class Server:
    """Serves this rank's shards from a background thread, and asks the other ranks' servers for theirs.

    A shard stays on the shelf until every rank has dropped its tensor: another may still be reading it.
    """

    def __init__(self, session: Session, wire: Wire) -> None:
        self.session, self.wire = session, wire
        self._shelf: dict[int, Sequence[Shard]] = {}
        self._dropped: set[int] = set()
        self._tickets = itertools.count()
        self._answers: dict[int, Future[list[float]]] = {}
        self._caught_up: tuple[int, range] | None = None
        if session.watch is not None:
            self._mailbox = session.watch.mailbox
            self._serving, self._sending, self._reading = map(session.lane, ("serve", "send", "read"))
            self._mailbox.on("read", lambda *fields: self._serve(self._answer_read, *fields))
            self._mailbox.on("norms", lambda *fields: self._serve(self._answer_norms, *fields))
            self._mailbox.on("answer", lambda _, ticket, answer: self._answers.pop(ticket).set_result(answer))

    # The shelf

    def publish(self, serial: int, shards: Sequence[Shard], keeper: object) -> None:
        """Serve `shards`, whose keys are (serial, index), for as long as `keeper` lives on any rank."""
        if self.session.watch is not None and serial not in self._shelf:
            self._shelf[serial] = shards
            weakref.finalize(keeper, self._dropped.add, serial).atexit = False

    def dropped(self) -> list[int]:
        """What this rank no longer needs. Bring it to a meeting, and `clear` what all ranks brought."""
        return [serial for serial in self._dropped.copy() if serial in self._shelf]

    def clear(self, serials: Sequence[int]) -> None:
        for serial in serials:
            self._dropped.discard(serial)
            self._shelf.pop(serial, None)

    def close(self) -> None:
        self._shelf.clear()

    def shard(self, key: Sequence[int]) -> Shard:
        if key[0] not in self._shelf:
            raise ZeroshardError(
                "Another rank reads a sharded tensor that this rank no longer has. Keep it on every rank, or clone it."
            )
        return self._shelf[key[0]][key[1]]

    # Asking

    def read(self, shard: Shard, ranks: Sequence[int], start: int, into: torch.Tensor) -> Pending:
        """Fill the host tensor `into` with the whole tensor's elements from `start` on. `ranks` hold its shards."""
        receipts, peers = [], []
        owners = shard.split.owners(start, start + into.numel())
        # This rank's part goes first, so that no copy from a device is writing to `into` when the others arrive.
        for position, low, high in sorted(owners, key=lambda owner: ranks[owner[0]] != self.session.rank):
            part, peer = into[low - start : high - start], ranks[position]
            if peer == self.session.rank:
                part.copy_(shard.read(low, high))
            elif self.session.watch is not None:
                ticket = next(self._tickets) % READ_TAGS
                peers.append(peer)
                receipts.append(self._expect(peer, part, ticket))
                self._mailbox.send(peer, "read", self.session.epoch, shard.key, low, high, str(into.dtype), ticket)
        future: Future[Any] = Future()
        if receipts:
            future = self._reading.submit(lambda: finish_all(receipts))
        else:
            future.set_result(None)
        return Pending(self.session, future, peers, alone=True).tracked()

    def _expect(self, peer: int, part: torch.Tensor, ticket: int) -> Finish:
        assert self.session.watch is not None
        try:
            return self.wire.expect(peer, [part], ticket)
        except RuntimeError as error:
            self.session.watch.closed(peer)
            raise self.session.watch.error(READING) from error

    def norms(self, shards: Sequence[Shard], ranks: Sequence[int], order: float) -> list[float]:
        """The merged partial norms of these shards' tensors, summed in rank order so that all ranks get the same."""
        answers: dict[int, Future[list[float]]] = {}
        for peer in ranks if self.session.watch else ():
            if peer != self.session.rank:
                ticket = next(self._tickets)
                answers[peer] = self._answers[ticket] = Future()
                self._mailbox.send(peer, "norms", self.session.epoch, [shard.key for shard in shards], order, ticket)
        own = partial_norms(shards, order)
        parts = [
            self.session.wait(answers[peer], READING, [peer], alone=True) if peer in answers else own for peer in ranks
        ]
        return [functools.reduce(functools.partial(merge_norms, order), column) for column in zip(*parts, strict=True)]

    def catch_up(self, ranks: range) -> None:
        """Wait until these ranks have made every change that this one has, which any answer shows."""
        if self._caught_up != (epoch := self.session.epoch, ranks):
            self.norms([], ranks, 2)
            self._caught_up = epoch, ranks

    # Answering

    def _serve(self, answer: Any, peer: int, epoch: int, *request: Any) -> None:
        def job() -> None:
            self.session.await_epoch(epoch)
            try:
                with self.session.serving.after(self.session.written):
                    answer(peer, *request)
            except Exception as error:
                self.session.fail(f"{self.session.name(self.session.rank)} could not serve a read: {error}")
                self._mailbox.send(peer, "refused")

        self._serving.submit(job)

    def _answer_read(self, peer: int, key: Key, start: int, stop: int, dtype: str, ticket: int) -> None:
        values = self.shard(key).read(start, stop).to(getattr(torch, dtype.removeprefix("torch."))).to(HOST)
        self._sending.submit(self.wire.deliver(peer, [values], ticket))

    def _answer_norms(self, peer: int, keys: list[Key], order: float, ticket: int) -> None:
        self._mailbox.send(peer, "answer", ticket, partial_norms([self.shard(key) for key in keys], order))


def dropped_by_all(ours: list[int], theirs: list[int]) -> list[int]:
    """For a meeting: merges what `Server.dropped` gives."""
    return sorted({*ours} & {*theirs})
