"""Keeps an optimizer's state sharded as its parameters are."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.engine.slot import Slot, slot_of
from zeroshard.tensor.sharded import ShardedTensor, covers, flatten_like, whole


def slots_of(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Slot]]:
    for group in optimizer.param_groups:
        for param in group["params"]:
            if (slot := slot_of(param)) is not None:
                yield group, slot


def zeros(slot: Slot, key: str, dtype: torch.dtype) -> ShardedTensor:
    """New state in the parameter's shape. All ranks make it at the same point."""
    backing = slot.bucket.home.zeros(slot.split, dtype, f"the optimizer's {key} for {slot.name}")
    return ShardedTensor.over(backing, slot.shape, slot.stride)


def lines_up(value: Any, slot: Slot) -> bool:
    return (
        isinstance(value, ShardedTensor)
        and value._backing.home is slot.bucket.home
        and value._backing.shard.split == slot.split
        and (value.shape, value.stride()) == (slot.shape, slot.stride)
        and covers(value)
    )


def shard(optimizer: Optimizer) -> None:
    """Within a meeting: replace each whole state tensor that has its parameter's shape by a sharded one."""
    with _compat.no_torch_function(), torch.no_grad():
        for _, slot in slots_of(optimizer):
            _shard_within(optimizer.state.get(slot.param), slot)


def _shard_within(state: Any, slot: Slot) -> None:
    for key, value in state.items() if isinstance(state, dict) else enumerate(state) if isinstance(state, list) else ():
        if isinstance(value, ShardedTensor):
            value._backing.shard.buffer.allocate()
        elif not isinstance(value, torch.Tensor):
            _shard_within(value, slot)
        elif wants_sharding(key, value, slot):
            widen = slot.widened and value.is_floating_point() and value.dtype.itemsize < slot.bucket.dtype.itemsize
            state[key] = sharded(value, slot, str(key), slot.bucket.dtype if widen else value.dtype)


def wants_sharding(key: object, value: torch.Tensor, slot: Slot) -> bool:
    # For a scalar parameter, a count of steps cannot be told from a moment by its shape. Both stay whole.
    plain = not isinstance(value, ShardedTensor) and value.layout == torch.strided
    return plain and value.shape == slot.shape and value.ndim > 0 and key != "step"


def sharded(value: torch.Tensor, slot: Slot, key: str, dtype: torch.dtype) -> ShardedTensor:
    """New state with these values. Only this rank's part of them leaves the device that they are on."""
    tensor = zeros(slot, key, dtype)
    tensor._backing.shard.write(flatten_like(value, slot.like)[slice(*slot.master.span)])
    return tensor


def make_whole(state: Any) -> None:
    for tensor in _compat.tree_leaves(state):
        if type(tensor) is ShardedTensor:
            _compat.swap(tensor, whole(tensor))


def move_whole_state(optimizer: Optimizer) -> None:
    """The model has moved to another device. State that is not sharded follows it, by torch's rule for a load."""
    for group, slot in slots_of(optimizer):
        state = optimizer.state.get(slot.param, {})
        steps_on_device = group.get("fused") or group.get("capturable")
        for key, value in state.items():
            if key != "step" or steps_on_device:
                state[key] = _compat.tree_map_only(torch.Tensor, operator.methodcaller("to", slot.param.device), value)
