"""Reads that one rank may make alone, but that all ranks often make together, as those of a state dict are."""

from __future__ import annotations

import torch

from zeroshard.comm.server import READING
from zeroshard.memory.shard import Shard
from zeroshard.tensor.context import ShardContext

_PIECE = 1 << 24  # elements: all that passes through the device at a time, for a tensor that goes to the host


class JointRead:
    """The reads of one state dict. They are all-gathers for as long as every rank asks for the same tensors."""

    def __init__(self, total_bytes: int) -> None:
        self._total_bytes = total_bytes
        self._is_joint = True

    def gather(
        self, context: ShardContext, shard: Shard, start: int, stop: int, device: torch.device
    ) -> torch.Tensor | None:
        """Return elements [start, stop) of a tensor on `device`, or None if this rank must read alone. It blocks."""
        if not self._is_joint or context.on_host or start == stop:
            return None
        self._is_joint = False

        # Allocate first. Once the ranks have met, each must launch the all-gathers.
        dtype = shard.buffer.dtype
        values = torch.empty(stop - start, dtype=dtype, device=device)
        scratch = None
        if device != context.device:
            try:
                scratch = torch.empty(min(stop - start, _PIECE), dtype=dtype, device=context.device)
            except torch.OutOfMemoryError:
                return None

        session = context.session
        with session.uninterrupted(READING):
            what = [context.mesh.shard_size, *shard.key, start, stop]
            if not context.transport.all_will_read(what, values.nbytes, self._total_bytes):
                return None
            with session.failing_together(READING):
                for number, piece in enumerate(values.split(_PIECE)):
                    into = piece if scratch is None else scratch[: piece.numel()]
                    work = context.all_gather(shard, start + number * _PIECE, into)
                    session.poll(work.is_over, READING)
                    work.wait(READING)
                    if into is not piece:
                        piece.copy_(into)
        session.refuse_if_spoiled()  # an aborted all-gather ends too
        self._is_joint = True
        return values
