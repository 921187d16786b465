"""The transport for accelerators: the backend's collectives, in the order of Note [The tape]."""

from __future__ import annotations

import functools
import itertools
import warnings
import weakref
from collections.abc import Sequence

import torch

from zeroshard.comm import operations
from zeroshard.comm.connect import Connection
from zeroshard.comm.control.meetings import Meetings, Wish
from zeroshard.comm.control.session import Work
from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.control.votes import Json
from zeroshard.comm.launcher import Launcher, Transfer
from zeroshard.comm.operations import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER
from zeroshard.comm.packing import Flat, Packing
from zeroshard.comm.server import READING
from zeroshard.comm.transport import BucketTraffic, Commit, Gather, Mesh, Model, Transport
from zeroshard.comm.warm_up import Use, WarmUp
from zeroshard.engine.agreed_order import Kind, Tape
from zeroshard.errors import ZeroshardWarning
from zeroshard.kernels.compact import CompactKernels
from zeroshard.kernels.formats import SIGNED
from zeroshard.layout.splits import BLOCK, CACHE_LINE, Split
from zeroshard.memory.buffer import HOST
from zeroshard.memory.pool import Pool
from zeroshard.memory.shard import Shard, load_norm_kernels
from zeroshard.process.hardware import is_accelerator

_SECONDS_TO_HEAR_OF_CLEARING = 10.0


