"""Adam and AdamW on one parameter's compact shards, wherever they live."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from zeroshard.engine.param import ParamState
from zeroshard.kernels.adam import Settings
from zeroshard.kernels.compact import Blocks
from zeroshard.kernels.formats import seed_of_update
from zeroshard.layout.splits import BLOCK
from zeroshard.memory.buffer import HOST, Buffer, Tier
from zeroshard.memory.compact import CompactBuffer
from zeroshard.memory.shard import Shard


def update(p: ParamState, shards: Sequence[Shard], settings: Settings, skip: torch.Tensor | None, threads: int) -> None:
    """The shards are the master, the gradient and both moments. All go to where the moments are, a piece at a time."""
    master, grad, mean, _ = shards
    context = p.bucket.context
    device = context.device if mean.buffer.tier is Tier.DEVICE else HOST
    unsharded = p.bucket.part_to_update()
    factor = grad.factor if device != HOST else float(grad.factor)
    seed = seed_of_update(p.name, settings.step) + master.span[0]
    padded = -(-master.numel // BLOCK) * BLOCK
    kernels = context.tiers.compact_kernels(device)
    for start, stop in kernels.pieces(padded):
        places = [_place(shard, start, stop) for shard in shards]
        blocks = Blocks(*(buffer.load(low, high).to(device) for buffer, low, high in places))
        if stop > master.numel and not blocks.master_is_compact:
            # No load reaches this padding, and weight decay would carry an old NaN from it into the moments' block.
            blocks.master[master.numel - start :].zero_()
        copy = None if unsharded is None else unsharded[master.start + start : master.start + stop]
        kernels.adam(blocks, settings, factor, seed + start, skip, copy, threads)
        for (buffer, low, _), values in zip(places, blocks, strict=True):
            if values is not blocks.grad:
                buffer.store(low, values)


def _place(shard: Shard, start: int, stop: int) -> tuple[Buffer, int, int]:
    """Where whole blocks of the shard are stored."""
    buffer = shard.buffer
    if isinstance(buffer, CompactBuffer):
        return buffer.records, *buffer.bytes_of(shard.start + start, shard.start + stop)
    return buffer, shard.start + start, shard.start + stop
