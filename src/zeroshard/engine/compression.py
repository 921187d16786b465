"""With `compress_traffic`: how a bucket's weights travel in 8 bits. Every rank decodes the same bytes."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from zeroshard.comm.control.session import Work
from zeroshard.kernels.formats import EVEN, PIECE
from zeroshard.layout import BLOCK, Split
from zeroshard.memory.buffer import Buffer, Kind
from zeroshard.memory.compact import kernels_for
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
        for start in range(0, master.numel, PIECE):
            first = master.span[0] + start
            values = master.read(first, min(first + PIECE, master.span[1]))
            records = EVEN.encoded(values, kernels_for(self._context.tiers, values))
            self.shard.buffer.store(EVEN.nbytes(master.start + start), records)

    @torch.inference_mode(False)
    def decode(self, records: torch.Tensor) -> torch.Tensor:
        """The unsharded buffer, from all the ranks' records."""
        tiers = self._context.tiers
        unsharded = tiers.pool.take(self._master.split.numel, self._master.compute_dtype)
        return EVEN.decode(records, kernels_for(tiers, records), into=unsharded)


def share_changes(context: ShardContext, unsharded: torch.Tensor, master: Shard) -> Work:
    """Below stage 3: start to send how each rank's masters differ from the weights that all ranks hold.

    What rounding leaves out is part of the next step's difference, so no error lasts. A NaN fills its block, and stays
    in the padding after an edit has mended the weights. So an old value that is not finite counts as zero.
    """
    length = EVEN.nbytes(master.numel)
    records = context.tiers.pool.take(length * context.mesh.shard_size, torch.uint8)
    split = Split(0, records.numel(), length)
    own = records[slice(*split.span(context.mesh.shard_rank))]
    for start in range(master.span[0], master.span[1], PIECE):
        stop = min(start + PIECE, master.span[1])
        new = master.read(start, stop).to(context.device)
        old = unsharded[start:stop]
        into = own[EVEN.nbytes(start - master.span[0]) :]
        kernels = kernels_for(context.tiers, old)
        if kernels is not None and old.dtype == torch.float32:
            kernels.call("encode_change", (stop - start) // BLOCK, into.data_ptr(), new.data_ptr(), old.data_ptr())
        else:
            EVEN.encode(new - old.nan_to_num(0.0, 0.0, 0.0), into, kernels)
    return _Then(context.transport.all_gather(records, split), functools.partial(_add, context, unsharded, records))


def _add(context: ShardContext, unsharded: torch.Tensor, records: torch.Tensor) -> None:
    kernels = kernels_for(context.tiers, records)
    if kernels is not None and unsharded.dtype == torch.float32:
        kernels.call("add_change", unsharded.numel() // BLOCK, records.data_ptr(), unsharded.data_ptr())
        return
    for start in range(0, unsharded.numel(), PIECE):
        piece = records[EVEN.nbytes(start) : EVEN.nbytes(start + PIECE)]
        unsharded[start : start + PIECE].add_(EVEN.decode(piece, kernels))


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