class CollectiveTransport(Transport):
    """Its communicators, streams and tape are the session's, so all the models of a group share them."""

    packs_whole_buckets = True

    def __init__(self, connection: Connection, mesh: Mesh, pool: Pool, reduce_dtype: torch.dtype) -> None:
        super().__init__(connection, mesh, pool, reduce_dtype)
        self._launcher = self.session.shared(Launcher)
        # With no other process, there is no order to keep. The engine then prefetches by itself.
        self._tape = self.session.shared(Tape) if isinstance(self.session, TreeSession) else None
        self._launcher.connect(connection, mesh, pool.device)
        self._gathers_by_tape = self._tape is not None and mesh.shard_size > 1
        self.prefetches = not self._gathers_by_tape
        self._has_one_rank_a_host = not self._launcher.share_a_host(mesh.shard_ranks)
        # Zeros for any gap in a bucket. Gradients may be up to four times as wide as the dtype that it is aligned for.
        self._padding = torch.zeros(4 * CACHE_LINE * (mesh.shard_size + 1), dtype=torch.uint8, device=pool.device)

        self._warm_up = self.session.shared(WarmUp)
        kinds = [ALL_REDUCE, ALL_GATHER, ALL_TO_ALL if self._launcher.is_gloo(mesh.shard_ranks) else REDUCE_SCATTER]
        uses = [*(Use(kind, mesh.shard_ranks) for kind in kinds), Use(ALL_REDUCE, mesh.replica_ranks)]
        self._warm_up.run(uses, pool.device)
        self.has_all_to_all = self._warm_up.has_all_to_all

    def warm_up(self, buckets: Sequence[BucketTraffic], needs_all_to_all: bool) -> None:
        mesh = self.mesh
        device = self.pool.device
        if self._tape is None or not is_accelerator(device):
            return
        # An all-to-all gives each pair of GPUs buffers of its own, gigabytes in all, so only a user of it gets one.
        uses = [Use(ALL_TO_ALL, mesh.shard_ranks)] if needs_all_to_all else []
        for bucket in buckets:
            uses.append(Use(ALL_GATHER, mesh.shard_ranks, bucket.length, bucket.dtype))
            if bucket.is_trained:
                sum_dtype = self.sum_dtype(bucket.dtype)
                uses.append(Use(ALL_REDUCE, mesh.replica_ranks, bucket.length, sum_dtype))
                if self._exchanges(bucket.dtype, bucket.is_compressed):
                    uses.append(Use(ALL_TO_ALL, mesh.shard_ranks, bucket.length, bucket.dtype))
                else:
                    uses.append(Use(REDUCE_SCATTER, mesh.shard_ranks, bucket.length, sum_dtype))
        self._warm_up.run([use for use in uses if not self._launcher.is_gloo(use.ranks)], device)
        load_norm_kernels(device)
        torch.accelerator.empty_cache()  # blocks of these sizes would be cut up for smaller tensors

    def enrol(self, model: Model) -> None:
        super().enrol(model)
        if self._tape is not None:
            self._tape.models[model.serial] = model
            self._withdraw = weakref.finalize(model, self._tape.remove, model.serial)
            self._withdraw.atexit = False

    def close(self) -> None:
        if self._tape is not None:
            self._withdraw()

    # All-gathers in forward and backward

    def begin_forward(self, training: bool) -> None:
        if self._tape is not None:
            with self.session.uninterrupted("forward"):
                self._tape.begin_forward(training)

    def note_use(self, master: Shard) -> None:
        if self._tape is not None and self._gathers_by_tape and self.session.on_the_loops_thread():
            with self.session.uninterrupted("an all-gather"):
                self._tape.note_use(self.model, master.key.serial)

    def offer_room(self, nbytes: int) -> None:
        if self._tape is not None:
            self._tape.room = nbytes

    def agreed_room(self, offered: int) -> int:
        return offered if self._tape is None else self._tape.room

    def all_gather_on_demand(self, master: Shard) -> Gather:
        if self._tape is None or not self._gathers_by_tape:
            unsharded, work = self._launcher.all_gather(master, self.mesh.shard_ranks)
            return Gather(unsharded, work and work.tracked())
        # Only the loop's thread launches, or the order would differ by rank.
        gather = self._tape.gather(self.model, master.key.serial) if self.session.on_the_loops_thread() else None
        if gather is not None:
            assert isinstance(gather.work, Transfer)
            arrived = False
            try:
                arrived = self.session.poll(gather.work.is_over, "an all-gather", self._tape.longest_wait)
            finally:
                if not arrived:
                    self._launcher.abandon(gather.work)
            if arrived:
                gather.work.wait("an all-gather")
                return Gather(gather.unsharded, None)
        return Gather(self._read_alone(master), None)

    @torch.inference_mode(False)
    def _read_alone(self, master: Shard) -> torch.Tensor:
        """Through the host, which is slow, and launches nothing that another rank must match."""
        warnings.warn(
            f"{self.session.name(self.session.rank)} runs a pass without the other ranks, so it reads the weights "
            "through the host, which is far slower than an all-gather. Where you can, run it on every rank, and on "
            "the thread that trains.",
            ZeroshardWarning,
            stacklevel=1,
        )
        values = torch.empty(master.split.numel, dtype=master.compute_dtype, device=HOST)
        self.connection.server.read(master, self.mesh.shard_ranks, 0, values).wait(READING)
        return values.to(self.pool.device)

    def all_will_read(self, what: Json, nbytes: int, total_bytes: int) -> bool:
        if self._tape is None or not self.session.on_the_loops_thread() or self.session.is_forked:
            return False
        return self._tape.meet_to_read(what, nbytes, total_bytes)

    # After masters change

    def all_gather(self, unsharded: torch.Tensor, split: Split, own: torch.Tensor | None = None) -> Work:
        launcher = self._launcher
        ranks = self.mesh.shard_ranks
        if split.offset == 0 and split.numel == split.length * len(ranks):
            return launcher.all_gather_in_place(unsharded, split, ranks, own)

        # The ranks' parts differ in size.
        part = unsharded[slice(*split.span(self.mesh.shard_rank))]
        ready = launcher.inbound.mark() if own is None else launcher.copy_in(part, own)
        transfer = Transfer(self.session, ready, (), unsharded)
        launcher.count(unsharded, ranks)
        for shard_rank, start, stop in split.owners(0, split.numel):
            transfer.wait_for_gloo(READING)
            transfer = launcher.launch(ranks, operations.broadcast(unsharded[start:stop], shard_rank), ready, unsharded)
        return transfer

    def all_to_all(self, into: torch.Tensor, sizes: list[int], values: torch.Tensor, sent_sizes: list[int]) -> Work:
        launcher = self._launcher
        launcher.count(values, self.mesh.shard_ranks)
        exchange = operations.all_to_all(into, values, sizes, sent_sizes)
        return launcher.launch(self.mesh.shard_ranks, exchange, launcher.outbound.mark(), (into, values))

    def all_gather_between_replicas(self, rows: torch.Tensor) -> Work:
        ranks = self.mesh.replica_ranks
        launcher = self._launcher
        launcher.count(rows, ranks)
        gather = operations.all_gather(rows.view(-1), rows[ranks.index(self.mesh.rank)])
        return launcher.launch(ranks, gather, launcher.outbound.mark(), rows)

    def upload(self, into: torch.Tensor, values: torch.Tensor) -> Work:
        return Transfer(self.session, self._launcher.copy_in(into, values), (), into)

    def masters_changed(self, master: Shard, all_of_them: bool) -> None:
        # A weight can outlive its model, and nothing is gathered ahead for one that is gone.
        if self._tape is not None and self._gathers_by_tape and self._model() is not None:
            self._tape.forget(self.model.serial, master.key.serial)
            if all_of_them:
                self._tape.after_update(self.model, master.key.serial)

    def bytes_gathered_ahead(self) -> int:
        return 0 if self._tape is None else self._tape.early_bytes(self.model.serial)

    def broadcast(self, values: torch.Tensor) -> Work:
        launcher = self._launcher
        ready = launcher.inbound.mark()
        from_first = operations.broadcast(values, 0)
        if self.mesh.in_first_set:
            first = launcher.launch(self.mesh.shard_ranks, from_first, ready, values)
            first.wait_for_gloo("a broadcast")
            ready = first.event or launcher.inbound.mark()
        return launcher.launch(self.mesh.replica_ranks, from_first, ready, values)

    # Reductions

    def request_reductions(self, count: int) -> None:
        if self._tape is None:
            super().request_reductions(count)
        else:
            self._tape.reduce(self.model, count)

    def reduce_scatter(self, packing: Packing, grads: list[Flat | None], dtype: torch.dtype, commit: Commit) -> Work:
        mesh = self.mesh
        launcher = self._launcher
        compresses = packing.is_compressed and self.has_all_to_all
        sum_dtype = torch.float32 if compresses else self.sum_dtype(dtype)
        exchanges = self._exchanges(dtype, compresses)
        sent = self._pack(packing, grads, dtype if exchanges and sum_dtype.itemsize > 2 else sum_dtype)
        grads.clear()  # their memory is free for the terms that arrive
        headroom = self.headroom(sum_dtype)
        if headroom > 1:
            sent.div_(headroom)
        if compresses:
            sent = packing.kernels.encode(SIGNED, sent, noise=packing.noise(mesh.ranks.index(mesh.rank)))
        # A reduce-scatter works in place, so with either collective a bucket in 16 bits takes 4 bytes an element.
        received = torch.empty_like(sent) if exchanges else sent.view(mesh.shard_size, -1)[mesh.shard_rank]

        operation = (operations.all_to_all if exchanges else operations.reduce_scatter)(received, sent)
        launcher.count(sent, mesh.shard_ranks)
        ready = launcher.outbound.mark()
        transfer = launcher.launch(mesh.shard_ranks, operation, ready, (sent, received))
        terms = received.view(mesh.shard_size if exchanges else 1, -1)
        if len(mesh.replica_ranks) > 1:
            transfer, terms = self._sum_over_replicas(transfer, terms, sum_dtype, packing.kernels)

        def finish(event: torch.Event | None) -> torch.Event | None:
            with launcher.outbound.after(event or launcher.outbound.mark()):  # gloo has made this stream wait
                total = packing.kernels.sum_records(terms)[None] if terms.dtype == torch.uint8 else terms
                if sum_dtype.itemsize == 2:
                    total = total.sum(0, keepdim=True).float().mul_(headroom)
                commit(mesh.shard_rank * packing.length, total)
            return launcher.outbound.end()

        transfer.then = functools.partial(finish, transfer.event)
        return transfer

    def _exchanges(self, dtype: torch.dtype, is_compressed: bool) -> bool:
        """Say whether gradients go by an all-to-all, to be summed by their owner, and not by a reduce-scatter.

        An all-to-all can send 16-bit terms for a sum in fp32, which is half the bytes. But it crosses the network once
        for each GPU, where a ring does so once for each host. So it pays only with one rank on each host.
        """
        if self.mesh.shard_size == 1:
            return False
        if is_compressed or self._launcher.is_gloo(self.mesh.shard_ranks):
            return True
        return self._has_one_rank_a_host and self.sum_dtype(dtype).itemsize > dtype.itemsize

    def _pack(self, packing: Packing, grads: Sequence[Flat | None], dtype: torch.dtype) -> torch.Tensor:
        """Copy a bucket's gradients into one flat tensor of `dtype`, with one call."""
        numel = packing.length * self.mesh.shard_size
        flat = self.pool.take(numel, dtype)
        present = [grad for grad in grads if grad is not None]
        if len(present) < len(grads) or any(grad.dtype != present[0].dtype for grad in present):
            places = [flat.narrow(0, split.offset, split.numel) for split in packing.splits]
            flat.zero_()
            if present:
                wanted = [grad is not None for grad in grads]
                torch._foreach_copy_(list(itertools.compress(places, wanted)), [grad[:] for grad in present])
            return flat

        ends = [*(split.offset for split in packing.splits[1:]), numel]
        pieces = []
        for grad, split, end in zip(present, packing.splits, ends, strict=True):
            pieces.append(grad if isinstance(grad, torch.Tensor) else grad[:])
            if gap := end - split.offset - split.numel:
                pieces.append(self._padding.view(grad.dtype)[:gap])
        if present[0].dtype == dtype:
            return torch.cat(pieces, out=flat)
        # On a GPU, `cat` would convert with a launch for each piece.
        torch._foreach_copy_(flat.split([piece.numel() for piece in pieces]), pieces)
        return flat

    def _sum_over_replicas(
        self, within: Transfer, terms: torch.Tensor, dtype: torch.dtype, kernels: CompactKernels
    ) -> tuple[Transfer, torch.Tensor]:
        """Queue the all-reduce between the ranks that hold the same shard, behind the sum within the shard ranks."""
        launcher = self._launcher
        ranks = self.mesh.replica_ranks
        ready = within.event
        summed = terms
        if len(terms) > 1:
            within.wait_for_gloo("backward")
            is_encoded = terms.dtype == torch.uint8
            length = SIGNED.blocks_in(terms[0]) * BLOCK if is_encoded else terms.shape[1]
            summed = terms.new_empty(1, length, dtype=dtype)
            with launcher.outbound.after(ready or launcher.outbound.mark()):
                rows = kernels.sum_records(terms)[None] if is_encoded else terms
                torch.sum(rows, 0, keepdim=True, dtype=dtype, out=summed)
            ready = launcher.outbound.end()
        launcher.count(summed, ranks, passes=2)
        return launcher.launch(ranks, operations.all_reduce(summed.view(-1)), ready, (within.holds, summed)), summed

    def all_reduce_norms(self, squares: torch.Tensor, operation: str) -> Sequence[torch.Tensor]:
        ready = self._launcher.outbound.mark()
        ranks = self.mesh.shard_ranks
        self._launcher.launch(ranks, operations.all_reduce(squares), ready, squares).wait(operation)
        return squares.sqrt().unbind()

    # Gradient shards that no rank holds any more

    def say_cleared(self, passes: int, cleared: bool) -> None:
        if isinstance(self.session, TreeSession):
            self.session.shared(Meetings).answer(self.model.serial, passes, cleared)

    def all_have_cleared(self, passes: int) -> bool:
        if not isinstance(self.session, TreeSession):
            return True
        wish = Wish("forward", Kind.FORWARD, _SECONDS_TO_HEAR_OF_CLEARING)
        return self.session.shared(Meetings).all_said_yes(wish, self.model.serial, passes)
