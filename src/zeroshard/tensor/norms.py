"""Norms of sharded tensors, from each rank's part."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from zeroshard.comm.control.session import Session
from zeroshard.memory.shard import CHUNK, finish_norm, merge_norms, partial_norm
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.fallback import read
from zeroshard.tensor.sharded import ShardedTensor, covers


def norms(tensors: Sequence[torch.Tensor], order: float) -> list[torch.Tensor | float]:
    """The norm of each whole tensor, with one exchange for the whole list. A gradient's 2-norm needs none."""
    results: list[torch.Tensor | float] = [0.0] * len(tensors)
    unknown: dict[ShardContext, list[tuple[int, ShardedTensor]]] = {}
    storages = [tensor._sharded_storage for tensor in tensors if isinstance(tensor, ShardedTensor)]
    for context in {storage.context for storage in storages}:
        context.session.before_use(storage.shard for storage in storages)
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, ShardedTensor):
            results[index] = torch.linalg.vector_norm(tensor, order) if tensor.numel() else 0.0
        elif not covers(tensor):
            results[index] = torch.linalg.vector_norm(read(tensor), order) if tensor.numel() else 0.0
        elif order == 2 and tensor._sharded_storage.shard.norm is not None:
            results[index] = tensor._sharded_storage.shard.norm
        elif (
            tensor._sharded_storage.shard.buffer.aliases_unsharded
            and (whole := tensor._sharded_storage.at_hand()) is not None
        ):
            # The other ranks' masters are what their forward passes compute with, and may be editing.
            results[index] = finish_norm(order, partial_norm(whole.split(CHUNK), order))
        else:
            unknown.setdefault(tensor._sharded_storage.context, []).append((index, tensor))
    for context, entries in unknown.items():
        measured = context.norms([tensor._sharded_storage.shard for _, tensor in entries], order)
        for (index, _), norm in zip(entries, measured, strict=True):
            results[index] = norm
    return results


def stack(values: Sequence[torch.Tensor | float], device: torch.device) -> torch.Tensor:
    if {*map(type, values)} <= {float}:
        return torch.tensor(values, dtype=torch.float64, device=device)
    if all(isinstance(value, torch.Tensor) and value.dtype == torch.float64 for value in values):
        return torch.stack(values).to(device)  # type: ignore[arg-type]
    return torch.stack([torch.as_tensor(value, dtype=torch.float64, device=device) for value in values])


def total_norm(tensors: Sequence[torch.Tensor], order: float, context: ShardContext) -> torch.Tensor:
    """The norm of all the tensors as one vector, with those of the model-parallel ranks."""
    total = torch.linalg.vector_norm(stack(norms(tensors, order) or [0.0], context.device), order)
    return (
        total
        if context.model_parallel is None
        else total.new_tensor(across(context.model_parallel, float(total), order))
    )


def across(model_parallel: Session, norm: float, order: float) -> float:
    part = norm if order == 0 or math.isinf(order) else float(torch.tensor(norm, dtype=torch.float64) ** order)
    return finish_norm(order, model_parallel.agree("a gradient norm", part, lambda a, b: merge_norms(order, a, b)))
