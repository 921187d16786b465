"""Gives every rank the first rank's weights and buffers. Every rank calls these functions, and they block."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from zeroshard import _compat
from zeroshard.comm.control.session import PREPARING
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.param import state_of
from zeroshard.layout import Split
from zeroshard.memory.shard import Shard
from zeroshard.tensor import parts
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.sharded import ShardedTensor

_PIECE = 1 << 20  # elements: reads this short reuse pooled memory, where long ones would fragment the heap


class Member(Protocol):
    """A parameter in a bucket, or a part of a quantised one."""

    param: Any
    split: Split
    master: Shard

    def make_view(self, unsharded: torch.Tensor) -> torch.Tensor: ...


def fill(bucket: Bucket, param_states: Sequence[Member]) -> None:
    """Give a new bucket the values that its parameters have on the first rank, or from `sharded_init`."""
    with _compat.no_torch_function():
        if all(isinstance(p.param, ShardedTensor) for p in param_states):
            _from_staging(bucket, param_states)
        else:
            _from_first_rank(bucket, param_states)


def _from_first_rank(bucket: Bucket, param_states: Sequence[Member]) -> None:
    context = bucket.context
    flat = context.tiers.pool.take(bucket.numel, bucket.dtype)
    if context.mesh.rank == context.mesh.ranks[0]:
        flat.zero_()
        for p in param_states:
            p.make_view(flat).copy_(p.param.detach())
    context.transport.broadcast(flat).wait(PREPARING)
    bucket.fill(flat)


def _from_staging(bucket: Bucket, param_states: Sequence[Member]) -> None:
    """Each rank reads just what it keeps."""
    context = bucket.context
    with context.session.mutation(PREPARING):
        pass  # agreeing frees the staged shards of the buckets before
    start = 0 if bucket.resident else bucket.shard_start
    numel = bucket.numel if bucket.resident else bucket.shard_numel
    flat = context.tiers.pool.take(numel, bucket.dtype).zero_()
    for p in param_states:
        assert isinstance(p.param, ShardedTensor)
        low, high = (0, p.split.numel) if bucket.resident else p.master.span
        for first in range(low, high, _PIECE):
            values = p.param._sharded_storage.gather(first, min(first + _PIECE, high))
            flat.narrow(0, p.split.offset + first - start, values.numel()).copy_(values)
    bucket.fill(flat)


def broadcast_rest(model: nn.Module, context: ShardContext, ignored: Container[torch.Tensor]) -> None:
    """The buffers, and the parameters that stay whole."""
    if context.session.size == 1:
        return
    by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
    params = [param for param in model.parameters() if state_of(param) is None and param not in ignored]
    for tensor in (*model.buffers(), *(part for each in params for part in parts.parts_of(each).values() or [each])):
        if (
            tensor not in ignored
            and tensor.layout == torch.strided
            and tensor.numel()
            and type(tensor.data) is torch.Tensor
        ):
            by_dtype.setdefault(tensor.dtype, []).append(tensor)
    for tensors in by_dtype.values():
        flat = torch.cat([tensor.data.reshape(-1).to(context.device) for tensor in tensors])
        context.transport.broadcast(flat).wait(PREPARING)
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            values = part.view(tensor.shape).to(tensor.device)
            if not torch.equal(tensor, values):
                if 0 in tensor.stride():  # expanded, and so not writable
                    tensor.data = values.clone()
                tensor.data.copy_(values)


def broadcast_replicated(params: Iterable[torch.Tensor], group: dist.ProcessGroup, device: torch.device) -> None:
    """Before they are sharded: the plain parameters that each rank of a tensor-parallel group has a copy of."""
    for param in params:
        with _compat.no_torch_function():
            own = param.detach().to(device).clone(memory_format=torch.contiguous_format)
            values = own.clone()
            dist.broadcast(values.view(-1).view(torch.uint8), group=group, group_src=0)
            if not torch.equal(values, own):
                param.detach().copy_(values)
