"""With `compress_traffic`: how a bucket's weights travel in 8 bits. Every rank decodes the same bytes."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from zeroshard.comm.control.session import Work
from zeroshard.engine.bucket import Bucket
from zeroshard.kernels.formats import EVEN
from zeroshard.layout.splits import Split
from zeroshard.memory.buffer import HOST, Buffer, Kind
from zeroshard.memory.shard import Key, Shard


class CompressedBucket(Bucket):
    """At stage 3 it all-gathers an 8-bit copy of its masters. Below that, it sends each update's change in 8 bits."""

    is_compressed = True

    def _shard_to_gather(self) -> Shard:
        if self.resident:
            return self.master
        mesh = self.context.mesh
        length = EVEN.nbytes(self.shard_numel)
        records = Buffer(self.context.tiers, Kind.PARAMETERS, length, torch.uint8)
        split = Split(0, length * mesh.shard_size, length)
        self._shards.append(Shard(Key(self.serial, len(self._shards)), split, mesh.shard_rank, records))
        return self._shards[-1]

    def after_edit(self, master: Shard) -> None:
        """Encode the new values, before another rank can ask for them."""
        if self.resident:
            return
        buffer = self.to_gather.buffer
        assert isinstance(buffer, Buffer)
        device = self.context.device if master.buffer.is_on_accelerator() else HOST
        kernels = self.context.tiers.compact_kernels(device)
        for start, stop in kernels.pieces(master.numel):
            values = master.read(master.span[0] + start, master.span[0] + stop)
            low, high = EVEN.nbytes(master.start + start), EVEN.nbytes(master.start + stop)
            records = buffer.blank(low, high)
            buffer.store(low, kernels.encode(EVEN, values, records if records.device == values.device else None))

    @torch.inference_mode(False)
    def _decode(self, gathered: torch.Tensor) -> torch.Tensor:
        if self.resident:  # the wait has added the change to it
            return gathered
        tiers = self.context.tiers
        unsharded = tiers.pool.take(self.numel, self.compute_dtype)
        return tiers.compact_kernels(gathered.device).decode(EVEN, gathered, into=unsharded)

    def _share_all(self, is_an_update: bool) -> Work | None:
        """Start to send how each rank's masters differ from the weights that all ranks hold.

        What rounding leaves out is part of the next step's difference, so no error lasts. A NaN fills its block, and
        stays in the padding after an edit has mended the weights. So an old value that is not finite counts as zero.
        """
        if not is_an_update:
            return super()._share_all(is_an_update)
        context = self.context
        master = self.master
        unsharded = self.unshard()
        length = EVEN.nbytes(master.numel)
        records = context.tiers.pool.take(length * context.mesh.shard_size, torch.uint8)
        split = Split(0, records.numel(), length)
        own = records[slice(*split.span(context.mesh.shard_rank))]
        old = unsharded[slice(*master.span)]
        kernels = context.tiers.compact_kernels(context.device)
        for start, stop in kernels.pieces(master.numel):
            new = master.read(master.span[0] + start, master.span[0] + stop).to(context.device)
            kernels.encode_change(new, old[start:stop], EVEN.part(own, start, stop))
        add_change = functools.partial(kernels.add_change, records, unsharded)
        return _Then(context.transport.all_gather(records, split), add_change)


class InputBucket(CompressedBucket):
    """Of layers that take the user's data, at stage 3. Only their gradients travel in 8 bits."""

    _shard_to_gather = Bucket._shard_to_gather
    after_edit = Bucket.after_edit
    _decode = Bucket._decode


class _Then(Work):
    """A transfer, and what the first thread to wait for it does next."""

    def __init__(self, work: Work, then: Callable[[], None]) -> None:
        self.session = work.session
        self._work = work
        self._then: Callable[[], None] | None = then

    def wait(self, operation: str) -> None:
        with self.session.gate.lock:
            self.session.in_flight.discard(self)
            self._work.wait(operation)
            then = self._then
            self._then = None
            if then is not None:
                then()

    def wait_unless_peer_blocked(self, operation: str, model: int) -> bool:
        return self._work.wait_unless_peer_blocked(operation, model)
