"""Keeps an optimizer's state sharded as its parameters are."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.comm.server import Server
from zeroshard.engine.param import ParamState, state_of
from zeroshard.errors import ZeroshardError
from zeroshard.kernels.formats import SIGNED, SQUARES, Format
from zeroshard.memory.compact import CompactBuffer
from zeroshard.tensor.sharded import ShardedTensor, covers, flatten_like, whole
from zeroshard.tensor.storage import ShardedStorage

ParamGroup = dict[str, Any]  # one of an optimizer's `param_groups`
_COMPACT_FORMATS: dict[object, Format] = {"exp_avg": SIGNED, "exp_avg_sq": SQUARES}
# Experts' parameters for which a checkpoint had state at some places of their group, and not at others. In their next
# step the optimizer's code may take another path on each rank, as SGD's `foreach` does for all its parameters.
uneven: weakref.WeakSet[ParamState] = weakref.WeakSet()

_adopted: weakref.WeakSet[object] = weakref.WeakSet()


def param_states_of(optimizer: Optimizer) -> Iterator[tuple[ParamGroup, ParamState]]:
    for group in optimizer.param_groups:
        for param in group["params"]:
            if (p := state_of(param)) is not None:
                yield group, p


def _adopt(storage: ShardedStorage, p: ParamState) -> None:
    """Make a tensor part of a parameter's state: it moves with that, and its memory goes when every rank drops it."""
    if storage.owner is not p.bucket and storage.owner not in _adopted and storage.context.mesh.shard_size > 1:
        _adopted.add(storage.owner)
        server = weakref.ref(storage.context.server)
        weakref.finalize(storage.owner, _tell, server, storage.shard.key.serial).atexit = False
    storage.shard.buffer.follow(p.bucket.placement)


def _tell(server: Callable[[], Server | None], serial: int) -> None:
    if (alive := server()) is not None:
        alive.state_dropped(serial)


def zeros(p: ParamState, key: str, dtype: torch.dtype) -> Any:
    """New state in the parameter's shape. All ranks make it at the same point."""
    name = f"the optimizer's {key} for {p.name}"
    storage = ShardedStorage.zeros(p.bucket.context, p.split, dtype, name, _format_for(p, key, dtype))
    _adopt(storage, p)
    return p.like_outer(ShardedTensor.over(storage, p.shape, p.stride))


def _format_for(p: ParamState, key: object, dtype: torch.dtype) -> Format | None:
    return _COMPACT_FORMATS.get(key) if p.bucket.is_compact and dtype == torch.float32 else None


def lacks_its_format(value: ShardedTensor, p: ParamState, key: object) -> bool:
    """Whether this is a moment that should be compact, and that the optimizer's own code has made in fp32."""
    is_compact = isinstance(value._sharded_storage.shard.buffer, CompactBuffer)
    return not is_compact and _format_for(p, key, value.dtype) is not None


def local_state(value: Any, p: ParamState) -> Any:
    """The local tensor of a DTensor that is divided as its parameter is. Anything else is given back as it is."""
    if p.dtensor is None or not _compat.is_dtensor(value):
        return value
    is_alike = (value.shape, value.placements) == (p.dtensor.shape, p.dtensor.placements)
    return _compat.local_of(value) if is_alike else value


def lines_up(value: Any, p: ParamState) -> bool:
    value = local_state(value, p)
    return (
        isinstance(value, ShardedTensor)
        and value._sharded_storage.context is p.bucket.context
        and value._sharded_storage.shard.split == p.split
        and (value.shape, value.stride()) == (p.shape, p.stride)
        and covers(value)
    )


def shard(optimizer: Optimizer) -> None:
    """Within a mutation: replace each whole state tensor that has its parameter's shape by a sharded one."""
    with _compat.no_torch_function(), torch.no_grad():
        for _, p in param_states_of(optimizer):
            _shard_within(optimizer.state.get(p.outer), p)
            region = p.bucket.context.region
            if region is not None and p in uneven and _compat.grad_of(p.param) is not None:
                uneven.discard(p)
                region.is_compared = False


def _shard_within(state: Any, p: ParamState) -> None:
    if not isinstance(state, dict | list):
        return
    for key, held in state.items() if isinstance(state, dict) else enumerate(state):
        value = local_state(held, p)
        if isinstance(value, ShardedTensor) and lacks_its_format(value, p, key) and lines_up(value, p):
            state[key] = zeros(p, str(key), value.dtype)
            state[key]._sharded_storage.shard.write(value._sharded_storage.shard.read())
        elif isinstance(value, ShardedTensor):
            _adopt(value._sharded_storage, p)
            value._sharded_storage.shard.buffer.allocate()
        elif not isinstance(value, torch.Tensor):
            _shard_within(value, p)
        elif wants_sharding(key, value, p):
            if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise ZeroshardError(
                    f"The optimizer keeps {key} of {p.name} as a {type(value).__name__}, which cannot be sharded. Use "
                    "an optimizer with plain state, such as torch.optim.AdamW."
                )
            is_narrower = value.is_floating_point() and value.dtype.itemsize < p.bucket.dtype.itemsize
            dtype = p.bucket.dtype if p.master_is_wider and is_narrower else value.dtype
            state[key] = sharded(value, p, str(key), dtype)


def wants_sharding(key: object, value: torch.Tensor, p: ParamState) -> bool:
    # For a scalar parameter, a count of steps cannot be told from a moment by its shape. Both stay whole.
    plain = not isinstance(value, ShardedTensor) and not _compat.is_dtensor(value) and value.layout == torch.strided
    return plain and value.shape == p.shape and value.ndim > 0 and key != "step"


def sharded(value: torch.Tensor, p: ParamState, key: str, dtype: torch.dtype) -> Any:
    """New state with these values. Only this rank's part of them leaves the device that they are on."""
    tensor = zeros(p, key, dtype)
    tensor._sharded_storage.shard.write(flatten_like(value, p.like)[slice(*p.master.span)])
    return tensor


def make_whole(state: Any) -> None:
    for tensor in _compat.tree_leaves(state):
        if type(tensor) is ShardedTensor:
            _compat.swap(tensor, whole(tensor))
        elif _compat.is_dtensor(tensor) and isinstance(_compat.local_of(tensor), ShardedTensor):
            _compat.swap_dtensors(tensor, tensor.unsharded())


def shard_anew_at_next_step(optimizer: Optimizer) -> None:
    """Its model is being prepared again, with other buckets. An optimizer that never steps again costs nothing."""
    is_due = True

    def shard_anew(optimizer: Optimizer, args: object, kwargs: object) -> None:
        nonlocal is_due
        if not is_due:
            return
        is_due = False  # torch cannot remove a hook while it runs them
        with _compat.no_torch_function(), torch.no_grad():
            for _, p in param_states_of(optimizer):
                state = optimizer.state.get(p.outer)
                make_whole(state)
                with p.bucket.context.session.mutation("the first step of a model that was prepared again"):
                    _shard_within(state, p)

    optimizer.register_step_pre_hook(shard_anew)


def move_whole_state(optimizer: Optimizer) -> None:
    """The model has moved to another device. State that is not sharded follows it, by torch's rule for a load."""
    for group, p in param_states_of(optimizer):
        state = optimizer.state.get(p.outer, {})
        steps_on_device = group.get("fused") or group.get("capturable")
        for key, value in state.items():
            if key != "step" or steps_on_device:
                state[key] = _compat.tree_map_only(torch.Tensor, operator.methodcaller("to", p.param.device), value)
