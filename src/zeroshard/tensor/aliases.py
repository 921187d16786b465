"""Tensors that share a weight's memory in plain PyTorch, such as those of `state_dict()` and `.data`.

They go on following the weight across `prepare` and `release`, since each is changed in place into a view of what now
holds its values. Nothing leads from memory to the tensors over it, so they are found among Python's objects.
"""

from __future__ import annotations

import collections
import gc
from collections.abc import Collection, Container, Iterable
from typing import NamedTuple

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.sharded import ShardedParameter, ShardedTensor, is_dense, view_of
from zeroshard.tensor.storage import ShardedStorage
from zeroshard.tensor.whole_copy import WholeCopy


class Alias(NamedTuple):
    tensor: torch.Tensor
    offset: int | None  # from the weight's first element, in its own elements. None if it reaches beyond the weight


def plain_tensors_over(memories: Collection[int]) -> dict[int, list[torch.Tensor]]:
    """Find the plain tensors that are in no graph, for each of these `storage_id`s."""
    found: dict[int, list[torch.Tensor]] = collections.defaultdict(list)
    for candidate in gc.get_objects() if memories else ():
        if type(candidate) not in (torch.Tensor, nn.Parameter) or not _compat.has_storage(candidate):
            continue
        if _compat.storage_id(candidate) in memories and not _compat.is_in_a_graph(candidate):
            found[_compat.storage_id(candidate)].append(candidate)
    return found


def of_parameters(params: Iterable[torch.Tensor]) -> dict[torch.Tensor, list[Alias]]:
    """Before they are sharded: find the tensors that overlap each parameter. Other parameters do not count."""
    shared = [
        param
        for param in params
        if not isinstance(param, ShardedTensor) and not param.is_meta and is_dense(param) and _compat.is_shared(param)
    ]
    found = plain_tensors_over({_compat.storage_id(param) for param in shared})
    for memory, tensors in found.items():  # a checkpoint that is mapped from a file is one memory for all
        found[memory] = [tensor for tensor in tensors if type(tensor) is torch.Tensor and tensor.numel()]
    aliases: dict[torch.Tensor, list[Alias]] = collections.defaultdict(list)
    for param in shared:
        start, stop = _bytes_reached(param)
        for tensor in found[_compat.storage_id(param)]:
            low, high = _bytes_reached(tensor)
            if start <= low and high <= stop:
                aliases[param].append(Alias(tensor, (low - start) // tensor.element_size()))
            elif low < stop and start < high:
                aliases[param].append(Alias(tensor, None))
    return aliases


def _bytes_reached(tensor: torch.Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.element_size(), (last + 1) * tensor.element_size()


def make_sharded(alias: Alias, storage: ShardedStorage, copy: WholeCopy | None = None) -> None:
    """Turn a plain tensor, in place, into a view of a sharded one. It stays on its device."""
    tensor = alias.tensor
    if alias.offset is None:  # no sharded tensor can span several weights
        storage.context.shared.former_memory.note(storage.name, storage.shard, storage.bucket, tensor)
        return
    cls = ShardedParameter.standing_for(nn.Parameter) if type(tensor) is nn.Parameter else ShardedTensor
    with _compat.no_torch_function(), torch.inference_mode(False):
        sharded = cls.over(storage, tensor.shape, tensor.stride(), alias.offset, tensor.dtype, tensor.device)
        sharded.requires_grad_(tensor.requires_grad)
        sharded.__dict__.update(vars(tensor), _whole_copy=copy)
        _compat.swap(tensor, sharded)


def sharded_tensors_in(contexts: Container[ShardContext]) -> dict[ShardedStorage, list[ShardedTensor]]:
    """Find a model's sharded tensors by their storage, other than its own parameters."""
    found: dict[ShardedStorage, list[ShardedTensor]] = collections.defaultdict(list)
    for candidate in gc.get_objects():
        if type(candidate) in (ShardedTensor, ShardedParameter):
            storage = vars(candidate).get("_sharded_storage")
            if storage is not None and storage.context in contexts:
                found[storage].append(candidate)
    return found


def make_plain(storage: ShardedStorage, tensors: list[ShardedTensor]) -> None:
    """The shards are going away. Turn the tensors over one storage into plain ones that share memory. It may block.

    If one is plain already, as an optimizer's own state is by now, the others become views of that.
    """
    for tensor in tensors:
        if type(tensor) is torch.Tensor and tensor.numel() == storage.numel and storage.materialized is None:
            storage.materialize(tensor)
    if storage.materialized is None:
        storage.materialize()
    assert storage.materialized is not None
    for tensor in tensors:
        if isinstance(tensor, ShardedTensor) and not _compat.is_in_a_graph(tensor):
            plain = view_of(tensor, storage.materialized.to(storage.context.device), 0).data
            if isinstance(tensor, ShardedParameter):
                plain = nn.Parameter(plain, requires_grad=False)
            _compat.swap(tensor, plain.requires_grad_(tensor.requires_grad))
