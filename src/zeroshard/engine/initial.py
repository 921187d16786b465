"""Gives every rank the first rank's weights and buffers."""

from __future__ import annotations

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.comm.server import dropped_by_all
from zeroshard.comm.session import PREPARING
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.slot import Slot, slot_of
from zeroshard.engine.staging import StagedParameter
from zeroshard.tensor.backing import Home

_PIECE = 1 << 20  # elements: reads this short reuse pooled memory, where long ones would fragment the heap


def fill(bucket: Bucket, slots: list[Slot]) -> None:
    with _compat.no_torch_function():
        staged = all(isinstance(slot.param, StagedParameter) for slot in slots)
        (_from_staging if staged else _from_first_rank)(bucket, slots)


def _from_staging(bucket: Bucket, slots: list[Slot]) -> None:
    """Each rank reads just what it keeps. The meeting frees the staged shards of the buckets before."""
    home = bucket.home
    with home.session.writing(PREPARING, home.server.dropped(), dropped_by_all) as dropped:
        home.server.clear(dropped)
    start, stop = (0, bucket.numel) if bucket.resident else (bucket.start, bucket.start + bucket.length)
    flat = home.tiers.pool.take(stop - start, bucket.dtype).zero_()
    for slot in slots:
        low, high = (0, slot.split.numel) if bucket.resident else slot.master.span
        for first in range(low, high, _PIECE):
            values = slot.param._backing.gather(first, min(first + _PIECE, high))
            flat[slot.split.offset + first - start :][: values.numel()] = values
    if bucket.resident:
        bucket.fill(flat)
    else:
        bucket.master_buffer.store(0, flat)


def _from_first_rank(bucket: Bucket, slots: list[Slot]) -> None:
    home = bucket.home
    flat = home.tiers.pool.take(bucket.numel, bucket.dtype)
    if home.session.rank == 0:
        flat.zero_()
        for slot in slots:
            slot.view(flat).copy_(slot.param.detach())
    home.transport.broadcast(flat).wait(PREPARING)
    bucket.fill(flat)


def broadcast_rest(model: nn.Module, home: Home) -> None:
    """The buffers, and the parameters that stay whole."""
    groups: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in (*model.buffers(), *(param for param in model.parameters() if slot_of(param) is None)):
        if tensor.layout == torch.strided and tensor.numel() and type(tensor.data) is torch.Tensor:
            groups.setdefault(tensor.dtype, []).append(tensor)
    for tensors in groups.values() if home.session.size > 1 else ():
        flat = torch.cat([tensor.data.reshape(-1).to(home.device) for tensor in tensors])
        home.transport.broadcast(flat).wait(PREPARING)
        for tensor, values in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            if not torch.equal(tensor, values := values.view(tensor.shape).to(tensor.device)):
                if 0 in tensor.stride():  # expanded, and so not writable
                    tensor.data = values.clone()
                tensor.data.copy_(values)
