"""The transport for accelerators: each call launches the backend's collectives, on a side stream."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from zeroshard import _compat
from zeroshard.comm.connect import Connection
from zeroshard.comm.control.session import Work
from zeroshard.comm.launcher import Transfer
from zeroshard.comm.mesh import Mesh
from zeroshard.comm.packing import Flat, Packing
from zeroshard.comm.server import READING
from zeroshard.comm.transport import BucketTraffic, Commit, Gather, Received, Terms, Transport
from zeroshard.comm.warm_up import Use, warm_up
from zeroshard.kernels.compact import CompactKernels
from zeroshard.kernels.formats import SIGNED
from zeroshard.layout.splits import BLOCK, CACHE_LINE, Split
from zeroshard.memory.compact import CompactBuffer
from zeroshard.memory.pool import Pool
from zeroshard.memory.shard import Shard, load_norm_kernels
from zeroshard.process.hardware import is_accelerator


class CollectiveTransport(Transport):
    """Its communicators and streams are the session's, so all the models of a group share them."""

    packs_whole_buckets = True

    def __init__(self, connection: Connection, mesh: Mesh, pool: Pool, reduce_dtype: torch.dtype) -> None:
        """Every rank makes one, and it blocks until the backend has connected them."""
        super().__init__(connection, mesh, pool, reduce_dtype)
        self._launcher = launcher = connection.launcher_for(pool.device)
        launcher.connect(mesh)
        self._is_gloo = mesh.shard_ranks in launcher.on_gloo
        self._has_one_rank_a_host = not launcher.share_a_host(mesh.shard_ranks)
        # Zeros for any gap in a bucket. Gradients may be up to four times as wide as the dtype that it is aligned for.
        self._padding = torch.zeros(4 * CACHE_LINE * (mesh.shard_size + 1), dtype=torch.uint8, device=pool.device)
        self._scratch: Callable[[], torch.Tensor | None] = lambda: None  # a weak reference; the transfers hold it

        reduction = _compat.all_to_all if self._is_gloo else _compat.reduce_scatter
        uses = [Use(each, mesh.shard_ranks) for each in (_compat.all_reduce, _compat.all_gather, reduction)]
        warm_up(launcher, [*uses, Use(_compat.all_reduce, mesh.replica_ranks)])
        self.has_all_to_all = launcher.has_all_to_all
        self.needs_one_order = self.session.has_peers
        self.can_run_ahead = is_accelerator(pool.device) and not launcher.on_gloo

    def warm_up(self, buckets: Sequence[BucketTraffic], needs_all_to_all: bool) -> None:
        mesh = self.mesh
        device = self.pool.device
        if not self.session.has_peers or not is_accelerator(device):
            return
        # An all-to-all gives each pair of GPUs buffers of its own, gigabytes in all, so only a user of it gets one.
        uses = [Use(_compat.all_to_all, mesh.shard_ranks)] if needs_all_to_all else []
        for bucket in buckets:
            uses.append(Use(_compat.all_gather, mesh.shard_ranks, bucket.length, bucket.dtype))
            if bucket.is_trained:
                sum_dtype, _ = self.summing(bucket.dtype)
                uses.append(Use(_compat.all_reduce, mesh.replica_ranks, bucket.length, sum_dtype))
                if self._uses_all_to_all(bucket.dtype, sum_dtype, bucket.is_compressed):
                    uses.append(Use(_compat.all_to_all, mesh.shard_ranks, bucket.length, bucket.dtype))
                else:
                    uses.append(Use(_compat.reduce_scatter, mesh.shard_ranks, bucket.length, sum_dtype))
        warm_up(self._launcher, [use for use in uses if use.ranks not in self._launcher.on_gloo])
        load_norm_kernels(device)
        torch.accelerator.empty_cache()  # blocks of these sizes would be cut up for smaller tensors

    # Weights

    def all_gather_on_demand(self, master: Shard) -> Gather:
        if self.session.abandoned:
            self._free_abandoned()
        with torch.inference_mode(False):  # the buffer may outlast this pass, and serve one that trains
            unsharded = torch.empty(master.split.numel, dtype=master.compute_dtype, device=self.pool.device)
        part = unsharded[slice(*master.span)]
        ready = self._copy_masters(part, master)
        ranks = self.mesh.shard_ranks
        return Gather(
            unsharded, self._launcher.launch(ranks, _compat.all_gather, (unsharded, part), ready, unsharded.nbytes)
        )

    def all_gather_for_others(self, master: Shard) -> None:
        """Gather into scratch memory. Nobody reads that, so all such all-gathers in flight share it."""
        scratch = self._scratch()
        self._free_abandoned()
        nbytes = master.split.numel * master.compute_dtype.itemsize
        with torch.inference_mode(False):
            if scratch is None or scratch.numel() < nbytes:
                scratch = torch.empty(nbytes, dtype=torch.uint8, device=self.pool.device)
                self._scratch = weakref.ref(scratch)
            part = torch.empty(master.numel, dtype=master.compute_dtype, device=self.pool.device)
        ready = self._copy_masters(part, master)
        transfer = self._launcher.launch(
            self.mesh.shard_ranks, _compat.all_gather, (scratch[:nbytes], part), ready, nbytes
        )
        transfer.holds = scratch, part
        transfer.abandon()

    def _copy_masters(self, into: torch.Tensor, master: Shard) -> torch.Event | None:
        """Start to copy this rank's masters of a bucket, and return the end of that. Compact ones are decoded there."""
        buffer = master.buffer
        if isinstance(buffer, CompactBuffer) and master.cast is None and buffer.is_on_accelerator():
            decode = functools.partial(buffer.tiers.kernels_on_device.decode, buffer.format)
            return self._launcher.copy_in(into, buffer.records.load(0, buffer.records.numel), decode)
        return self._launcher.copy_in(into, master.weights())

    def _free_abandoned(self) -> None:
        """Free the buffers of the abandoned all-gathers that are over, before another is allocated."""
        abandoned = self.session.abandoned
        while abandoned and self.session.poll(abandoned[0].is_over, "an all-gather", 0):
            abandoned.pop(0)

    def all_gather(self, unsharded: torch.Tensor, split: Split, own: torch.Tensor | None = None) -> Work:
        launcher = self._launcher
        ranks = self.mesh.shard_ranks
        part = unsharded[slice(*split.span(self.mesh.shard_rank))]
        if own is None:
            ready = launcher.inbound.mark_current()
        else:
            ready = launcher.copy_in(part, own)
        if split.offset == 0 and split.numel == split.length * len(ranks):
            return launcher.launch(ranks, _compat.all_gather, (unsharded, part), ready, unsharded.nbytes)

        # The ranks' parts differ in size, so each owner broadcasts its own. That counts as one all-gather.
        transfer = Transfer(self.session, ready, unsharded)
        moved = unsharded.nbytes
        for shard_rank, start, stop in split.owners(0, split.numel):
            transfer.wait_for_gloo(READING)
            transfer = launcher.launch(ranks, _compat.broadcast, (unsharded[start:stop], shard_rank), ready, moved)
            moved = 0
        return transfer

    def all_to_all(self, into: torch.Tensor, sizes: list[int], values: torch.Tensor, sent_sizes: list[int]) -> Work:
        ready = self._launcher.outbound.mark_current()
        args = into, values, sizes, sent_sizes
        return self._launcher.launch(self.mesh.shard_ranks, _compat.all_to_all, args, ready, values.nbytes)

    def all_gather_between_replicas(self, rows: torch.Tensor) -> Work:
        ranks = self.mesh.replica_ranks
        args = rows.view(-1), rows[ranks.index(self.mesh.rank)]
        return self._launcher.launch(
            ranks, _compat.all_gather, args, self._launcher.outbound.mark_current(), rows.nbytes
        )

    def upload(self, into: torch.Tensor, values: torch.Tensor) -> Work:
        return Transfer(self.session, self._launcher.copy_in(into, values), into)

    def broadcast(self, values: torch.Tensor) -> Work:
        launcher = self._launcher
        ready = launcher.inbound.mark_current()
        if self.mesh.in_first_set:
            first = launcher.launch(self.mesh.shard_ranks, _compat.broadcast, (values, 0), ready)
            first.wait_for_gloo("a broadcast")
            ready = first.event or launcher.inbound.mark_current()
        return launcher.launch(self.mesh.replica_ranks, _compat.broadcast, (values, 0), ready)

    # Gradients

    def reduce_scatter(self, packing: Packing, grads: list[Flat | None], dtype: torch.dtype, commit: Commit) -> Work:
        mesh = self.mesh
        launcher = self._launcher
        compresses = packing.is_compressed and self.has_all_to_all
        sum_dtype, headroom = self.summing(dtype)
        if compresses:
            sum_dtype, headroom = torch.float32, 1
        uses_all_to_all = self._uses_all_to_all(dtype, sum_dtype, compresses)

        # A reduce-scatter sums on the way, so it needs the terms in the dtype of the sum.
        sent = self._pack(packing, grads, dtype if uses_all_to_all and sum_dtype.itemsize > 2 else sum_dtype)
        grads.clear()  # their memory is free for the terms that arrive
        if headroom > 1:
            sent.div_(headroom)
        if compresses:
            sent = packing.kernels.encode(SIGNED, sent, noise=packing.noise(mesh.ranks.index(mesh.rank)))

        # A reduce-scatter works in place, so with either collective a bucket in 16 bits takes 4 bytes an element.
        if uses_all_to_all:
            collective: Callable[..., object] = _compat.all_to_all
            terms = torch.empty_like(sent).view(mesh.shard_size, -1)
        else:
            collective = _compat.reduce_scatter
            terms = sent.view(mesh.shard_size, -1).narrow(0, mesh.shard_rank, 1)
        ready = launcher.outbound.mark_current()
        transfer = launcher.launch(mesh.shard_ranks, collective, (terms.view(-1), sent), ready, sent.nbytes)
        if len(mesh.replica_ranks) > 1:
            transfer, terms = self._sum_over_replicas(transfer, terms, sum_dtype, packing.kernels)
        arrived = transfer.event

        def commit_terms() -> torch.Event | None:
            """Queue the sum on `outbound`. The reducer's wait calls this: at the next bucket, or when backward ends."""
            with launcher.outbound.after(arrived or launcher.outbound.mark_current()):  # gloo has made this stream wait
                total = terms
                if terms.dtype == torch.uint8:
                    total = packing.kernels.sum_records(terms)[None]
                if sum_dtype.itemsize == 2:
                    total = total.sum(0, keepdim=True).float().mul_(headroom)
                commit(mesh.shard_rank * packing.length, total)
            return launcher.outbound.end()

        transfer.then = commit_terms
        return transfer

    def reduce_scatter_for_others(self, packing: Packing, dtype: torch.dtype) -> Received:
        outbound = self._launcher.outbound
        kept: list[tuple[int, torch.Tensor]] = []

        def keep(offset: int, terms: Terms) -> None:
            assert isinstance(terms, torch.Tensor)  # which is part of a buffer as large as the whole bucket
            kept.append((offset, terms.sum(0, keepdim=True, dtype=torch.promote_types(terms.dtype, torch.float32))))

        self.reduce_scatter(packing, [None] * len(packing.splits), dtype, keep).wait("backward")
        arrived = outbound.end()

        def hand_over(commit: Commit) -> Work:
            ready = outbound.mark_current()

            def commit_terms() -> torch.Event | None:
                with outbound.after(ready):
                    commit(*kept.pop())
                return outbound.end()

            return Transfer(self.session, arrived, None, then=commit_terms)

        return hand_over

    def apart_from_compute(self) -> AbstractContextManager[None]:
        return self._launcher.apart_from_compute()

    def _uses_all_to_all(self, dtype: torch.dtype, sum_dtype: torch.dtype, is_compressed: bool) -> bool:
        """Say whether gradients go by an all-to-all, to be summed by their owner, and not by a reduce-scatter.

        An all-to-all can send 16-bit terms for a sum in fp32, which is half the bytes. But it crosses the network once
        for each GPU, where a ring does so once for each host. So it pays only with one rank on each host.
        """
        if self.mesh.shard_size == 1:
            return False
        if is_compressed or self._is_gloo:
            return True
        return self._has_one_rank_a_host and sum_dtype.itemsize > dtype.itemsize

    def _pack(self, packing: Packing, grads: Sequence[Flat | None], dtype: torch.dtype) -> torch.Tensor:
        """Copy a bucket's gradients into one flat tensor of `dtype`, with one call."""
        numel = packing.length * self.mesh.shard_size
        flat = torch.empty(numel, dtype=dtype, device=self.pool.device)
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
            with launcher.outbound.after(ready or launcher.outbound.mark_current()):
                rows = kernels.sum_records(terms)[None] if is_encoded else terms
                torch.sum(rows, 0, keepdim=True, dtype=dtype, out=summed)
            ready = launcher.outbound.end()
        transfer = launcher.launch(ranks, _compat.all_reduce, (summed.view(-1),), ready, 2 * summed.nbytes)
        transfer.holds = within.holds, summed
        return transfer, summed

    def all_reduce_norms(self, squares: torch.Tensor, operation: str) -> Sequence[torch.Tensor]:
        ready = self._launcher.outbound.mark_current()
        self._launcher.launch(self.mesh.shard_ranks, _compat.all_reduce, (squares,), ready).wait(operation)
        return squares.sqrt().unbind()
