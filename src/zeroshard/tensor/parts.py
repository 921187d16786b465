"""The plain tensors that a frozen, quantised parameter is made of. See Note [Quantised weights]."""

# Note [Quantised weights]
# Libraries keep such a weight in several tensors, its parts: the packed values, their scales, a table. They hold on to
# those in their own objects, from forward to backward, where no hook of ours could find them. So each large part is
# turned into a sharded tensor in place, and stays one. An operation on it unshards its bucket, and the library never
# holds the whole.

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.tensor.sharded import (
    ShardedParameter,
    ShardedTensor,
    is_dense,
    is_shardable,
    original_class,
    users_attributes,
    whole,
)
from zeroshard.tensor.storage import ShardedStorage

_SMALLEST = 1025  # bytes of a part that is sharded: more than a table of 256 values
_DEPTH = 3  # of objects within each other


class QuantisedParameter(ShardedParameter):
    """A parameter that is itself the packed values, as those of bitsandbytes are."""

    to = torch.Tensor.to  # type: ignore[assignment] # the library's would make a plain parameter of it


def parts_of(param: torch.Tensor) -> dict[str, torch.Tensor]:
    """By their paths, where its own is "". There are none unless it is frozen and quantised."""
    if isinstance(param, ShardedParameter) and not isinstance(param, QuantisedParameter):
        return {}
    if param.requires_grad or param.layout != torch.strided or nn.parameter.is_lazy(param) or _compat.is_dtensor(param):
        return {}
    if is_shardable(param):
        return {}
    by_place: dict[object, tuple[str, torch.Tensor]] = {}
    for path, tensor in _within(param, "", _DEPTH):
        if _is_a_copy_of(param, tensor):  # transformers leaves one in an 8-bit weight, until its first forward pass
            tensor.data = param.data
        by_place.setdefault(_place(tensor), (path, tensor))
    parts = dict(by_place.values())
    is_packed = param.dtype.itemsize == 1 and param.dtype != torch.bool  # wider integers are indices and counts
    return parts if is_packed or parts.keys() - {""} else {}


def _is_a_copy_of(param: torch.Tensor, tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or isinstance(param, ShardedTensor) or _compat.inner_tensors(param) is not None:
        return False
    is_alike = (tensor.shape, tensor.dtype, tensor.device) == (param.shape, param.dtype, param.device)
    return is_alike and not param.is_meta and _place(tensor) != _place(param) and torch.equal(tensor, param.data)


def is_worth_sharding(part: torch.Tensor) -> bool:
    return part.nbytes >= _SMALLEST and is_dense(part)


def tensors_near(module: nn.Module) -> list[torch.Tensor]:
    """The parts of a module's parameters, and the tensors in its own attributes. Some may be aliases of each other."""
    holders = [*module._parameters.values(), *(value for name, value in vars(module).items() if name[0] != "_")]
    return list({id(tensor): tensor for holder in holders for _, tensor in _within(holder, "", _DEPTH)}.values())


def _within(holder: Any, path: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    if (names := _compat.inner_tensors(holder)) is not None:
        attributes = {name: getattr(holder, name) for name in names}
    elif isinstance(holder, torch.Tensor):
        if isinstance(holder, ShardedTensor) or type(holder).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            yield path, holder
        attributes = users_attributes(holder)
    else:
        attributes = {} if isinstance(holder, nn.Module) or callable(holder) else getattr(holder, "__dict__", {})
    for name, value in attributes.items() if depth else ():
        yield from _within(value, f"{path}.{name}".lstrip("."), depth - 1)


def _place(tensor: torch.Tensor) -> object:
    """The same for a tensor and its aliases."""
    with _compat.no_torch_function():
        if tensor.layout != torch.strided:
            return id(tensor)
        memory = id(tensor._sharded_storage) if isinstance(tensor, ShardedTensor) else _compat.storage_id(tensor)
        return memory, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def aliases_of(part: torch.Tensor, module: nn.Module) -> list[torch.Tensor]:
    """The part comes first."""
    place = _place(part)
    return [part, *(tensor for tensor in tensors_near(module) if tensor is not part and _place(tensor) == place)]


def become_sharded(aliases: list[torch.Tensor], storage: ShardedStorage, device: torch.device) -> None:
    """In place, and with all their attributes."""
    with _compat.no_torch_function():
        for tensor in aliases:
            is_parameter = issubclass(type(tensor), nn.Parameter)
            cls = QuantisedParameter.standing_for(original_class(tensor)) if is_parameter else ShardedTensor
            sharded = cls.over(storage, tensor.shape, tensor.stride(), device=device)
            sharded.__dict__.update(users_attributes(tensor))
            _compat.swap(tensor, sharded)


def become_plain(aliases: list[torch.Tensor], values: torch.Tensor) -> None:
    """In place. They share the memory of `values`."""
    with _compat.no_torch_function():
        for tensor in aliases:
            cls = original_class(tensor) if issubclass(type(tensor), nn.Parameter) else torch.Tensor
            plain: torch.Tensor = _compat.make_subclass(cls, values, False)
            plain.__dict__.update(users_attributes(tensor))
            _compat.swap(tensor, plain)


def with_whole_parts(tensor: Any, device: torch.device) -> Any:
    """A copy of a wrapper around sharded parts, such as torchao's tensors are. Anything else comes back as it is."""
    if isinstance(tensor, ShardedTensor):
        return whole(tensor, device)
    if not has_sharded_parts(tensor):
        return tensor
    return _compat.with_inner_tensors(tensor, lambda inner: with_whole_parts(inner, device).to(device))


def has_sharded_parts(tensor: torch.Tensor) -> bool:
    """Say whether it is sharded, or is a wrapper around sharded tensors, as torchao's are."""
    names = _compat.inner_tensors(tensor) or ()
    return isinstance(tensor, ShardedTensor) or any(has_sharded_parts(getattr(tensor, name)) for name in names)
