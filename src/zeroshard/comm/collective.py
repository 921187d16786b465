"""The transport for accelerators: each call launches the backend's collectives, on a side stream."""

from __future__ import annotations

import functools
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
from zeroshard.comm.reductions import Reductions
from zeroshard.comm.server import READING
from zeroshard.comm.transport import BucketTraffic, Commit, Gather, Received, ReplicaSum, Transport
from zeroshard.comm.warm_up import Use, warm_up
from zeroshard.layout.splits import Split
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
        self._reductions = Reductions(launcher, mesh, self.summing)
        self._scratch: Callable[[], torch.Tensor | None] = lambda: None  # a weak reference; the transfers hold it

        reduction = _compat.all_to_all if mesh.shard_ranks in launcher.on_gloo else _compat.reduce_scatter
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
        uses += [Use(_compat.all_gather, mesh.shard_ranks, bucket.length, bucket.dtype) for bucket in buckets]
        uses += self._reductions.connect(buckets)
        warm_up(self._launcher, [use for use in uses if use.ranks not in self._launcher.on_gloo])
        load_norm_kernels(device)
        torch.accelerator.empty_cache()  # blocks of these sizes would be cut up for smaller tensors

    # Weights

    def all_gather_on_demand(self, master: Shard) -> Gather:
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

    def reduce_scatter(
        self, packing: Packing, grads: list[Flat | None], dtype: torch.dtype, commit: Commit, replicas: ReplicaSum
    ) -> Work:
        return self._reductions.start(packing, grads, dtype, commit, replicas)

    def reduce_scatter_for_others(self, packing: Packing, dtype: torch.dtype, skips_replicas: bool) -> Received:
        return self._reductions.start_with_zeros(packing, dtype, skips_replicas)

    def apart_from_compute(self) -> AbstractContextManager[None]:
        return self._launcher.apart_from_compute()

    def all_reduce_norms(self, squares: torch.Tensor, operation: str) -> torch.Tensor:
        ready = self._launcher.outbound.mark_current()
        self._launcher.launch(self.mesh.shard_ranks, _compat.all_reduce, (squares,), ready).wait(operation)
        return squares.sqrt()
