"""Gives every rank the first rank's weights and buffers."""

from __future__ import annotations

import torch
from torch import nn

from zeroshard.engine.bucket import Bucket
from zeroshard.engine.slot import Slot, slot_of
from zeroshard.tensor.backing import Home

PREPARING = "zeroshard.prepare()"


def broadcast_bucket(bucket: Bucket, slots: list[Slot]) -> None:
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
