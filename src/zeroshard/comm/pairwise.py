"""The transport for host memory: each rank sends every other just what that one needs.

Gloo's own collectives take two to three times as long, and its reduce-scatter moves as much as an all-reduce.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence

import torch

from zeroshard.comm.joining import Link
from zeroshard.comm.nearby import Finish
from zeroshard.comm.server import READ_TAGS
from zeroshard.comm.session import Pending
from zeroshard.comm.shard import Shard
from zeroshard.comm.transport import Commit, Mesh, Part, Run, Transport, overlaps, spans
from zeroshard.comm.wire import finish_all
from zeroshard.layout import Split
from zeroshard.memory.pool import Pool

Start = Callable[[], Finish]
_TAGS_EACH = 2**16
_PIECE = 1 << 20  # elements


class Pairwise(Transport):
    def __init__(self, link: Link, mesh: Mesh, pool: Pool) -> None:
        super().__init__(link, mesh, pool)
        self._wire, self._lane = link.wire, self.session.lane("transport")
        self._first_tag = READ_TAGS + self.session.serial() % 2**12 * _TAGS_EACH
        self._count = itertools.count()
        weakref.finalize(self, self._lane.close).atexit = False

    def close(self) -> None:
        self._lane.close()

    def _tag(self) -> int:
        return self._first_tag + next(self._count) % _TAGS_EACH

    def _submit(self, start: Start) -> Pending:
        """Post the messages now, so that they flow while the lane is busy with earlier ones."""
        try:
            finish = start()
        except RuntimeError as error:  # a closed connection: raised by whoever waits, with the rank's name
            finish = _raising(error)
        return Pending(self.session, self._lane.submit(finish))

    def reduce(self, runs: Sequence[Run], length: int, commit: Commit) -> Pending:
        row, column = self.mesh.row, self.mesh.column
        if len(column) == 1:
            return self._submit(self._scatter(runs, length, row, commit))
        start, dtype = self.mesh.position * length, torch.promote_types(runs[0][1].dtype, torch.float32)
        summed, each = self.pool.take(length, dtype), -(-length // len(column))
        local = [(low - start, summed[low - start : high - start]) for low, high in spans(runs, start, start + length)]
        phases = [self._scatter(runs, length, row, _into(summed, start))] if len(row) > 1 else []
        phases.append(self._scatter(local if phases else runs, each, column, _into(summed, 0)))
        phases.append(functools.partial(self._all_gather, summed, Split(0, length, each), column, self._tag()))

        def commit_all() -> None:
            for offset, values in local:
                commit(start + offset, [values])

        return self._submit(_in_turn([*phases, lambda: commit_all]))

    def _scatter(self, runs: Sequence[Run], length: int, ranks: range, commit: Commit) -> Start:
        """Send each rank its `length` of the runs, in pieces, so that a huge bucket needs no huge inbox."""
        pieces = max(1, round(length / _PIECE))
        bounds = [length * at // pieces for at in range(pieces + 1)]
        exchange = functools.partial(self._exchange, runs, length, ranks, commit)
        return _in_turn([functools.partial(exchange, *piece, self._tag()) for piece in itertools.pairwise(bounds)])

    def _exchange(
        self, runs: Sequence[Run], length: int, ranks: range, commit: Commit, start: int, stop: int, tag: int
    ) -> Finish:
        """The terms of a sum stand in rank order, so results repeat."""

        def part(position: int) -> list[Part]:
            return overlaps(runs, position * length + start, position * length + stop)

        mine = part(ranks.index(self.mesh.rank))
        terms, receipts = {self.mesh.rank: [values for _, values in mine]}, []
        for _, peer in self._others(ranks):
            terms[peer] = self._inbox(mine)
            receipts.append(self._wire.expect(peer, terms[peer], tag))
        deliveries = [self._wire.deliver(peer, [run[1] for run in part(at)], tag) for at, peer in self._others(ranks)]

        def finish() -> None:
            finish_all([*deliveries, *receipts])
            for index, (offset, _) in enumerate(mine):
                commit(offset, [terms[rank][index] for rank in ranks])

        return finish

    def _inbox(self, runs: Sequence[Part]) -> list[torch.Tensor]:
        sizes = [values.numel() for _, values in runs]
        return list(self.pool.take(sum(sizes), runs[0][1].dtype).split(sizes)) if runs else []

    def share(self, whole: torch.Tensor, split: Split) -> Pending:
        tag = self._tag()
        return self._submit(lambda: self._all_gather(whole, split, self.mesh.row, tag))

    def _all_gather(self, whole: torch.Tensor, split: Split, ranks: range, tag: int) -> Finish:
        def part(position: int) -> list[torch.Tensor]:
            start, stop = split.span(position)
            return [whole[start:stop]] if start < stop else []

        receipts = [self._wire.expect(peer, part(at), tag) for at, peer in self._others(ranks)]
        own = part(ranks.index(self.mesh.rank))
        deliveries = [self._wire.deliver(peer, own, tag) for _, peer in self._others(ranks)]
        return lambda: finish_all([*deliveries, *receipts])

    def _others(self, ranks: range) -> list[tuple[int, int]]:
        """Each other rank with its position, starting after this one, so that not all ranks send to one at once."""
        own = ranks.index(self.mesh.rank)
        return [(at % len(ranks), ranks[at % len(ranks)]) for at in range(own + 1, own + len(ranks))]

    def fetch(self, shard: Shard, whole: torch.Tensor) -> Pending:
        return self.link.server.read(shard, self.mesh.row, 0, whole)

    def broadcast(self, values: torch.Tensor) -> Pending:
        tag, session = self._tag(), self.session

        def relay() -> None:
            if session.parent is not None:
                self._wire.expect(session.parent, [values], tag)()
            finish_all([self._wire.deliver(child, [values], tag) for child in session.children])

        return self._submit(lambda: relay)

    def total(self, vector: torch.Tensor, doing: str) -> list[float]:
        # Every row has the same sums, so the first speaks for all, and all ranks get the very same numbers.
        sums = vector.tolist() if 0 in self.mesh.row else []
        if self.mesh.shards > 1:
            sums = self.session.meet(doing, sums, _add)
        return [math.sqrt(value) for value in sums or vector.tolist()]


def _add(ours: list[float], theirs: list[float]) -> list[float]:
    return [a + b for a, b in itertools.zip_longest(ours, theirs, fillvalue=0.0)]


def _into(summed: torch.Tensor, start: int) -> Commit:
    def commit(offset: int, terms: Sequence[torch.Tensor]) -> None:
        into = summed[offset - start :][: terms[0].numel()]
        own = next((term for term in terms if term.data_ptr() == into.data_ptr()), None)
        if own is None:
            own = terms[0]
            into.copy_(own)
        for term in terms:
            if term is not own:
                into.add_(term)

    return commit


def _in_turn(starts: Sequence[Start]) -> Start:
    """Start the first at once, and each of the rest when the one before it has finished."""

    def start() -> Finish:
        first = [starts[0]()]

        def finish() -> None:
            first.pop()()
            for later in starts[1:]:
                later()()

        return finish

    return start


def _raising(error: Exception) -> Finish:
    def finish() -> None:
        raise error

    return finish
