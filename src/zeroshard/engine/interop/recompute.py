"""The `recompute` option: keep each block's inputs, and run it again in backward."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from zeroshard import _compat
from zeroshard.engine import attachments

_STATISTICS = 1 << 16  # elements: a larger buffer is copied only while it may be one that forward changes
_Changes = dict[tuple[nn.Module, str, bool], bool]  # whether forward changes a buffer, in training or not


def install(model: nn.Module, units: Sequence[type] | None, offload: bool, undo: contextlib.ExitStack) -> None:
    for block in dict.fromkeys(_blocks(model, tuple(units or ()), top=True)):
        forward = functools.partial(_forward, block, block.forward, offload, {})
        attachments.attach(undo, block, "forward", attachments.Attachment(forward, attachments.own_forward(block)))


def _blocks(module: nn.Module, units: tuple[type, ...], top: bool = False) -> Iterator[nn.Module]:
    """The user's units; or else the members of the outermost lists, or failing those the model's children."""
    if units and isinstance(module, units) and not top:
        yield module
        return
    listed = not units and isinstance(module, nn.ModuleList | nn.Sequential)
    has_list = any(isinstance(inner, nn.ModuleList | nn.Sequential) for inner in module.modules())
    for child in module.children():
        runs = type(child).forward is not nn.Module.forward and next(child.parameters(), None) is not None
        if runs and (listed or (top and not units and not has_list)) and not _holds_a_stack(child):
            yield child
        else:
            yield from _blocks(child, units)


def _holds_a_stack(module: nn.Module) -> bool:
    """Whether this is itself a list of blocks of one class, such as a stage of a ResNet."""
    kinds = {type(child) for child in module.children()}
    alike = isinstance(module, nn.Sequential) and len(module) > 1 and len(kinds) == 1
    return alike and next(module[0].children(), None) is not None  # type: ignore[index]


def _forward(
    block: nn.Module, forward: Callable[..., Any], offload: bool, changes: _Changes, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The replay must find what the first run found, and change nothing: a batch norm's statistics, a cache of keys.
    values = [*args, *kwargs.values()]
    places = [at for at, value in enumerate(values) if isinstance(value, torch.Tensor)]
    first = [[None if at in places else value for at, value in enumerate(values)]]
    objects = _copy_objects(first[0])
    names = list(kwargs)
    count = len(args)
    originals = {
        (owner, name, owner.training): (buffer, _compat.version_of(buffer))
        for owner in block.modules()
        for name, buffer in owner._buffers.items()
        if buffer is not None and (buffer.numel() <= _STATISTICS or changes.get((owner, name, owner.training), True))
    }
    buffers = [(owner, name, buffer.clone()) for (owner, name, _), (buffer, _) in originals.items()]

    def run(*tensors: torch.Tensor) -> Any:
        with contextlib.ExitStack() as undo:
            if not first:
                for owner, name, buffer in buffers:
                    undo.callback(owner._buffers.__setitem__, name, owner._buffers[name])
                    owner._buffers[name] = buffer.clone()
            arguments = first.pop() if first else _copy_objects(objects)
            for at, tensor in zip(places, tensors, strict=True):
                arguments[at] = tensor
            return forward(*arguments[:count], **dict(zip(names, arguments[count:], strict=True)))

    tensors = [values[at] for at in places]
    on_accelerator = [tensor.device.type for tensor in tensors if not tensor.is_cpu]
    keeping: Any = contextlib.nullcontext()
    if offload and on_accelerator:
        keeping = torch.autograd.graph.save_on_cpu(pin_memory=True, device_type=on_accelerator[0])
    with keeping:
        output = checkpoint(run, *tensors, use_reentrant=False)
    for (key, (buffer, version)), (owner, name, before) in zip(originals.items(), list(buffers), strict=True):
        if buffer.numel() > _STATISTICS and key not in changes:
            is_same = owner._buffers[name] is buffer and _compat.version_of(buffer) == version
            changes[key] = not (is_same and torch.equal(buffer, before))
    return output


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.__deepcopy__ else func(*args, **kwargs or {})


def _copy_objects(values: list[Any]) -> list[Any]:
    """Copies of the containers and objects among `values`, over the same tensors."""
    with _SharingTensors():
        return [value if callable(value) else _copy_or_keep(value) for value in values]


def _copy_or_keep(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except TypeError:  # such as a process group or a lock
        return value
