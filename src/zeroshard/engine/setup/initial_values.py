"""Gives every rank the first rank's weights and buffers. Every rank calls these functions, and they block."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from zeroshard import _compat
from zeroshard.comm.control.votes import AnyRank
from zeroshard.comm.health.advice import PREPARING
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.param import state_of
from zeroshard.layout.splits import Split
from zeroshard.memory.shard import Shard
from zeroshard.tensor import parts
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.sharded import ShardedTensor
from zeroshard.tensor.storage import ShardedStorage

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
        # One rank may have made a staged parameter its own. Agreeing also frees earlier buckets' staged shards.
        own = AnyRank(not all(_is_staged(p.param) for p in param_states))
        with bucket.context.session.mutation(PREPARING, own) as has_whole_values:
            pass
        if not has_whole_values.value:
            _from_staging(bucket, param_states)
        else:
            _from_first_rank(bucket, param_states)


def _is_staged(param: torch.Tensor) -> bool:
    return isinstance(param, ShardedTensor) and param._sharded_storage.materialized is None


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
    """Take what this rank keeps of each parameter: by an all-gather on an accelerator, and on the CPU by reads."""
    context = bucket.context
    start = 0 if bucket.resident else bucket.shard_start
    numel = bucket.numel if bucket.resident else bucket.shard_numel
    flat = context.tiers.pool.take(numel, bucket.dtype).zero_()
    for p in param_states:
        assert isinstance(p.param, ShardedTensor)
        storage = p.param._sharded_storage
        low, high = (0, p.split.numel) if bucket.resident else p.master.span
        kept = flat.narrow(0, p.split.offset + low - start, high - low) if low < high else flat[:0]
        if _can_all_gather(storage, context):
            kept.copy_(_all_gather(storage)[low:high])
            continue
        for first in range(0, high - low, _PIECE):
            kept[first : first + _PIECE].copy_(storage.gather(low + first, min(low + first + _PIECE, high)))
    bucket.fill(flat)


def _can_all_gather(storage: ShardedStorage, context: ShardContext) -> bool:
    """Say whether all the ranks that hold a staged tensor are here, and have it on an accelerator."""
    staged = storage.context
    is_ours = staged.session is context.session and staged.device == context.device
    return is_ours and not context.on_host


def _all_gather(storage: ShardedStorage) -> torch.Tensor:
    """Gather a staged tensor with padding at its end, so that the ranks' parts are equal and one collective does."""
    staged = storage.context
    shard = storage.shard
    padded = staged.tiers.pool.take(shard.split.length * staged.mesh.shard_size, shard.buffer.dtype)
    staged.all_gather(shard, 0, padded).wait(PREPARING)
    return padded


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
