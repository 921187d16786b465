"""With `compress_traffic`: how a bucket's weights travel in 8 bits. Every rank decodes the same bytes."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from zeroshard.comm.control.session import Work
from zeroshard.kernels.formats import EVEN
from zeroshard.layout.splits import Split
from zeroshard.memory.buffer import HOST, Buffer, Kind
from zeroshard.memory.shard import Key, Shard
from zeroshard.tensor.context import ShardContext


class EncodedMasters:
    """At stage 3: an 8-bit copy of this rank's masters, which is all-gathered in their place."""

    def __init__(self, context: ShardContext, master: Shard, key: Key) -> None:
        self._context = context
        self._master = master
        length = EVEN.nbytes(master.numel)
        split = Split(0, length * context.mesh.shard_size, length)
        self.shard = Shard(
            key, split, context.mesh.shard_rank, Buffer(context.tiers, Kind.PARAMETERS, length, torch.uint8)
        )

    def follow(self, master: Shard) -> None:
        """Within a mutation: this master, or the whole bucket's, has changed."""
        context, buffer = self._context, self.shard.buffer
        assert isinstance(buffer, Buffer)
        kernels = context.tiers.compact_kernels(context.device if master.buffer.is_on_accelerator() else HOST)
        for start, stop in kernels.pieces(master.numel):
            values = master.read(master.span[0] + start, master.span[0] + stop)
            low, high = EVEN.nbytes(master.start + start), EVEN.nbytes(master.start + stop)
            records = buffer.blank(low, high)
            buffer.store(low, kernels.encode(EVEN, values, records if records.device == values.device else None))

    @torch.inference_mode(False)
    def decode(self, records: torch.Tensor) -> torch.Tensor:
        """The unsharded buffer, from all the ranks' records."""
        tiers = self._context.tiers
        unsharded = tiers.pool.take(self._master.split.numel, self._master.compute_dtype)
        return tiers.compact_kernels(records.device).decode(EVEN, records, into=unsharded)


def share_changes(context: ShardContext, unsharded: torch.Tensor, master: Shard) -> Work:
    """Below stage 3: start to send how each rank's masters differ from the weights that all ranks hold.

    What rounding leaves out is part of the next step's difference, so no error lasts. A NaN fills its block, and stays
    in the padding after an edit has mended the weights. So an old value that is not finite counts as zero.
    """
    length = EVEN.nbytes(master.numel)
    records = context.tiers.pool.take(length * context.mesh.shard_size, torch.uint8)
    split = Split(0, records.numel(), length)
    own = records[slice(*split.span(context.mesh.shard_rank))]
    old = unsharded[slice(*master.span)]
    kernels = context.tiers.compact_kernels(context.device)
    for start, stop in kernels.pieces(master.numel):
        new = master.read(master.span[0] + start, master.span[0] + stop).to(context.device)
        kernels.encode_change(new, old[start:stop], EVEN.part(own, start, stop))
    return _Then(
        context.transport.all_gather(records, split), functools.partial(kernels.add_change, records, unsharded)
    )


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
