"""Norms of sharded tensors, from each rank's part."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist

from zeroshard.memory.shard import CHUNK, NormVector, Shard, finish_norm, partial_norm
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.fallback import read
from zeroshard.tensor.sharded import ShardedTensor, covers


def norms(tensors: Sequence[torch.Tensor], order: float) -> list[torch.Tensor | float]:
    """Return the norm of each whole tensor, with one exchange for the whole list. A gradient's 2-norm needs none."""
    results: list[torch.Tensor | float] = [0.0] * len(tensors)
    unknown: dict[ShardContext, list[tuple[int, ShardedTensor]]] = {}
    storages = [tensor._sharded_storage for tensor in tensors if isinstance(tensor, ShardedTensor)]
    for context in {storage.context for storage in storages}:
        context.before_read(storage.shard for storage in storages)
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, ShardedTensor):
            results[index] = torch.linalg.vector_norm(tensor, order) if tensor.numel() else 0.0
        elif not covers(tensor):
            results[index] = torch.linalg.vector_norm(read(tensor), order) if tensor.numel() else 0.0
        elif order == 2 and (shard := tensor._sharded_storage.shard).norm is not None:
            results[index] = as_number(shard, shard.norm)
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


def as_number(shard: Shard, norm: NormVector | torch.Tensor | float) -> torch.Tensor | float:
    """Return the value of a shard's `norm`."""
    return norm.views[norm.places[shard.key]] if isinstance(norm, NormVector) else norm


def covered_vector(shards: Sequence[Shard], known: Sequence[object]) -> NormVector | None:
    """Return the vector that all these shards' `known` norms are in, if it has no other gradient's."""
    vector = known[0]
    if not isinstance(vector, NormVector) or not vector.count == len(shards) == len(set(shards)):
        return None
    return vector if all(norm is vector for norm in known) else None


def known_norms(shards: Sequence[Shard], device: torch.device) -> torch.Tensor:
    """Return the norms that these shards know, in any order and perhaps among zeros. Do not change the result."""
    if (vector := covered_vector(shards, [shard.norm for shard in shards])) is not None:
        return vector.values
    return stack([as_number(shard, shard.norm) for shard in shards if shard.norm is not None], device)


def stack(values: Sequence[torch.Tensor | float], device: torch.device) -> torch.Tensor:
    if {*map(type, values)} <= {float}:
        return torch.tensor(values, dtype=torch.float64, device=device)
    if all(isinstance(value, torch.Tensor) and value.dtype == torch.float64 for value in values):
        return torch.stack(values).to(device)  # type: ignore[arg-type]
    return torch.stack([torch.as_tensor(value, dtype=torch.float64, device=device) for value in values])


def total_norm(tensors: Sequence[torch.Tensor], order: float, context: ShardContext) -> torch.Tensor:
    """Return the norm of all the tensors as one vector, with those of the model-parallel ranks."""
    return across_stages(stack(of_whole_parameters(tensors, order) or [0.0], context.device), order, context)


def of_whole_parameters(tensors: Sequence[torch.Tensor], order: float) -> list[torch.Tensor | float]:
    """Return each norm with the parts that tensor- and expert-parallel ranks hold. It is a collective on each group."""
    results = norms(tensors, order)
    divided: dict[dist.ProcessGroup, list[int]] = {}
    for index, tensor in enumerate(tensors):
        for group in tensor._sharded_storage.shard.divided_between if isinstance(tensor, ShardedTensor) else ():
            divided.setdefault(group, []).append(index)
    for group, indices in divided.items():
        merged = _across(group, stack([results[index] for index in indices], tensors[indices[0]].device), order)
        for index, norm in zip(indices, merged.tolist() if merged.is_cpu else merged.unbind(), strict=True):
            results[index] = norm
    return results


def for_clipping(tensors: Sequence[torch.Tensor], order: float, context: ShardContext) -> list[torch.Tensor | float]:
    """Return a number for each tensor, such that their norm is that of the whole model, with all its stages."""
    values = of_whole_parameters(tensors, order)
    if context.model_parallel is None or not context.model_parallel.stage_groups:
        return values
    total = across_stages(stack(values, tensors[0].device), order, context)
    return [total, *[torch.zeros_like(total)] * (len(values) - 1)]


def across_stages(own: torch.Tensor, order: float, context: ShardContext) -> torch.Tensor:
    """Return the norm of these norms, and of those that the model's other stages bring."""
    total = torch.linalg.vector_norm(own, order)
    for group in context.model_parallel.stage_groups if context.model_parallel else ():
        total = _across(group, total, order)
    return total


def _across(group: dist.ProcessGroup, own: torch.Tensor, order: float) -> torch.Tensor:
    """Each rank has a row, so that all get the same bits, and no NaN is lost in a maximum."""
    rows = own.new_zeros(group.size(), *own.shape)
    rows[group.rank()] = own
    dist.all_reduce(rows, group=group)
    return rows.sum(0) if order == 0 else torch.linalg.vector_norm(rows, order, dim=0)
