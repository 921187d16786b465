"""`stream_weights`: whole weights, one after another, for an inference engine."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zeroshard import _compat
from zeroshard.api import adapters
from zeroshard.api.adapters import Read, Recipe
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.engine import engine_of
from zeroshard.engine.interop.bucket_stream import BucketStream, Wanted
from zeroshard.engine.param import state_of
from zeroshard.errors import ZeroshardError
from zeroshard.tensor import parts
from zeroshard.tensor.sharded import ShardedTensor, whole


def stream_weights(
    model: nn.Module, *, dtype: torch.dtype | None = None, merge_adapters: bool = False
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each name of the state dict with a whole, plain tensor on the training device. Every rank iterates.

    The tensors are copies. They stay valid for as long as they are held, and hold the memory of their bucket.

    Args:
        model: The prepared model, or a wrapper that holds no other.
        dtype: For floating-point weights and buffers, but not for a quantised weight's. By default each keeps its own.
        merge_adapters: Whether to give the names and values of the model with peft's active LoRA adapters merged.
    """
    engine = engine_of(model, "stream_weights()")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ZeroshardError(f"stream_weights() got dtype={dtype!r}. Give a floating-point dtype, or None.")
    for p in engine.param_states:
        if p.division is not None and p.division.in_list:
            raise ZeroshardError(
                f"{p.name} belongs to an expert in a list, whose name means another expert on each rank. Stack the "
                "experts in one tensor, or use zeroshard.export."
            )

    castable = {*model.buffers(), *(param for param in model.parameters() if not parts.parts_of(param))}
    recipes = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor):
            recipes[name] = Recipe.of(tensor, dtype if tensor in castable and tensor.is_floating_point() else None)
    if merge_adapters:
        recipes = adapters.merged(model, recipes, dtype)
    return _stream(recipes, engine.context.device)


def _stream(recipes: dict[str, Recipe], device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    steps = [[each for part in recipe.ingredients for each in _wanted(*part)] for recipe in recipes.values()]
    with contextlib.closing(BucketStream(steps, expects_all_ranks=True)) as stream:
        read: Read = functools.partial(_read, stream, device)
        for number, (name, recipe) in enumerate(recipes.items()):
            if stream.is_outdated():
                raise ZeroshardError("The weights have changed within stream_weights(). Change them after the loop.")
            stream.go_to(number)
            yield name, _make(recipe.make, read, device)


def _make(make: Callable[[Read], torch.Tensor], read: Read, device: torch.device) -> torch.Tensor:
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        return make(read)


def _bucket_of(tensor: torch.Tensor) -> Bucket | None:
    """Return the bucket whose masters hold the tensor's values, if one does."""
    if not isinstance(tensor, ShardedTensor):
        return None
    storage = tensor._sharded_storage
    bucket = storage.bucket
    is_there = isinstance(bucket, Bucket) and storage.materialized is None and bucket.dtype == tensor.dtype
    return bucket if is_there else None  # type: ignore[return-value]


def _wanted(tensor: torch.Tensor, dtype: torch.dtype | None) -> Iterator[Wanted]:
    tensor = _compat.local_of(tensor)
    if (bucket := _bucket_of(tensor)) is not None:
        yield Wanted(bucket, dtype or bucket.dtype)
    for name in _compat.inner_tensors(tensor) or ():
        yield from _wanted(getattr(tensor, name), None)


def _read(stream: BucketStream, device: torch.device, tensor: Any, dtype: torch.dtype | None) -> torch.Tensor:
    """Return a whole, plain copy of a tensor that the present step has named."""
    if _compat.is_dtensor(tensor):
        local = _read_local(stream, device, _compat.local_of(tensor), dtype)
        return _compat.new_dtensor(local, _compat.layout_of(tensor)).full_tensor()
    values = _read_local(stream, device, tensor, dtype)
    p = state_of(tensor)
    if p is not None and p.division is not None and p.division.expert_group is not None:  # a stack of experts
        stack = values.new_empty(len(values) * p.division.expert_group.size(), *values.shape[1:])
        dist.all_gather(list(stack.split(len(values))), values.contiguous(), p.division.expert_group)
        return stack
    return values


def _read_local(stream: BucketStream, device: torch.device, tensor: Any, dtype: torch.dtype | None) -> torch.Tensor:
    if (bucket := _bucket_of(tensor)) is not None:
        flat = stream.values(Wanted(bucket, dtype or bucket.dtype), tensor._sharded_storage.shard)
        return flat.as_strided(tensor.shape, tensor.stride(), flat.storage_offset() + tensor.storage_offset()).data
    if isinstance(tensor, ShardedTensor):
        return whole(tensor, device).to(dtype=dtype)
    if _compat.inner_tensors(tensor) is not None:  # a wrapper, such as torchao's
        return _compat.with_inner_tensors(tensor, lambda inner: _read_local(stream, device, inner, None))
    with _compat.no_torch_function():
        return torch.Tensor.to(tensor.data, device, dtype, copy=True)
