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

from zeroshard.comm.connect import Connection
from zeroshard.comm.control.session import BackgroundWork, Work
from zeroshard.comm.mapped import MappedMasters, map_masters
from zeroshard.comm.mesh import Mesh, Ranks
from zeroshard.comm.p2p import finish_all
from zeroshard.comm.packing import Flat, Packing, Run, overlaps, spans
from zeroshard.comm.server import READ_TAGS
from zeroshard.comm.shm import Finish
from zeroshard.comm.transport import Commit, Gather, ReplicaSum, Terms, Transport
from zeroshard.kernels import compact_cpu
from zeroshard.kernels.formats import SIGNED, Noise
from zeroshard.layout.splits import BLOCK, Split
from zeroshard.memory.pool import Pool
from zeroshard.memory.shard import Shard

Start = Callable[[], Finish]  # posts some messages, and returns the call that blocks until they are through
_TAGS_EACH = 2**16
_PIECE = 1 << 20  # elements


class CpuTransport(Transport):
    """Messages pair up by tag. The caller posts them, and a worker thread waits for them and sums what arrives."""

    def __init__(self, connection: Connection, mesh: Mesh, pool: Pool, reduce_dtype: torch.dtype) -> None:
        super().__init__(connection, mesh, pool, reduce_dtype)
        self._p2p = connection.p2p
        self._worker = self.session.worker("transport")
        self._first_tag = READ_TAGS + self.session.serial() % 2**12 * _TAGS_EACH
        self._tags_used = itertools.count()
        self._mapped: MappedMasters | None = None
        weakref.finalize(self, self._worker.close).atexit = False

    def close(self) -> None:
        self._worker.close()

    # All-gathers

    def place_masters_in_shared_memory(self) -> None:
        self._mapped = map_masters(self.connection, self.mesh)
        self.gathers_at_once = self._mapped is not None

    def allocate_masters(self, serial: int, length: int, dtype: torch.dtype) -> torch.Tensor | None:
        return None if self._mapped is None else self._mapped.allocate(serial, length, dtype)

    def all_gather_on_demand(self, master: Shard) -> Gather:
        if self._mapped is None:
            unsharded = self.pool.take(master.split.numel, master.compute_dtype)
            return Gather(unsharded, self._gather_into(master, unsharded))
        return Gather(self._mapped.unshard(master, self.pool), work=None)

    def _gather_into(self, master: Shard, unsharded: torch.Tensor) -> Work:
        return self.connection.server.read(master, self.mesh.shard_ranks, 0, unsharded)

    def all_gather(self, unsharded: torch.Tensor, split: Split, own: torch.Tensor | None = None) -> Work:
        if own is not None:
            unsharded[slice(*split.span(self.mesh.shard_rank))].copy_(own)
        # With nothing sharded, one replica alone may edit a weight. Its tags must stay in step with the others'.
        tag = self._tag() if self.mesh.shard_size > 1 else self._first_tag
        return self._submit(functools.partial(self._all_gather, unsharded, split, self.mesh.shard_ranks, tag))

    def all_gather_between_replicas(self, rows: torch.Tensor) -> Work:
        split = Split(0, rows.numel(), rows.shape[1])
        ranks = self.mesh.replica_ranks
        return self._submit(functools.partial(self._all_gather, rows.view(-1), split, ranks, self._tag()))

    def _all_gather(self, unsharded: torch.Tensor, split: Split, ranks: Ranks, tag: int) -> Finish:
        def part_of(rank: int) -> list[torch.Tensor]:
            start, stop = split.span(ranks.index(rank))
            return [unsharded[start:stop]] if start < stop else []

        peers = self._peers(ranks)
        receipts = [self._p2p.irecv(peer, part_of(peer), tag) for peer in peers]
        own = part_of(self.mesh.rank)
        sends = [self._p2p.isend(peer, own, tag) for peer in peers]
        return lambda: finish_all([*sends, *receipts])

    def all_to_all(self, into: torch.Tensor, sizes: list[int], values: torch.Tensor, sent_sizes: list[int]) -> Work:
        ranks = self.mesh.shard_ranks
        incoming = dict(zip(ranks, into.split(sizes), strict=True))
        outgoing = dict(zip(ranks, values.split(sent_sizes), strict=True))
        incoming[self.mesh.rank].copy_(outgoing[self.mesh.rank])
        peers = self._peers(ranks)
        tag = self._tag()

        def start() -> Finish:
            receipts = [self._p2p.irecv(peer, [incoming[peer]], tag) for peer in peers if incoming[peer].numel()]
            sends = [self._p2p.isend(peer, [outgoing[peer]], tag) for peer in peers if outgoing[peer].numel()]
            return lambda: finish_all([*sends, *receipts])

        return self._submit(start)

    # Reductions

    def reduce_scatter(
        self, packing: Packing, grads: list[Flat | None], dtype: torch.dtype, commit: Commit, replicas: ReplicaSum
    ) -> Work:
        sum_dtype, headroom = self.summing(dtype)
        if sum_dtype.itemsize < 4:
            dtype = sum_dtype
            commit = _rounding(commit, sum_dtype, headroom)
        return self._reduce_scatter_runs(packing.pack(grads, dtype, self.pool), packing, commit)

    def _reduce_scatter_runs(self, runs: Sequence[Run], packing: Packing, commit: Commit) -> Work:
        length = packing.length
        shard_ranks = self.mesh.shard_ranks
        replica_ranks = self.mesh.replica_ranks
        noise = packing.noise(self.mesh.ranks.index(self.mesh.rank)) if packing.is_compressed else None
        if len(replica_ranks) == 1:
            return self._submit(self._scatter(runs, length, shard_ranks, commit, noise))

        # First sum within the shard ranks, into `summed`. Then all-reduce that between the replica ranks.
        start = self.mesh.shard_rank * length
        summed = self.pool.take(length, torch.promote_types(runs[0].values.dtype, torch.float32))
        own = [Run(low - start, summed[low - start : high - start]) for low, high in spans(runs, start, start + length)]
        phases: list[Start] = []
        to_replicas = runs
        if len(shard_ranks) > 1:
            phases.append(self._scatter(runs, length, shard_ranks, _sum_into(summed, start), noise))
            to_replicas = own
        share = -(-length // len(replica_ranks))
        phases.append(self._scatter(to_replicas, share, replica_ranks, _sum_into(summed, 0)))
        phases.append(functools.partial(self._all_gather, summed, Split(0, length, share), replica_ranks, self._tag()))

        def commit_all() -> None:
            for run in own:
                commit(start + run.offset, [run.values[:]])

        phases.append(lambda: commit_all)
        return self._submit(_in_turn(phases))

    def _scatter(
        self, runs: Sequence[Run], length: int, ranks: Ranks, commit: Commit, noise: Noise | None = None
    ) -> Start:
        """Send each rank its `length` of the runs, in pieces, so that a huge bucket needs no huge inbox.

        With `noise`, they go in 8 bits.
        """
        pieces = max(1, round(length / _PIECE))
        bounds = [*(length * piece // pieces // BLOCK * BLOCK for piece in range(pieces)), length]
        exchange = functools.partial(self._exchange, runs, length, ranks, commit, noise)
        return _in_turn([functools.partial(exchange, *piece, self._tag()) for piece in itertools.pairwise(bounds)])

    def _exchange(
        self,
        runs: Sequence[Run],
        length: int,
        ranks: Ranks,
        commit: Commit,
        noise: Noise | None,
        start: int,
        stop: int,
        tag: int,
    ) -> Finish:
        """Elements [start, stop) of each rank's shard go to that rank. Terms stand in rank order, so sums repeat."""

        def parts_for(rank: int) -> dict[int, torch.Tensor]:
            shard_start = ranks.index(rank) * length
            return overlaps(runs, shard_start + start, shard_start + stop)

        def as_sent(parts: dict[int, torch.Tensor]) -> list[torch.Tensor]:
            return list(parts.values()) if noise is None else self._encoded(parts, noise)

        compress = noise is not None
        own = parts_for(self.mesh.rank)
        sizes = [SIGNED.nbytes(part.numel()) if compress else part.numel() for part in own.values()]
        dtype = torch.uint8 if compress or not runs else runs[0].values.dtype  # a shard may be all padding
        receipts = []
        inboxes = {}
        for peer in self._peers(ranks) if sizes else ():
            inbox = self.pool.take(sum(sizes), dtype)
            inboxes[peer] = inbox.split(sizes)
            receipts.append(self._p2p.irecv(peer, [inbox] if compress else inboxes[peer], tag))
        sends = [self._p2p.isend(peer, as_sent(parts_for(peer)), tag) for peer in self._peers(ranks)]

        def finish() -> None:
            if compress and own:
                # A sum must not depend on who owns it, since tensor-parallel peers' buckets may be divided differently.
                inboxes[self.mesh.rank] = as_sent(own)[0].split(sizes)
            finish_all([*sends, *receipts])
            for index, (offset, part) in enumerate(own.items()):
                terms = [inboxes[rank][index] if rank in inboxes else part for rank in ranks]
                commit(offset, [self._decoded(term, part.numel()) for term in terms] if compress else terms)

        return finish

    def _encoded(self, parts: dict[int, torch.Tensor], noise: Noise) -> list[torch.Tensor]:
        """As one message, since each costs gloo more than encoding a megabyte does."""
        if not parts:
            return []
        sizes = [SIGNED.nbytes(part.numel()) for part in parts.values()]
        message = self.pool.take(sum(sizes), torch.uint8)
        for (offset, part), records in zip(parts.items(), message.split(sizes), strict=True):
            compact_cpu.load().encode(SIGNED, part, records, noise.after(offset))
        return [message]

    def _decoded(self, term: torch.Tensor, numel: int) -> torch.Tensor:
        values = self.pool.take(-(-numel // BLOCK) * BLOCK, torch.float32)
        return compact_cpu.load().decode(SIGNED, term, into=values)[:numel]

    def all_reduce_norms(self, squares: torch.Tensor, operation: str) -> list[float]:
        sums = squares.tolist()
        if self.mesh.shard_size > 1:
            sums = self.mesh_agrees(operation, sums, _add)
        return [math.sqrt(value) for value in sums]

    def broadcast(self, values: torch.Tensor) -> Work:
        tag = self._tag()

        first, *others = self.mesh.ranks
        parent, children = self.session.parent, self.session.children
        if self.mesh.size < self.session.size:  # the session's tree has other ranks in it
            parent, children = (None, others) if self.mesh.rank == first else (first, [])

        def relay() -> None:
            if parent is not None:
                finish_all([self._p2p.irecv(parent, [values], tag)])
            finish_all([self._p2p.isend(child, [values], tag) for child in children])

        return self._submit(lambda: relay)

    # Messages

    def _tag(self) -> int:
        return self._first_tag + next(self._tags_used) % _TAGS_EACH

    def _peers(self, ranks: Ranks) -> list[int]:
        """The other ranks, starting after this one, so that not all ranks send to the same one at once."""
        own = ranks.index(self.mesh.rank)
        return [*ranks[own + 1 :], *ranks[:own]]

    def _submit(self, start: Start) -> Work:
        """Post the messages now, so that they flow while the worker is busy with earlier ones."""
        try:
            finish = start()
        except RuntimeError as error:  # a closed connection: raised by whoever waits, with the rank's name
            finish = _raising(error)
        return BackgroundWork(self.session, self._worker.submit(finish))


def _add(ours: list[float], theirs: list[float]) -> list[float]:
    return [a + b for a, b in zip(ours, theirs, strict=True)]


def _rounding(commit: Commit, dtype: torch.dtype, headroom: int) -> Commit:
    """For a 16-bit `reduce_dtype`: a commit whose sum has only that precision, as on an accelerator."""

    def rounded(offset: int, terms: Terms) -> None:
        total = functools.reduce(torch.add, (term.float() for term in terms))
        commit(offset, [(total / headroom).to(dtype).float().mul_(headroom)])

    return rounded


def _sum_into(summed: torch.Tensor, start: int) -> Commit:
    """A commit that writes to `summed`, whose first element is at `start`. One term may be part of `summed` itself.

    The terms are added in their order wherever that one stands, so that the sum does not depend on who makes it.
    """

    def commit(offset: int, terms: Terms) -> None:
        into = summed[offset - start :][: terms[0].numel()]
        place = next((index for index, term in enumerate(terms) if term.data_ptr() == into.data_ptr()), None)
        if place is None:
            place = 0
            into.copy_(terms[0])
        elif place:
            into.add_(functools.reduce(torch.Tensor.add_, terms[:place]))  # in an inbox, which is ours to change
        for term in terms[place + 1 :]:
            into.add_(term)

    return commit


def _in_turn(starts: Sequence[Start]) -> Start:
    """Start the first at once, and each of the rest when the one before it has finished."""

    def start_all() -> Finish:
        started = [starts[0]()]  # in a list, so that its buffers can be let go before the next are taken

        def finish() -> None:
            started.pop()()
            for start in starts[1:]:
                finish_all([start()])

        return finish

    return start_all


def _raising(error: Exception) -> Finish:
    def finish() -> None:
        raise error

    return finish
