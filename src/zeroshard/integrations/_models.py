"""What every framework needs of a prepared model, where it would have used DDP's wrapper."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

import zeroshard
from zeroshard import Config
from zeroshard.engine.engine import engines_in

_configs: weakref.WeakKeyDictionary[nn.Module, Config] = weakref.WeakKeyDictionary()


def is_prepared(model: nn.Module) -> bool:
    return len(engines_in(model)) == 1


def on_device(config: Config, device: torch.device | None) -> Config:
    """The config with the framework's device, unless it names one itself."""
    return dataclasses.replace(config, device=device) if config.device is None else config


def prepare_once(model: nn.Module, optimizer: Optimizer | None, config: Config) -> None:
    """A framework sets a model up for each run. One that the script prepared by itself keeps its own options."""
    if is_prepared(model):
        if _configs.get(model, config) == config:
            return
        zeroshard.release(model)
    zeroshard.prepare(model, optimizer, config)
    _configs[model] = config


def parameters_of(optimizer: Optimizer) -> set[nn.Parameter]:
    return {param for group in optimizer.param_groups for param in group["params"]}


def accumulating(model: nn.Module, config: Config) -> contextlib.AbstractContextManager[Any]:
    """For a backward pass that no step follows. `no_sync` keeps whole gradients, which stages 2 and 3 must not."""
    no_sync = getattr(model, "no_sync", None)
    return no_sync() if no_sync is not None and config.stage < 2 else contextlib.nullcontext()


def share_buffers(model: nn.Module, config: Config) -> None:
    """Give every rank rank 0's buffers, after a step.

    DDP does so before the next forward pass, to the same effect. There it would stop one rank from evaluating alone.
    """
    if dist.get_world_size(config.process_group) == 1:
        return
    kinds: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
    for buffer in model.buffers():
        if buffer.numel() and buffer.layout == torch.strided:
            # Through `data`, since the graph of another optimizer's loss may still hold the buffer.
            kinds.setdefault((buffer.dtype, buffer.device), []).append(buffer.data)
    for buffers in kinds.values():
        flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
        dist.broadcast(flat.view(torch.uint8), group=config.process_group, group_src=0)
        if dist.get_rank(config.process_group) != 0:
            for buffer, values in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
                buffer.copy_(values.view(buffer.shape))


def sharded_state(model: nn.Module) -> dict[str, Any]:
    """The state dict with the parameters themselves in it, for a rank that runs a save's hooks but writes nothing."""
    signature = inspect.signature(model.state_dict).parameters
    takes_it = "keep_vars" in signature or any(each.kind is each.VAR_KEYWORD for each in signature.values())
    return model.state_dict(keep_vars=True) if takes_it else model.state_dict()


def host_state(model: nn.Module, wanted: Callable[[str, nn.Parameter], bool] | None = None) -> dict[str, Any]:
    """The state dict in host memory. The device holds one whole parameter at a time, and tied ones stay tied."""
    state = sharded_state(model)
    copies = {}
    for key, value in list(state.items()):
        if not isinstance(value, nn.Parameter):
            state[key] = value.detach().cpu() if isinstance(value, torch.Tensor) else value
        elif wanted is not None and not wanted(key, value):
            del state[key]
        else:
            if value not in copies:
                with zeroshard.gathered(value):
                    copies[value] = value.detach().to("cpu", copy=True)
            state[key] = copies[value].detach()
    return state
