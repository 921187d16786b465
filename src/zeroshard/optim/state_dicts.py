"""An optimizer's `state_dict` and `load_state_dict`, neither of which needs the whole state on the device."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.engine.param import ParamState, state_of
from zeroshard.optim import state
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.joint import JointRead
from zeroshard.tensor.sharded import ShardedTensor, whole

_LOADING = "optimizer.load_state_dict()"
StateDict = dict[str, Any]


def unsharded(state_dict: StateDict, context: ShardContext) -> StateDict:
    """The same containers with whole, plain tensors: on the device if all of them fit there, else on the host."""
    leaves = map(_compat.local_of, _compat.tree_leaves(state_dict))
    nbytes = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, ShardedTensor))
    device = context.tiers.device_for_whole(nbytes)
    joint = JointRead(nbytes)

    def plain(tensor: Any) -> torch.Tensor:
        local = _compat.local_of(tensor)
        if not isinstance(local, ShardedTensor):
            return tensor
        values = context.shared.copies.hand_out(local, device, joint)
        return values if local is tensor else tensor.around(values)

    return _compat.tree_map_only(torch.Tensor, plain, state_dict)


def load(
    optimizer: Optimizer, own_load: Callable[[StateDict], None], state_dict: StateDict, context: ShardContext
) -> None:
    """Run the optimizer's own `load_state_dict`. Every rank calls this.

    torch would move every whole tensor to the device. So the last of its pre-hooks shards them first, one at a time.
    """
    context.shared.copies.settle()
    with optimizer.register_load_state_dict_pre_hook(functools.partial(_shard_on_the_way_in, context)):
        own_load(state_dict)
    with context.session.mutation(_LOADING):
        state.shard(optimizer)  # what a subclass has loaded in its own way


def _shard_on_the_way_in(context: ShardContext, optimizer: Optimizer, state_dict: StateDict) -> StateDict:
    saved_groups = [group["params"] for group in state_dict["param_groups"]]
    own_groups = [group["params"] for group in optimizer.param_groups]
    if list(map(len, saved_groups)) != list(map(len, own_groups)):
        return state_dict  # torch refuses it next
    states = dict(state_dict["state"])
    # torch is about to replace the old state. Letting go of it first frees memory for the new.
    optimizer.state = collections.defaultdict(dict)
    session = context.session
    with session.mutation(_LOADING), session.failing_together(_LOADING), _compat.no_torch_function(), torch.no_grad():
        for numbers, params in zip(saved_groups, own_groups, strict=True):
            for number, param in zip(numbers, params, strict=True):
                p = state_of(param)
                if p is not None and number in states:
                    states[number] = _with_shards(states[number], p, key=None)
    return state_dict | {"state": states}


def _with_shards(value: Any, p: ParamState, key: object) -> Any:
    if isinstance(value, dict):
        return {name: _with_shards(item, p, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_shards(item, p, index) for index, item in enumerate(value)]
    local = state.local_state(value, p)
    if isinstance(local, ShardedTensor):  # from a state dict that has been held since before a step
        if state.lines_up(local, p):
            return p.like_outer(ShardedTensor.over(local._sharded_storage, p.shape, p.stride))
        value = local = whole(local)
    if not isinstance(local, torch.Tensor) or not state.wants_sharding(key, local, p):
        return value
    dtype = p.bucket.dtype if p.bucket.dtype.is_floating_point else value.dtype  # as torch casts it
    sharded = state.sharded(local, p, str(key), dtype)
    needs_no_conversion = (value.dtype, value.device) == (sharded.dtype, sharded.device)
    if needs_no_conversion and type(value) is torch.Tensor and not (value.requires_grad or value.is_inference()):
        # torch makes such a tensor itself the state. It stays so, and the caller's dict holds no whole copy.
        _compat.swap(value, sharded)
        return value
    return sharded
