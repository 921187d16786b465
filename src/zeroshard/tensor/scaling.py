"""Multiplying gradients by one number. Their shards only note the factor, and go on knowing their norms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from zeroshard.memory.buffer import Kind
from zeroshard.memory.shard import NormVector, Shard
from zeroshard.process.hardware import is_accelerator
from zeroshard.tensor import norms
from zeroshard.tensor.sharded import ShardedTensor, covers
from zeroshard.tensor.storage import ShardedStorage, editing

Number = torch.Tensor | float


def scale(tensors: Sequence[Any], number: Any, verb: str, divide: bool) -> bool:
    """Multiply or divide gradients by a number. Every rank calls this.

    Return False, having done nothing, unless these are whole gradients and a real number.
    """
    if isinstance(number, torch.Tensor):
        is_real = not isinstance(number, ShardedTensor) and not number.ndim and not number.is_complex()
    else:
        is_real = isinstance(number, int | float)
    if not is_real or not all(map(_is_gradient, tensors)):
        return False
    return scale_whole([tensor._sharded_storage for tensor in tensors], number, verb, divide)


def scale_whole(storages: Sequence[ShardedStorage], number: Number, verb: str, divide: bool) -> bool:
    """Do as `scale` does, for what is known to be gradients and a real number."""
    shards = [storage.shard for storage in storages]
    # Reading a number off an accelerator would stall it. Offloaded gradients have had to wait for it anyway.
    offloaded = Kind.GRADIENTS in storages[0].context.tiers.default
    join = storages[0].context.shared.join
    has_followers = join is not None and join.has_followers and storages[0].context.region is None
    if isinstance(number, torch.Tensor) and not number.is_cpu and not offloaded and not has_followers:
        if not is_accelerator(number.device):
            return False
        with editing(storages, verb, [number]):
            wide = any(shard.buffer.dtype == torch.float64 for shard in shards)
            copy = number.detach().to(torch.float64 if wide else torch.float32, copy=True)
            if divide:
                copy.reciprocal_()
            products: dict[int, Number] = {}  # shards that shared a factor go on sharing one, and so one launch
            for shard, old in [(shard, shard.factor) for shard in shards]:
                if id(old) not in products:
                    products[id(old)] = copy if isinstance(old, float) and old == 1 else copy * old
                shard.factor = products[id(old)]
            keep_norms(shards, [shard.norm for shard in shards], copy)
        return True

    value = float(number)
    if divide and value == 0:
        return False
    factor = 1 / value if divide else value
    if join is not None and has_followers:
        join.before_scaling(storages, factor, verb)
    with editing(storages, verb, [factor]):
        if factor != 1:
            known = [shard.norm for shard in shards]
            for shard in shards:
                shard.scale(factor)
            keep_norms(shards, known, factor)
    return True


def keep_norms(shards: Sequence[Shard], before: Sequence[NormVector | Number | None], factor: Number) -> None:
    """Give the shards their norms again after a multiplication by `factor`, where those were known `before`."""
    if (vector := norms.covered_vector(shards, before)) is not None:
        vector = NormVector(vector.values.mul(factor).abs_(), vector.places, vector.count)
        for shard in shards:
            shard.norm = vector
        return
    pairs = zip(shards, before, strict=True)
    known = {shard: norms.as_number(shard, norm) for shard, norm in pairs if norm is not None}
    if isinstance(factor, float) and all(isinstance(norm, float) for norm in known.values()):
        scaled: Sequence[Number] = [norm * abs(factor) for norm in known.values()]
    elif known:
        scaled = norms.stack(list(known.values()), shards[0].buffer.tiers.device).mul_(factor).abs_().unbind()
    else:
        return
    for shard, norm in zip(known, scaled, strict=True):
        shard.norm = norm


def _is_gradient(tensor: torch.Tensor) -> bool:
    if not isinstance(tensor, ShardedTensor) or not covers(tensor):
        return False
    buffer = tensor._sharded_storage.shard.buffer
    return buffer.kind is Kind.GRADIENTS and buffer.dtype.is_floating_point
